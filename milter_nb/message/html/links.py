"""Writes link targets, one per line. Those with a non-canonical host are deferred to `urls`.

The first targets are written in full. After that only new hosts are written, and finally only clickable ones,
so that filler links cannot displace real ones.
Bounds: a line is started only if _MAX_LINE_BYTES fit.
"""

from milter_nb.message import limits
from milter_nb.message.html.parser_state import MAX_HOSTS, MAX_NONCANONICAL_LINKS, ParserState
from milter_nb.message.html.tokenizer import hash_key, write_text
from milter_nb.message.normalization import BUFFER_PADDING, write_separator
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import (
    NEWLINE,
    SPACE,
    get_item,
    is_digit,
    is_letter,
    set_item,
    skip_whitespace,
    to_lower,
)

MAX_HOST_BYTES = 253
_MAX_LINE_BYTES = MAX_HOST_BYTES + limits.MAX_LINK_TARGET_BYTES + BUFFER_PADDING


@helper
def write_link(
    html: bytes, start: int, end: int, state: ParserState, links: bytearray, size: int, is_clickable: bool
) -> int:
    """Append the target html[start:end], to links[:size], subject to the limits. Return the new size."""
    start = skip_whitespace(html, start, end)
    host = start + (8 if has_prefix(html, start, end, "https://") else 7)
    stop = host
    if host == start + 8 or has_prefix(html, start, end, "http://"):
        stop = _find_canonical_host_end(html, host, end)
    if stop == host or not _is_authority_end(html, stop, end):
        if _may_have_host(html, start, end) and state.noncanonical_link_count < (
            MAX_NONCANONICAL_LINKS if is_clickable else MAX_NONCANONICAL_LINKS // 8
        ):
            (
                state.noncanonical_links[state.noncanonical_link_count, 0],
                state.noncanonical_links[state.noncanonical_link_count, 1],
            ) = start, end
            state.noncanonical_link_count += 1
        return size
    if size + _MAX_LINE_BYTES > (len(links) // 2 if is_clickable else len(links) // 8):
        return size  # Half is reserved for `urls`.
    is_full_url = size < limits.MAX_FULL_LINK_BYTES
    if not _add_host(state, hash_key(0, html, host, stop, True)) and not is_full_url:
        return size
    for index in range(start, stop):
        set_item(links, size, to_lower(get_item(html, index)))
        size += 1
    if is_full_url:
        size = write_text(html, stop, min(end, start + limits.MAX_LINK_TARGET_BYTES), links, size)
    else:
        set_item(links, size, ord("/"))
        size += 1
    return write_separator(links, size, NEWLINE)


@kernel
def has_noncanonical_url(text: bytearray, size: int) -> bool:
    """Return whether a URL in text[:size] may have an obfuscated host, and so needs the full URL parser."""
    stop = 0
    while stop < size:
        colon = find_byte(text, ord(":"), stop, size)
        stop = colon + 1
        if not has_prefix(text, colon, size - 1, "://"):
            continue
        stop = _find_canonical_host_end(text, colon + 3, size)
        if stop == colon + 3 and is_digit(get_item(text, stop)):
            return True
        while stop < size and get_item(text, stop) > SPACE and get_item(text, stop) != ord("/"):
            if get_item(text, stop) in (37, 64) or get_item(text, stop) >= 0x80:  # % @
                return True
            stop += 1
        stop -= 1  # It may be the colon of the next URL.
    return False


@helper
def _find_canonical_host_end(text: bytes | bytearray, start: int, end: int) -> int:
    """Return the end of the ASCII name or dotted quad at `start`, or `start` for any other host."""
    stop = label = start
    while stop < end and stop - start <= MAX_HOST_BYTES and _is_host_byte(get_item(text, stop)):
        if get_item(text, stop) != ord(".") and stop > start and get_item(text, stop - 1) == ord("."):
            label = stop
        stop += 1
    if not start < stop <= start + MAX_HOST_BYTES:
        return start
    return stop if not is_digit(get_item(text, label)) or _is_dotted_quad(text, start, stop) else start


@helper
def _is_dotted_quad(text: bytes | bytearray, start: int, end: int) -> bool:
    for _ in range(4):
        dot = find_byte(text, ord("."), start, end)
        if not 0 < dot - start <= 3 or (dot - start > 1 and get_item(text, start) == ord("0")):
            return False
        for index in range(start, dot):
            if not is_digit(get_item(text, index)):
                return False
        start = dot + 1
    return start > end


@inlined
def _is_host_byte(byte: int) -> bool:
    return is_letter(byte) | is_digit(byte) | (byte == ord(".")) | (byte == ord("-"))


@inlined
def _is_authority_end(html: bytes, stop: int, end: int) -> bool:
    if has_prefix(html, stop, end, ":"):
        stop += 1
        while stop < end and is_digit(get_item(html, stop)):
            stop += 1
    return skip_whitespace(html, stop, end) == end or get_item(html, stop) in (35, 47, 63)  # # / ?


@inlined
def _may_have_host(html: bytes, start: int, end: int) -> bool:
    """False for common targets without one: `mailto:`, `cid:`, `#top` and relative paths."""
    if start == end or has_prefix(html, start, end, "file:"):
        return False
    first = to_lower(get_item(html, start))
    if first in (47, 92):  # / \
        return start + 1 < end and not is_letter(get_item(html, start + 1))
    if first == ord("&"):
        return True
    return (
        first in (102, 104)
        and min(find_byte(html, ord(":"), start, end), find_byte(html, ord("&"), start, end)) < end
    )  # f h


@inlined
def _add_host(state: ParserState, key: int) -> bool:
    """Record the host hash `key` if it fits. Return whether it was new."""
    for index in range(state.host_count):
        if state.hosts[index] == key:
            return False
    if state.host_count < MAX_HOSTS:
        state.hosts[state.host_count] = key
        state.host_count += 1
    return True
