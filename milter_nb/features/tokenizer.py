"""Splits UTF-8 text into hashed, case-folded words. In unspaced scripts, each character is a word."""

import numpy as np
from numpy.typing import NDArray

from milter_nb.native import unicode
from milter_nb.native.jit import helper, inlined
from milter_nb.native.octets import NEWLINE, get_item, to_lower

Hash = np.uint64
# One row per word: its hash, start and end.
Words = NDArray[np.int64]
HASH, START, END = range(3)
_HASH_MULTIPLIER = Hash(0x9E3779B97F4A7C15)
_MIN_UPPERCASE_LETTERS = 4  # A line with fewer is taken as an abbreviation.


@inlined
def mix_hash(state: Hash, value: int | Hash) -> Hash:
    """Mix `value` into the hash `state`. The high bits depend on all input, so feature indices use those."""
    return ((state << Hash(23) | state >> Hash(41)) ^ Hash(value)) * _HASH_MULTIPLIER


@helper
def hash_span(text: bytes, start: int, end: int) -> Hash:
    state = _HASH_MULTIPLIER
    for index in range(start, end):
        state = mix_hash(state, to_lower(get_item(text, index)))
    return state


@helper
def split_words(text: bytes, start: int, end: int, words: Words) -> tuple[int, int, bool]:
    """Tokenize text[start:end] into `words`, stopping when it is full.

    Return the word count, the punctuation count, and whether any line is entirely uppercase.
    """
    count = punctuation = uppercase_count = line_classes = in_word = 0
    state, word_start, has_uppercase_line = _HASH_MULTIPLIER, start, False
    # Word boundaries defeat branch prediction, so this loop uses masks instead of branches: the partial word
    # is stored at every character, and `count` advances when a word ends.
    while start < end and count + 2 < len(words):
        _store_word(words, count, state, word_start, start)
        code, stop = get_item(text, start), start + 1
        if code < 0x80:
            character_class = get_item(unicode.get_class_table(), code)
            next_state = mix_hash(state, code | (character_class & unicode.UPPER) * (32 // unicode.UPPER))
        else:
            code, stop = unicode.decode_utf8(text, start, end)
            character_class = unicode.get_character_class(code)
            next_state = _mix_folded(state, code, character_class)
            if character_class & unicode.UNSPACED:
                _store_word(words, count + in_word, mix_hash(_HASH_MULTIPLIER, code), start, stop)
                count, character_class = count + 1, unicode.LOWER
        count += in_word & ~character_class
        in_word = character_class & unicode.WORD
        state = _HASH_MULTIPLIER ^ (next_state ^ _HASH_MULTIPLIER) & Hash(-in_word)
        word_start = stop ^ (stop ^ word_start) & -in_word
        punctuation += character_class & unicode.PUNCTUATION
        uppercase_count += character_class & unicode.UPPER
        line_classes |= character_class
        if code == NEWLINE:
            has_uppercase_line |= _is_uppercase_line(uppercase_count, line_classes)
            uppercase_count = line_classes = 0
        start = stop
    _store_word(words, count, state, word_start, start)
    return (
        count + in_word,
        punctuation // unicode.PUNCTUATION,
        has_uppercase_line | _is_uppercase_line(uppercase_count, line_classes),
    )


@inlined
def _is_uppercase_line(uppercase_count: int, line_classes: int) -> bool:
    return (uppercase_count >= _MIN_UPPERCASE_LETTERS * unicode.UPPER) & (line_classes & unicode.LOWER == 0)


@helper
def is_unspaced(text: bytes, words: Words, index: int) -> bool:
    return (
        unicode.get_character_class(unicode.decode_utf8(text, words[index, START], words[index, END])[0])
        & unicode.UNSPACED
        != 0
    )


@inlined
def get_word_hash(words: Words, index: int) -> Hash:
    return Hash(words[np.uint64(index), HASH])


@inlined
def _store_word(words: Words, index: int, state: Hash, start: int, end: int) -> None:
    row = np.uint64(index)
    words[row, HASH], words[row, START], words[row, END] = np.int64(state), start, end


@helper
def _mix_folded(state: Hash, code: int, character_class: int) -> Hash:
    if not character_class & unicode.NEEDS_CASEFOLD:
        return mix_hash(state, code)
    index = get_item(unicode.get_casefold_table(), code)
    while get_item(unicode.get_casefold_table(), index):
        state = mix_hash(state, get_item(unicode.get_casefold_table(), index))
        index += 1
    return state
