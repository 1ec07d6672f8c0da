"""DKIM canonicalization of the header and the body (RFC 6376, sections 3.4 and 3.7).

The body hash takes linear time and constant memory. dkimpy's implementation copies the body several times and
is quadratic in the length of a run of spaces.

Bounds: `header_scanner.index_fields` computed the header spans from the same `raw`, and header output stops
when `text` is full. Body indices are checked against len(raw), and body output is never longer than its
input.
"""

from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.libc import find_byte, has_prefix, memcpy
from milter_nb.native.octets import (
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    append_byte,
    append_span,
    get_item,
    set_item,
    skip_whitespace,
    to_lower,
)

Spans = NDArray[np.int64]


@kernel
def write_signed_text(
    raw: bytes,
    spans: Spans,
    signature_index: int,
    names: bytes,
    relaxed: bool,
    is_used: bytearray,
    text: bytearray,
) -> int:
    """Write the canonical signed header text into `text`, and return its size.

    The text has the fields in `names`, a lowercase h= list, and then the DKIM-Signature field at
    `signature_index` without its b= value. `is_used` must contain one zero byte per row of `spans`.
    """
    set_item(is_used, signature_index, 1)
    size = start = 0
    while start < len(names):
        end = find_byte(names, ord(":"), start, len(names))
        for field in range(len(spans) - 1, -1, -1):  # Repeated names match from the bottom up.
            if not get_item(is_used, field) and _has_name(
                raw, spans[field, 0], spans[field, 1], names, start, end
            ):
                set_item(is_used, field, 1)
                size = _write_field(raw, spans, field, spans[field, 3], relaxed, text, size)
                size = append_byte(text, append_byte(text, size, RETURN), NEWLINE)
                break
        start = end + 1
    stop = spans[signature_index, 3]
    value = _find_b_value(raw, spans[signature_index, 2], stop)
    size = _write_field(raw, spans, signature_index, value, relaxed, text, size)
    return _write_value(raw, find_byte(raw, ord(";"), value, stop), stop, relaxed, text, size)


@helper
def _has_name(raw: bytes, name: int, name_end: int, names: bytes, start: int, end: int) -> bool:
    if name_end - name != end - start:
        return False
    while start < end and to_lower(get_item(raw, name)) == get_item(names, start):
        name, start = name + 1, start + 1
    return start == end


@helper
def _find_b_value(raw: bytes, start: int, end: int) -> int:
    while start < end:
        tag = skip_whitespace(raw, start, end)
        if has_prefix(raw, tag, end, "b"):
            equals = skip_whitespace(raw, tag + 1, end)
            if has_prefix(raw, equals, end, "="):
                return equals + 1
        start = find_byte(raw, ord(";"), tag, end) + 1
    return end


@helper
def _write_field(
    raw: bytes, spans: Spans, field: int, end: int, relaxed: bool, text: bytearray, size: int
) -> int:
    name, name_end, value = spans[field, 0], spans[field, 1], spans[field, 2]
    if not relaxed:
        return _write_value(raw, name, end, relaxed, text, size)
    for index in range(name, name_end):
        size = append_byte(text, size, to_lower(get_item(raw, index)))
    while value < end and _is_whitespace(get_item(raw, value)):
        value += 1
    return _write_value(raw, value, end, relaxed, text, append_byte(text, size, ord(":")))


@helper
def _write_value(raw: bytes, start: int, end: int, relaxed: bool, text: bytearray, size: int) -> int:
    if relaxed:
        has_pending_space = False
        for index in range(start, end):
            byte = get_item(raw, index)
            if not _is_whitespace(byte):
                size = append_byte(text, append_byte(text, size, SPACE) if has_pending_space else size, byte)
            has_pending_space = _is_whitespace(byte)
        return size
    while start < end:
        newline = find_byte(raw, NEWLINE, start, end)
        size = append_span(raw, start, newline, text, size)
        if newline < end:  # Postfix gives a milter folded fields without their CR.
            size = size if get_item(raw, newline - 1) == RETURN else append_byte(text, size, RETURN)
            size = append_byte(text, size, NEWLINE)
        start = newline + 1
    return size


@helper
def _is_whitespace(byte: int) -> bool:
    return is_blank(byte) | (byte == RETURN) | (byte == NEWLINE)


CHUNK_BYTES = 32 << 10
_BLOCK_BYTES = 64
_chunk = bytearray(CHUNK_BYTES)  # Shared buffer: this module is not thread-safe.
_chunk_view = memoryview(_chunk)


def compute_body_hash(raw: bytes, start: int, relaxed: bool) -> bytes:
    """Return the SHA-256 of the canonical form of raw[start:]."""
    end = _find_body_end(raw, start, relaxed)
    if relaxed:
        hasher = sha256()
        for offset in range(start, end, CHUNK_BYTES):
            hasher.update(
                _chunk_view[: _write_relaxed_chunk(raw, offset, min(offset + CHUNK_BYTES, end), _chunk)]
            )
    else:
        hasher = sha256(memoryview(raw)[start:end])
    if start < end or not relaxed:
        hasher.update(b"\r\n")
    return hasher.digest()


@inlined
def is_blank(byte: int) -> bool:
    return (byte == SPACE) | (byte == TAB)


@kernel
def _find_body_end(raw: bytes, start: int, relaxed: bool) -> int:
    """Return the end offset of the body raw[start:], excluding trailing empty lines."""
    end = len(raw)
    while end - 2 >= start and has_prefix(raw, end - 2, end, "\r\n"):
        end -= 2
        while relaxed and end > start and is_blank(get_item(raw, end - 1)):
            end -= 1
    return end


@kernel
def _write_relaxed_chunk(raw: bytes, start: int, end: int, output: bytearray) -> int:
    """Write the relaxed form of raw[start:end] into `output`, and return its size.

    Each run of blanks becomes one space, or is deleted if it ends a line.
    """
    size = 0
    while start + _BLOCK_BYTES + 2 <= end:
        needs_change = False  # Most blocks need no change, and this check is vectorized.
        for offset in range(_BLOCK_BYTES):
            byte, next_byte = get_item(raw, start + offset), get_item(raw, start + offset + 1)
            needs_change |= (byte == TAB) | ((byte == SPACE) & (next_byte <= SPACE))
        if needs_change:
            for index in range(start, start + _BLOCK_BYTES):
                size = _write_relaxed_byte(
                    get_item(raw, index), get_item(raw, index + 1), get_item(raw, index + 2), output, size
                )
        else:
            memcpy(output, size, raw, start, _BLOCK_BYTES)
            size += _BLOCK_BYTES
        start += _BLOCK_BYTES
    for index in range(start, end):
        next_byte = get_item(raw, index + 1) if index + 1 < len(raw) else 0
        size = _write_relaxed_byte(
            get_item(raw, index),
            next_byte,
            get_item(raw, index + 2) if index + 2 < len(raw) else 0,
            output,
            size,
        )
    return size


@inlined
def _write_relaxed_byte(byte: int, second: int, third: int, output: bytearray, size: int) -> int:
    """Append `byte` unless it is a redundant blank, given the next two bytes. Return the new size."""
    set_item(output, size, SPACE if byte == TAB else byte)
    return size + 1 - (is_blank(byte) & (is_blank(second) | ((second == RETURN) & (third == NEWLINE))))
