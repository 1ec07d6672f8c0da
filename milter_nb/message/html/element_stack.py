"""The stack of open elements: the styles that start tags declare, and the elements that each tag closes.

Bounds: `state.elements` has an entry beyond MAX_DEPTH, and keys that do not fit are dropped.
"""

from milter_nb.message.html import css_declarations as css
from milter_nb.message.html.css_cascade import (
    ATTRIBUTE_PRIORITY,
    DEFAULT_PRIORITY,
    INLINE_PRIORITY,
    apply_declarations,
    compute_style,
    declare_value,
    reset_canvas,
)
from milter_nb.message.html.css_colors import BLACK, TRANSPARENT, parse_color, parse_legacy_color
from milter_nb.message.html.css_declarations import add_declaration, add_value, look_up_property
from milter_nb.message.html.css_selectors import apply_rules, get_bloom_bit
from milter_nb.message.html.css_tokenizer import fill_token_buffer
from milter_nb.message.html.parser_state import (
    CERTAIN,
    MAX_DEPTH,
    MAX_KEYS,
    MAX_STORED_DECLARATIONS,
    POSSIBLE,
    SHOW_ONLY,
    STYLE_CACHE_SIZE,
    Element,
    ParserState,
)
from milter_nb.message.html.tokenizer import (
    ANCHOR,
    ATTRIBUTE_SEED,
    BDO,
    BLOCK,
    BODY,
    BODY_KEY,
    BREAKS_LINE,
    CELL,
    CLASS_SEED,
    COLLAPSED,
    CONTROL,
    FALLBACK,
    FONT,
    FORM,
    FORMATTING,
    HAS_BGCOLOR,
    HTML_KEY,
    ID_SEED,
    IMAGE,
    IN_TABLE,
    LIST,
    LIST_ITEM,
    PARAGRAPH,
    ROOT,
    ROW,
    ROW_GROUP,
    SMALL,
    SVG,
    TABLE,
    TABLE_PART,
    TBODY_KEY,
    UNIVERSAL_KEY,
    UNRENDERED,
    VOID,
    find_next_attribute,
    hash_child_index,
    hash_key,
    is_tag_end,
    read_attribute,
)
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import UNKNOWN, KeywordTable, build_grouped_table, look_up_keyword
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import SPACE, get_item, skip_whitespace

BODY_DEPTH = 2
_MAX_SEARCH_DEPTH = 32  # The number of open elements that an implied end tag searches.
_BUTTON_FACE = BLACK | 0xEFEFEF
_RESERVED_KEY_COUNT = 3  # UNIVERSAL_KEY, the tag name and the child index.
_HAS_DEFAULT_STYLE = ANCHOR | CONTROL | TABLE | SMALL | BDO | COLLAPSED | FALLBACK
_STYLE, _CLASS, _ID, _HIDDEN, _OPEN, _COLOR, _TEXT, _SIZE, _BGCOLOR, _BACKGROUND, _DIR = range(11)
_HREF, _ACTION, _SRC, _FILL, _PROPERTY = range(11, 16)


@constant
def _get_attribute_table() -> KeywordTable:
    return build_grouped_table(
        {_STYLE: "style", _CLASS: "class", _ID: "id", _HIDDEN: "hidden", _OPEN: "open", _COLOR: "color"}
        | {_TEXT: "text", _SIZE: "size", _BGCOLOR: "bgcolor", _BACKGROUND: "background", _DIR: "dir"}
        | {_HREF: "href xlink:href", _ACTION: "action", _SRC: "src", _FILL: "fill"}
        | {_PROPERTY: "display visibility opacity font-size"}
    )


@helper
def open_document(html: bytes, state: ParserState) -> int:
    """Open the html and body elements, whose tags are optional. Return the depth."""
    reset_canvas(state)
    state.elements[0].child_count = 0
    for index in range(STYLE_CACHE_SIZE):
        state.style_cache[index].start = state.style_cache[index].end = 0
    _insert_implied_element(html, state, 1, HTML_KEY, ROOT)
    _insert_implied_element(html, state, BODY_DEPTH, BODY_KEY, BODY)
    return BODY_DEPTH


