"""Parses the CSS declarations that affect text visibility. Like a browser, it skips invalid ones.

Bounds: one declaration adds at most PROPERTY_COUNT entries, for which the caller reserves space.
"""

from milter_nb.message.html.css_colors import BLACK, OPAQUE, TRANSPARENT, parse_color, parse_hex_color
from milter_nb.message.html.css_tokenizer import (
    EM,
    NOT_A_NUMBER,
    PERCENT,
    UNITLESS,
    TokenBuffer,
    convert_to_pixels,
    find_name_end,
    find_next_word,
    find_word_end,
    read_number,
    skip_space,
)
from milter_nb.message.html.parser_state import CERTAIN, POSSIBLE, SHOW_ONLY, ParserState
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import UNKNOWN, KeywordTable, build_grouped_table, look_up_keyword
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import SPACE, get_item

# Property IDs. A color that is not certain to apply is stored under the next ID, its alternative.
FOREGROUND, ALT_FOREGROUND, BACKGROUND, ALT_BACKGROUND, FONT_SIZE, OPACITY, DISPLAY, POSITION = range(8)
# These are 1 if they can help to show text: an image or a shadow behind it, padding or a minimum size.
BACKGROUND_IMAGE, SHADOW, MIN_SIZE = range(8, 11)
# These are 1 if they can help to hide or reverse it.
INVISIBLE, WIDTH, MAX_WIDTH, HEIGHT, MAX_HEIGHT, OVERFLOW_X, OVERFLOW_Y, FLOAT, CLIP, OFFSET = range(11, 21)
RIGHT_TO_LEFT, BIDI_OVERRIDE = range(21, 23)
# Each of these can hide text by itself.
CLIP_PATH, TRANSFORM, FILTER, CONTENT_HIDDEN, DISPLACED = range(23, 28)
_FONT_SHORTHAND, _BACKGROUND_SHORTHAND, _OVERFLOW, _SCALE, _SPACING, _MASK, _ANIMATION, _ALL = range(28, 36)

