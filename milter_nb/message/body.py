"""Traverses the MIME parts of a message, and decides which of them a mail client would display."""

import re

from milter_nb.message import limits, mime, openpgp, smime
from milter_nb.message.charsets import decode_header, look_up_codec, transcode_to_utf8
from milter_nb.message.documents.collector import SIGNATURES, DocumentCollector
from milter_nb.message.excerpt_builder import ExcerptBuilder
from milter_nb.message.limits import Budget
from milter_nb.message.mime import MultipartSplitter, Part, find_text_parts, get_filename
from milter_nb.message.transfer_encoding import decode_transfer_encoding

_EXTENSION = re.compile(rb"\.(\w{1,10})[\s.]*+\Z")
_TRANSFER_ENCODINGS = (b"base64", b"quoted-printable")


class BodyExtractor:
    """Extracts a message body into an `ExcerptBuilder`. Not thread-safe: its buffers are reused."""

    def __init__(self) -> None:
        self.builder = ExcerptBuilder()
        self.documents = DocumentCollector()
        self._splitter = MultipartSplitter()

    def extract_body(self, raw: bytes, root_part: Part, fallback_codec: str | None, budget: Budget) -> None:
        """Extract the content of `root_part`, the top-level entity of `raw`, and charge the work to `budget`.

        `fallback_codec` decodes text that declares no charset and is not valid UTF-8.
        """
        self.codec, self._budget, self._is_possibly_hidden = fallback_codec, budget, False
        self._deferred_attachments: list[tuple[bytes, Part, int, bool]] = []
        self._named_parts: list[tuple[bytes, Part]] = []
        self.builder.start_message(budget)
        self.documents.start_message()
        self._visit_part(raw, root_part, 0)
        # Attachments are read last, so that they cannot displace the main text from the excerpt.
        for raw, part, depth, self._is_possibly_hidden in self._deferred_attachments:  # noqa: B020
            self._read_part(raw, part, depth)
        self._deferred_attachments.clear()
        if budget.limit not in (None, "text"):
            self.builder.annotate_rule(b"too intricate to read")

    def pop_named_parts(self) -> list[tuple[bytes, Part]]:
        """Return the parts that may have a file name, and drop every reference to the message's buffers."""
        named_parts, self._named_parts, self._deferred_attachments = self._named_parts, [], []
        return named_parts

    def _visit_part(self, raw: bytes, part: Part, depth: int) -> None:
        self._record_named_part(raw, part)
        is_readable = (
            part.media_type.startswith((b"text/", b"multipart/")) or part.media_type in mime.MESSAGE_TYPES
        )
        if is_readable and b"name" not in part.parameters and part.disposition[:10].lower() != b"attachment":
            self._read_part(raw, part, depth)
        else:
            self._add_attachment(raw, part, depth, is_readable)

    def _record_named_part(self, raw: bytes, part: Part) -> None:
        if len(part.disposition) > len(b"inline") or b"name" in part.parameters or b"zip" in part.media_type:
            self._named_parts.append((raw, part))

    def _read_part(self, raw: bytes, part: Part, depth: int) -> None:
        if part.media_type.startswith(b"text/"):
            self._read_text(raw, part)
        elif depth >= limits.MAX_DEPTH:
            self._budget.record_exceeded_limit("depth")
            self._read_flat(raw, part)
        elif part.media_type in smime.MEDIA_TYPES:
            self._read_smime(raw, part, depth + 1)
        elif part.media_type in mime.MESSAGE_TYPES:
            self._visit_part(*self._open_embedded_message(raw, part), depth + 1)
        else:
            self._read_multipart(raw, part, depth + 1)

    def _read_smime(self, raw: bytes, part: Part, depth: int) -> None:
        if self._budget.spend_steps(limits.NESTED_BYTE_COST * (part.end - part.start)):
            data = decode_transfer_encoding(raw, part.start, part.end, part.encoding)
            if smime.is_encrypted(data):
                self.builder.annotate_rule(b"encrypted")
            elif entity := smime.extract_signed_entity(data, self._budget):
                outer_codec = self.codec
                self._visit_part(
                    entity, self._splitter.parse_part(entity, 0, len(entity), None, self._budget), depth
                )
                self.codec = outer_codec  # It decodes the subject, which is an input of the message digest.

    def _read_multipart(self, raw: bytes, part: Part, depth: int) -> None:
        if part.media_type == b"multipart/encrypted":
            self.builder.annotate_rule(b"encrypted")
        spans, unsplit_start = self._splitter.split_multipart(raw, part, self._budget)
        if part.media_type == b"multipart/alternative":
            self._read_alternatives(raw, spans, depth)
        else:
            for start, end in spans:
                self._visit_part(raw, self._splitter.parse_part(raw, start, end, part, self._budget), depth)
        if unsplit_start is not None:
            self._read_flat(raw, part._replace(start=unsplit_start))
        elif not spans:
            self._read_text(raw, part)

    def _read_alternatives(self, raw: bytes, spans: list[list[int]], depth: int) -> None:
        """Read the alternative in `spans` that a client displays, which is the last one that it supports.

        The others are skipped or marked as possibly hidden, since spam fills them with ham-like words.
        """
        builder, was_possibly_hidden, initial_size = (
            self.builder,
            self._is_possibly_hidden,
            self.builder.text_size,
        )
        has_displayed_text = False
        children = [self._splitter.parse_part(raw, start, end, None, self._budget) for start, end in spans]
        for child in children:  # Some clients list even a skipped alternative as an attachment.
            self._record_named_part(raw, child)
        for child in reversed(children):
            is_rich = child.media_type == mime.HTML or child.media_type.startswith((b"multipart/", b"image/"))
            if has_displayed_text and not is_rich:
                continue
            if self._is_possibly_hidden and not was_possibly_hidden:
                builder.annotate_rule(b"text in an alternative that is not shown")
            self._visit_part(raw, child, depth)
            if is_rich and builder.text_size > initial_size:
                break
            # Some clients prefer HTML in any position, and some fall back to plain text instead of an image.
            has_displayed_text |= child.media_type == mime.PLAIN and builder.text_size > initial_size
            self._is_possibly_hidden |= has_displayed_text or (
                is_rich and child.end - child.start > len(b"\r\n\r")
            )
        self._is_possibly_hidden = was_possibly_hidden

    def _read_flat(self, raw: bytes, part: Part) -> None:
        """Read the text parts within `part`, ignoring their nesting. This is the fallback past a limit."""
        raw, part = self._unwrap_nested_messages(raw, part)
        spans = find_text_parts(raw, part, self._budget) if part.media_type.startswith(b"multipart/") else []
        if not spans:
            self._read_text(raw, part)
        for start, end in spans:
            child_raw, child = self._unwrap_nested_messages(
                raw, self._splitter.parse_part(raw, start, end, None, self._budget)
            )
            if child.media_type.startswith((b"multipart/", b"message/")):
                child = child._replace(media_type=mime.PLAIN)
            self._visit_part(child_raw, child, limits.MAX_DEPTH)

    def _unwrap_nested_messages(self, raw: bytes, part: Part) -> tuple[bytes, Part]:
        """Unwrap nested message/* parts while the budget lasts. Return the buffer and the innermost part."""
        while part.media_type in mime.MESSAGE_TYPES and self._budget.spend_steps(limits.PART_COST):
            raw, part = self._open_embedded_message(raw, part)
        return raw, part

    def _open_embedded_message(self, raw: bytes, part: Part) -> tuple[bytes, Part]:
        """Add the subject of the message embedded in `part`. Return that message's buffer and root part."""
        start, end, budget = part.start, part.end, self._budget
        if part.encoding.startswith(_TRANSFER_ENCODINGS):
            if not budget.spend_steps(limits.NESTED_BYTE_COST * (end - start)):
                return raw, part._replace(media_type=mime.PLAIN, parameters={}, disposition=b"")
            raw = decode_transfer_encoding(raw, start, end, part.encoding)
            start, end = 0, len(raw)
        if raw.startswith((b"From ", b">From "), start, end):
            start = raw.find(b"\n", start, end) + 1 or end
        inner = self._splitter.parse_part(raw, start, end, None, budget)
        self.builder.add_plain_text(
            self._decode_header(self._splitter.get_last_subject(raw), self.codec), self._is_possibly_hidden
        )
        return raw, inner

    def _decode_header(self, value: bytes, fallback_codec: str | None) -> bytes:
        if value.find(b"=?") >= 0 and not self._budget.spend_steps(
            limits.ENCODED_WORD_BYTE_COST * len(value)
        ):
            return b""
        return decode_header(value, fallback_codec)

    def _add_attachment(self, raw: bytes, part: Part, depth: int, is_readable: bool) -> None:
        """Annotate the attachment `part`, and defer it for reading if it opens as text."""
        match = _EXTENSION.search(self._decode_header(get_filename(part, self._budget), None))
        extension, annotations = match[1].lower() if match else b"", self.builder.annotations
        self.documents.add_part(raw, part, extension)
        if len(annotations) < limits.MAX_ANNOTATIONS:
            annotations.append(b"attachment " + part.media_type)
            annotations += [b"attachment ." + extension] if extension else []
        effective_type = mime.get_effective_type(part.media_type, extension)
        if is_readable and (effective_type in (None, mime.PLAIN) or not part.media_type.startswith(b"text/")):
            effective_type = part.media_type
        if effective_type is None and self._budget.spend_steps(limits.SNIFFED_PART_COST):
            end = min(part.start + mime.MAX_SNIFFED_BYTES, part.end)
            effective_type = mime.sniff_media_type(
                decode_transfer_encoding(raw, part.start, end, part.encoding)
            )
        if effective_type == mime.HTML and not mime.get_effective_type(part.media_type, b""):
            self.builder.annotate_rule(b"web page under another type")
        if effective_type:
            self._deferred_attachments.append(
                (raw, part._replace(media_type=effective_type), depth, self._is_possibly_hidden)
            )

    def _read_text(self, raw: bytes, part: Part) -> None:
        builder, budget = self.builder, self._budget
        if builder.text_size >= limits.MAX_TEXT_BYTES:
            return
        media_type, parameters, encoding, _, start, end = part
        data = decode_transfer_encoding(raw, start, start + budget.reserve_text_bytes(end - start), encoding)
        if data.startswith(SIGNATURES):
            self.documents.add_part(raw, part, b"")
        codec = look_up_codec(parameters[b"charset"][:40]) if b"charset" in parameters else None
        if codec is None and media_type == mime.HTML and not data.isascii():
            codec = look_up_codec(mime.find_meta_charset(data))
        data = transcode_to_utf8(data, codec, self.codec, budget)
        self.codec = self.codec or codec
        if data.find(openpgp.ARMOR_PREFIX) >= 0:
            data, is_encrypted = openpgp.remove_armor(data, budget)
            if is_encrypted:
                builder.annotate_rule(b"encrypted")
        if media_type == mime.HTML:
            builder.add_html(data, self._is_possibly_hidden)
            return
        if media_type in mime.CALENDAR_TYPES:
            data = mime.extract_calendar_text(data)
        elif b"delsp" in parameters and parameters[b"delsp"].lower() == b"yes":
            data = mime.join_flowed_lines(data, budget)
        builder.add_plain_text(data, self._is_possibly_hidden)