@helper
def start_element(
    html: bytes, position: int, state: ParserState, depth: int, name: int, flags: int
) -> tuple[int, int, int, int]:
    """Read the start tag whose name ends at `position`, into the stack entry after its parent.

    `depth` is the current depth, `name` the key of the tag name, and `flags` the element's flags.

    Return the parent's depth, the index after the tag, and the span of its link.
    """
    certainty = CERTAIN
    if flags & (ROOT | BODY):
        level = 1 if flags & ROOT else BODY_DEPTH
        if (
            depth == BODY_DEPTH
            and not (state.elements[level].flag_bits | state.elements[depth].flag_bits) & HAS_BGCOLOR
        ):
            depth, flags = level - 1, flags | HAS_BGCOLOR * (level == BODY_DEPTH)
            state.elements[depth].child_count = 0
        else:
            certainty = POSSIBLE  # A browser keeps only the attributes that the first such tag lacks.
    elif flags & BLOCK and not flags & VOID:
        depth = _apply_implied_end_tags(state, depth, flags)
        if flags & TABLE_PART and not flags & TABLE and not state.elements[depth].flag_bits & IN_TABLE:
            certainty = POSSIBLE  # A browser drops the tag, unless the mail is shown inside a table.
        elif flags & ROW and state.elements[depth].flag_bits & TABLE and depth < MAX_DEPTH:
            depth += 1
            _insert_implied_element(html, state, depth, TBODY_KEY, BLOCK | ROW_GROUP)
    position, link, link_end = _read_element(html, position, state, depth + 1, name, flags, certainty)
    if depth == 0:
        _insert_implied_element(html, state, BODY_DEPTH, BODY_KEY, BODY)
    return depth, position, link, link_end


@helper
def push_element(state: ParserState, depth: int) -> int:
    """Make the element just read the parent of what follows. Return the new depth."""
    if depth < MAX_DEPTH:
        return max(depth + 1, BODY_DEPTH)
    top, unpushed = state.elements[depth], state.elements[depth + 1]
    if top.visibility != unpushed.visibility:  # Its end tag cannot be matched.
        state.is_limit_exceeded = state.has_skipped_rules = True
        compute_style(state, top, state.elements[0])
    return depth


@helper
def end_element(state: ParserState, depth: int, name: int, flags: int) -> int:
    """Return the depth after the end tag `name`. It closes nothing outside a table, or if inline, a block."""
    scope_flags = TABLE if flags & (TABLE_PART | BLOCK | FORMATTING) else BLOCK
    for level in range(
        depth, BODY_DEPTH if state.steps_left > 0 else max(depth - _MAX_SEARCH_DEPTH, BODY_DEPTH), -1
    ):
        if state.elements[level].name == name:
            return level - 1
        if state.elements[level].flag_bits & scope_flags:
            break
        state.steps_left -= 2
    return depth


@inlined
def _apply_implied_end_tags(state: ParserState, depth: int, flags: int) -> int:
    """Return the depth after closing what a new block with `flags` implicitly ends, as <li> ends <li>."""
    closed_flags = PARAGRAPH | flags & (LIST_ITEM | CELL | ROW) | CELL * (flags & ROW != 0)
    scope_flags = TABLE | ROW_GROUP | (0 if flags & (CELL | ROW) else LIST | CELL)
    for level in range(depth, max(depth - _MAX_SEARCH_DEPTH, BODY_DEPTH), -1):
        if state.elements[level].flag_bits & closed_flags:
            depth = level - 1
        elif state.elements[level].flag_bits & scope_flags:
            break
    return depth


@inlined
def _insert_implied_element(html: bytes, state: ParserState, depth: int, name: int, flags: int) -> None:
    _read_element(html, len(html), state, depth, name, flags, CERTAIN)


