"""One pass over HTML that separates visible text, possibly hidden text, tags and link targets.

Bounds: every index into the HTML is checked against its end, and writers stop when their buffers are full.
"""

from typing import Any

from numpy.typing import NDArray

from milter_nb.message.html.css_cascade import HIDDEN, POSSIBLY_HIDDEN, REVERSED, VISIBLE, occupies_space
from milter_nb.message.html.css_stylesheets import collect_rules
from milter_nb.message.html.element_stack import end_element, open_document, push_element, start_element
from milter_nb.message.html.links import write_link
from milter_nb.message.html.parser_state import WORST_CASE, Element
from milter_nb.message.html.redirector_spans import record_redirector
from milter_nb.message.html.tokenizer import (
    ANCHOR,
    BLOCK,
    BREAKS_LINE,
    CELL,
    FORM,
    IMAGE,
    RAW_TEXT,
    SVG,
    TABLE_PART,
    UNRENDERED,
    VOID,
    find_next_tag,
    find_raw_text_end,
    find_tag_end,
    read_tag_name,
    skip_comment,
    write_text,
)
from milter_nb.message.normalization import (
    POP_DIRECTIONAL_FORMATTING,
    RIGHT_TO_LEFT_OVERRIDE,
    is_full,
    write_character,
    write_run,
    write_separator,
)
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.libc import find_text, has_prefix
from milter_nb.native.octets import NEWLINE, SPACE, get_item, is_letter, skip_whitespace

_MAX_TAG_BYTES = 120


