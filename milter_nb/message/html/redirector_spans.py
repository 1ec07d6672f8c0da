"""Finds the URLs that may wrap another URL, so that `redirectors` runs only on those.

A false positive costs only time. Each kind of wrapper in `redirectors` needs a marker here.
Bounds: a 4-gram is read only if it ends inside its span, and a row is written only if it exists.
The prefilter has an entry for every pair of bytes.
"""

import numpy as np
from numpy.typing import NDArray

from milter_nb.message.html.parser_state import MAX_REDIRECTORS, ParserState
from milter_nb.native.jit import constant, helper, inlined, kernel
from milter_nb.native.libc import find_byte, has_prefix
from milter_nb.native.octets import SPACE, get_item, skip_whitespace


def _encode_grams(grams: str) -> tuple[np.uint32, ...]:
    return tuple(np.uint32(int.from_bytes(gram.encode(), "little")) for gram in grams.split())


_CASE_BITS = np.uint32(0x20202020)
_THREE_BYTES = np.uint32(0xFFFFFF)
_BASE64_MARKERS = _encode_grams("HR0c h0dH dHRw")  # "http" at each of the three alignments.
# A scheme, a URL without one, and the paths of known wrappers. These match in either case.
_MARKERS = _encode_grams("http www. =%2f /amp /url url= ect? ate? l.ph uddg &#x4 &#x5 &#x6 &#x7 &#x0")
# Escapes of "%" and of the letters of "http", and the start of a scheme-relative URL.
_SHORT_MARKERS = _encode_grams("%25 %68 %74 %70 %48 %54 %50 &#0 &#1 &#7 &#8 =//")


@helper
def record_redirector(html: bytes, start: int, end: int, state: ParserState, has_content: bool) -> None:
    """Append the link target html[start:end] to `state.redirectors` if it may wrap another URL."""
    start = skip_whitespace(html, start, end)
    host = start + (8 if has_prefix(html, start, end, "https://") else 7)
    if (
        (host == start + 8 or has_prefix(html, start, end, "http://"))
        and state.redirector_count < (MAX_REDIRECTORS if has_content else MAX_REDIRECTORS // 64)
        and _may_wrap_url(html, host, end)
    ):
        state.redirectors[state.redirector_count, 0] = not has_content
        state.redirectors[state.redirector_count, 1] = start
        state.redirectors[state.redirector_count, 2] = end
        state.redirector_count += 1


@kernel
def find_bare_redirectors(text: bytearray, size: int, spans: NDArray[np.int64]) -> int:
    """Record the URLs in text[:size] that may wrap another, as `record_redirector` does. Return the count."""
    count = stop = 0
    while stop < size and count < len(spans):
        colon = find_byte(text, ord(":"), stop, size)
        stop = colon + 1
        start = colon - (5 if has_prefix(text, max(colon - 5, 0), size, "https://") else 4)
        if start < 0 or not (
            has_prefix(text, start, size, "https://") or has_prefix(text, start, size, "http://")
        ):
            continue
        while (
            stop < size and get_item(text, stop) > SPACE and get_item(text, stop) not in (34, 60, 62)
        ):  # "<>
            stop += 1
        if _may_wrap_url(text, start + len("http://"), stop):
            spans[count, 0], spans[count, 1], spans[count, 2] = 0, start, stop
            count += 1
    return count


@helper
def _may_wrap_url(text: bytes | bytearray, host: int, end: int) -> bool:
    """Return whether text[host:end], a URL without its scheme, has a marker of a wrapped URL."""
    path = host + 1
    while path < end and get_item(text, path) not in (35, 47, 63):  # # / ?
        if get_item(text, path) == ord(".") and (
            has_prefix(text, path, end, ".translate.goog") or has_prefix(text, path, end, ".ampproject.org")
        ):
            return True
        path += 1
    for index in range(path, end - 3):
        pair = get_item(text, index) | get_item(text, index + 1) << 8
        if get_item(_build_marker_starts(), pair) and _is_marker(
            np.uint32(pair | get_item(text, index + 2) << 16 | get_item(text, index + 3) << 24)
        ):
            return True
    return False


@constant
def _build_marker_starts() -> NDArray[np.uint8]:
    """Build a prefilter for `_is_marker`: whether each little-endian pair of bytes can start a marker."""
    pairs = np.arange(1 << 16)
    exact = np.isin(pairs, np.array(_BASE64_MARKERS + _SHORT_MARKERS) & 0xFFFF)
    folded = np.isin(pairs | 0x2020, np.array(_MARKERS) & 0xFFFF)
    table: NDArray[np.uint8] = (exact | folded | (pairs & 0xFF < SPACE)).astype(np.uint8)
    return table


@inlined
def _is_marker(gram: np.uint32) -> bool:
    is_marker = np.uint8(gram) < np.uint8(
        SPACE
    )  # Browsers remove tabs and newlines, which can split a marker.
    for marker in _BASE64_MARKERS:
        is_marker |= gram == marker
    for marker in _MARKERS:
        is_marker |= np.uint32(gram | _CASE_BITS) == marker
    for marker in _SHORT_MARKERS:
        is_marker |= np.uint32(gram & _THREE_BYTES) == marker
    return bool(is_marker)