@helper
def _read_element(
    html: bytes, position: int, state: ParserState, depth: int, name: int, flags: int, certainty: int
) -> tuple[int, int, int]:
    """Initialize the element at `depth` from the attributes at `position`, and compute its style.

    Return the index after the tag, and the span of its link target.
    """
    element, parent = state.elements[depth], state.elements[depth - 1]
    element.name, element.child_count = name, 0
    element.flag_bits = flags | parent.flag_bits & (IN_TABLE | SVG)
    element.flag_bits |= IN_TABLE * (flags & TABLE != 0) | BREAKS_LINE * (flags & BLOCK != 0)
    if state.has_rules:
        _initialize_keys(state, element, parent)
    link_attribute = _HREF if flags & ANCHOR else _ACTION if flags & FORM else _SRC
    link = link_end = seen_attributes = 0
    position = find_next_attribute(html, position)
    while not is_tag_end(html, position):
        start = position
        stop, value, value_end, position = read_attribute(html, start)
        attribute = look_up_keyword(_get_attribute_table(), html, start, stop, True)
        if attribute != UNKNOWN and attribute != _PROPERTY:
            if seen_attributes >> attribute & 1:  # A browser ignores duplicate attributes.
                continue
            seen_attributes |= 1 << attribute
        if state.has_attribute_selectors:
            key = hash_key(ATTRIBUTE_SEED, html, start, stop, True)
            _add_key(state, element, key)
            if attribute not in (_STYLE, _HREF, _SRC):
                _add_key(state, element, hash_key(key, html, value, value_end, False))
        if attribute == link_attribute:
            link, link_end = value, value_end
        elif attribute == _STYLE:
            _declare_style(html, value, value_end, state, certainty)
        elif attribute in (_CLASS, _ID):
            if state.has_rules:
                _add_name_keys(
                    html, value, value_end, state, element, CLASS_SEED if attribute == _CLASS else ID_SEED
                )
        elif attribute == _PROPERTY:
            if element.flag_bits & SVG:
                first, size = (
                    state.declaration_count,
                    fill_token_buffer(html, value, value_end, state, True)[0],
                )
                add_value(state, look_up_property(html, start, stop), 0, size)
                apply_declarations(state, first, state.declaration_count, ATTRIBUTE_PRIORITY, certainty)
                state.declaration_count = first
        elif attribute != UNKNOWN:
            _declare_attribute(html, value, value_end, state, attribute, element.flag_bits, certainty)
    if flags & _HAS_DEFAULT_STYLE:
        _declare_defaults(state, flags, seen_attributes)
    if state.has_rules:
        apply_rules(state, depth)
    compute_style(state, element, parent)
    return min(position + 1, len(html)), link, link_end


@helper
def _declare_defaults(state: ParserState, flags: int, seen_attributes: int) -> None:
    """Apply the user-agent stylesheet. `seen_attributes` is a bit set of the element's attributes."""
    if flags & ANCHOR and seen_attributes >> _HREF & 1:
        declare_value(state, css.FOREGROUND, css.CLIENT_COLOR, DEFAULT_PRIORITY, CERTAIN)
    elif flags & CONTROL:
        declare_value(state, css.FOREGROUND, BLACK, DEFAULT_PRIORITY, CERTAIN)
        declare_value(state, css.BACKGROUND, _BUTTON_FACE, DEFAULT_PRIORITY, CERTAIN)
        declare_value(state, css.FONT_SIZE, css.MEDIUM, DEFAULT_PRIORITY, CERTAIN)
    elif flags & TABLE and state.is_quirks_mode:  # Tables then inherit no font or color.
        declare_value(state, css.FONT_SIZE, css.MEDIUM, DEFAULT_PRIORITY, SHOW_ONLY)
        declare_value(state, css.FOREGROUND, BLACK, DEFAULT_PRIORITY, SHOW_ONLY)
    elif flags & SMALL:
        declare_value(state, css.FONT_SIZE, css.SMALLER, DEFAULT_PRIORITY, CERTAIN)
    elif flags & BDO:
        declare_value(state, css.BIDI_OVERRIDE, 1, DEFAULT_PRIORITY, CERTAIN)
    elif flags & (COLLAPSED | FALLBACK) and not (flags & BLOCK and seen_attributes >> _OPEN & 1):
        property_id = css.DISPLAY if flags & COLLAPSED else css.DISPLACED
        declare_value(
            state, property_id, css.NONE if flags & COLLAPSED else css.UNRESOLVED, DEFAULT_PRIORITY, CERTAIN
        )


@helper
def _declare_style(html: bytes, start: int, end: int, state: ParserState, certainty: int) -> None:
    """Apply the style attribute html[start:end]. Cache the result, since newsletters repeat long styles."""
    if start == end:
        return
    middle = (start + end) >> 1
    cached = state.style_cache[
        ((end - start) * 37 + get_item(html, middle) * 5 + get_item(html, (middle + end) >> 1))
        % STYLE_CACHE_SIZE
    ]
    if cached.end - cached.start == end - start and _are_spans_equal(html, cached.start, start, end - start):
        first, last = cached.first_declaration, cached.end_declaration
        apply_declarations(state, first, last, INLINE_PRIORITY, certainty)
        return
    first, position, is_cacheable = state.declaration_count, start, True
    while position < end:
        previous_count = state.declaration_count
        size, position, _ = fill_token_buffer(html, position, end, state, True)
        add_declaration(state, size)
        if state.declaration_count > previous_count:
            apply_declarations(state, previous_count, state.declaration_count, INLINE_PRIORITY, certainty)
        if state.declaration_count > MAX_STORED_DECLARATIONS:
            state.declaration_count, is_cacheable = first, False
    if is_cacheable:
        cached.start, cached.end = start, end
        cached.first_declaration, cached.end_declaration = first, state.declaration_count


