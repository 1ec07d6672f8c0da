"""Parses MIME structure, detects the effective type of a part, and extracts attached messages.

A part is a span of the raw message, so splitting decodes and copies nothing.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from milter_nb.message import header_scanner, limits, smime
from milter_nb.message.charsets import look_up_codec
from milter_nb.message.excerpt import split_sections
from milter_nb.message.limits import Budget
from milter_nb.message.transfer_encoding import decode_transfer_encoding
from milter_nb.native.jit import helper, kernel
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import NEWLINE, RETURN, SPACE, get_item, skip_whitespace

_MEDIA_TYPE = re.compile(rb'(?:\([^)]*+\))?["\s]*+([\w.+-]{1,30}+)\s*+/\s*+([\w.+-]{1,80}+)')
_PARAMETER_NAMES = (b"boundary", b"charset", b"filename", b"name", b"delsp", b"x-spam-type")
# An unquoted file name may have spaces and several encoded words. Any other unquoted value ends at a space.
_PARAMETER = re.compile(
    rb"[;\s](%s)(\*\d{0,9}+\*?)?\s*+=\s*+"
    rb'(?:"((?:[^"\\]++|\\.?)*+)"?|([^;\s]*+(?:\s++=\?[^;\s]*+| ++[^;\s=]++(?!\s*+=(?!\?)))*+))'
    rb'|"[^"]*+"' % b"|".join(_PARAMETER_NAMES),
    re.I,
)
_ALL_FILENAMES = b"*"  # The key of every file name in a field, NUL-separated. Clients differ in their choice.
_MAX_FILENAMES = 8
_QUOTED_PAIR = re.compile(rb"\\(.)")
# A delimiter-like line, followed by either a header that allows text and a non-blank body, or a long header.
_FIELD = rb"(?:(?!--|content-type:\s{0,9}+(?:image/(?!svg)|audio/|video/|multipart/))[^\r\n][^\n]*+\n)"
_TEXT_PART_START = re.compile(
    rb"\n--[^\s>][^\n]*+\n(?=%s{0,20}\r?\n\s*+(?!--\S)\S|%s{21})" % (_FIELD, _FIELD), re.I
)
_TEXT_PART_END = re.compile(rb"\n--[^\s>]")
_OPEN_DELIMITER, _CLOSE_DELIMITER = 1, 2
_FREE_LINES = 1000  # So that a small multipart is still split when the budget is exhausted.
_MAX_CACHED_TYPE_BYTES = 200
MAX_SMTP_LINE_BYTES = 998

HTML, CALENDAR, PLAIN, MESSAGE = b"text/html", b"text/calendar", b"text/plain", b"message/rfc822"
MESSAGE_TYPES = (MESSAGE, b"message/global", b"message/news")
CALENDAR_TYPES = (CALENDAR, b"text/x-vcalendar", b"application/ics")
MAX_SNIFFED_BYTES = 1024

_EFFECTIVE_TYPES = {
    **dict.fromkeys([b"image/svg+xml", b"application/xhtml+xml", HTML], HTML),
    **dict.fromkeys(CALENDAR_TYPES, CALENDAR),
    **dict.fromkeys(smime.MEDIA_TYPES, smime.MEDIA_TYPES[0]),
}
_TYPES_BY_EXTENSION = {
    **dict.fromkeys(b"htm html shtm shtml xht xhtml hta svg".split(), HTML),
    **dict.fromkeys(b"ics ical icalendar vcs".split(), CALENDAR),
    **dict.fromkeys(b"eml mht mhtml".split(), MESSAGE),
    b"p7m": smime.MEDIA_TYPES[0],
    b"txt": PLAIN,
}
_CONTENT_SIGNATURE = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:(BEGIN:VCALENDAR)|(?=<).*?<(?:!doctype html|html|svg|body|script)[\s>])",
    re.I | re.S,
)
_META_CHARSET = re.compile(rb"""<meta[^<>]{0,200}?charset\s{0,9}+=\s{0,9}+["']?([\w:.-]{1,40})""", re.I)
_FLOWED_BREAK = re.compile(rb" \r?\n>*+ ?")
_CALENDAR_TEXT = re.compile(rb"\n(?:SUMMARY|DESCRIPTION|LOCATION|COMMENT)\b[^:\n]*+:[ \t]*+(\S.*)", re.I)
_ATTACHED_MESSAGE_ANNOTATIONS = {
    b"attachment message/rfc822",
    b"attachment message/global",
    b"attachment .eml",
}


