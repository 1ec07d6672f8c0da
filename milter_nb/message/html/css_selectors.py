"""Compiles CSS selectors to rules, and applies the rules that match an element.

A selector is a list of conditions, each either a test for one key of an element or a combinator.
Bounds: a rule that does not fit marks its bucket as overflowed. Matching is limited by `state.steps_left`.
"""

from milter_nb.message.html.css_cascade import ATTRIBUTE_PRIORITY, apply_declarations
from milter_nb.message.html.css_tokenizer import (
    MAX_TOKEN_BYTES,
    UNITLESS,
    find_name_end,
    find_word_end,
    read_number,
    skip_space,
)
from milter_nb.message.html.parser_state import (
    BUCKET_COUNT,
    CERTAIN,
    MAX_CONDITIONS,
    MAX_RULES,
    NEVER,
    POSSIBLE,
    Element,
    ParserState,
)
from milter_nb.message.html.tokenizer import (
    ATTRIBUTE_SEED,
    CLASS_SEED,
    HTML_KEY,
    ID_SEED,
    NAME_SEED,
    UNIVERSAL_KEY,
    hash_child_index,
    hash_key,
)
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.keywords import KeywordTable, build_grouped_table, look_up_keyword
from milter_nb.native.libc import find_byte
from milter_nb.native.octets import get_item

_HAS, _LACKS, _DESCENDANT, _CHILD, _NEXT_SIBLING, _LATER_SIBLING = range(6)
_TYPE_SPECIFICITY, _CLASS_SPECIFICITY, _ID_SPECIFICITY = 1, 1 << 5, 1 << 10
_ORDER_BITS = 14
_MAX_SELECTOR_CONDITIONS = 64
_STEP_COST = 8  # The cost of testing one condition, or of applying one declaration.
_HREF_KEY = hash_key(ATTRIBUTE_SEED, b"href", 0, 4, True)
_INACTIVE, _FIRST_CHILD, _NTH_CHILD, _ROOT, _LINK, _NOT, _UNSUPPORTED = range(7)


@constant
def _get_pseudo_class_table() -> KeywordTable:
    structural = "last-child only-child first-of-type last-of-type only-of-type nth-of-type nth-last-child"
    return build_grouped_table(
        {
            _INACTIVE: "hover active focus focus-within focus-visible visited target before after selection"
            " placeholder marker backdrop",
            _FIRST_CHILD: "first-child",
            _NTH_CHILD: "nth-child",
            _ROOT: "root",
            _LINK: "link any-link",
            _NOT: "not",
            _UNSUPPORTED: f"{structural} nth-last-of-type is where has empty checked lang"
            " first-line first-letter",
        }
    )


@inlined
def get_bloom_bit(key: int) -> int:
    return 1 << (key >> 20) % 62


@inlined
def _get_bucket(key: int) -> int:
    return key % BUCKET_COUNT


@helper
def add_rules(
    state: ParserState, size: int, first_declaration: int, certainty: int, has_capacity: bool
) -> None:
    """Add a rule for each selector in state.token_buffer[:size], with at most `certainty`.

    The rules use the declarations from `first_declaration` on. If those were truncated, `has_capacity` is
    false and the selectors' buckets are marked as overflowed instead.
    """
    first_rule, start, is_valid = state.rule_count, 0, True
    if size == MAX_TOKEN_BYTES:
        state.overflowed[_get_bucket(UNIVERSAL_KEY)] = True
    while start <= size:
        first = state.condition_count
        start, key, ancestor_bloom, specificity, match_certainty, is_known = _read_selector(
            state, start, size
        )
        is_valid &= is_known
        start += 1
        if (
            match_certainty == NEVER
            or not has_capacity
            or state.rule_count == MAX_RULES
            or first + 2 * _MAX_SELECTOR_CONDITIONS > MAX_CONDITIONS
        ):
            state.overflowed[_get_bucket(key)] |= match_certainty != NEVER
            state.condition_count = first
            continue
        rule = state.rules[state.rule_count]
        rule.key, rule.next, rule.certainty = (
            key,
            state.buckets[_get_bucket(key)],
            min(certainty, match_certainty),
        )
        rule.first_condition, rule.end_condition, rule.ancestor_bloom = (
            first,
            state.condition_count,
            ancestor_bloom,
        )
        rule.first_declaration, rule.end_declaration = first_declaration, state.declaration_count
        rule.priority = (
            min(specificity, 15 * _ID_SPECIFICITY) << _ORDER_BITS | ATTRIBUTE_PRIORITY + state.rule_count
        )
        state.buckets[_get_bucket(key)] = state.rule_count
        state.rule_count += 1
    if not is_valid:  # A browser drops the whole list if one selector is invalid.
        for index in range(first_rule, state.rule_count):
            state.rules[index].certainty = min(state.rules[index].certainty, POSSIBLE)


