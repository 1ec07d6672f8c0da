"""Reverses text obfuscation: homoglyphs, non-Latin combining marks on Latin letters, and bidi overrides.

A word changes only if it mixes scripts, or if nothing else in the text uses its script, so Russian, Greek and
Arabic text is unchanged. Bounds: the write functions stop when the output buffer is full.
"""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray
lazy from confusable_homoglyphs.confusables import confusables_data

from milter_nb.message.normalization import (
    POP_DIRECTIONAL_FORMATTING,
    RIGHT_TO_LEFT_OVERRIDE,
    is_full,
    write_separator,
)
from milter_nb.native import unicode
from milter_nb.native.jit import constant, helper, inlined, kernel
from milter_nb.native.libc import has_prefix
from milter_nb.native.octets import NEWLINE, SPACE, append_span, get_item, is_letter

HOMOGLYPHS, NON_LATIN_MARKS, REVERSED_TEXT = 1, 2, 4
NEEDS_NFC = 8  # Not an obfuscation: the text may change under NFC.

# Character kinds. _STYLED is a typographic variant of a Latin letter. An exact homoglyph is indistinguishable
# from a Latin letter, and a near homoglyph resembles one only within Latin text.
_NO_LETTER, _LATIN, _STYLED, _EXACT_HOMOGLYPH, _NEAR_HOMOGLYPH, _NON_LATIN, _ACCENT, _MARK = range(8)
_KIND_MASK, _LETTER_SHIFT = 7, 8
_CYRILLIC, _RIGHT_TO_LEFT = 8, 16
_TABLE_SIZE = 0x20000
_STYLES = (
    "LATIN LETTER SMALL CAPITAL",
    "NEGATIVE CIRCLED LATIN CAPITAL LETTER",
    "NEGATIVE SQUARED LATIN CAPITAL LETTER",
)
_JAMO_BLOCK, _SURROGATE_BLOCK = 0x1100 >> 8, 0xD800 >> 11
_ASCII_BLOCK_BYTES = 8
_MIN_WORD_LENGTH = 3  # Shorter words, such as the unit kΩ, mix scripts legitimately.


def _get_unstyled_letter(char: str) -> str:
    """Return the ASCII letter of which `char` is a small-capital or enclosed form, or ""."""
    style, _, letter = unicodedata.name(char, "").rpartition(" ")
    return letter.lower() if len(letter) == 1 and style in _STYLES else ""


def _find_ascii_homoglyph(char: str) -> tuple[str, bool]:
    """Return the ASCII letter that `char` resembles (or ""), and whether it is an exact homoglyph."""

    def list_confusables(char: str) -> list[str]:
        return [other["c"].strip("\u200e")[0] for other in confusables_data.get(char, ())]

    for other in list_confusables(char):
        if other.isascii() and other.isalpha():
            return "I" if other == "l" and char.isupper() else other, True
    for other in list_confusables(char):
        # Unicode maps к and ε to rare Latin letters, whose names identify the ASCII letter.
        name = unicodedata.name(other, "").removeprefix("LATIN SMALL LETTER ")
        name = {"KRA": "K", "TURNED W": "M", "C WITH BAR": "E"}.get(name, name)
        if letter := _get_unstyled_letter(other) or (name.lower() if len(name) == 1 else ""):
            return letter, False
    return "", False


def _build_table_entry(char: str, accents: set[str]) -> int:
    """Return the character table entry of `char`. `accents` are the marks that Latin letters use."""
    category, name = unicodedata.category(char), unicodedata.name(char, "")
    if letter := _get_unstyled_letter(char):
        return _STYLED | ord(letter) << _LETTER_SHIFT
    if category[0] == "M":
        return _ACCENT if char in accents else _MARK
    if category[0] != "L" or category == "Lm" or name.startswith((*unicode.UNSPACED_SCRIPTS, "HANGUL")):
        return _NO_LETTER
    letter, is_exact = ("", False) if char.isascii() else _find_ascii_homoglyph(char)
    if name.startswith("LATIN"):
        # Letters with a capital below U+0250 belong to alphabets in use, like the Turkish ı.
        hook_match = re.match(r"LATIN SMALL LETTER (\w) WITH (FISHHOOK|TAIL|HOOK|LONG LEG)", name)
        letter = letter if is_exact else hook_match[1].lower() if hook_match else ""
        is_phonetic = letter and min(char, char.upper()[0]) >= "\u0250"
        return _STYLED | ord(letter) << _LETTER_SHIFT if is_phonetic else _LATIN
    if unicodedata.bidirectional(char) in ("R", "AL"):
        return _NON_LATIN | _RIGHT_TO_LEFT  # Arabic and Hebrew prefixes legitimately attach to Latin words.
    is_cyrillic = name.startswith("CYRILLIC")
    is_exact_homoglyph = is_exact and (is_cyrillic or char.isupper() or letter == "o")
    kind = _EXACT_HOMOGLYPH if is_exact_homoglyph else _NEAR_HOMOGLYPH if letter else _NON_LATIN
    return kind | _CYRILLIC * is_cyrillic | ord(letter or "\0") << _LETTER_SHIFT