class Part(NamedTuple):
    """A MIME entity. `start` and `end` delimit its body, which is still transfer-encoded."""

    media_type: bytes
    parameters: dict[bytes, bytes]
    encoding: bytes
    disposition: bytes
    start: int
    end: int


def parse_parameters(value: bytes, budget: Budget | None) -> dict[bytes, bytes]:
    """Return the parameters in _PARAMETER_NAMES from the field `value`, joining RFC 2231 continuations.

    If `budget` is too low, only the start of the first occurrence of each main parameter is parsed.
    """
    if budget and not budget.spend_steps(limits.PARAMETER_BYTE_COST * len(value)):
        lowered = value.lower()
        starts = (lowered.find(name + b"=") for name in _PARAMETER_NAMES[:4])
        value = b"".join(
            b";" + value[start : start + 90].partition(b";")[0] for start in starts if start >= 0
        )
    parameters: dict[bytes, bytes] = {}
    sections: dict[bytes, list[tuple[bytes, bytes]]] = {}
    filenames = []
    for name, section, quoted, unquoted in _PARAMETER.findall(value):
        name = name.lower()
        is_filename = name.endswith(b"name")
        text = (
            _QUOTED_PAIR.sub(rb"\1", quoted) or unquoted
            if is_filename
            else quoted or b"".join(unquoted.split(None, 1)[:1])
        )
        if section:
            sections.setdefault(name, []).append((section, text))
        elif name:
            parameters.setdefault(name, text)
            filenames += [text] * is_filename
    for name, values in sections.items():
        parameters[name] = _join_sections(values)
        filenames[:0] = [parameters[name]] * name.endswith(b"name")
    if filenames:
        tails = (name[-limits.MAX_SUBJECT_BYTES :].replace(b"\0", b"") for name in filenames[:_MAX_FILENAMES])
        parameters[_ALL_FILENAMES] = b"\0".join(tails)
    return parameters


def _join_sections(sections: list[tuple[bytes, bytes]]) -> bytes:
    """Return the end of an RFC 2231 value as UTF-8. `sections` pairs suffixes such as `*1*` with text."""
    sections.sort(key=lambda section: int(section[0].strip(b"*") or 0))
    (suffix, text), charset = sections[0], b""
    if suffix.endswith(b"*") and text.count(b"'") >= 2:
        charset, _, text = text.split(b"'", 2)
        sections[0] = suffix, text
    value = b"".join(unquote_to_bytes(text) if suffix.endswith(b"*") else text for suffix, text in sections)
    if codec := look_up_codec(charset[:40]):
        value = value.decode(codec, "replace").encode(errors="replace")
    return value[-MAX_SMTP_LINE_BYTES:]


def list_filenames(part: Part, budget: Budget) -> list[bytes]:
    """Return each name that a mail client might give `part`, with encoded words undecoded."""
    fields = parse_parameters(part.disposition, budget), part.parameters
    return [
        name for field in fields if _ALL_FILENAMES in field for name in field[_ALL_FILENAMES].split(b"\0")
    ]


def get_filename(part: Part, budget: Budget) -> bytes:
    """Return the last MAX_SUBJECT_BYTES of the filename of `part`, with encoded words undecoded."""
    name = parse_parameters(part.disposition, budget).get(b"filename") or part.parameters.get(b"name", b"")
    return name[-limits.MAX_SUBJECT_BYTES :]


def _parse_content_type(value: bytes, budget: Budget | None = None) -> tuple[bytes, dict[bytes, bytes]]:
    match = _MEDIA_TYPE.match(value)
    return b"/".join(match.groups()).lower() if match else b"text/plain", parse_parameters(value, budget)


_parse_content_type_cached = lru_cache(maxsize=1024)(_parse_content_type)


def build_part(raw: bytes, header_index: list[int], end: int, budget: Budget) -> Part:
    """Build the Part that ends at `end` from the `header_index` that `scan_headers` filled."""
    value = raw[header_index[header_scanner.CONTENT_TYPE] : header_index[header_scanner.CONTENT_TYPE + 1]]
    media_type, parameters = (
        _parse_content_type_cached(value)
        if len(value) < _MAX_CACHED_TYPE_BYTES
        else _parse_content_type(value, budget)
    )
    encoding = (
        raw[header_index[header_scanner.ENCODING] : header_index[header_scanner.ENCODING + 1]]
        .lstrip(b'"')
        .lower()
    )
    disposition = raw[header_index[header_scanner.DISPOSITION] : header_index[header_scanner.DISPOSITION + 1]]
    return Part(media_type, parameters, encoding, disposition, header_index[header_scanner.BODY_START], end)


