"""A hash table from ASCII keywords to integers, which kernels can search.

It is one array: the bucket count, the buckets (each the offset of an entry, or 0), then the entries
(value, length, bytes). Collisions are resolved by linear probing.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from milter_nb.native.jit import helper, inlined
from milter_nb.native.octets import get_item, to_lower

KeywordTable = NDArray[np.int32]
UNKNOWN = -1
_MAX_KEYWORD_BYTES = 40


def build_keyword_table(values: Mapping[str, int]) -> KeywordTable:
    """Build a table that maps each key of `values` to its value."""
    bucket_count = 1 << (4 * len(values)).bit_length()
    table = [bucket_count] + [0] * bucket_count
    for word, value in values.items():
        encoded = word.encode("ascii")
        bucket = _hash_keyword(encoded, 0, len(encoded))
        while table[1 + bucket % bucket_count]:
            bucket += 1
        table[1 + bucket % bucket_count] = len(table)
        table += [value, len(encoded), *encoded]
    return np.array(table, np.int32)


def build_grouped_table(groups: Mapping[int, str]) -> KeywordTable:
    """Build a table from `groups`, which maps each value to its space-separated keywords."""
    return build_keyword_table({word: value for value, words in groups.items() for word in words.split()})


@helper
def look_up_keyword(
    table: KeywordTable, text: bytes | bytearray, start: int, end: int, ignore_case: bool
) -> int:
    """Return the value of text[start:end] in `table`, or UNKNOWN. An empty bucket always ends the probing."""
    if end - start > _MAX_KEYWORD_BYTES:
        return UNKNOWN
    bucket = _hash_keyword(text, start, end)
    while True:
        entry = get_item(table, 1 + (bucket & (get_item(table, 0) - 1)))
        if not entry:
            return UNKNOWN
        if get_item(table, entry + 1) == end - start:
            index = start
            while index < end:
                byte = to_lower(get_item(text, index)) if ignore_case else get_item(text, index)
                if byte != get_item(table, entry + 2 + index - start):
                    break
                index += 1
            if index == end:
                return get_item(table, entry)
        bucket += 1


@inlined
def _hash_keyword(text: bytes | bytearray, start: int, end: int) -> int:
    """Hash only five bytes and the length: tables are small, and candidates are compared in full."""
    if start >= end:
        return 0
    sample = (
        get_item(text, start)
        | get_item(text, min(start + 1, end - 1)) << 8
        | get_item(text, (start + end) >> 1) << 16
    )
    sample = (sample | get_item(text, end - 1) << 24 | 0x20202020) + (
        (get_item(text, max(end - 2, start)) | 32) << 12
    )
    return (sample + end - start) * 0x3779B1 >> 22