@constant
def _build_character_table() -> NDArray[np.uint16]:
    """Build a table from code point to kind, script flags and the ASCII letter that it resembles."""
    accents = {
        mark
        for code in range(0x2000)
        if (parts := unicodedata.normalize("NFD", chr(code)))[0].isascii()
        for mark in parts[1:]
    }
    return np.array([_build_table_entry(chr(code), accents) for code in range(_TABLE_SIZE)], np.uint16)


@constant
def _build_cyrillic_table() -> NDArray[np.uint16]:
    """Build a table from ASCII letter to its exact Cyrillic homoglyph, or 0."""
    table = np.zeros(128, np.uint16)
    for code in range(ord("А"), ord("я") + 1):
        letter, is_exact = _find_ascii_homoglyph(chr(code))
        if is_exact and letter not in "rbw":  # г and б resemble these only in some fonts.
            table[ord(letter)] = code
    return table


@inlined
def _read_character(text: bytearray, start: int, end: int) -> tuple[int, int, int]:
    """Return the code point at `start`, its character table entry, and the index after it."""
    code, stop = get_item(text, start), start + 1
    if code < 0x80:
        return code, _LATIN * is_letter(code), stop
    code, stop = unicode.decode_utf8(text, start, end)
    return code, get_item(_build_character_table(), code) if code < _TABLE_SIZE else _NO_LETTER, stop


@kernel
def deobfuscate_text(text: bytearray, size: int, scratch: bytearray) -> tuple[int, int]:
    """Deobfuscate text[:size] in place, using `scratch`, which must be as long as `text`.

    Return the new size and a bit mask of the obfuscations found.
    """
    has_overrides, exact_count, non_latin_count, may_mix_scripts, flags = _scan_text(text, size)
    if has_overrides:
        size, is_reversed = _write_in_display_order(text, size, scratch)
        size, flags = append_span(scratch, 0, size, text, 0), flags | REVERSED_TEXT * is_reversed
    if may_mix_scripts or (exact_count >= _MIN_WORD_LENGTH and not non_latin_count):
        is_mostly_latin = size > 4 * (exact_count + non_latin_count)
        size, word_flags = _write_words(
            text,
            size,
            scratch,
            is_mostly_latin or not non_latin_count,
            is_mostly_latin and not non_latin_count,
        )
        size, flags = append_span(scratch, 0, size, text, 0), flags | word_flags
    return size, flags


@helper
def _scan_text(text: bytearray, end: int) -> tuple[bool, int, int, bool, int]:
    """Scan text[:end] for signs of obfuscation. Most texts need no further pass.

    Return whether it has bidi overrides, the number of exact homoglyphs, the number of other non-Latin
    letters, whether any word may mix scripts, and NEEDS_NFC or 0.
    """
    start = exact_count = non_latin_count = 0
    has_overrides = may_mix_scripts = needs_nfc = False
    while start < end:
        if get_item(text, start) < 0x80:
            start += _ASCII_BLOCK_BYTES if start + _ASCII_BLOCK_BYTES <= end and _is_ascii(text, start) else 1
            continue
        code, entry, stop = _read_character(text, start, end)
        kind = entry & _KIND_MASK
        needs_nfc |= (
            kind >= _ACCENT
            or code >> 8 == _JAMO_BLOCK
            or code >> 11 == _SURROGATE_BLOCK
            or code >= _TABLE_SIZE
        )
        has_overrides |= code in (RIGHT_TO_LEFT_OVERRIDE, POP_DIRECTIONAL_FORMATTING)
        exact_count, non_latin_count = (
            exact_count + (kind == _EXACT_HOMOGLYPH),
            non_latin_count + (kind in (_NEAR_HOMOGLYPH, _NON_LATIN)),
        )
        if kind > _LATIN and kind != _ACCENT:
            may_mix_scripts |= kind == _STYLED or (start > 0 and is_letter(get_item(text, start - 1)))
            may_mix_scripts |= stop < end and is_letter(get_item(text, stop))
        start = stop
    return (
        has_overrides,
        exact_count,
        non_latin_count,
        may_mix_scripts or has_overrides,
        NEEDS_NFC * needs_nfc,
    )


@inlined
def _is_ascii(text: bytearray, start: int) -> bool:
    bits = 0
    for index in range(start, start + _ASCII_BLOCK_BYTES):
        bits |= get_item(text, index)
    return bits < 0x80