@inlined
def _are_spans_equal(html: bytes, other_start: int, start: int, size: int) -> bool:
    differs = False
    for index in range(size):
        differs |= get_item(html, other_start + index) != get_item(html, start + index)
    return not differs


@helper
def _declare_attribute(
    html: bytes, start: int, end: int, state: ParserState, attribute: int, flags: int, certainty: int
) -> None:
    property_id, value = UNKNOWN, 1
    if attribute == _HIDDEN:
        property_id, value = css.DISPLAY, css.NONE
    elif attribute == _DIR:
        property_id, value = (
            css.RIGHT_TO_LEFT,
            int(end - start == 3 and has_prefix(html, start, end, "rtl")),
        )
    elif attribute == _SIZE and flags & FONT:
        property_id, value = css.FONT_SIZE, css.MEDIUM
    elif attribute == _BACKGROUND and flags & HAS_BGCOLOR and start < end:
        property_id = css.BACKGROUND_IMAGE
    elif attribute == _FILL and flags & SVG:  # The shapes behind the text are unknown.
        size = fill_token_buffer(html, start, end, state, True)[0]
        property_id, value = (css.FOREGROUND, max(parse_color(state.token_buffer, 0, size), TRANSPARENT))
        declare_value(state, css.BACKGROUND_IMAGE, 1, ATTRIBUTE_PRIORITY, certainty)
    elif flags & (
        HAS_BGCOLOR * (attribute == _BGCOLOR) | FONT * (attribute == _COLOR) | BODY * (attribute == _TEXT)
    ):
        property_id = css.BACKGROUND if attribute == _BGCOLOR else css.FOREGROUND
        value = parse_legacy_color(state.token_buffer, fill_token_buffer(html, start, end, state, True)[0])
    if property_id != UNKNOWN and value != UNKNOWN:
        declare_value(state, property_id, value, ATTRIBUTE_PRIORITY, certainty)


@inlined
def _initialize_keys(state: ParserState, element: Element, parent: Element) -> None:
    # The stack entry still describes the previous sibling, if there is one.
    element.previous_sibling_bloom = element.key_bloom if parent.child_count else 0
    element.earlier_siblings_bloom = (
        element.earlier_siblings_bloom | element.key_bloom if parent.child_count else 0
    )
    is_in_head = parent.child_count == 0 and parent.flag_bits & (BODY | HAS_BGCOLOR) == BODY
    is_in_head &= element.flag_bits & (UNRENDERED | VOID) != 0 and not element.flag_bits & (BLOCK | IMAGE)
    parent.child_count += not is_in_head
    element.first_key = element.end_key = parent.end_key
    element.key_bloom, element.ancestor_bloom = 0, parent.ancestor_bloom
    _add_key(state, element, UNIVERSAL_KEY)
    _add_key(state, element, element.name)
    _add_key(state, element, hash_child_index(parent.child_count))


@helper
def _add_key(state: ParserState, element: Element, key: int) -> None:
    key_count = element.end_key - element.first_key
    if element.end_key >= (
        MAX_KEYS if key_count < _RESERVED_KEY_COUNT else MAX_KEYS - _RESERVED_KEY_COUNT * (MAX_DEPTH + 2)
    ):
        state.is_limit_exceeded = state.has_skipped_rules = True
        return
    state.keys[element.end_key] = key
    element.end_key += 1
    element.key_bloom |= get_bloom_bit(key)


@helper
def _add_name_keys(
    html: bytes, start: int, end: int, state: ParserState, element: Element, seed: int
) -> None:
    if (
        find_byte(html, ord("&"), start, end) < end
    ):  # Character references are not decoded: ham does not use them.
        state.has_skipped_rules = True
    while start < end:
        first = start = skip_whitespace(html, start, end)
        while start < end and (seed == ID_SEED or get_item(html, start) > SPACE):
            start += 1
        if start > first:
            key = hash_key(seed, html, first, start, state.is_quirks_mode != 0)
            _add_key(state, element, key)
            element.ancestor_bloom |= get_bloom_bit(key)
