"""UTF-8 and Python's Unicode database, in a form that kernels can use."""

import unicodedata
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from milter_nb.native.jit import constant, inlined
from milter_nb.native.octets import get_item, set_item

REPLACEMENT = 0xFFFD
# Bits of a character's class.
WORD, UNSPACED, UPPER, LOWER, PUNCTUATION, NEEDS_NORMALIZATION, NEEDS_CASEFOLD, COMBINING = (
    1 << bit for bit in range(8)
)
_TABLE_SIZE = 0x20000  # Higher code points are only rare ideographs, tags and private use.
UNSPACED_SCRIPTS = ("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_INVISIBLE_LETTERS = "\u034f\u115f\u1160\u17b4\u17b5\u3164\uffa0"


def _normalize_character(char: str) -> str:
    """Return the NFKC form of `char`, an empty string if it is invisible, or a space if it is blank."""
    if char.isspace() or char == "\u2800":
        return " "
    category = unicodedata.category(char)
    if (
        category in ("Cc", "Cf")
        or char in _INVISIBLE_LETTERS
        or "VARIATION SEL" in unicodedata.name(char, "")
    ):
        return ""
    return unicodedata.normalize("NFKC", char)


def _compute_character_class(char: str) -> int:
    major_category = unicodedata.category(char)[0]
    is_word = major_category in "LMN"
    return (
        WORD * is_word
        | UNSPACED * (is_word and unicodedata.name(char, "").startswith(UNSPACED_SCRIPTS))
        | UPPER * char.isupper()
        | LOWER * char.islower()
        | PUNCTUATION * (major_category in "PS")
        | NEEDS_NORMALIZATION * (_normalize_character(char) != char)
        | NEEDS_CASEFOLD * (char.casefold() != char)
        | COMBINING * bool(unicodedata.combining(char))
    )


def _build_conversion_table(convert: Callable[[str], str]) -> NDArray[np.int32]:
    """Tabulate `convert`: table[code] is the offset of the zero-terminated code points of its result."""
    table = [0] * _TABLE_SIZE
    for code in range(_TABLE_SIZE):
        if (converted := convert(chr(code))) != chr(code):
            table[code] = len(table)
            table += [*map(ord, converted), 0]
    return np.array(table, np.int32)


@constant
def get_class_table() -> NDArray[np.uint8]:
    return np.array([_compute_character_class(chr(code)) for code in range(_TABLE_SIZE)], np.uint8)


@constant
def get_normalization_table() -> NDArray[np.int32]:
    """Return the conversion table for characters of class NEEDS_NORMALIZATION."""
    return _build_conversion_table(_normalize_character)


@constant
def get_casefold_table() -> NDArray[np.int32]:
    """Return the conversion table for characters of class NEEDS_CASEFOLD."""
    return _build_conversion_table(str.casefold)


@inlined
def get_character_class(code: int) -> int:
    if code < _TABLE_SIZE:
        return get_item(get_class_table(), code)
    return WORD | UNSPACED if code < 0x40000 else 0


@inlined
def decode_utf8(text: bytes | bytearray, start: int, end: int) -> tuple[int, int]:
    """Return the code point at `start` and the index after it. ASCII or invalid UTF-8 gives REPLACEMENT."""
    lead_byte = get_item(text, start)
    length = 2 if lead_byte < 0xE0 else 3 if lead_byte < 0xF0 else 4
    if lead_byte < 0xC2 or lead_byte > 0xF4 or start + length > end:
        return REPLACEMENT, start + 1
    code = lead_byte & (0x7F >> length)
    for index in range(start + 1, start + length):
        if get_item(text, index) & 0xC0 != 0x80:
            return REPLACEMENT, index
        code = code << 6 | get_item(text, index) & 0x3F
    return code, start + length


@inlined
def encode_utf8(code: int, target: bytearray, size: int) -> int:
    """Append `code` as UTF-8 to target[:size], which must have four free bytes. Return the new size."""
    if code < 0x80:
        set_item(target, size, code)
        return size + 1
    length = 2 if code < 0x800 else 3 if code < 0x10000 else 4
    for index in range(length - 1, 0, -1):
        set_item(target, size + index, 0x80 | code & 0x3F)
        code >>= 6
    set_item(target, size, (0xF00 >> length) & 0xFF | code)
    return size + length
