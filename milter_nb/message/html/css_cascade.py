"""The CSS cascade: computes an element's appearances from its declarations, and from those its visibility."""

from milter_nb.message.html import css_declarations as css
from milter_nb.message.html.css_colors import (
    BLACK,
    MAX_CONTRAST,
    OPAQUE,
    TRANSPARENT,
    WHITE,
    composite_colors,
    compute_contrast,
)
from milter_nb.message.html.css_declarations import CLIENT_COLOR, INHERITED, PIXEL, UNRESOLVED
from milter_nb.message.html.parser_state import (
    BEST_CASE,
    CERTAIN,
    PROPERTY_COUNT,
    SHOW_ONLY,
    WORST_CASE,
    Appearance,
    Element,
    ParserState,
)
from milter_nb.message.html.tokenizer import BLOCK, BREAKS_LINE, LIST_ITEM, TABLE_PART, VOID
from milter_nb.native.jit import helper, inlined

# An element's visibility.
VISIBLE, POSSIBLY_HIDDEN, HIDDEN = range(3)
# Appearance flags. Text that is REMOVED or CLIPPED leaves no gap.
REMOVED, CLIPPED, REVERSED, _INVISIBLE, _BACKDROP, _RIGHT_TO_LEFT, _FILTERED = (1 << bit for bit in range(7))
# Priorities. The rules of a stylesheet lie between ATTRIBUTE_PRIORITY and INLINE_PRIORITY.
DEFAULT_PRIORITY, ATTRIBUTE_PRIORITY, INLINE_PRIORITY, _IMPORTANT_PRIORITY = 0, 1, 1 << 29, 1 << 30

# Indexed by case. Text is hidden below the first threshold, and possibly hidden below the second.
_MIN_FONT_SIZE = (2 * PIXEL, 4 * PIXEL)
_MIN_CONTRAST = (24, 40)
_MIN_OPACITY = (6, 13)


@helper
def reset_canvas(state: ParserState) -> None:
    for case in (BEST_CASE, WORST_CASE):
        canvas = state.elements[0].appearances[case]
        canvas.foreground, canvas.background, canvas.opacity = BLACK, WHITE, OPAQUE
        canvas.font_size, canvas.flag_bits = css.MEDIUM // 2, 0
    _reset_cascade(state)


@helper
def declare_value(state: ParserState, property_id: int, value: int, priority: int, certainty: int) -> None:
    """Cascade `value` for `property_id` of the current element. At equal `priority` the later value wins.

    Unless `certainty` is CERTAIN, the value applies only to the case that it makes more extreme.
    """
    state.is_styled = True
    state.is_uncertain |= certainty != CERTAIN or value == UNRESOLVED or property_id == css.ALT_BACKGROUND
    is_alternative = certainty != CERTAIN and property_id in (css.FOREGROUND, css.BACKGROUND)
    property_id += is_alternative
    for case in (BEST_CASE, WORST_CASE):
        if certainty == SHOW_ONLY and case == WORST_CASE:
            break
        if is_alternative and state.values[case, property_id] not in (INHERITED, value):
            state.values[case, property_id] = UNRESOLVED  # A third possible color.
            state.priorities[case, property_id] = max(state.priorities[case, property_id], priority)
        elif priority >= state.priorities[case, property_id] and (
            certainty == CERTAIN
            or is_alternative
            or value == UNRESOLVED
            or _can_hide(property_id, value) == (case == WORST_CASE)
        ):
            state.values[case, property_id], state.priorities[case, property_id] = value, priority


@helper
def apply_declarations(state: ParserState, first: int, end: int, priority: int, certainty: int) -> None:
    """Cascade state.declarations[first:end] at `priority`, with at most `certainty`."""
    for index in range(first, end):
        declaration = state.declarations[index]
        declare_value(
            state,
            declaration.property,
            declaration.value,
            priority + _IMPORTANT_PRIORITY * declaration.is_important,
            min(certainty, declaration.certainty),
        )


@helper
def compute_style(state: ParserState, element: Element, parent: Element) -> None:
    """Set the appearances and visibility of `element`, from `parent` and the cascaded values."""
    element.appearances[BEST_CASE], element.appearances[WORST_CASE] = (
        parent.appearances[BEST_CASE],
        parent.appearances[WORST_CASE],
    )
    element.visibility = parent.visibility
    if state.has_skipped_rules:  # The skipped rules could hide or show the element.
        best = element.appearances[BEST_CASE]
        best.foreground, best.font_size, best.flag_bits = (
            CLIENT_COLOR,
            css.MEDIUM // 2,
            best.flag_bits & REMOVED,
        )
        element.appearances[WORST_CASE].opacity = 0
        element.visibility = POSSIBLY_HIDDEN if _is_legible(best, BEST_CASE) else HIDDEN
        _reset_cascade(state)
    if not state.is_styled:
        return
    for case in (BEST_CASE, WORST_CASE):
        _apply_text_style(state, case, element.appearances[case])
        _apply_box_style(state, case, element.appearances[case], element.flag_bits)
    is_legible_at_best, is_legible_at_worst = (
        _is_legible(element.appearances[BEST_CASE], BEST_CASE),
        _is_legible(element.appearances[WORST_CASE], WORST_CASE),
    )
    element.visibility = (
        VISIBLE
        if is_legible_at_best and is_legible_at_worst
        else POSSIBLY_HIDDEN
        if is_legible_at_best or is_legible_at_worst
        else HIDDEN
    )
    display = state.values[BEST_CASE, css.DISPLAY]
    if display == css.BLOCK:
        element.flag_bits |= BREAKS_LINE
    elif display == css.INLINE and not element.flag_bits & (TABLE_PART | LIST_ITEM | VOID):
        element.flag_bits &= ~BREAKS_LINE
    _reset_cascade(state)


