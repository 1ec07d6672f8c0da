"""Accumulates the text, markup, links and annotations of an excerpt, one MIME part at a time."""

import unicodedata

from milter_nb.message import deobfuscation, limits, urls
from milter_nb.message.excerpt import POSSIBLY_HIDDEN_PREFIX
from milter_nb.message.html.links import has_noncanonical_url
from milter_nb.message.html.parser_state import create_parser_states
from milter_nb.message.html.redirector_spans import find_bare_redirectors
from milter_nb.message.html.scanner import scan_html
from milter_nb.message.identity import is_plain_ascii
from milter_nb.message.limits import Budget
from milter_nb.message.normalization import BUFFER_PADDING, write_plain_text
from milter_nb.message.redirectors import MAX_URL_LENGTH, Unwrapper

_OBFUSCATION_RULES = {
    deobfuscation.HOMOGLYPHS: b"look-alike letters",
    deobfuscation.NON_LATIN_MARKS: b"foreign marks on letters",
    deobfuscation.REVERSED_TEXT: b"reversed text",
}
_NON_ESCAPE_BYTES = bytes(range(0x80)).translate(None, b"&%")


class ExcerptBuilder:
    """Reusable excerpt buffers. Call `start_message`, add the parts, and then call `finish_message`."""

    def __init__(self) -> None:
        self._text, self._possibly_hidden, self._scratch = (
            bytearray(limits.MAX_TEXT_BYTES + BUFFER_PADDING) for _ in range(3)
        )
        self._markup = bytearray(limits.MAX_MARKUP_BYTES + BUFFER_PADDING)
        self._links = bytearray(limits.MAX_LINK_BYTES)
        self._line = bytearray(limits.MAX_SUBJECT_BYTES + BUFFER_PADDING)
        self._parser_states = create_parser_states()
        self._noncanonical_spans = self._parser_states["noncanonical_links"][0]
        self._redirector_spans = self._parser_states["redirectors"][0]

    def start_message(self, budget: Budget) -> None:
        """Reset the buffers for a new message, whose work is charged to `budget`."""
        self._budget = budget
        self.text_size = self._possibly_hidden_size = self._markup_size = self._links_size = 0
        self._noncanonical_count = 0
        self._unwrapper: Unwrapper | None = None
        self.annotations: list[bytes] = []

    def annotate_rule(self, name: bytes) -> None:
        """Add the annotation `rule <name>`, unless it is already present."""
        if (annotation := b"rule " + name) not in self.annotations:
            self.annotations.append(annotation)

    def add_plain_text(self, text: bytes, is_possibly_hidden: bool) -> None:
        """Append UTF-8 `text` to the visible text, or to the possibly hidden text if so flagged."""
        if is_possibly_hidden:
            self._possibly_hidden_size = write_plain_text(
                text, self._possibly_hidden, self._possibly_hidden_size
            )
        else:
            self.text_size = write_plain_text(text, self._text, self.text_size)

    def add_html(self, html: bytes, is_possibly_hidden: bool) -> None:
        """Append the text, tags and links of `html`. If `is_possibly_hidden`, no text counts as visible."""
        budget = self._budget
        if is_possibly_hidden:
            text, possibly_hidden, sizes = (
                self._possibly_hidden,
                self._scratch,
                (self._possibly_hidden_size, 0),
            )
        else:
            text, possibly_hidden, sizes = (
                self._text,
                self._possibly_hidden,
                (self.text_size, self._possibly_hidden_size),
            )
        (
            (size, possibly_hidden_size, self._markup_size, self._links_size),
            steps,
            noncanonical_count,
            redirector_count,
            has_hidden_text,
            is_truncated,
        ) = scan_html(
            html,
            self._parser_states,
            budget.steps + limits.FREE_STEPS_PER_HTML_BYTE * len(html),
            text,
            possibly_hidden,
            self._markup,
            self._links,
            (*sizes, self._markup_size, self._links_size),
        )
        budget.steps = min(max(steps, 0), budget.steps)
        if is_possibly_hidden:
            self._possibly_hidden_size = size
            self.add_plain_text(bytes(possibly_hidden[:possibly_hidden_size]), True)
        else:
            self.text_size, self._possibly_hidden_size = size, possibly_hidden_size
        if has_hidden_text:
            self.annotate_rule(b"hidden text")
        if is_truncated:
            budget.record_exceeded_limit("work")
        if redirector_count:
            self._unwrap_spans(html, redirector_count)
        if noncanonical_count > self._noncanonical_count:
            self._add_noncanonical_links(
                html, self._noncanonical_spans[self._noncanonical_count : noncanonical_count].tolist()
            )
            self._noncanonical_count = noncanonical_count

    def normalize_header_value(self, value: bytes) -> bytes:
        """Return the decoded header `value` as one normalized, deobfuscated line."""
        if is_plain_ascii(value):
            return b" ".join(value.split())
        size = write_plain_text(value, self._line, 0)
        return bytes(self._deobfuscate_buffer(self._line, size)).replace(b"\n", b" ").rstrip()

    def normalize_document_text(self, text: bytes) -> bytes:
        """Return UTF-8 `text` normalized and deobfuscated. Call it only after `finish_message`."""
        size = write_plain_text(text, self._possibly_hidden, 0)
        return bytes(self._deobfuscate_buffer(self._possibly_hidden, size))

    def finish_message(self) -> tuple[bytes | bytearray, bytearray, bytearray]:
        """Add the final annotations. Return the visible text, the markup and the link targets."""
        if self.text_size >= limits.MAX_TEXT_BYTES or self._possibly_hidden_size >= limits.MAX_TEXT_BYTES:
            self._budget.record_exceeded_limit("text")
        if redirector_count := find_bare_redirectors(self._text, self.text_size, self._redirector_spans):
            self._unwrap_spans(self._text, redirector_count)
        if has_noncanonical_url(self._text, self.text_size):
            self._add_bare_urls(self._text[: self.text_size].decode(errors="replace"))
        if self._possibly_hidden_size:
            self._annotate_possibly_hidden(
                self._deobfuscate_buffer(self._possibly_hidden, self._possibly_hidden_size).split()
            )
        text = self._deobfuscate_buffer(self._text, self.text_size)
        return text, self._markup[: self._markup_size], self._links[: self._links_size]

    def _deobfuscate_buffer(self, buffer: bytearray, size: int) -> bytes | bytearray:
        text = buffer[:size]
        if text.isascii():
            return text
        size, flags = deobfuscation.deobfuscate_text(buffer, size, self._scratch)
        if not flags:
            return buffer[:size]
        for flag, name in _OBFUSCATION_RULES.items():
            if flags & flag:
                self.annotate_rule(name)
        # Complete NFKC: the kernels map single characters, and do not compose accents with letters.
        return unicodedata.normalize("NFC", buffer[:size].decode(errors="replace")).encode()

    def _annotate_possibly_hidden(self, words: list[bytes] | list[bytearray]) -> None:
        line = b" ".join(words)
        if len(line) > limits.MAX_POSSIBLY_HIDDEN_BYTES:
            # Sample distinct words evenly, so that one block of filler cannot displace the rest.
            distinct = list(dict.fromkeys(line.split()))
            stride = len(b" ".join(distinct)) // limits.MAX_POSSIBLY_HIDDEN_BYTES + 1
            line = (
                b" ".join(distinct[::-stride])[: limits.MAX_POSSIBLY_HIDDEN_BYTES]
                .decode(errors="ignore")
                .encode()
            )
        if line:
            self.annotate_rule(b"doubtful text")
            self.annotations.append(POSSIBLY_HIDDEN_PREFIX + line)

    def _add_noncanonical_links(self, html: bytes, spans: list[list[int]]) -> None:
        """Parse and add the non-canonical URLs at `spans` in `html`."""
        for start, end in spans:
            target = html[start:end]
            escape_count = len(target.translate(None, _NON_ESCAPE_BYTES))
            steps = limits.URL_BYTE_COST * len(target) + limits.URL_ESCAPE_COST * escape_count
            if steps <= limits.MAX_FREE_URL_COST or self._budget.spend_steps(
                steps
            ):  # The URL count is limited separately.
                self._add_link(urls.parse_target(target))

    def _add_bare_urls(self, text: str) -> None:
        """Add the URLs in plain `text` whose host is obfuscated or internationalized."""
        for url in dict.fromkeys(urls.BARE_URL.findall(text)):
            link = urls.parse_url(url)
            if link and (link.is_obfuscated or b"xn--" in link.origin):
                self._add_link(link)

    def _add_link(self, link: urls.Link | None) -> None:
        if link is None:
            return
        if link.is_obfuscated:
            self.annotate_rule(b"disguised link")
        if self._links_size < limits.MAX_FULL_LINK_BYTES:
            self._write_link_line(link.origin + link.path + b"\n")
        else:
            self._add_origin(link.origin)
        if len(link.full_path) > 1 or link.origin.endswith(b".goog"):
            self._add_wrapped_origins(link.origin.decode() + link.full_path)

    def _unwrap_spans(self, source: bytes | bytearray, span_count: int) -> None:
        """Add what the URLs in `source` wrap. They are at the first `span_count` redirector spans."""
        # Sorting puts links without visible content last, so that they cannot displace the others.
        for _, start, end in sorted(self._redirector_spans[:span_count].tolist()):
            self._add_wrapped_origins(
                source[start : min(end, start + MAX_URL_LENGTH)].decode(errors="replace")
            )

    def _add_wrapped_origins(self, url: str) -> None:
        self._unwrapper = self._unwrapper or Unwrapper(self._budget)
        for origin in self._unwrapper.find_wrapped_origins(url):
            self.annotate_rule(b"redirected link")
            self._add_origin(origin)

    def _add_origin(self, origin: bytes) -> None:
        if self._links.find(origin + b"/", 0, self._links_size) < 0:
            self._write_link_line(origin + b"/\n")

    def _write_link_line(self, line: bytes) -> None:
        size = self._links_size
        if size + len(line) <= len(self._links):
            self._links[size : size + len(line)] = line
            self._links_size += len(line)
