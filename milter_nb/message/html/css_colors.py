"""Parses and combines colors. A color is an integer: 24 bits of RGB, with 7 bits of alpha above them."""

lazy import webcolors

from milter_nb.message.html.css_tokenizer import (
    NOT_A_NUMBER,
    PERCENT,
    TokenBuffer,
    find_name_end,
    find_next_word,
    read_number,
)
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import UNKNOWN, KeywordTable, build_keyword_table, look_up_keyword
from milter_nb.native.libc import has_prefix
from milter_nb.native.octets import get_item, parse_hex_digit

OPAQUE = 127
BLACK = OPAQUE << 24
WHITE = BLACK | 0xFFFFFF
TRANSPARENT = 0
MAX_CONTRAST = 3 * 255


@constant
def _get_color_table() -> KeywordTable:
    named = {name: BLACK | int(webcolors.name_to_hex(name)[1:], 16) for name in webcolors.names()}
    system = {"windowtext": BLACK, "canvastext": BLACK, "window": WHITE, "canvas": WHITE}
    return build_keyword_table(named | system | {"transparent": TRANSPARENT})


@helper
def parse_color(buffer: TokenBuffer, start: int, end: int) -> int:
    """Return the CSS color in buffer[start:end], or UNKNOWN."""
    if get_item(buffer, start) == ord("#"):
        return parse_hex_color(buffer, start + 1, end)
    stop = find_name_end(buffer, start)
    if stop == end:
        return look_up_keyword(_get_color_table(), buffer, start, end, True)
    is_hsl = has_prefix(buffer, start, end, "hsl(") or has_prefix(buffer, start, end, "hsla(")
    if not (is_hsl or has_prefix(buffer, start, end, "rgb(") or has_prefix(buffer, start, end, "rgba(")):
        return UNKNOWN
    first, stop = _read_component(buffer, stop + 1, end, 360 if is_hsl else 255)
    second, stop = _read_component(buffer, stop, end, 100 if is_hsl else 255)
    third, stop = _read_component(buffer, stop, end, 100 if is_hsl else 255)
    alpha = 1.0
    if stop < end and get_item(buffer, stop) != ord(")"):
        alpha, stop = _read_component(buffer, stop, end, 1)
    if stop != end - 1:
        return UNKNOWN
    if is_hsl:
        hue, saturation, lightness = first % 1, _clamp_fraction(second), _clamp_fraction(third)
        first, second = (
            _compute_hsl_channel(hue, saturation, lightness),
            _compute_hsl_channel(hue + 2 / 3, saturation, lightness),
        )
        third = _compute_hsl_channel(hue + 1 / 3, saturation, lightness)
    return (
        _scale_fraction(alpha, OPAQUE) << 24
        | _scale_fraction(first, 255) << 16
        | _scale_fraction(second, 255) << 8
        | _scale_fraction(third, 255)
    )


@helper
def parse_hex_color(buffer: TokenBuffer, start: int, end: int) -> int:
    if end - start not in (3, 4, 6, 8):
        return UNKNOWN
    color = 0
    for index in range(start, end):
        digit = parse_hex_digit(get_item(buffer, index))
        if digit >= 16:
            return UNKNOWN
        color = color << 8 | digit * 17 if end - start < 6 else color << 4 | digit
    return BLACK | color if (end - start) % 3 == 0 else (color & 0xFE) << 23 | color >> 8


@helper
def parse_legacy_color(buffer: TokenBuffer, end: int) -> int:
    """Parse buffer[:end] by HTML's legacy color rules for attributes, which accept almost any text."""
    color = look_up_keyword(_get_color_table(), buffer, 0, end, True)
    start = int(get_item(buffer, 0) == ord("#"))
    if color == UNKNOWN and start and end == 4:
        color = parse_hex_color(buffer, start, end)
    if color != UNKNOWN or end == 0:
        return UNKNOWN if color == TRANSPARENT else color
    end = min(end, 128)
    width = max((end - start + 2) // 3, 1)
    skipped = max(width - 8, 0)
    while width - skipped > 2 and not (
        _get_hex_digit(buffer, start + skipped, end)
        or _get_hex_digit(buffer, start + width + skipped, end)
        or _get_hex_digit(buffer, start + 2 * width + skipped, end)
    ):
        skipped += 1
    color = OPAQUE
    for first in range(start + skipped, start + 3 * width, width):
        channel = _get_hex_digit(buffer, first, end)
        color = color << 8 | (channel << 4 | _get_hex_digit(buffer, first + 1, end) if width > 1 else channel)
    return color


@helper
def composite_colors(color: int, background: int) -> int:
    """Return the opaque result of alpha-compositing `color` over `background`."""
    alpha, result = color >> 24, BLACK
    for shift in range(0, 24, 8):
        channel = (color >> shift & 255) * alpha + (background >> shift & 255) * (OPAQUE - alpha)
        result |= channel // OPAQUE << shift
    return result


@inlined
def compute_contrast(foreground: int, background: int) -> int:
    """Return the sum of the RGB channel differences, scaled by the alpha of `foreground`."""
    difference = 0
    for shift in range(0, 24, 8):
        difference += abs((foreground >> shift & 255) - (background >> shift & 255))
    return difference * (foreground >> 24) // OPAQUE


@helper
def _read_component(buffer: TokenBuffer, start: int, end: int, max_value: int) -> tuple[float, int]:
    """Return an argument as a fraction of `max_value`, and the next one's index (`end` if invalid)."""
    amount, unit, stop = read_number(buffer, find_next_word(buffer, start, end))
    if unit == NOT_A_NUMBER:
        return 0.0, end
    return amount if unit == PERCENT else amount / max_value, find_next_word(buffer, stop, end)


@inlined
def _compute_hsl_channel(hue: float, saturation: float, lightness: float) -> float:
    sector = hue * 12 % 12
    return lightness - saturation * min(lightness, 1 - lightness) * max(
        -1.0, min(sector - 3, 9 - sector, 1.0)
    )


@inlined
def _clamp_fraction(fraction: float) -> float:
    return min(max(fraction, 0.0), 1.0)


@inlined
def _scale_fraction(fraction: float, max_value: int) -> int:
    return int(_clamp_fraction(fraction) * max_value + 0.5)


@inlined
def _get_hex_digit(buffer: TokenBuffer, index: int, end: int) -> int:
    return (
        parse_hex_digit(get_item(buffer, index))
        if index < end and parse_hex_digit(get_item(buffer, index)) < 16
        else 0
    )