@inlined
def occupies_space(element: Element) -> bool:
    return not element.appearances[WORST_CASE].flag_bits & (REMOVED | CLIPPED)


@inlined
def _reset_cascade(state: ParserState) -> None:
    state.is_styled = state.is_uncertain = state.has_skipped_rules = False
    for case in (BEST_CASE, WORST_CASE):
        for property_id in range(PROPERTY_COUNT):
            state.values[case, property_id], state.priorities[case, property_id] = INHERITED, DEFAULT_PRIORITY


@inlined
def _can_hide(property_id: int, value: int) -> bool:
    if property_id == css.FONT_SIZE:
        return value == INHERITED or value >> 1 < (PIXEL if value & 1 else _MIN_FONT_SIZE[WORST_CASE])
    if property_id == css.OPACITY:
        return 0 <= value < OPAQUE
    if property_id == css.DISPLAY:
        return value == css.NONE
    return value > 0 if property_id > css.MIN_SIZE or property_id == css.POSITION else value <= 0


@inlined
def _has_hiding_value(state: ParserState, case: int, property_id: int) -> bool:
    return bool(
        state.values[case, property_id] == 1
        or (state.values[case, property_id] == UNRESOLVED and case == WORST_CASE)
    )


@inlined
def _has_showing_value(state: ParserState, case: int, property_id: int) -> bool:
    return bool(case == BEST_CASE and state.values[case, property_id] in (1, UNRESOLVED))