class MultipartSplitter:
    """Splits multipart entities. Not thread-safe: its buffers are reused."""

    def __init__(self) -> None:
        self._header_index = header_scanner.create_header_index()
        self._empty_output = bytearray()
        self._spans = np.empty((limits.MAX_PARTS, 2), np.int64)

    def split_multipart(self, raw: bytes, part: Part, budget: Budget) -> tuple[list[list[int]], int | None]:
        """Return the span of each child of `part`, and the offset where `budget` ran out, or None."""
        boundary = part.parameters.get(b"boundary", b"").rstrip()
        max_lines = budget.steps // limits.SEARCHED_LINE_COST + _FREE_LINES
        part_count, line_count, unsplit_start = _find_parts(
            raw, part.start, part.end, boundary, self._spans, budget.parts, max_lines
        )
        budget.parts -= part_count
        budget.steps = max(budget.steps - limits.SEARCHED_LINE_COST * line_count, 0)
        if unsplit_start < part.end:
            budget.record_exceeded_limit("work" if budget.parts else "parts")
        return self._spans[:part_count].tolist(), unsplit_start if unsplit_start < part.end else None

    def parse_part(self, raw: bytes, start: int, end: int, parent: Part | None, budget: Budget) -> Part:
        """Parse the entity raw[start:end]. `parent` determines its default media type."""
        header_scanner.scan_headers(raw, start, end, self._empty_output, self._header_index)
        header_index = self._header_index.tolist()
        part = build_part(raw, header_index, end, budget)
        if (
            parent
            and not header_index[header_scanner.CONTENT_TYPE]
            and parent.media_type == b"multipart/digest"
        ):
            return part._replace(media_type=b"message/rfc822")
        return part

    def get_last_subject(self, raw: bytes) -> bytes:
        """Return the raw subject of the entity that `parse_part` last parsed from `raw`."""
        start, end = self._header_index[header_scanner.SUBJECT : header_scanner.SUBJECT + 2].tolist()
        return raw[start : min(end, start + limits.MAX_SUBJECT_BYTES)]


@kernel
def _find_parts(
    raw: bytes,
    line: int,
    end: int,
    boundary: bytes,
    spans: NDArray[np.int64],
    max_parts: int,
    max_lines: int,
) -> tuple[int, int, int]:
    """Fill `spans` with the parts that `boundary` delimits in raw[line:end].

    Return the part count, the number of lines examined, and the offset of the unsplit remainder or `end`.
    Only lines with a hyphen are examined, which skips base64. Bounds: `spans` has `max_parts` rows.
    """
    part_count = line_count = 0
    part_start, delimiter_start, start = -1, line, line
    while True:
        line = find_byte(raw, ord("-"), line, end)
        if line == end:
            break
        line_count += 1
        if line_count > max_lines:
            return part_count, line_count, delimiter_start
        stop = find_byte(raw, NEWLINE, line, end)
        delimiter_type = (
            _classify_delimiter(raw, line, stop, boundary)
            if line == start or get_item(raw, line - 1) == NEWLINE
            else 0
        )
        if delimiter_type:
            if part_start >= 0:
                spans[part_count, 0], spans[part_count, 1] = part_start, max(line - 1, part_start)
                part_count += 1
            if delimiter_type == _CLOSE_DELIMITER:
                return part_count, line_count, end
            if part_count == max_parts:
                return part_count, line_count, line
            part_start, delimiter_start = min(stop + 1, end), line
        line = stop
    if part_start >= 0:
        spans[part_count, 0], spans[part_count, 1] = part_start, end
    return part_count + (part_start >= 0), line_count, end


@helper
def _classify_delimiter(raw: bytes, start: int, end: int, boundary: bytes) -> int:
    """Return the delimiter type of the line raw[start:end], or 0 if it is not a delimiter."""
    stop = start + 2 + len(boundary)
    if stop > end or not has_prefix(raw, start, end, "--"):
        return 0
    for index in range(len(boundary)):
        if get_item(raw, start + 2 + index) != get_item(boundary, index):
            return 0
    is_closing = has_prefix(raw, stop, end, "--")
    return (
        0
        if skip_whitespace(raw, stop + 2 * is_closing, end) < end
        else _CLOSE_DELIMITER
        if is_closing
        else _OPEN_DELIMITER
    )


def find_text_parts(raw: bytes, part: Part, budget: Budget) -> list[tuple[int, int]]:
    """Return the spans in `part` that look like text parts, at any depth.

    Past `budget.text_parts`, the remainder is one span.
    """
    matches = islice(_TEXT_PART_START.finditer(raw, max(part.start - 1, 0), part.end), budget.text_parts + 1)
    spans: list[tuple[int, int]] = []
    for match in matches:
        stop = _TEXT_PART_END.search(raw, match.end(), part.end) if len(spans) < budget.text_parts else None
        spans.append((match.end(), stop.start() if stop else part.end))
    budget.text_parts = max(budget.text_parts - len(spans), 0)
    return spans


