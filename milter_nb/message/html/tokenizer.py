"""Finds HTML tags, attributes and comments, classifies elements, and decodes character references.

Bounds: every index into the HTML is checked against its end.
"""

lazy from html.entities import html5

import numpy as np
from numpy.typing import NDArray

from milter_nb.message.normalization import is_full, write_character, write_run
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import (
    UNKNOWN,
    KeywordTable,
    build_grouped_table,
    build_keyword_table,
    look_up_keyword,
)
from milter_nb.native.libc import find_byte, find_text, has_prefix
from milter_nb.native.octets import (
    SPACE,
    get_item,
    is_digit,
    is_letter,
    parse_hex_digit,
    skip_whitespace,
    to_lower,
)
from milter_nb.native.unicode import REPLACEMENT

# Element flags. COLLAPSED is not displayed by default. FALLBACK content may or may not be rendered.
BLOCK, VOID, RAW_TEXT, UNRENDERED, STYLESHEET, ANCHOR, FONT, ROOT, BODY, HAS_BGCOLOR = (
    1 << bit for bit in range(10)
)
LIST_ITEM, CELL, ROW, ROW_GROUP, TABLE, PARAGRAPH, LIST, FORMATTING = (1 << bit for bit in range(10, 18))
COLLAPSED, FALLBACK, SMALL, BDO, SVG, IMAGE, FORM, CONTROL = (1 << bit for bit in range(18, 26))
IN_TABLE, BREAKS_LINE = 1 << 26, 1 << 27  # These depend on an element's ancestors and style.
TABLE_PART = CELL | ROW | ROW_GROUP | TABLE
# A key's low bits hold its type, so that no number of classes can collide with a tag name.
# Every element has UNIVERSAL_KEY.
UNIVERSAL_KEY, NAME_SEED, CLASS_SEED, ID_SEED, ATTRIBUTE_SEED, _NTH_CHILD_SEED = range(1, 7)
_KEY_TYPE_MASK = 7
_MAX_LEGACY_ENTITY_BYTES = 6


@constant
def _get_element_table() -> KeywordTable:
    blocks = "address article aside blockquote caption center dir div fieldset figcaption figure footer"
    blocks += " h1 h2 h3 h4 h5 h6 header legend main menu nav pre section summary text"
    return build_grouped_table(
        {
            BLOCK: blocks,
            BLOCK | FORM: "form",
            BLOCK | PARAGRAPH: "p",
            BLOCK | LIST_ITEM: "li dd dt option",
            BLOCK | LIST: "ul ol dl",
            BLOCK | LIST | CONTROL: "select",
            BLOCK | CONTROL: "button",
            BLOCK | TABLE | HAS_BGCOLOR: "table",
            BLOCK | ROW_GROUP | HAS_BGCOLOR: "tbody thead tfoot",
            BLOCK | ROW | HAS_BGCOLOR: "tr",
            BLOCK | CELL | HAS_BGCOLOR: "td th",
            BLOCK | VOID: "br hr",
            BLOCK | RAW_TEXT | CONTROL: "textarea",
            BLOCK | RAW_TEXT: "xmp plaintext",
            BLOCK | COLLAPSED: "dialog",
            BLOCK | FALLBACK: "details",
            VOID: "head col embed input meta param source track wbr",
            VOID | ANCHOR: "area base link",
            VOID | IMAGE: "img image",
            RAW_TEXT | UNRENDERED: "script title template iframe noembed noframes",
            RAW_TEXT | UNRENDERED | STYLESHEET: "style",
            COLLAPSED: "datalist rp",
            FALLBACK: "audio video canvas object meter progress desc metadata defs symbol",
            FORMATTING: "b big code em i nobr s strike strong tt u",
            FORMATTING | ANCHOR: "a",
            FORMATTING | FONT: "font",
            FORMATTING | SMALL: "small",
            SMALL: "sub sup",
            BDO: "bdo",
            SVG: "svg",
            ROOT: "html",
            BODY | HAS_BGCOLOR: "body",
        }
    )


@inlined
def _mix_hash(key: int, value: int) -> int:
    """Mix `value` into `key` in two 31-bit halves, because signed overflow is undefined in a kernel."""
    key = (int(key) & 0x7FFFFFFF ^ int(value)) * 0x5851F42D ^ (int(key) >> 31) * 0x6545F491
    return key ^ key >> 29


@helper
def hash_key(seed: int, text: bytes, start: int, end: int, ignore_case: bool) -> int:
    """Hash text[start:end] with `seed`. Ignore each byte's high bit, which marks CSS escapes."""
    key = _mix_hash(seed, 0)
    for index in range(start, end):
        byte = get_item(text, index) & 0x7F
        key = _mix_hash(key, to_lower(byte) if ignore_case else byte)
    return key & ~_KEY_TYPE_MASK | seed & _KEY_TYPE_MASK


@inlined
def hash_child_index(child_index: int) -> int:
    """Return the key for `:nth-child(child_index)`."""
    return _mix_hash(child_index, 0) & ~_KEY_TYPE_MASK | _NTH_CHILD_SEED


HTML_KEY, BODY_KEY, TBODY_KEY = (
    hash_key(NAME_SEED, name, 0, len(name), True) for name in (b"html", b"body", b"tbody")
)


@helper
def find_next_tag(html: bytes, start: int, end: int) -> int:
    """Return the index of the next `<` that starts markup, or `end`."""
    while True:
        start = find_byte(html, ord("<"), start, end) + 1
        if start >= end:
            return end
        byte = get_item(html, start)
        if is_letter(byte) or byte == ord("/") or byte == ord("!") or byte == ord("?"):
            return start - 1


