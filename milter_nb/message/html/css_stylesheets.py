"""Collects the rules of all stylesheets before the text is scanned, since they style earlier text too.

Bounds: blocks beyond MAX_BLOCK_DEPTH are not pushed, and declarations that do not fit mark an overflow.
"""

from milter_nb.message.html.css_declarations import add_declaration
from milter_nb.message.html.css_selectors import add_rules
from milter_nb.message.html.css_tokenizer import (
    NOT_A_NUMBER,
    TokenBuffer,
    convert_to_pixels,
    fill_token_buffer,
    find_next_word,
    find_word_end,
    read_number,
    skip_space,
)
from milter_nb.message.html.parser_state import (
    BUCKET_COUNT,
    CERTAIN,
    MAX_BLOCK_DEPTH,
    MAX_STORED_DECLARATIONS,
    NEVER,
    POSSIBLE,
    SHOW_ONLY,
    ParserState,
)
from milter_nb.message.html.tokenizer import (
    RAW_TEXT,
    STYLESHEET,
    UNIVERSAL_KEY,
    find_next_attribute,
    find_next_tag,
    find_raw_text_end,
    find_tag_end,
    is_tag_end,
    read_attribute,
    read_tag_name,
    skip_comment,
)
from milter_nb.native.jit import helper, inlined
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import get_item, is_letter, skip_whitespace

_MIN_VIEWPORT_WIDTH, _MAX_MOBILE_WIDTH, _MAX_VIEWPORT_WIDTH = 320, 768, 1920  # In pixels.
_SELECTOR_BYTE_STEPS = 40
_STRIDE = 256


@helper
def collect_rules(html: bytes, state: ParserState) -> None:
    """Replace the rules in `state` with those of the <style> elements in `html`."""
    if state.has_rules:
        for bucket in range(BUCKET_COUNT):
            state.buckets[bucket] = state.overflowed[bucket] = 0
    state.rule_count, state.condition_count, state.declaration_count, state.selectors_end = 1, 0, 0, 0
    state.has_rules = state.has_attribute_selectors = False
    position, end, scan_end = 0, len(html), _find_last_style_tag(html)
    while position < scan_end:
        tag = find_next_tag(html, position, end)
        if tag == end:
            break
        start = tag + 1 + (get_item(html, tag + 1) == ord("/"))
        if start == end or not is_letter(get_item(html, start)):
            position = skip_comment(html, tag, end)
            continue
        name, flags, stop = read_tag_name(html, start)
        position = find_tag_end(html, stop)
        if flags & RAW_TEXT and start == tag + 1:
            content_start, position = position, find_raw_text_end(html, name, stop - start, position)
            if flags & STYLESHEET:
                _read_stylesheet(
                    html, content_start, position, state, _evaluate_style_attributes(html, stop, state)
                )


@helper
def _find_last_style_tag(html: bytes) -> int:
    """Return an index past the last `<sty`, or 0. The loop is branch-free, so LLVM vectorizes it."""
    for end in range(len(html) - 3, 0, -_STRIDE):
        has_match = False
        for index in range(max(end - _STRIDE, 0), end):
            has_match |= (
                (get_item(html, index) == ord("<"))
                & (get_item(html, index + 1) | 32 == ord("s"))
                & (get_item(html, index + 2) | 32 == ord("t"))
                & (get_item(html, index + 3) | 32 == ord("y"))
            )
        if has_match:
            return end
    return 0


@helper
def _evaluate_style_attributes(html: bytes, position: int, state: ParserState) -> int:
    """Return the certainty that a stylesheet applies, from `media` and `type` attributes at `position`."""
    certainty, position = CERTAIN, find_next_attribute(html, position)
    while not is_tag_end(html, position):
        name = position
        stop, value, value_end, position = read_attribute(html, name)
        size = fill_token_buffer(html, value, value_end, state, True)[0]
        if stop - name == 5 and has_prefix(html, name, stop, "media"):
            certainty = min(certainty, _evaluate_media_list(state.token_buffer, 0, size))
        elif stop - name == 4 and has_prefix(html, name, stop, "type") and size:
            certainty = min(
                certainty,
                CERTAIN if size == 8 and has_prefix(state.token_buffer, 0, size, "text/css") else SHOW_ONLY,
            )
    return certainty


@helper
def _read_stylesheet(html: bytes, position: int, end: int, state: ParserState, certainty: int) -> None:
    buffer, depth, excess_depth, has_stray_text = state.token_buffer, 0, 0, False
    state.blocks[0].certainty, state.blocks[0].start, state.blocks[0].end = certainty, 0, 0
    first, has_capacity = state.declaration_count, True
    while position < end:
        start = _skip_comment_delimiters(html, position, end)
        size, position, stop = fill_token_buffer(html, start, end, state, False)
        block = state.blocks[depth]
        if stop != ord("{") and block.end and block.certainty != NEVER:
            previous_count = state.declaration_count
            add_declaration(state, size)
            if state.declaration_count > MAX_STORED_DECLARATIONS:
                state.declaration_count, has_capacity = previous_count, False
        is_at_rule = get_item(buffer, 0) == ord("@")
        certainty = block.certainty
        if stop == ord("{"):
            # Nesting is unsupported, and a browser treats stray text as part of the next selector.
            is_ambiguous = has_stray_text or (block.end and not is_at_rule)
            certainty = min(certainty, _evaluate_at_rule(buffer, size), POSSIBLE if is_ambiguous else CERTAIN)
        has_stray_text = (
            not block.end
            and stop != ord("{")
            and (not is_at_rule if stop == ord(";") else size > 0 or depth == 0)
        )
        if stop != ord(";") and (state.declaration_count > first or not has_capacity):
            _add_block(html, state, depth, first, has_capacity)
            first, has_capacity = state.declaration_count, True
        if stop == ord("{") and depth + 1 < MAX_BLOCK_DEPTH:
            depth += 1
            inner = state.blocks[depth]
            inner.certainty = certainty
            inner.start, inner.end = (block.start, block.end) if is_at_rule else (start, position)
        elif stop == ord("{"):
            excess_depth += 1
            state.overflowed[UNIVERSAL_KEY] = state.has_rules = True
        elif stop == ord("}"):
            depth, excess_depth = max(depth - (excess_depth == 0), 0), max(excess_depth - 1, 0)
    if state.declaration_count > first or not has_capacity:
        _add_block(html, state, depth, first, has_capacity)