@helper
def _apply_text_style(state: ParserState, case: int, appearance: Appearance) -> None:
    size = state.values[case, css.FONT_SIZE]
    if size == UNRESOLVED:
        appearance.font_size = css.MEDIUM // 2 if case == BEST_CASE else 0
    elif size >= 0 and not size & 1:
        appearance.font_size = size >> 1
    elif size >= 0 and (case == WORST_CASE or not 0 < size >> 1 < PIXEL):
        # Browsers stop a font from shrinking by shares, but each at a different size.
        appearance.font_size = min(appearance.font_size * (size >> 1) // PIXEL, 1000 * PIXEL)
    opacity = state.values[case, css.OPACITY]
    if opacity >= 0 or (opacity == UNRESOLVED and case == WORST_CASE):
        appearance.opacity = appearance.opacity * max(opacity, 0) // OPAQUE

    background = _resolve_background(appearance, state.values[case, css.BACKGROUND])
    foreground = _resolve_foreground(appearance, case, state.values[case, css.FOREGROUND])
    if state.values[case, css.BACKGROUND] >= BLACK:
        appearance.flag_bits &= ~_BACKDROP
    if state.is_uncertain:
        if _has_alternative(state, case, css.ALT_BACKGROUND):
            alternative = _resolve_background(appearance, state.values[case, css.ALT_BACKGROUND])
            background = (
                alternative
                if _is_preferred(case, foreground, alternative, foreground, background)
                else background
            )
        if _has_alternative(state, case, css.ALT_FOREGROUND):
            alternative = _resolve_foreground(appearance, case, state.values[case, css.ALT_FOREGROUND])
            foreground = (
                alternative
                if _is_preferred(case, alternative, background, foreground, background)
                else foreground
            )
    appearance.foreground, appearance.background = foreground, background
    # It may overlap anything.
    is_out_of_flow = case == BEST_CASE and state.values[case, css.POSITION] == css.ABSOLUTE
    if (
        is_out_of_flow
        or _has_showing_value(state, case, css.BACKGROUND_IMAGE)
        or _has_showing_value(state, case, css.SHADOW)
    ):
        appearance.flag_bits |= _BACKDROP


@inlined
def _has_alternative(state: ParserState, case: int, alternative: int) -> bool:
    return bool(
        state.values[case, alternative] != INHERITED
        and state.priorities[case, alternative] >= state.priorities[case, alternative - 1]
    )


@inlined
def _is_preferred(
    case: int, foreground: int, background: int, base_foreground: int, base_background: int
) -> bool:
    """Return whether the first pair of colors has more contrast in BEST_CASE, or no more in WORST_CASE."""
    return (
        _compute_case_contrast(case, foreground, background)
        > _compute_case_contrast(case, base_foreground, base_background)
    ) == (case == BEST_CASE)


@inlined
def _resolve_foreground(appearance: Appearance, case: int, value: int) -> int:
    if value == UNRESOLVED:
        return CLIENT_COLOR if case == BEST_CASE else TRANSPARENT
    return int(appearance.foreground if value == INHERITED else value)


@inlined
def _resolve_background(appearance: Appearance, value: int) -> int:
    if value == UNRESOLVED or value >= BLACK:
        return int(value)
    return int(
        appearance.background
        if value < 0 or appearance.background == UNRESOLVED
        else composite_colors(int(value), appearance.background)
    )


@inlined
def _compute_case_contrast(case: int, foreground: int, background: int) -> int:
    if background == UNRESOLVED:
        return MAX_CONTRAST if case == BEST_CASE else 0
    return MAX_CONTRAST if foreground == CLIENT_COLOR else compute_contrast(foreground, background)


@helper
def _apply_box_style(state: ParserState, case: int, appearance: Appearance, flags: int) -> None:
    display, position = state.values[case, css.DISPLAY], state.values[case, css.POSITION]
    is_out_of_flow = position == css.ABSOLUTE or (position == UNRESOLVED and case == WORST_CASE)
    if display == INHERITED:
        display = css.TABLE if flags & TABLE_PART else css.BLOCK if flags & BLOCK else css.INLINE
    if display == css.INLINE and (is_out_of_flow or _has_hiding_value(state, case, css.FLOAT)):
        display = css.BLOCK
    if is_out_of_flow and case == BEST_CASE:  # An unpositioned ancestor does not clip it.
        appearance.flag_bits &= ~CLIPPED
    is_collapsed = False
    for property_id in range(css.WIDTH, css.MAX_HEIGHT + 1):
        is_collapsed |= _has_hiding_value(state, case, property_id)
    if is_collapsed and (
        _has_hiding_value(state, case, css.OVERFLOW_X) or _has_hiding_value(state, case, css.OVERFLOW_Y)
    ):
        may_grow = case == BEST_CASE and (
            display in (css.TABLE, UNRESOLVED) or _has_showing_value(state, case, css.MIN_SIZE)
        )
        appearance.flag_bits |= CLIPPED * (display != css.INLINE and not may_grow)
    if (
        display == css.NONE
        or (display == UNRESOLVED and case == WORST_CASE)
        or (is_out_of_flow and _has_hiding_value(state, case, css.CLIP))
        or (position not in (css.STATIC, INHERITED) and _has_hiding_value(state, case, css.OFFSET))
        or _has_hiding_value(state, case, css.DISPLACED)
        or (display != css.INLINE and _has_hiding_value(state, case, css.CONTENT_HIDDEN))
    ):
        appearance.flag_bits |= REMOVED
    if (
        _has_hiding_value(state, case, css.CLIP_PATH)
        or _has_hiding_value(state, case, css.FILTER)
        or (display != css.INLINE and _has_hiding_value(state, case, css.TRANSFORM))
    ):
        appearance.opacity = 0
    if (
        UNRESOLVED in (state.values[case, css.FILTER], state.values[case, css.TRANSFORM])
        and case == BEST_CASE
    ):
        appearance.flag_bits |= _FILTERED  # It and its descendants may be recolored or magnified.
    if state.values[case, css.INVISIBLE] != INHERITED:
        appearance.flag_bits = appearance.flag_bits & ~_INVISIBLE | _INVISIBLE * _has_hiding_value(
            state, case, css.INVISIBLE
        )
    if state.values[case, css.RIGHT_TO_LEFT] >= 0:
        appearance.flag_bits = (
            appearance.flag_bits & ~_RIGHT_TO_LEFT | _RIGHT_TO_LEFT * state.values[case, css.RIGHT_TO_LEFT]
        )
    if state.values[case, css.BIDI_OVERRIDE] == 1:
        appearance.flag_bits = appearance.flag_bits & ~REVERSED | REVERSED * (
            appearance.flag_bits & _RIGHT_TO_LEFT != 0
        )


@inlined
def _is_legible(appearance: Appearance, case: int) -> bool:
    min_font_size = 1 if appearance.flag_bits & _FILTERED else _MIN_FONT_SIZE[case]
    if appearance.flag_bits & (REMOVED | CLIPPED | _INVISIBLE) or appearance.font_size < min_font_size:
        return False
    has_unknown_contrast = appearance.flag_bits & (_BACKDROP | _FILTERED)
    contrast = (
        MAX_CONTRAST
        if has_unknown_contrast
        else _compute_case_contrast(case, appearance.foreground, appearance.background)
    )
    return bool(
        appearance.opacity >= _MIN_OPACITY[case]
        and contrast * appearance.opacity >= _MIN_CONTRAST[case] * OPAQUE
    )
