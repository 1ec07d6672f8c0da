"""Locates sections, addresses, domains and link hosts in an excerpt. A span is a (start, end) offset pair.

Bounds: every returned span comes from a search inside the input span.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from publicsuffixlist import PSLFILE

from milter_nb.features.tokenizer import Hash, hash_span
from milter_nb.message.excerpt import SECTION_TERMINATOR
from milter_nb.native.jit import constant, helper, inlined
from milter_nb.native.libc import find_byte, find_text
from milter_nb.native.octets import SPACE, get_item, is_digit, is_letter, to_lower

Span = tuple[int, int]
_SUFFIX_BITS = 15
_DOT = ord(".")


class Sections(NamedTuple):
    """The start offset of each section of an excerpt. A section ends one byte before the next."""

    headers: int
    subject: int
    body: int
    markup: int
    links: int
    annotations: int
    next_excerpt: int


@helper
def find_sections(text: bytes, start: int) -> Sections:
    """Return the section offsets of the excerpt at `start` in `text`."""
    subject = _skip_section(text, start)
    body = _skip_section(text, subject)
    markup = _skip_section(text, body)
    links = _skip_section(text, markup)
    notes = _skip_section(text, links)
    return Sections(start, subject, body, markup, links, notes, _skip_section(text, notes))


@inlined
def _skip_section(text: bytes, start: int) -> int:
    return min(find_byte(text, SECTION_TERMINATOR, start, len(text)) + 1, len(text))


@helper
def find_address(text: bytes, start: int, end: int) -> tuple[int, int, int]:
    """Return the start, "@" offset and end of the address in text[start:end], or `end` for all three.

    If there are angle brackets, the address in the last pair is used.
    """
    bracket = find_byte(text, ord("<"), start, end)
    while bracket < end:
        start, bracket = bracket + 1, find_byte(text, ord("<"), bracket + 1, end)
    first = at_sign = find_byte(text, ord("@"), start, end)
    if at_sign >= end:
        return end, end, end
    while first > start and get_item(text, first - 1) > SPACE:
        first -= 1
    return first, at_sign, _find_host_end(text, at_sign + 1, end)


@helper
def find_next_host(text: bytes, start: int, end: int) -> Span:
    """Return the host span of the first URL in text[start:end]. It starts at `end` if there is none."""
    host = min(find_text(text, "://", start, end) + 3, end)
    stop = _find_host_end(text, host, end)
    while stop < end and get_item(text, stop) == ord("@"):
        host, stop = stop + 1, _find_host_end(text, stop + 1, end)
    while stop > host and get_item(text, stop - 1) in (_DOT, ord("_")):
        stop -= 1
    return host, stop


@inlined
def _find_host_end(text: bytes, start: int, end: int) -> int:
    while start < end and _is_host_byte(get_item(text, start)):
        start += 1
    return start


@inlined
def _is_host_byte(byte: int) -> bool:
    return is_letter(byte) | is_digit(byte) | (byte == _DOT) | (byte == ord("-")) | (byte == ord("_"))


@helper
def find_last_label(text: bytes, start: int, end: int) -> int:
    """Return the start of the last label of the host text[start:end]."""
    while end > start and get_item(text, end - 1) != _DOT:
        end -= 1
    return max(end, start)


@helper
def find_registrable_domain(text: bytes, start: int, end: int) -> int:
    """Return the start of the registrable domain (public suffix plus one label) of text[start:end]."""
    first = find_last_label(text, start, find_last_label(text, start, end) - 1)
    while (
        first > start
        and _build_suffix_set()[_find_suffix_bucket(_build_suffix_set(), hash_span(text, first, end))]
    ):
        first = find_last_label(text, start, first - 1)
    return first


@constant
def _build_suffix_set() -> NDArray[np.uint64]:
    """Build an open-addressed hash set of the public suffixes that have several labels."""
    table = np.zeros(1 << _SUFFIX_BITS, np.uint64)
    with np.errstate(over="ignore"):
        for rule in Path(PSLFILE).read_bytes().splitlines():
            if b"." in rule and rule[:1].isalnum():
                state = hash_span(rule, 0, len(rule))
                table[_find_suffix_bucket(table, state)] = state
    return table


@inlined
def _find_suffix_bucket(table: NDArray[np.uint64], state: Hash) -> int:
    bucket = int(np.int64(state >> Hash(64 - _SUFFIX_BITS)))
    while table[bucket] and table[bucket] != state:
        bucket = (bucket + 1) % len(table)
    return bucket


@helper
def is_within_domain(text: bytes, host: Span, domain: Span) -> bool:
    """Return whether `host` equals `domain` or is a subdomain of it."""
    first = host[1] - (domain[1] - domain[0])
    if domain[0] >= domain[1] or first < host[0] or (first > host[0] and get_item(text, first - 1) != _DOT):
        return False
    return _matches_span(text, first, domain)


@helper
def contains_word(text: bytes, start: int, end: int, word: Span) -> bool:
    """Return whether text[start:end] contains `word`, ignoring case. A word under 3 bytes never matches."""
    if word[1] - word[0] < 3:
        return False
    first, second = get_item(text, word[0]) | 32, get_item(text, word[0] + 1) | 32
    for index in range(start, end - (word[1] - word[0]) + 1):
        if (get_item(text, index) | 32 == first) & (
            get_item(text, index + 1) | 32 == second
        ) and _matches_span(text, index, word):
            return True
    return False


@inlined
def _matches_span(text: bytes, start: int, word: Span) -> bool:
    index = word[0]
    while index < word[1] and to_lower(get_item(text, index)) == to_lower(
        get_item(text, start + index - word[0])
    ):
        index += 1
    return index == word[1]
