"""Copies CSS into the token buffer in normalized form, and reads names, words and numbers from it.

Bounds: the content of the buffer is truncated at MAX_TOKEN_BYTES, and is always zero-terminated.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from milter_nb.message.html.parser_state import TOKEN_BUFFER_BYTES, ParserState
from milter_nb.message.html.tokenizer import read_entity
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import KeywordTable, build_keyword_table, look_up_keyword
from milter_nb.native.libc import find_byte, find_text, has_prefix
from milter_nb.native.octets import (
    NEWLINE,
    SPACE,
    get_item,
    is_digit,
    is_letter,
    parse_hex_digit,
    set_item,
    skip_whitespace,
)

TokenBuffer = Any
MAX_TOKEN_BYTES = TOKEN_BUFFER_BYTES - 2
# Units. Lengths are converted to PIXELS, or to EM if they are relative to the font size.
NOT_A_NUMBER, UNITLESS, PIXELS, EM, PERCENT = range(5)
_ESCAPED = 0x80  # Set on escaped or quoted punctuation, so that it counts as part of a name.


@constant
def _get_special_byte_table() -> NDArray[np.uint8]:
    return np.array([byte <= SPACE or byte in b"&\\\"'/()[]{};" for byte in range(256)], np.uint8)


@constant
def _get_unit_table() -> KeywordTable:
    """Map units to hundredths of a pixel in a 1000 by 1000 viewport, or if negative, of an em."""
    pixels = {
        "px": 1,
        "pt": 4 / 3,
        "pc": 16,
        "in": 96,
        "cm": 37.8,
        "mm": 3.78,
        "q": 0.95,
        "rem": 16,
        "rlh": 19,
    }
    pixels |= {
        size + axis: 10
        for size in ("v", "sv", "lv", "dv", "cq")
        for axis in ["w", "h", "i", "b", "min", "max"]
    }
    ems = {"em": 1, "ex": 0.5, "ch": 0.5, "cap": 0.7, "ic": 1, "lh": 1.2}
    return build_keyword_table(
        {unit: round(100 * size) for unit, size in pixels.items()}
        | {unit: -round(100 * em) for unit, em in ems.items()}
    )


@inlined
def is_name_byte(byte: int) -> bool:
    return is_letter(byte) | is_digit(byte) | (byte == ord("-")) | (byte == ord("_")) | (byte >= _ESCAPED)


@helper
def fill_token_buffer(
    html: bytes, start: int, end: int, state: ParserState, is_attribute: bool
) -> tuple[int, int, int]:
    """Copy CSS from html[start:end] to `state.token_buffer`, without comments, escapes or extra whitespace.

    Stop at a `;`, or unless `is_attribute`, at a brace. Return the size of the copy, the index after
    the terminator, and the terminator or 0.
    """
    buffer = state.token_buffer
    size = quote = nesting = stop = 0
    start = skip_whitespace(html, start, end)
    while start < end:
        byte = get_item(html, start)
        start += 1
        if get_item(_get_special_byte_table(), byte):
            if byte == ord("&") and is_attribute:
                code, start = read_entity(html, start - 1, end)
                byte = min(code, 0xFF)
            if byte == ord("\\"):
                byte, start = _read_escape(html, start, end)
            elif quote:
                quote = 0 if byte in (quote, NEWLINE) else quote
                byte = byte | _ESCAPED if quote else ord('"')
            elif byte <= SPACE:
                if size == 0 or get_item(buffer, size - 1) == SPACE:
                    continue
                byte = SPACE
            elif byte == ord('"') or byte == ord("'"):
                quote, byte = byte, ord('"')
            elif byte == ord("/") and has_prefix(html, start, end, "*"):
                start = min(find_text(html, "*/", start + 1, end) + 2, end)
                if not (
                    size
                    and start < end
                    and is_name_byte(get_item(buffer, size - 1)) & is_name_byte(get_item(html, start))
                ):
                    continue
                byte = SPACE
            elif nesting == 0 and (byte == ord(";") or (not is_attribute and byte in (123, 125))):  # { }
                stop = byte
                break
            elif byte in (40, 91, 123):  # ( [ {
                nesting += 1
                if byte == ord("(") and size >= 3 and has_prefix(buffer, size - 3, size, "url"):
                    start = _skip_unquoted_url(html, start, end)
            elif byte in (41, 93, 125):  # ) ] }
                nesting = max(nesting - 1, 0)
        set_item(buffer, size, byte)
        size = min(size + 1, MAX_TOKEN_BYTES)
    size -= size > 0 and get_item(buffer, size - 1) == SPACE
    set_item(buffer, size, 0)
    return size, start, stop


@helper
def _read_escape(html: bytes, start: int, end: int) -> tuple[int, int]:
    code, stop = 0, start
    while stop < min(end, start + 6) and parse_hex_digit(get_item(html, stop)) < 16:
        code, stop = code * 16 + parse_hex_digit(get_item(html, stop)), stop + 1
    if stop < end and (stop == start or get_item(html, stop) <= SPACE):
        code, stop = code if stop > start else get_item(html, stop), stop + 1
    return code if code < _ESCAPED and is_name_byte(code) else code & 0xFF | _ESCAPED, stop


@inlined
def _skip_unquoted_url(html: bytes, start: int, end: int) -> int:
    """Skip the argument of `url(` if it is unquoted, since it cannot contain comments or strings."""
    first = skip_whitespace(html, start, end)
    return (
        start
        if first < end and get_item(html, first) in (34, 38, 39)
        else find_byte(html, ord(")"), first, end)
    )  # " & '


@inlined
def find_name_end(buffer: TokenBuffer, start: int) -> int:
    while is_name_byte(get_item(buffer, start)):
        start += 1
    return start


@inlined
def skip_space(buffer: TokenBuffer, start: int) -> int:
    return start + (get_item(buffer, start) == SPACE)


@helper
def find_word_end(buffer: TokenBuffer, start: int, end: int) -> int:
    """Return the end of one component, such as `3px`, `rgb(0, 0, 0)` or a pseudo-class argument."""
    nesting = 0
    while start < end and (nesting or get_item(buffer, start) not in (32, 44, 47)):  # Space , /
        nesting += (get_item(buffer, start) == ord("(")) - int(
            nesting > 0 and get_item(buffer, start) == ord(")")
        )
        start += 1
        if nesting == 0 and get_item(buffer, start - 1) == ord(")"):
            break
    return start


@inlined
def find_next_word(buffer: TokenBuffer, start: int, end: int) -> int:
    while start < end and get_item(buffer, start) in (32, 44, 47):  # Space , /
        start += 1
    return start


@helper
def read_number(buffer: TokenBuffer, start: int) -> tuple[float, int, int]:
    """Return the amount at `start`, its unit, and the index after its unit."""
    sign = -1.0 if get_item(buffer, start) == ord("-") else 1.0
    first = index = start + (get_item(buffer, start) in (43, 45))  # + -
    amount, digit_weight = 0.0, 0.0
    while is_digit(get_item(buffer, index)) or (not digit_weight and get_item(buffer, index) == ord(".")):
        if get_item(buffer, index) == ord("."):
            digit_weight = 1.0
        elif digit_weight:
            digit_weight = max(digit_weight / 10, 1e-30)
            amount += digit_weight * (get_item(buffer, index) - 48)
        else:
            amount = min(amount * 10 + get_item(buffer, index) - 48, 1e30)
        index += 1
    if index == first or not is_digit(get_item(buffer, index - 1)):
        return 0.0, NOT_A_NUMBER, start
    if get_item(buffer, index) | 32 == ord("e"):
        digits = stop = index + 1 + (get_item(buffer, index + 1) in (43, 45))
        exponent = 0
        while is_digit(get_item(buffer, stop)):
            exponent, stop = min(exponent * 10 + get_item(buffer, stop) - 48, 30), stop + 1
        if stop > digits:
            amount, index = (
                amount * 10.0 ** (-exponent if get_item(buffer, digits - 1) == ord("-") else exponent),
                stop,
            )
    amount, stop = sign * min(amount, 1e5), find_name_end(buffer, index)
    if stop == index:
        return (
            (amount / 100, PERCENT, index + 1)
            if get_item(buffer, index) == ord("%")
            else (amount, UNITLESS, index)
        )
    unit = look_up_keyword(_get_unit_table(), buffer, index, stop, True)
    return amount * abs(unit) / 100, PIXELS if unit > 0 else EM if unit < -1 else NOT_A_NUMBER, stop


@inlined
def convert_to_pixels(amount: float, unit: int) -> float:
    """Convert `amount` in `unit` to approximate pixels, assuming a typical font and viewport."""
    return amount * (16 if unit == EM else 600 if unit == PERCENT else 1)
