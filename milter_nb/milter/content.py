"""Rebuilds a message from its header and body packets, a whole buffer at a time."""

import numpy as np
from numpy.typing import NDArray

from milter_nb.milter.codec import BODY, END_OF_HEADERS, HEADER, MACROS
from milter_nb.native.jit import helper, kernel
from milter_nb.native.keywords import UNKNOWN, KeywordTable, look_up_keyword
from milter_nb.native.libc import find_byte
from milter_nb.native.octets import NEWLINE, RETURN, SPACE, append_byte, append_span, get_item

# Indices into the `counts` of `gather_content`. One count per watched header name starts at WATCHED.
HEADERS, HEADER_ENDS, CHUNKS, WATCHED = range(4)
MAX_EXPANSION_BYTES = 8  # Upper bound on the bytes that a packet's output adds to the packet's length.


@kernel
def gather_content(
    data: bytes,
    position: int,
    adds_space: bool,
    in_body: bool,
    watched: KeywordTable,
    counts: NDArray[np.int64],
    text: bytearray,
) -> tuple[int, int, int, bool, bool]:
    """Decode the complete header and body packets at `position` into `text`, and count them in `counts`.

    Returns the end position, the size of the text, the header count, whether the body has begun, and whether
    a header in `watched` occurred. Stops at any other command, and at a packet that is truncated, malformed
    or too large for `text`. With `adds_space`, a space is inserted after each header's colon.

    Bounds: each packet's length is checked against len(data) before its payload is read.
    """
    size, has_watched_header = 0, False
    for index in range(len(counts)):
        counts[index] = 0
    while position + 5 <= len(data):
        length = get_item(data, position) << 24 | get_item(data, position + 1) << 16
        length |= get_item(data, position + 2) << 8 | get_item(data, position + 3)
        command, start, end = get_item(data, position + 4), position + 5, position + 4 + length
        if length == 0 or end > len(data) or size + length + MAX_EXPANSION_BYTES > len(text):
            break
        if command == MACROS and start < end and get_item(data, start) in (HEADER, END_OF_HEADERS, BODY):
            pass
        elif command == HEADER:
            name_end = find_byte(data, 0, start, end)
            if name_end == end:
                break
            name = look_up_keyword(watched, data, start, name_end, True)
            if name != UNKNOWN:
                counts[WATCHED + name] += 1
                has_watched_header = True
            size = append_byte(text, append_span(data, start, name_end, text, size), ord(":"))
            size = append_byte(text, size, SPACE) if adds_space else size
            size = _append_crlf(
                text, append_span(data, name_end + 1, find_byte(data, 0, name_end + 1, end), text, size)
            )
            counts[HEADERS] += 1
        elif command in (END_OF_HEADERS, BODY):
            if not in_body:
                size, in_body = _append_crlf(text, size), True
            size = append_span(data, start, end, text, size)
            counts[CHUNKS if command == BODY else HEADER_ENDS] += 1
        else:
            break
        position = end
    return position, size, counts[HEADERS], in_body, has_watched_header


@helper
def _append_crlf(text: bytearray, size: int) -> int:
    return append_byte(text, append_byte(text, size, RETURN), NEWLINE)