@helper
def skip_comment(html: bytes, tag: int, end: int) -> int:
    """Return the index after the comment, doctype or processing instruction that starts at `tag`."""
    close = find_byte(html, ord(">"), tag, end)
    if has_prefix(html, tag, end, "<!--"):
        while close < end and not (
            has_prefix(html, close - 2, end, "--")
            or (close > tag + 6 and has_prefix(html, close - 3, end, "--!"))
        ):
            close = find_byte(html, ord(">"), close + 1, end)
    return min(close + 1, end)


@helper
def read_tag_name(html: bytes, start: int) -> tuple[int, int, int]:
    """Return the key and the flags of the element named at `start`, and the end of the name."""
    stop = start
    while stop < len(html) and not _is_delimiter(get_item(html, stop), ord("/")):
        stop += 1
    return (
        hash_key(NAME_SEED, html, start, stop, True),
        max(look_up_keyword(_get_element_table(), html, start, stop, True), 0),
        stop,
    )


@helper
def find_raw_text_end(html: bytes, name: int, length: int, start: int) -> int:
    """Return the index of the end tag of a raw text element, such as <script>, or the end of `html`.

    `name` is the key of the tag name and `length` is its length. The content begins at `start`.
    """
    end = len(html)
    close = find_text(html, "</", start, end)
    while close + 2 + length < end:
        stop = close + 2 + length
        if (
            _is_delimiter(get_item(html, stop), ord("/"))
            and hash_key(NAME_SEED, html, close + 2, stop, True) == name
        ):
            return close
        close = find_text(html, "</", close + 2, end)
    return end


@inlined
def find_next_attribute(html: bytes, position: int) -> int:
    """Return the index of the next attribute, or of the tag's `>`, or the end of `html`."""
    while position < len(html) and (
        get_item(html, position) <= SPACE or get_item(html, position) == ord("/")
    ):
        position += 1
    return position


@inlined
def is_tag_end(html: bytes, position: int) -> bool:
    return position == len(html) or get_item(html, position) == ord(">")


@helper
def read_attribute(html: bytes, start: int) -> tuple[int, int, int, int]:
    """Return the end of the name at `start`, the span of its value, and the index of the next attribute."""
    stop, end = start + 1, len(html)
    while (
        stop < end and not _is_delimiter(get_item(html, stop), ord("=")) and get_item(html, stop) != ord("/")
    ):
        stop += 1
    equals = skip_whitespace(html, stop, end)
    if not has_prefix(html, equals, end, "="):
        return stop, stop, stop, find_next_attribute(html, equals)
    value = value_end = skip_whitespace(html, equals + 1, end)
    if has_prefix(html, value, end, '"') or has_prefix(html, value, end, "'"):
        value_end = find_byte(html, get_item(html, value), value + 1, end)
        return stop, value + 1, value_end, find_next_attribute(html, min(value_end + 1, end))
    while value_end < end and not _is_delimiter(get_item(html, value_end), SPACE):
        value_end += 1
    return stop, value, value_end, find_next_attribute(html, value_end)


@helper
def find_tag_end(html: bytes, position: int) -> int:
    """Return the index after the tag whose name ends at `position`."""
    position = find_next_attribute(html, position)
    while not is_tag_end(html, position):
        position = read_attribute(html, position)[3]
    return min(position + 1, len(html))


@inlined
def _is_delimiter(byte: int, extra_delimiter: int) -> bool:
    return (byte <= SPACE) | (byte == ord(">")) | (byte == extra_delimiter)


@constant
def _get_entity_table() -> KeywordTable:
    return build_keyword_table({name: ord(text[0]) for name, text in html5.items()})


@constant
def _get_windows_1252_table() -> NDArray[np.int32]:
    return np.array([*map(ord, bytes(range(256)).decode("cp1252", "replace"))], np.int32)


@helper
def write_text(html: bytes, start: int, end: int, text: bytearray, size: int) -> int:
    """Append html[start:end], which has no tags, decoding references. Return the new size."""
    while start < end and not is_full(text, size):
        ampersand = find_byte(html, ord("&"), start, end)
        size = write_run(html, start, ampersand, text, size, SPACE)
        if ampersand == end:
            break
        code, start = read_entity(html, ampersand, end)
        size = write_character(text, size, code)
    return size


@helper
def read_entity(html: bytes, ampersand: int, end: int) -> tuple[int, int]:
    """Return the code point of the character reference at `ampersand`, and the index after it."""
    start = stop = ampersand + 1
    if has_prefix(html, start, end, "#"):
        base = 16 if has_prefix(html, start, end, "#x") else 10
        start = stop = start + (2 if base == 16 else 1)
        code = 0
        while stop < end and parse_hex_digit(get_item(html, stop)) < base:
            code = min(code * base + parse_hex_digit(get_item(html, stop)), 0x110000)
            stop += 1
        if stop == start:
            return ord("&"), ampersand + 1
        if code < 256:
            code = get_item(_get_windows_1252_table(), code)
        return code if code < 0x110000 else REPLACEMENT, stop + has_prefix(html, stop, end, ";")
    while stop < min(end, start + 32) and (is_letter(get_item(html, stop)) or is_digit(get_item(html, stop))):
        stop += 1
    stop += has_prefix(html, stop, end, ";")
    while stop > start:
        code = look_up_keyword(_get_entity_table(), html, start, stop, False)
        if code != UNKNOWN:
            return code, stop
        stop = min(stop - 1, start + _MAX_LEGACY_ENTITY_BYTES)
    return ord("&"), start