@helper
def _write_in_display_order(text: bytearray, end: int, result: bytearray) -> tuple[int, bool]:
    """Write text[:end] to `result` in display order, without bidi controls.

    Return the size written, and whether any text was reversed.
    """
    start = size = 0
    is_reversed = False
    while start < end:
        code, _, stop = _read_character(text, start, end)
        if code == RIGHT_TO_LEFT_OVERRIDE:
            start = stop
            stop, is_backwards = _find_override_end(text, start, end)
            is_reversed |= is_backwards
            last = stop
            while is_backwards and last > start:
                first = last - 1
                while first > start and get_item(text, first) & 0xC0 == 0x80:
                    first -= 1
                size, last = _write_unless_bidi_control(text, first, last, result, size), first
            while not is_backwards and start < stop:
                last = _read_character(text, start, stop)[2]
                size, start = _write_unless_bidi_control(text, start, last, result, size), last
        else:
            size = _write_unless_bidi_control(text, start, stop, result, size)
        start = stop
    return size, is_reversed


@helper
def _find_override_end(text: bytearray, start: int, end: int) -> tuple[int, bool]:
    """Return the end of the override at `start`, and whether it reverses the letters.

    An override does not change the order of Arabic or Hebrew text.
    """
    left_to_right_excess = 0
    while start < end:
        code, entry, stop = _read_character(text, start, end)
        if code in (POP_DIRECTIONAL_FORMATTING, NEWLINE):
            break
        left_to_right_excess += -1 if entry & _RIGHT_TO_LEFT else int(entry != _NO_LETTER)
        start = stop
    return start, left_to_right_excess > 0


@helper
def _write_unless_bidi_control(text: bytearray, start: int, end: int, result: bytearray, size: int) -> int:
    code = _read_character(text, start, end)[0]
    if code in (SPACE, NEWLINE):
        return write_separator(result, size, code)
    return (
        size
        if code in (RIGHT_TO_LEFT_OVERRIDE, POP_DIRECTIONAL_FORMATTING)
        else append_span(text, start, end, result, size)
    )


@helper
def _write_words(
    text: bytearray, end: int, result: bytearray, is_mostly_latin: bool, is_all_latin: bool
) -> tuple[int, int]:
    """Write text[:end] to `result`, each word in one script. Return the size and obfuscation flags."""
    start = size = flags = 0
    while start < end and not is_full(result, size):
        stop, script = _detect_word_script(text, start, end, is_mostly_latin, is_all_latin)
        if has_prefix(
            text, start, end, "://"
        ):  # Never rewrite a hostname: a homoglyph host is a different host.
            stop = start + 3
            while stop < end and get_item(text, stop) > SPACE and get_item(text, stop) != ord("/"):
                stop += 1
        if script == _NO_LETTER:
            size, start = append_span(text, start, stop, result, size), stop
        while start < stop and not is_full(result, size):
            code, entry, start = _read_character(text, start, stop)
            if script == _LATIN and entry & _KIND_MASK == _MARK:
                flags |= NON_LATIN_MARKS
                continue
            if script == _LATIN and entry >> _LETTER_SHIFT:
                code, flags = entry >> _LETTER_SHIFT, flags | HOMOGLYPHS
            elif script == _CYRILLIC and code < 0x80:
                code, flags = get_item(_build_cyrillic_table(), code), flags | HOMOGLYPHS
            size = unicode.encode_utf8(code, result, size)
    return size, flags


@helper
def _detect_word_script(
    text: bytearray, start: int, end: int, is_mostly_latin: bool, is_all_latin: bool
) -> tuple[int, int]:
    """Return the end of the word or non-letter at `start`, and its target script or _NO_LETTER."""
    first = start
    latin_count = styled_count = exact_count = near_count = non_latin_count = cyrillic_count = mark_count = 0
    can_be_cyrillic = True
    while start < end:
        code, entry, stop = _read_character(text, start, end)
        kind = entry & _KIND_MASK
        if kind == _NO_LETTER:
            break
        latin_count += kind == _LATIN
        styled_count += kind == _STYLED
        exact_count += kind == _EXACT_HOMOGLYPH
        near_count += kind == _NEAR_HOMOGLYPH
        non_latin_count += kind == _NON_LATIN
        mark_count += kind == _MARK
        cyrillic_count += entry & _CYRILLIC != 0
        can_be_cyrillic &= kind != _LATIN or (code < 0x80 and get_item(_build_cyrillic_table(), code) != 0)
        start = stop
    if start == first:
        return _read_character(text, start, end)[2], _NO_LETTER
    other_count = exact_count + near_count + non_latin_count
    is_long = latin_count + styled_count + other_count >= _MIN_WORD_LENGTH
    if latin_count and cyrillic_count and can_be_cyrillic and (non_latin_count or not is_mostly_latin):
        return start, _CYRILLIC if is_long else _NO_LETTER
    if latin_count + styled_count == 0:
        return start, _LATIN if is_long and is_all_latin else _NO_LETTER
    if other_count:
        is_obfuscated = (is_mostly_latin and latin_count + styled_count > other_count) or not (
            non_latin_count or (near_count and not is_mostly_latin)
        )
        return start, _LATIN if is_obfuscated and (is_long or exact_count) else _NO_LETTER
    return start, _LATIN if mark_count or (styled_count and (is_long or styled_count > 1)) else _NO_LETTER