@helper
def _read_selector(state: ParserState, start: int, end: int) -> tuple[int, int, int, int, int, bool]:
    """Parse the selector at `start`, and append its conditions.

    Return its end, a key and the ancestor Bloom bits that every matching element has, its specificity,
    the certainty that the conditions are equivalent to it, and whether all its syntax was recognized.
    """
    buffer, first = state.token_buffer, state.condition_count
    subject, ancestor_bloom, specificity, certainty, is_known = UNIVERSAL_KEY, 0, 0, CERTAIN, True
    start = skip_space(buffer, start)
    while start < end and get_item(buffer, start) != ord(","):
        byte, key = get_item(buffer, start), 0
        if byte in (32, 62, 43, 126):  # Space > + ~
            start = skip_space(buffer, start)
            byte = get_item(buffer, start)
            if byte == ord(","):
                break
            condition_type = (
                _CHILD
                if byte == 62
                else _NEXT_SIBLING
                if byte == 43
                else _LATER_SIBLING
                if byte == 126
                else _DESCENDANT
            )
            start, subject = skip_space(buffer, start + (condition_type != _DESCENDANT)), UNIVERSAL_KEY
            ancestor_bloom *= condition_type in (_DESCENDANT, _CHILD)
            is_known &= start < end and get_item(buffer, start) not in (44, 62, 43, 126)
        else:
            if byte == ord(":"):
                start, condition_type, key, added_specificity, match_certainty, is_recognized = (
                    _read_pseudo_class(state, start, end)
                )
            else:
                start, key, added_specificity, match_certainty = _read_simple_selector(state, start, end)
                condition_type, is_recognized = _HAS, key != 0
            specificity, certainty, is_known = (
                specificity + added_specificity,
                min(certainty, match_certainty),
                is_known & is_recognized,
            )
            if key == 0:
                continue
            if condition_type == _HAS and (subject == UNIVERSAL_KEY or byte in (35, 46)):  # # .
                subject = key
                ancestor_bloom |= get_bloom_bit(key) * (byte in (35, 46))
        if state.condition_count - first == _MAX_SELECTOR_CONDITIONS:
            # Keep the rightmost conditions.
            state.condition_count, certainty = (first, min(certainty, POSSIBLE))
        condition = state.conditions[state.condition_count]
        condition.type, condition.key = condition_type, key
        state.condition_count += 1
    return (
        start,
        subject,
        ancestor_bloom,
        specificity,
        certainty if state.condition_count > first or specificity else NEVER,
        is_known,
    )


@helper
def _read_simple_selector(state: ParserState, start: int, end: int) -> tuple[int, int, int, int]:
    """Read a name, class, id or attribute. Return its end, key (or 0), specificity and certainty."""
    buffer, byte = state.token_buffer, get_item(state.token_buffer, start)
    if byte == ord("*"):
        return start + 1, UNIVERSAL_KEY, 0, CERTAIN
    if byte == ord("["):
        state.has_attribute_selectors = True
        close, name = find_byte(buffer, ord("]"), start, end), skip_space(buffer, start + 1)
        stop = find_name_end(buffer, name)
        key, operator = (hash_key(ATTRIBUTE_SEED, buffer, name, stop, True), skip_space(buffer, stop))
        certainty = CERTAIN if operator == close else POSSIBLE
        if get_item(buffer, operator) == ord("="):
            value = skip_space(buffer, operator + 1)
            is_quoted = get_item(buffer, value) == ord('"')
            stop = find_name_end(buffer, value + is_quoted)
            if stop + is_quoted == close:
                key, certainty = hash_key(key, buffer, value + is_quoted, stop, False), CERTAIN
        return min(close + 1, end), key, _CLASS_SPECIFICITY, certainty
    name = start + (byte in (35, 46))  # # .
    stop = find_name_end(buffer, name)
    if stop == name:
        return start + 1, 0, 0, POSSIBLE if byte == ord("&") else NEVER
    if name == start:
        return stop, hash_key(NAME_SEED, buffer, name, stop, True), _TYPE_SPECIFICITY, CERTAIN
    key = hash_key(ID_SEED if byte == ord("#") else CLASS_SEED, buffer, name, stop, state.is_quirks_mode != 0)
    return (
        stop,
        key,
        _ID_SPECIFICITY if byte == ord("#") else _CLASS_SPECIFICITY,
        POSSIBLE if 48 <= get_item(buffer, name) <= 57 else CERTAIN,
    )