@helper
def _add_block(html: bytes, state: ParserState, depth: int, first: int, has_capacity: bool) -> None:
    """Add rules for the block at `depth`, with the declarations from `first` on.

    Selectors are parsed only now, because most blocks declare nothing that affects visibility.
    """
    block = state.blocks[depth]
    state.has_rules = True
    if block.end <= state.selectors_end:  # A nested block makes us parse the selectors again.
        state.steps_left -= _SELECTOR_BYTE_STEPS * (block.end - block.start)
        if state.steps_left <= 0:
            state.overflowed[UNIVERSAL_KEY] = True
            state.declaration_count = first
            return
    state.selectors_end = max(state.selectors_end, block.end)
    size = fill_token_buffer(html, block.start, block.end, state, False)[0]
    add_rules(state, size, first, block.certainty, has_capacity)


@inlined
def _skip_comment_delimiters(html: bytes, start: int, end: int) -> int:
    """Stylesheets are often wrapped in an HTML comment."""
    while True:
        start = skip_whitespace(html, start, end)
        delimiter_size = 4 * has_prefix(html, start, end, "<!--") + 3 * has_prefix(html, start, end, "-->")
        delimiter_size += 9 * has_prefix(html, start, end, "<![cdata[")
        if not delimiter_size:
            return start
        start += delimiter_size


@helper
def _evaluate_at_rule(buffer: TokenBuffer, size: int) -> int:
    if get_item(buffer, 0) != ord("@"):
        return CERTAIN
    if has_prefix(buffer, 0, size, "@media"):
        return _evaluate_media_list(buffer, len("@media"), size)
    is_conditional = has_prefix(buffer, 0, size, "@supports") or has_prefix(buffer, 0, size, "@container")
    return (
        POSSIBLE
        if is_conditional or has_prefix(buffer, 0, size, "@layer") or has_prefix(buffer, 0, size, "@scope")
        else NEVER
    )


@helper
def _evaluate_media_list(buffer: TokenBuffer, start: int, end: int) -> int:
    certainty = NEVER if start < end else CERTAIN
    while start < end:
        comma = find_byte(buffer, ord(","), start, end)
        certainty, start = max(certainty, _evaluate_media_query(buffer, start, comma)), comma + 1
    return certainty


@helper
def _evaluate_media_query(buffer: TokenBuffer, start: int, end: int) -> int:
    """Return the certainty that a media query matches a light-themed screen of any common width."""
    certainty, min_width, max_width, is_negated = (
        CERTAIN,
        float(_MIN_VIEWPORT_WIDTH),
        float(_MAX_VIEWPORT_WIDTH),
        False,
    )
    start = find_next_word(buffer, start, end)
    while start < end:
        stop = find_word_end(buffer, start, end)
        if get_item(buffer, start) == ord("("):
            name, colon = skip_space(buffer, start + 1), find_byte(buffer, ord(":"), start, stop)
            value = skip_space(buffer, min(colon + 1, stop))
            amount, unit, _ = read_number(buffer, value)
            is_width = unit != NOT_A_NUMBER and (
                has_prefix(buffer, name + 3, colon, "-width")
                or has_prefix(buffer, name + 3, colon, "-device-width")
            )
            if is_width and has_prefix(buffer, name, colon, "min"):
                min_width = max(min_width, convert_to_pixels(amount, unit))
            elif is_width and has_prefix(buffer, name, colon, "max"):
                max_width = min(max_width, convert_to_pixels(amount, unit))
            else:
                certainty = min(certainty, SHOW_ONLY if has_prefix(buffer, value, stop, "dark") else POSSIBLE)
        elif has_prefix(buffer, start, stop, "not"):
            is_negated = True
        elif stop - start == 2 and has_prefix(buffer, start, stop, "or"):
            return POSSIBLE
        elif not (
            (
                stop - start == 3
                and (has_prefix(buffer, start, stop, "all") or has_prefix(buffer, start, stop, "and"))
            )
            or (stop - start == 4 and has_prefix(buffer, start, stop, "only"))
            or (stop - start == 6 and has_prefix(buffer, start, stop, "screen"))
        ):
            certainty = NEVER
        start = find_next_word(buffer, stop, end)
    if min_width > max_width:
        certainty = NEVER
    elif min_width > _MIN_VIEWPORT_WIDTH or max_width < _MAX_VIEWPORT_WIDTH:
        certainty = min(certainty, SHOW_ONLY if max_width <= _MAX_MOBILE_WIDTH else POSSIBLE)
    if is_negated:
        return CERTAIN if certainty == NEVER else NEVER if certainty == CERTAIN else POSSIBLE
    return certainty