# Values of any property. INHERITED also means the default, and UNRESOLVED a value that we cannot compute.
INHERITED, UNRESOLVED, _INVALID = -2, -3, UNKNOWN
CLIENT_COLOR = -4  # The mail client chooses it, as for links.
INLINE, INLINE_BLOCK, BLOCK, TABLE, NONE = range(5)
STATIC, RELATIVE, ABSOLUTE = range(3)
# Fixed-point scale. A font size is encoded as 2 * PIXEL * pixels, or if relative, as 2 * PIXEL * ems + 1.
PIXEL = 64
MEDIUM = 2 * 16 * PIXEL
SMALLER = 2 * (PIXEL * 5 // 6) + 1
_INITIAL = 1 << 20
_COLLAPSED_PIXELS, _LEGIBLE_PIXELS, _OFFSCREEN_PIXELS = 3, 8, 500
_MAGNIFYING_SCALE = 3  # The factor from which tiny text may become legible.


@constant
def _get_property_table() -> KeywordTable:
    return build_grouped_table(
        {
            FOREGROUND: "color",
            BACKGROUND: "background-color",
            BACKGROUND_IMAGE: "background-image",
            SHADOW: "text-shadow -webkit-text-stroke -webkit-text-stroke-color box-shadow -webkit-box-shadow"
            " border-image border-image-source backdrop-filter background-clip -webkit-background-clip",
            FONT_SIZE: "font-size",
            OPACITY: "opacity",
            DISPLAY: "display",
            POSITION: "position",
            MIN_SIZE: "min-width min-height padding padding-top padding-right padding-bottom padding-left",
            INVISIBLE: "visibility",
            WIDTH: "width inline-size",
            MAX_WIDTH: "max-width max-inline-size",
            HEIGHT: "height block-size",
            MAX_HEIGHT: "max-height max-block-size",
            OVERFLOW_X: "overflow-x",
            OVERFLOW_Y: "overflow-y",
            FLOAT: "float",
            CLIP: "clip",
            OFFSET: "left top right bottom inset",
            RIGHT_TO_LEFT: "direction",
            BIDI_OVERRIDE: "unicode-bidi",
            CLIP_PATH: "clip-path -webkit-clip-path",
            TRANSFORM: "transform -webkit-transform",
            FILTER: "filter -webkit-filter",
            CONTENT_HIDDEN: "content-visibility",
            DISPLACED: "text-indent margin margin-left margin-top translate",
            _FONT_SHORTHAND: "font",
            _BACKGROUND_SHORTHAND: "background",
            _OVERFLOW: "overflow",
            _SCALE: "scale zoom",
            _SPACING: "letter-spacing z-index",
            _MASK: "mask mask-image -webkit-mask -webkit-mask-image mix-blend-mode -webkit-text-fill-color",
            _ANIMATION: "animation animation-name",
            _ALL: "all",
        }
    )


@constant
def _get_display_table() -> KeywordTable:
    tables = "table inline-table table-row table-cell table-row-group table-header-group table-footer-group"
    return build_grouped_table(
        {
            INLINE: "inline contents ruby ruby-text",
            INLINE_BLOCK: "inline-block inline-flex inline-grid -webkit-inline-box -webkit-inline-flex",
            BLOCK: "block flex grid flow flow-root list-item table-caption -webkit-box -webkit-flex",
            TABLE: tables,
            NONE: "none table-column table-column-group",
        }
    )


_NEUTRAL, _HIDDEN, _SCROLL, _VISIBLE, _RELATIVE, _ABSOLUTE, _SIDE, _RTL, _OVERRIDE = range(9)
_ABSOLUTE_SIZE, _SMALLER, _LARGER, _INHERIT, _RESET = range(9, 14)


@constant
def _get_keyword_table() -> KeywordTable:
    return build_grouped_table(
        {
            _NEUTRAL: "none normal static ltr embed isolate plaintext fit-content min-content max-content",
            _HIDDEN: "hidden collapse",
            _SCROLL: "auto scroll clip overlay",
            _VISIBLE: "visible",
            _RELATIVE: "relative sticky",
            _ABSOLUTE: "absolute fixed",
            _SIDE: "left right",
            _RTL: "rtl",
            _OVERRIDE: "bidi-override isolate-override",
            _ABSOLUTE_SIZE: "xx-small x-small small medium large x-large xx-large xxx-large caption menu",
            _SMALLER: "smaller",
            _LARGER: "larger",
            _INHERIT: "inherit unset revert revert-layer currentcolor",
            _RESET: "initial",
        }
    )


@inlined
def look_up_property(text: TokenBuffer, start: int, end: int) -> int:
    return look_up_keyword(_get_property_table(), text, start, end, True)


@helper
def add_declaration(state: ParserState, size: int) -> None:
    """Parse state.token_buffer[:size] as a declaration, and append it to `state.declarations`."""
    stop = find_name_end(state.token_buffer, 0)
    colon = skip_space(state.token_buffer, stop)
    property_id = look_up_property(state.token_buffer, 0, stop)
    if property_id != UNKNOWN and get_item(state.token_buffer, colon) == ord(":"):
        add_value(state, property_id, skip_space(state.token_buffer, colon + 1), size)


@helper
def add_value(state: ParserState, property_id: int, start: int, end: int) -> None:
    """Parse state.token_buffer[start:end] as the value of `property_id`, and append its declarations."""
    buffer = state.token_buffer
    exclamation = find_byte(buffer, ord("!"), start, end)
    is_important = exclamation < end
    if is_important:
        flag_start = skip_space(buffer, exclamation + 1)
        if flag_start + len("important") != end or not has_prefix(buffer, flag_start, end, "important"):
            return
        end = exclamation - (exclamation > start and get_item(buffer, exclamation - 1) == SPACE)
    if start >= end:
        return
    first = state.declaration_count
    keyword = look_up_keyword(_get_keyword_table(), buffer, start, end, True)
    if property_id in (BACKGROUND, _BACKGROUND_SHORTHAND) and has_prefix(buffer, start, end, "currentcolor"):
        _append_declaration(state, BACKGROUND, UNRESOLVED, CERTAIN)
    elif property_id == _ALL or keyword in (_INHERIT, _RESET) or _is_computed(buffer, start, end):
        _add_global_value(
            state,
            property_id,
            INHERITED if keyword == _INHERIT else _INITIAL if keyword == _RESET else UNRESOLVED,
        )
    elif property_id in (FOREGROUND, BACKGROUND):
        _add_color(state, property_id, start, end)
    elif property_id in (BACKGROUND_IMAGE, _BACKGROUND_SHORTHAND):
        _add_background(state, property_id, start, end)
    elif property_id == _OVERFLOW:
        overflow = _convert_keyword(
            OVERFLOW_X,
            look_up_keyword(_get_keyword_table(), buffer, start, find_word_end(buffer, start, end), True),
        )
        _append_declaration(state, OVERFLOW_X, overflow, CERTAIN)
        _append_declaration(state, OVERFLOW_Y, overflow, CERTAIN)
    elif property_id in (FONT_SIZE, _FONT_SHORTHAND):
        _append_declaration(
            state,
            FONT_SIZE,
            _parse_font_size(buffer, start, end, keyword, property_id == _FONT_SHORTHAND),
            CERTAIN,
        )
    elif property_id == DISPLAY:
        _append_declaration(state, DISPLAY, _parse_display(buffer, start, end), CERTAIN)
    elif property_id in (SHADOW, _MASK, _ANIMATION):
        if keyword != _NEUTRAL:
            _append_declaration(
                state,
                SHADOW if property_id == SHADOW else FILTER if property_id == _MASK else OPACITY,
                UNRESOLVED,
                POSSIBLE,
            )
    elif property_id in (CLIP, CLIP_PATH, TRANSFORM, FILTER):
        _append_declaration(
            state,
            property_id,
            0 if keyword in (_NEUTRAL, _SCROLL) else _evaluate_functions(buffer, property_id, start, end),
            CERTAIN,
        )
    elif keyword != UNKNOWN:
        _append_declaration(state, property_id, _convert_keyword(property_id, keyword), CERTAIN)
    else:
        _add_numeric_value(state, property_id, start, end)
    for index in range(first, state.declaration_count):
        state.declarations[index].is_important = is_important or property_id == _ANIMATION


@helper
def _append_declaration(state: ParserState, property_id: int, value: int, certainty: int) -> None:
    if value != _INVALID:
        added = state.declarations[state.declaration_count]
        added.property, added.value, added.certainty = property_id, value, certainty
        state.declaration_count += 1


@helper
def _is_computed(buffer: TokenBuffer, start: int, end: int) -> bool:
    """Whether the value calls a function such as var() or calc()."""
    parenthesis = find_byte(buffer, ord("("), start, end)
    while parenthesis < end:
        name_start = max(parenthesis - 3, start)
        if (
            has_prefix(buffer, name_start, end, "var(")
            or has_prefix(buffer, name_start, end, "env(")
            or has_prefix(buffer, name_start, end, "alc(")
            or has_prefix(buffer, name_start, end, "min(")
            or has_prefix(buffer, name_start, end, "max(")
            or has_prefix(buffer, name_start, end, "amp(")
        ):
            return True
        parenthesis = find_byte(buffer, ord("("), parenthesis + 1, end)
    return False


@helper
def _add_global_value(state: ParserState, property_id: int, value: int) -> None:
    """Add a `value` that is valid for every property: INHERITED, _INITIAL or UNRESOLVED."""
    if property_id == _ALL:
        for longhand in range(DISPLACED + 1):
            _append_declaration(state, longhand, UNRESOLVED, CERTAIN)
    elif property_id == _OVERFLOW:
        _append_declaration(state, OVERFLOW_X, value % _INITIAL if value > 0 else value, CERTAIN)
        _append_declaration(state, OVERFLOW_Y, value % _INITIAL if value > 0 else value, CERTAIN)
    elif property_id in (FONT_SIZE, _FONT_SHORTHAND):
        _append_declaration(state, FONT_SIZE, MEDIUM if value == _INITIAL else value, CERTAIN)
    elif property_id == _BACKGROUND_SHORTHAND:
        _append_declaration(state, BACKGROUND, TRANSPARENT if value == _INITIAL else value, CERTAIN)
    elif property_id in (_SCALE, _MASK) and value == UNRESOLVED:
        _append_declaration(state, FILTER, UNRESOLVED, POSSIBLE)
    elif value == _INITIAL and property_id < _FONT_SHORTHAND:
        _append_declaration(
            state,
            property_id,
            BLACK if property_id == FOREGROUND else OPAQUE if property_id == OPACITY else 0,
            CERTAIN,
        )
    elif property_id < _FONT_SHORTHAND and not (
        property_id == DISPLACED and value == UNRESOLVED
    ):  # Ham often has computed margins.
        _append_declaration(state, property_id, value, CERTAIN)


@helper
def _add_color(state: ParserState, property_id: int, start: int, end: int) -> None:
    color = parse_color(state.token_buffer, start, end)
    if color != UNKNOWN:
        _append_declaration(state, property_id, color, CERTAIN)
    elif end - start in (3, 6) and parse_hex_color(state.token_buffer, start, end) != UNKNOWN:
        _append_declaration(
            state,
            property_id,
            parse_hex_color(state.token_buffer, start, end),
            CERTAIN if state.is_quirks_mode else POSSIBLE,
        )
    else:  # A typo, a system color, or a newer notation.
        _append_declaration(
            state,
            property_id,
            UNRESOLVED,
            CERTAIN if find_byte(state.token_buffer, ord("("), start, end) < end else SHOW_ONLY,
        )


@helper
def _add_background(state: ParserState, property_id: int, start: int, end: int) -> None:
    buffer, certainty, has_image = state.token_buffer, CERTAIN, False
    background, first_stop_color, last_stop_color = (
        TRANSPARENT if property_id == _BACKGROUND_SHORTHAND else _INVALID,
        _INVALID,
        _INVALID,
    )
    while start < end:
        stop = find_word_end(buffer, start, end)
        color, parenthesis = parse_color(buffer, start, stop), find_byte(buffer, ord("("), start, stop)
        if color != UNKNOWN:
            background = color
        elif parenthesis < stop:
            has_image = True
            if not has_prefix(buffer, start, stop, "url("):
                first_stop_color, last_stop_color = _parse_gradient_ends(buffer, parenthesis + 1, stop - 1)
        elif stop - start == 6 and parse_hex_color(buffer, start, stop) != UNKNOWN:
            background, certainty = parse_hex_color(buffer, start, stop), POSSIBLE
        start = find_next_word(buffer, stop, end)
    _append_declaration(state, BACKGROUND_IMAGE, int(has_image), CERTAIN)
    _append_declaration(
        state, BACKGROUND, last_stop_color if last_stop_color >= BLACK else background, certainty
    )
    _append_declaration(state, ALT_BACKGROUND, first_stop_color, CERTAIN)


@helper
def _parse_gradient_ends(buffer: TokenBuffer, start: int, end: int) -> tuple[int, int]:
    """Return the first and last color stops in buffer[start:end], or UNRESOLVED."""
    first = last = UNRESOLVED
    while start < end:
        stop = find_word_end(buffer, start, end)
        color = parse_color(buffer, start, stop)
        if color != UNKNOWN:
            first, last = color if first == UNRESOLVED else first, color
        start = find_next_word(buffer, stop, end)
    return first, last


@helper
def _parse_display(buffer: TokenBuffer, start: int, end: int) -> int:
    stop = find_word_end(buffer, start, end)
    value = look_up_keyword(_get_display_table(), buffer, start, stop, True)
    if stop == end or value == _INVALID:
        return value
    inner = look_up_keyword(_get_display_table(), buffer, stop + 1, end, True)  # As in `inline flex`.
    return _INVALID if _INVALID in (value, inner) or NONE in (value, inner) else max(value, INLINE_BLOCK)


@helper
def _parse_font_size(buffer: TokenBuffer, start: int, end: int, keyword: int, is_shorthand: bool) -> int:
    amount, unit, stop = read_number(buffer, start)
    while (
        is_shorthand and keyword != _ABSOLUTE_SIZE and (unit == NOT_A_NUMBER or (unit == UNITLESS and amount))
    ):
        # Skip the style and the weight.
        start = find_next_word(buffer, find_word_end(buffer, start, end), end)
        if start >= end:
            return _INVALID
        keyword = look_up_keyword(
            _get_keyword_table(), buffer, start, find_word_end(buffer, start, end), True
        )
        amount, unit, stop = read_number(buffer, start)
    if keyword in (_ABSOLUTE_SIZE, _SMALLER, _LARGER):
        return MEDIUM if keyword == _ABSOLUTE_SIZE else SMALLER if keyword == _SMALLER else INHERITED
    if unit == NOT_A_NUMBER or amount < 0 or (stop == end) == is_shorthand:
        return _INVALID
    if unit == UNITLESS and 0 < amount < 4:  # Pixels in quirks mode, otherwise invalid.
        return UNRESOLVED
    return 2 * int(min(amount, 1000.0) * PIXEL) + (unit in (EM, PERCENT))


@helper
def _convert_keyword(property_id: int, keyword: int) -> int:
    if property_id in (INVISIBLE, CONTENT_HIDDEN):
        return 1 if keyword == _HIDDEN else 0 if keyword == _VISIBLE else _INVALID
    if property_id in (OVERFLOW_X, OVERFLOW_Y):
        return 1 if keyword in (_HIDDEN, _SCROLL) else 0 if keyword == _VISIBLE else _INVALID
    if property_id == POSITION:
        return ABSOLUTE if keyword == _ABSOLUTE else RELATIVE if keyword == _RELATIVE else STATIC
    if property_id in (WIDTH, MAX_WIDTH, HEIGHT, MAX_HEIGHT):
        return 0 if keyword in (_NEUTRAL, _SCROLL) else _INVALID
    if property_id in (FLOAT, RIGHT_TO_LEFT, BIDI_OVERRIDE):
        expected = _SIDE if property_id == FLOAT else _RTL if property_id == RIGHT_TO_LEFT else _OVERRIDE
        return 1 if keyword == expected else 0 if keyword == _NEUTRAL else _INVALID
    return _INVALID


@helper
def _add_numeric_value(state: ParserState, property_id: int, start: int, end: int) -> None:
    buffer = state.token_buffer
    amount, unit, stop = read_number(buffer, start)
    is_single_number = unit != NOT_A_NUMBER and stop == end
    pixels = convert_to_pixels(amount, unit)
    if property_id in (WIDTH, MAX_WIDTH, HEIGHT, MAX_HEIGHT):
        if is_single_number and amount >= 0:
            _append_declaration(
                state,
                property_id,
                0 if pixels >= _LEGIBLE_PIXELS else 1 if pixels < _COLLAPSED_PIXELS else UNRESOLVED,
                CERTAIN,
            )
    elif property_id == OPACITY:
        if is_single_number and unit in (UNITLESS, PERCENT):
            _append_declaration(state, OPACITY, int(min(max(amount, 0.0), 1.0) * OPAQUE), CERTAIN)
    elif property_id in (_SCALE, _SPACING):
        if is_single_number and (
            abs(amount) < 0.25 if property_id == _SCALE else pixels <= (-1 if unit == UNITLESS else -5)
        ):
            _append_declaration(state, DISPLACED, UNRESOLVED, CERTAIN)
        elif property_id == _SCALE and amount >= _MAGNIFYING_SCALE:
            _append_declaration(state, FILTER, UNRESOLVED, POSSIBLE)
    elif property_id in (MIN_SIZE, OFFSET, DISPLACED):
        # Other lengths could cancel the offset, so it never hides the text with certainty.
        min_pixels, max_pixels = _compute_length_range(buffer, start, end)
        if (
            max_pixels >= _LEGIBLE_PIXELS
            if property_id == MIN_SIZE
            else min_pixels <= -_OFFSCREEN_PIXELS or max_pixels >= 3 * _OFFSCREEN_PIXELS
        ):
            _append_declaration(state, property_id, UNRESOLVED, CERTAIN)


@helper
def _compute_length_range(buffer: TokenBuffer, start: int, end: int) -> tuple[float, float]:
    """Return the minimum and maximum of 0 and the lengths in buffer[start:end], in pixels."""
    min_pixels = max_pixels = 0.0
    while start < end:
        amount, unit, _ = read_number(buffer, start)
        min_pixels, max_pixels = (
            min(min_pixels, convert_to_pixels(amount, unit)),
            max(max_pixels, convert_to_pixels(amount, unit)),
        )
        start = find_next_word(buffer, find_word_end(buffer, start, end), end)
    return min_pixels, max_pixels


@helper
def _evaluate_functions(buffer: TokenBuffer, property_id: int, start: int, end: int) -> int:
    """Return 1 if a list of shapes, transforms or filters hides text, else 0, UNRESOLVED or _INVALID."""
    result = 0
    while start < end:
        stop, parenthesis = find_word_end(buffer, start, end), find_name_end(buffer, start)
        if get_item(buffer, parenthesis) != ord("(") or get_item(buffer, stop - 1) != ord(")"):
            return _INVALID
        value = _evaluate_function(buffer, property_id, start, parenthesis + 1, stop - 1)
        result = 1 if 1 in (result, value) else min(result, value)
        start = find_next_word(buffer, stop, end)
    return result


@helper
def _evaluate_function(
    buffer: TokenBuffer, property_id: int, function_start: int, start: int, end: int
) -> int:
    """Evaluate the CSS function at `function_start`, whose arguments are buffer[start:end]."""
    amount, unit, stop = read_number(buffer, skip_space(buffer, start))
    is_single_number = unit != NOT_A_NUMBER and skip_space(buffer, stop) == end
    min_pixels, max_pixels = _compute_length_range(buffer, start, end)
    if property_id == CLIP:
        # No side is `auto`.
        is_small = max_pixels < _COLLAPSED_PIXELS and find_byte(buffer, ord("a"), start, end) == end
        return 1 if is_small and has_prefix(buffer, function_start, end, "rect(") else UNRESOLVED
    if property_id == CLIP_PATH:
        if has_prefix(buffer, function_start, end, "inset("):
            return (
                1
                if is_single_number and unit == PERCENT and amount >= 0.5
                else UNRESOLVED
                if max_pixels
                else 0
            )
        return (
            1
            if is_single_number and amount == 0 and has_prefix(buffer, function_start, end, "circle(")
            else UNRESOLVED
        )
    if (
        has_prefix(buffer, function_start, end, "scale(")
        if property_id == TRANSFORM
        else has_prefix(buffer, function_start, end, "opacity(")
    ):
        if is_single_number:
            return 1 if amount == 0 else 0 if 0.25 <= abs(amount) < _MAGNIFYING_SCALE else UNRESOLVED
    elif property_id == TRANSFORM and has_prefix(buffer, function_start, end, "translate"):
        return UNRESOLVED if max(max_pixels, -min_pixels) >= _OFFSCREEN_PIXELS else 0
    elif has_prefix(buffer, function_start, end, "rotate(") or has_prefix(
        buffer, function_start, end, "drop-shadow("
    ):
        return 0
    # Ham still uses this Internet Explorer filter.
    return 0 if has_prefix(buffer, function_start, end, "alpha(") else UNRESOLVED
