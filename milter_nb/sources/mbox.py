"""Splits an mbox into messages, in bounded memory.

Not every mbox writer quotes body lines that start with "From ", so such a line is a separator only if its
syntax and context match a real From_ line. The file's first line shows whether its writer omits the date or
the headers.
"""

import re
from collections.abc import Iterator

from milter_nb.sources.decoding import CorruptFileError
from milter_nb.sources.folder import MAX_READ_BYTES

MAX_SKIPPED_BYTES = 2**30  # Limits the search for a message's end, against decompression bombs.

_FROM_LINE = re.compile(
    rb"From (?![ \t]*:)"
    rb"(?:(?P<date>(?:.{0,300} )?(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? [ \w]{5,14} \d\d?:\d\d[-+:\w ()]{0,40})"
    rb"|\S{0,300} ?)\r?\n"
    rb"(?=(?P<header>[!-9;-~]{1,100}:|>From )|(?P<blank>\r?\n)|)"
)
_SEPARATOR_CANDIDATE = re.compile(rb"\nFrom ")
_LOOKAHEAD_BYTES = 512  # Longer than any match of _FROM_LINE.
_LOOKBEHIND_BYTES = 2
_QUOTED_FROM = re.compile(rb"\n>(?=>*From )")
_HEADER_END = re.compile(rb"\n\r?\n")
_DELETED_FLAG = re.compile(
    rb"\nX-(?:Status: *[A-Z]*D|Mozilla-Status: *\w{3}[89a-fA-F]|Mozilla-Status2: *\w\w[2367abefABEF])"
)
_FOLDER_DATA_SUBJECT = b"Subject: DON'T DELETE THIS MESSAGE -- FOLDER INTERNAL DATA"


def match_first_from_line(head: bytes) -> re.Match[bytes] | None:
    """Return the From_ line at the start of `head`, or None. Prose that starts with "From" does not match."""
    line = _FROM_LINE.match(head)
    return line if line and (line["date"] or line["header"]) else None


def split_messages(
    first_from_line: re.Match[bytes], remaining_chunks: Iterator[bytes]
) -> Iterator[tuple[bytes, bool]]:
    """Yield (message, is_last) for each message, unquoted and truncated to MAX_READ_BYTES.

    `first_from_line` is the match in the first chunk, and `remaining_chunks` yields the rest of the file.
    """
    # window[start:] is the part of the current message that is not yet in saved_chunks.
    window, start = first_from_line.string, first_from_line.end()
    saved_chunks: list[bytes] = []
    message_bytes = 0
    while True:
        chunk = next(remaining_chunks, None)
        if chunk is None and not saved_chunks and window.find(b"From ", start) < 0:
            yield _strip_trailing_blank_line(window[start:]), True  # Fast path for a file with one message.
            return
        window += chunk or b""
        scan_end = len(window) if chunk is None else len(window) - _LOOKAHEAD_BYTES
        for candidate in _SEPARATOR_CANDIDATE.finditer(window, start, max(scan_end + len(b"From "), 0)):
            line = _FROM_LINE.match(window, candidate.start() + 1)
            if line and _is_separator(line, first_from_line):
                yield _assemble_message([*saved_chunks, window[start : line.start()]]), False
                saved_chunks, message_bytes, start = [], 0, line.end()
        if chunk is None:
            yield _assemble_message([*saved_chunks, window[start:]]), True
            return
        if scan_end > start:
            if message_bytes < MAX_READ_BYTES * 8 // 6:  # Unquoting removes at most one byte in seven.
                saved_chunks.append(window[start:scan_end])
            message_bytes += scan_end - start
            start = scan_end
        if message_bytes > MAX_SKIPPED_BYTES:
            yield _assemble_message(saved_chunks), False
            raise CorruptFileError("one message in it is over 1 GiB, so the rest was not read")
        dropped_bytes = max(start - _LOOKBEHIND_BYTES, 0)
        window, start = window[dropped_bytes:], start - dropped_bytes


def is_deleted(message: bytes) -> bool:
    """Return whether the X-Status or X-Mozilla-Status fields of `message` flag it as deleted."""
    return bool(_DELETED_FLAG.search(_get_header_block(message)))


def is_folder_data(message: bytes) -> bool:
    """Return whether `message` is the pseudo-message in which UW IMAP and Dovecot store folder metadata."""
    return message.find(_FOLDER_DATA_SUBJECT, 0, 512) >= 0 and _FOLDER_DATA_SUBJECT in _get_header_block(
        message
    )


def _get_header_block(message: bytes) -> bytes:
    end = _HEADER_END.search(message)
    return b"\n" + message[: end.start() if end else None]


def _is_separator(line: re.Match[bytes], first_from_line: re.Match[bytes]) -> bool:
    """Return whether `line` separates two messages, in a file that starts with `first_from_line`."""
    if line["date"] and line["header"]:
        return True
    if not line.string.endswith((b"\n\n", b"\n\r\n"), 0, line.start()):
        return False
    if line["date"]:
        return bool(line["blank"] or not first_from_line["header"])
    return bool(line["header"] and not first_from_line["date"])


def _assemble_message(chunks: list[bytes]) -> bytes:
    raw = _strip_trailing_blank_line(b"".join(chunks))
    if raw.find(b">From ") >= 0:
        raw = _QUOTED_FROM.sub(b"\n", raw)
    return raw[:MAX_READ_BYTES]


def _strip_trailing_blank_line(raw: bytes) -> bytes:
    """Remove the blank line that the mbox format adds at the end of `raw`."""
    return raw[:-1] if raw.endswith(b"\n\n") else raw[:-2] if raw.endswith(b"\n\r\n") else raw