def rejoin_long_lines(raw: bytes) -> bytes:
    """Remove from `raw` the newline and space that Postfix inserts after 998 bytes of a line."""
    break_start, break_end = _find_inserted_break(raw, 0)
    if break_start == len(raw):
        return raw
    view, segment_start, segments = memoryview(raw), 0, []
    while break_start < len(raw):
        segments.append(view[segment_start:break_start])
        segment_start = break_end
        break_start, break_end = _find_inserted_break(raw, break_end - 1)
    return b"".join([*segments, view[segment_start:]])


@kernel
def _find_inserted_break(raw: bytes, line: int) -> tuple[int, int]:
    """Return the span of the next inserted line break from `line` on, or an empty span at the end.

    Most short lines are skipped without being read.
    """
    end = len(raw)
    while line + MAX_SMTP_LINE_BYTES < end:
        newline = line + MAX_SMTP_LINE_BYTES - 1
        while newline >= line and get_item(raw, newline) != NEWLINE:
            newline -= 1
        if newline < line:
            newline = find_byte(raw, NEWLINE, line + MAX_SMTP_LINE_BYTES, end)
            stop = newline - (get_item(raw, newline - 1) == RETURN)
            if (
                stop - line == MAX_SMTP_LINE_BYTES
                and newline + 1 < end
                and get_item(raw, newline + 1) == SPACE
            ):
                return stop, newline + 2
        line = newline + 1
    return end, end


def get_effective_type(media_type: bytes, extension: bytes) -> bytes | None:
    """Return the text type that `media_type` or the file `extension` opens as, or None."""
    return _EFFECTIVE_TYPES.get(media_type) or _TYPES_BY_EXTENSION.get(extension)


def sniff_media_type(prefix: bytes) -> bytes | None:
    """Return the media type that the first bytes of a part, `prefix`, indicate, or None."""
    match = _CONTENT_SIGNATURE.match(prefix)
    return match and (CALENDAR if match[1] else HTML)


def find_meta_charset(html: bytes) -> bytes:
    """Return the charset label that a <meta> tag near the start of `html` declares, or b""."""
    match = _META_CHARSET.search(html, 0, 4096)
    return match[1].lower().replace(b"utf-16", b"utf-8") if match else b""


def join_flowed_lines(text: bytes, budget: Budget) -> bytes:
    """Join the soft-wrapped lines of `text`, which is format=flowed with delsp=yes."""
    if budget.spend_steps(limits.JOINED_LINE_COST * text.count(b"\n")):
        return _FLOWED_BREAK.sub(b"", text)
    return text.replace(b" \r\n", b"").replace(b" \n", b"")


def extract_calendar_text(calendar: bytes) -> bytes:
    """Return the values of the displayed properties in the iCalendar data `calendar`."""
    calendar = b"\n" + calendar.replace(b"\r", b"").replace(b"\n ", b"").replace(b"\n\t", b"")
    fields = islice(_CALENDAR_TEXT.finditer(calendar), limits.MAX_TEXT_BYTES)
    return b"\n".join(field[1] for field in fields).replace(b"\\n", b"\n").replace(b"\\N", b"\n")


def has_attached_message(excerpt: bytes) -> bool:
    """Return whether the annotations of `excerpt` list an attached message."""
    return not _ATTACHED_MESSAGE_ANNOTATIONS.isdisjoint(split_sections(excerpt).annotations.split(b"\n"))


def extract_attached_messages(raw: bytes) -> list[bytes]:
    """Return the messages attached to `raw`, without descending into them. A bounce yields none."""
    raw, splitter, budget = rejoin_long_lines(raw), MultipartSplitter(), Budget()

    def iter_messages(part: Part, depth: int) -> Iterator[bytes]:
        is_container = part.media_type.startswith(b"multipart/") and part.media_type != b"multipart/report"
        if part.media_type in MESSAGE_TYPES or get_filename(part, budget).lower().endswith(b".eml"):
            yield decode_transfer_encoding(raw, part.start, part.end, part.encoding)
        elif is_container and depth < limits.MAX_DEPTH:
            for start, end in splitter.split_multipart(raw, part, budget)[0]:
                yield from iter_messages(splitter.parse_part(raw, start, end, part, budget), depth + 1)

    return list(iter_messages(splitter.parse_part(raw, 0, len(raw), None, budget), 0))
