"""Normalizes text as it is displayed: collapses whitespace, drops invisible characters and applies NFKC.

Bounds: the write functions stop once `is_full`, which leaves space for the longest NFKC expansion (33 bytes).
"""

from milter_nb.native import unicode
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.octets import NEWLINE, SPACE, TAB, get_item, set_item

BUFFER_PADDING = 64
# Bidi override controls. They are kept for `deobfuscation`, which applies and removes them.
RIGHT_TO_LEFT_OVERRIDE, POP_DIRECTIONAL_FORMATTING, _LEFT_TO_RIGHT_OVERRIDE = 0x202E, 0x202C, 0x202D
_BIDI_CONTROL_BYTES = 3
_MAX_COMBINING_MARKS = 8  # Per base character. Normalizing a longer run takes quadratic time.


@inlined
def is_full(text: bytearray, size: int) -> bool:
    return size + BUFFER_PADDING >= len(text)


@inlined
def write_separator(text: bytearray, size: int, separator: int) -> int:
    """Append `separator`, a space or newline, unless text[:size] ends in one. Return the new size.

    A newline replaces a trailing space.
    """
    if size == 0 or get_item(text, size - 1) == NEWLINE:
        return size
    size -= get_item(text, size - 1) == SPACE
    if size >= len(text):
        return size
    set_item(text, size, separator)
    return size + 1


@helper
def write_character(text: bytearray, size: int, code: int) -> int:
    """Append the normalized form of the code point `code` to text[:size]. Return the new size."""
    if is_full(text, size) or 0xE0000 <= code < 0xE1000:  # Tags and variation selectors.
        return size
    if code == SPACE:
        return write_separator(text, size, SPACE)
    if not unicode.get_character_class(code) & unicode.NEEDS_NORMALIZATION:
        return _write_code_point(text, size, code)
    if code in (RIGHT_TO_LEFT_OVERRIDE, POP_DIRECTIONAL_FORMATTING, _LEFT_TO_RIGHT_OVERRIDE):
        return _write_bidi_control(
            text,
            size,
            RIGHT_TO_LEFT_OVERRIDE if code == RIGHT_TO_LEFT_OVERRIDE else POP_DIRECTIONAL_FORMATTING,
        )
    index = get_item(unicode.get_normalization_table(), code)
    while get_item(unicode.get_normalization_table(), index):
        code = get_item(unicode.get_normalization_table(), index)
        size = write_separator(text, size, SPACE) if code == SPACE else _write_code_point(text, size, code)
        index += 1
    return size


@helper
def _write_bidi_control(text: bytearray, size: int, control: int) -> int:
    """Append the bidi `control`, removing those that it makes redundant, so they cannot fill `text`."""
    while size >= _BIDI_CONTROL_BYTES:
        separator = get_item(text, size - 1) if get_item(text, size - 1) <= SPACE else 0
        last = max(size - _BIDI_CONTROL_BYTES - (separator != 0), 0)
        previous = unicode.decode_utf8(text, last, size)[0]
        if (
            previous == POP_DIRECTIONAL_FORMATTING
            and separator == SPACE
            and control == POP_DIRECTIONAL_FORMATTING
        ):
            return size
        if previous not in (RIGHT_TO_LEFT_OVERRIDE, POP_DIRECTIONAL_FORMATTING) or (
            previous == POP_DIRECTIONAL_FORMATTING and separator == SPACE
        ):
            break
        size = write_separator(text, last, separator) if separator else last
    return unicode.encode_utf8(control, text, size)


@helper
def _write_code_point(text: bytearray, size: int, code: int) -> int:
    """Append `code`, unless it is a combining mark beyond _MAX_COMBINING_MARKS. Return the new size."""
    mark_count, start, previous = 0, size, code
    while unicode.get_character_class(previous) & unicode.COMBINING and start > 0:
        mark_count += 1
        if mark_count > _MAX_COMBINING_MARKS:
            return size
        start -= 1
        while start > 0 and get_item(text, start) & 0xC0 == 0x80:
            start -= 1
        previous = unicode.decode_utf8(text, start, size)[0]
    return unicode.encode_utf8(code, text, size)


@helper
def write_run(source: bytes, start: int, end: int, text: bytearray, size: int, line_end: int) -> int:
    """Append UTF-8 source[start:end], writing `line_end` for each line end. Return the new size."""
    after_whitespace = size == 0 or get_item(text, size - 1) <= SPACE
    while start < end and not is_full(text, size):
        byte = get_item(source, start)
        if SPACE <= byte < 0x7F:
            # No branch on spaces: the processor cannot predict where words end.
            set_item(text, size, byte)
            size += 1 - (after_whitespace & (byte == SPACE))
            after_whitespace = byte == SPACE
            start += 1
            continue
        if byte >= 0x80:
            code, start = unicode.decode_utf8(source, start, end)
            size = write_character(text, size, code)
        else:
            if byte == NEWLINE:
                size = write_separator(text, size, line_end)
            elif TAB <= byte <= 13:
                size = write_separator(text, size, SPACE)
            start += 1
        after_whitespace = size == 0 or get_item(text, size - 1) <= SPACE
    return size


@kernel
def write_plain_text(source: bytes, text: bytearray, size: int) -> int:
    """Append the UTF-8 `source` to text[:size], normalized and newline-terminated. Return the new size."""
    return write_separator(text, write_run(source, 0, len(source), text, size, NEWLINE), NEWLINE)
