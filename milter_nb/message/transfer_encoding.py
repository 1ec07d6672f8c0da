"""Decodes base64 and quoted-printable as leniently as a mail client does.

binascii stops at padding inside base64 and keeps whitespace after a soft line break, and a workaround would
allocate a Python object per occurrence. Bounds: the output is never longer than the input.
"""

import numpy as np
from numpy.typing import NDArray

from milter_nb.native.jit import constant, helper, kernel
from milter_nb.native.libc import find_byte
from milter_nb.native.octets import (
    NEWLINE,
    RETURN,
    SPACE,
    TAB,
    append_span,
    get_item,
    parse_hex_digit,
    set_item,
)

_ALPHABET = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_WHITESPACE, _PADDING, _INVALID = 64, 65, 66


def decode_transfer_encoding(raw: bytes, start: int, end: int, encoding: bytes) -> bytes:
    """Decode raw[start:end] according to `encoding`, a lowercase Content-Transfer-Encoding value."""
    if len(encoding) < len(b"base64"):  # The common case: none, 7bit or 8bit.
        return raw[start:end]
    if encoding.startswith(b"quoted-printable"):
        return _decode_span(raw, start, end, False)[0]
    if not encoding.startswith(b"base64"):
        return raw[start:end]
    data, first_invalid = _decode_span(raw, start, end, True)
    if first_invalid == end:
        return data
    # A mailing list added a footer, the text was never encoded, or invalid bytes were inserted to evade
    # filters.
    line_start = raw.rfind(b"\n", start, first_invalid) + 1 or start
    remainder = raw[line_start:end]
    if remainder.startswith((b"--", b"__")) or 10 * len(
        remainder.translate(None, _ALPHABET + b"=\t\r\n")
    ) > len(remainder):
        return _decode_span(raw, start, line_start, True)[0] + b"\n" + remainder
    return data


def decode_base64(data: bytes) -> bytes:
    return _decode_span(data, 0, len(data), True)[0]


def _decode_span(raw: bytes, start: int, end: int, is_base64: bool) -> tuple[bytes, int]:
    result = bytearray(max(end - start, 0))
    size, first_invalid = _decode_to_buffer(raw, start, end, is_base64, result)
    del result[size:]
    return bytes(result), first_invalid


@kernel
def _decode_to_buffer(
    raw: bytes, start: int, end: int, is_base64: bool, result: bytearray
) -> tuple[int, int]:
    """Decode into `result`. Return its size, and the index of the first invalid base64 byte or `end`."""
    if is_base64:
        return _decode_base64(raw, start, end, result)
    return _decode_quoted_printable(raw, start, end, result), end


@constant
def _build_sextet_table() -> NDArray[np.uint8]:
    table = np.full(256, _INVALID, np.uint8)
    table[list(_ALPHABET)], table[list(b" \t\r\n")], table[ord("=")] = range(64), _WHITESPACE, _PADDING
    return table


@helper
def _decode_base64(raw: bytes, start: int, end: int, result: bytearray) -> tuple[int, int]:
    """Decode each padded run separately, since some programs pad every line."""
    size = bits = bit_count = 0
    first_invalid = end
    while start < end:
        while bit_count == 0 and start + 4 <= end:
            a, b = (
                get_item(_build_sextet_table(), get_item(raw, start)),
                get_item(_build_sextet_table(), get_item(raw, start + 1)),
            )
            c, d = (
                get_item(_build_sextet_table(), get_item(raw, start + 2)),
                get_item(_build_sextet_table(), get_item(raw, start + 3)),
            )
            if a | b | c | d >= _WHITESPACE:
                break
            set_item(result, size, a << 2 | b >> 4)
            set_item(result, size + 1, (b << 4 | c >> 2) & 0xFF)
            set_item(result, size + 2, (c << 6 | d) & 0xFF)
            start, size = start + 4, size + 3
        if start == end:
            break
        sextet = get_item(_build_sextet_table(), get_item(raw, start))
        if sextet < _WHITESPACE:
            bits, bit_count = (bits << 6 | sextet) & 0xFFFF, bit_count + 6
            if bit_count >= 8:
                bit_count -= 8
                set_item(result, size, bits >> bit_count & 0xFF)
                size += 1
        elif sextet == _PADDING:
            bit_count = 0
        elif sextet == _INVALID:
            first_invalid = min(first_invalid, start)
        start += 1
    return size, first_invalid


@helper
def _decode_quoted_printable(raw: bytes, start: int, end: int, result: bytearray) -> int:
    size = 0
    while start < end:
        equals_index = find_byte(raw, ord("="), start, end)
        size, start = append_span(raw, start, equals_index, result, size), equals_index + 1
        if start >= end:
            break
        high, low = (
            parse_hex_digit(get_item(raw, start)),
            parse_hex_digit(get_item(raw, start + 1)) if start + 1 < end else 16,
        )
        if high < 16 and low < 16:
            set_item(result, size, high << 4 | low)
            size, start = size + 1, start + 2
            continue
        stop = start
        while stop < end and get_item(raw, stop) in (SPACE, TAB, RETURN):
            stop += 1
        if stop < end and get_item(raw, stop) == NEWLINE:
            start = stop + 1
        else:
            set_item(result, size, ord("="))
            size, start = size + 1, start + (get_item(raw, start) == ord("="))
    return size