@kernel
def scan_html(
    html: bytes,
    states: NDArray[Any],
    steps_left: int,
    text: bytearray,
    possibly_hidden: bytearray,
    markup: bytearray,
    links: bytearray,
    sizes: tuple[int, int, int, int],
) -> tuple[tuple[int, int, int, int], int, int, int, bool, bool]:
    """Scan `html`, appending to `text`, `possibly_hidden`, `markup` and `links` at their `sizes`.

    `states` comes from `create_parser_states`, and `steps_left` is the budget for styling. Return the new
    sizes, the remaining steps, the number of non-canonical links in the message so far, the number of
    possible redirectors in `html`, whether any text was hidden, and whether a limit caused styles to be
    skipped.
    """
    state, end = states[0], len(html)
    text_size, possibly_hidden_size, markup_size, links_size = sizes
    state.steps_left, state.is_limit_exceeded = steps_left, False
    if markup_size == 0:  # A new message.
        state.host_count = state.noncanonical_link_count = 0
    state.is_quirks_mode = not _has_doctype(html)
    collect_rules(html, state)
    depth = open_document(html, state)
    position = raw_end = link = link_end = link_depth = 0
    anchor = anchor_end = anchor_depth = 0  # The target of the open anchor, until it has content.
    state.redirector_count = 0
    has_hidden_text = False
    while position < end and not is_full(text, text_size):
        tag = raw_end if raw_end > position else find_next_tag(html, position, end)
        top = state.elements[depth]
        text_start = skip_whitespace(html, position, tag)
        if text_start == tag:
            if position < tag and occupies_space(top):
                text_size = write_separator(text, text_size, SPACE)
            if position < tag and top.visibility == POSSIBLY_HIDDEN:
                possibly_hidden_size = write_separator(possibly_hidden, possibly_hidden_size, SPACE)
        elif top.visibility == VISIBLE:
            text_size = _write_element_text(html, position, tag, top, text, text_size)
            possibly_hidden_size = write_separator(possibly_hidden, possibly_hidden_size, SPACE)
        else:
            # A browser moves text outside any cell to before the table.
            if top.visibility == POSSIBLY_HIDDEN or top.flag_bits & TABLE_PART & ~CELL:
                possibly_hidden_size = _write_element_text(
                    html, position, tag, top, possibly_hidden, possibly_hidden_size
                )
            else:
                has_hidden_text |= get_item(html, text_start) != ord("&")
            if occupies_space(top) and (text_start > position or tag - text_start > 3):
                text_size = write_separator(text, text_size, SPACE)  # It leaves a visible gap.
        if link < link_end and text_start < tag and depth >= link_depth and top.visibility != HIDDEN:
            links_size, link_end = write_link(html, link, link_end, state, links, links_size, True), 0
        if anchor < anchor_end and text_start < tag and depth >= anchor_depth and top.visibility != HIDDEN:
            record_redirector(html, anchor, anchor_end, state, True)
            anchor_end = 0
        if tag == end:
            break
        is_closing = get_item(html, tag + 1) == ord("/")
        start = tag + 1 + is_closing
        if start == end or not is_letter(get_item(html, start)):
            if top.flag_bits & SVG and has_prefix(html, tag, end, "<![cdata["):
                position = tag + len("<![cdata[")
                raw_end = find_text(html, "]]>", position, end)
            elif has_prefix(html, tag, end, "]]>"):
                position = tag + 3
            else:
                position = skip_comment(html, tag, end)
            continue
        name, flags, stop = read_tag_name(html, start)
        if is_closing:
            previous, depth = depth, end_element(state, depth, name, flags)
            position = find_tag_end(html, stop)
            element = state.elements[min(depth + 1, previous)]
            breaks_line = element.flag_bits & BREAKS_LINE if depth < previous else flags & BLOCK
            link_end *= depth >= link_depth
            anchor_end *= depth >= anchor_depth
        else:
            depth, position, target, target_end = start_element(html, stop, state, depth, name, flags)
            element = state.elements[depth + 1]
            breaks_line = element.flag_bits & BREAKS_LINE
            if not is_full(markup, markup_size):
                markup_size = write_run(
                    html, tag, min(position, tag + _MAX_TAG_BYTES), markup, markup_size, SPACE
                )
            if link < link_end and flags & IMAGE and element.visibility != HIDDEN:
                links_size, link_end = write_link(html, link, link_end, state, links, links_size, True), 0
            if anchor < anchor_end and flags & IMAGE and element.visibility != HIDDEN:
                record_redirector(html, anchor, anchor_end, state, True)
                anchor_end = 0
            if target < target_end:
                if flags & ANCHOR and not flags & VOID:
                    anchor, anchor_end, anchor_depth = target, target_end, depth + 1
                elif flags & (ANCHOR | FORM):
                    record_redirector(html, target, target_end, state, False)
                previous = links_size + state.noncanonical_link_count
                links_size = write_link(html, target, target_end, state, links, links_size, flags & FORM != 0)
                if flags & ANCHOR and previous == links_size + state.noncanonical_link_count:
                    # Deferred until it has content.
                    link, link_end, link_depth = (target, target_end, depth + 1)
            is_self_closing = element.flag_bits & SVG and get_item(html, position - 2) == ord("/")
            if flags & RAW_TEXT and not is_self_closing:
                raw_end = find_raw_text_end(html, name, stop - start, position)
                position = raw_end if flags & UNRENDERED else position
            if not (flags & (VOID | UNRENDERED) or is_self_closing):
                depth = push_element(state, depth)
        if breaks_line:
            possibly_hidden_size = write_separator(possibly_hidden, possibly_hidden_size, SPACE)
            if occupies_space(element):
                text_size = write_separator(text, text_size, NEWLINE)
    text_size, possibly_hidden_size = (
        write_separator(text, text_size, NEWLINE),
        write_separator(possibly_hidden, possibly_hidden_size, NEWLINE),
    )
    sizes = text_size, possibly_hidden_size, markup_size, links_size
    return (
        sizes,
        state.steps_left,
        state.noncanonical_link_count,
        state.redirector_count,
        has_hidden_text,
        state.is_limit_exceeded != 0,
    )


@helper
def _has_doctype(html: bytes) -> bool:
    tag = find_next_tag(html, 0, len(html))
    return has_prefix(html, tag, len(html), "<!doctype")


@inlined
def _write_element_text(
    html: bytes, start: int, end: int, element: Element, text: bytearray, size: int
) -> int:
    if not element.appearances[WORST_CASE].flag_bits & REVERSED:
        return write_text(html, start, end, text, size)
    size = write_text(html, start, end, text, write_character(text, size, RIGHT_TO_LEFT_OVERRIDE))
    return write_character(text, size, POP_DIRECTIONAL_FORMATTING)