@helper
def _read_pseudo_class(state: ParserState, start: int, end: int) -> tuple[int, int, int, int, int, bool]:
    """Return the end, condition type, key (or 0), specificity, certainty, and whether it is recognized."""
    buffer = state.token_buffer
    name = start + 1 + (get_item(buffer, start + 1) == ord(":"))
    stop = parenthesis = find_name_end(buffer, name)
    pseudo = look_up_keyword(_get_pseudo_class_table(), buffer, name, stop, True)
    if get_item(buffer, parenthesis) == ord("("):
        stop = find_word_end(buffer, parenthesis, end)
        if pseudo == _NOT and parenthesis + 1 < end:
            after, key, added_specificity, certainty = _read_simple_selector(state, parenthesis + 1, stop)
            if after == stop - 1 and certainty == CERTAIN:
                return stop, _LACKS, key, added_specificity, CERTAIN, True
        elif pseudo == _NTH_CHILD:
            child_index, unit, after = read_number(buffer, parenthesis + 1)
            if after == stop - 1 and unit == UNITLESS:
                return (
                    stop,
                    _HAS,
                    hash_child_index(max(int(child_index), 0)),
                    _CLASS_SPECIFICITY,
                    CERTAIN,
                    True,
                )
    elif pseudo in (_FIRST_CHILD, _ROOT, _LINK):
        state.has_attribute_selectors |= pseudo == _LINK
        key = HTML_KEY if pseudo == _ROOT else _HREF_KEY if pseudo == _LINK else hash_child_index(1)
        return stop, _HAS, key, _CLASS_SPECIFICITY, CERTAIN, True
    is_inactive = (
        pseudo == _INACTIVE or (pseudo < 0 and name == start + 2) or get_item(buffer, name) == ord("-")
    )
    return stop, _HAS, 0, _CLASS_SPECIFICITY, NEVER if is_inactive else POSSIBLE, pseudo >= 0


@helper
def apply_rules(state: ParserState, depth: int) -> None:
    """Cascade the declarations of the rules that match the element at `depth`."""
    element, is_uncertain = state.elements[depth], False
    for index in range(element.first_key, element.end_key):
        key = state.keys[index]
        is_uncertain |= state.overflowed[_get_bucket(key)] != 0
        rule_index = state.buckets[_get_bucket(key)]
        while rule_index and state.steps_left > 0:
            rule = state.rules[rule_index]
            state.steps_left -= _STEP_COST
            certainty = NEVER
            if rule.key == key and not rule.ancestor_bloom & ~element.ancestor_bloom:
                certainty = _match_conditions(state, rule.first_condition, rule.end_condition, depth)
            if certainty != NEVER:
                first, end = rule.first_declaration, rule.end_declaration
                state.steps_left -= 2 * _STEP_COST * (end - first)
                apply_declarations(state, first, end, rule.priority, min(certainty, rule.certainty))
            rule_index = rule.next
        is_uncertain |= rule_index != 0
    if is_uncertain:
        state.is_limit_exceeded = state.has_skipped_rules = True


@helper
def _match_conditions(state: ParserState, first: int, end: int, depth: int) -> int:
    """Return the certainty that state.conditions[first:end] match the element at `depth`.

    Match from right to left. On a mismatch, retry the latest descendant combinator with the next ancestor.
    """
    index, retry_index, retry_depth = end - 1, 0, 0
    while index >= first:
        state.steps_left -= _STEP_COST
        if state.steps_left <= 0:
            return POSSIBLE
        condition, element = state.conditions[index], state.elements[depth]
        if condition.type in (_HAS, _LACKS):
            is_match = _has_key(state, element, condition.key) == (condition.type == _HAS)
        elif condition.type in (_DESCENDANT, _CHILD):
            depth -= 1
            is_match = depth > 0
            if condition.type == _DESCENDANT:
                retry_index, retry_depth = index, depth
        else:  # Only a Bloom filter of the siblings' keys is stored.
            bloom = (
                element.previous_sibling_bloom
                if condition.type == _NEXT_SIBLING
                else element.earlier_siblings_bloom
            )
            sibling = state.conditions[max(index - 1, first)]
            if bloom and (sibling.type != _HAS or bloom & get_bloom_bit(sibling.key)):
                return POSSIBLE
            is_match = False
        if not is_match:
            if retry_depth <= 1:
                return NEVER
            retry_depth -= 1
            index, depth = retry_index, retry_depth
        index -= 1
    return CERTAIN


@inlined
def _has_key(state: ParserState, element: Element, key: int) -> bool:
    if element.key_bloom & get_bloom_bit(key):
        state.steps_left -= element.end_key - element.first_key
        for index in range(element.first_key, element.end_key):
            if state.keys[index] == key:
                return True
    return False
