"""The kernel that turns an excerpt into hashed features.

A feature index has its view in the high bits, followed by `bits` bits of hash. Given a trace, the kernel also
records each feature's kind and span in the excerpt, from which `attribution` builds its name. Bounds:
`_add_feature` drops what does not fit, and all spans come from searches inside the excerpt.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.features import kinds
from milter_nb.features.fact_names import STRUCTURAL_FEATURE_COUNT, UNKNOWN_ID, VALUE_ID_COUNT
from milter_nb.features.facts import StructuralRow, compute_structural_features
from milter_nb.features.spans import Sections, find_address, find_next_host, find_sections
from milter_nb.features.tokenizer import (
    END,
    START,
    Hash,
    Words,
    get_word_hash,
    hash_span,
    is_unspaced,
    mix_hash,
    split_words,
)
from milter_nb.message.excerpt import DOCUMENT_LINKS_PREFIX, DOCUMENT_TEXT_PREFIX, POSSIBLY_HIDDEN_PREFIX
from milter_nb.models import views
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.libc import find_byte, find_text, has_prefix
from milter_nb.native.octets import NEWLINE, get_item, is_digit, set_item

FeatureIndices = NDArray[np.int32]
FeatureTrace = NDArray[np.int32]  # One row per feature: kind, start, end. If empty, nothing is recorded.
# One row per excerpt: the start of each view, of the possibly hidden words and of the features of attached
# documents, and the end.
ViewOffsets = NDArray[np.int64]
OFFSET_COUNT = views.VIEWS + 3
PhraseSet = NDArray[np.uint64]  # An open-addressed hash set of phrases and their prefixes.

_TEXT_GRAM_BYTES, _TAG_GRAM_BYTES = 700, 250  # Longer prefixes did not improve accuracy.
_BYTES_PER_NEW_WORD = 12  # Text beyond this many bytes times `max_features` is not tokenized.
_POSSIBLY_HIDDEN_PREFIX = POSSIBLY_HIDDEN_PREFIX.decode()
_DOCUMENT_TEXT_PREFIX, _DOCUMENT_LINKS_PREFIX = DOCUMENT_TEXT_PREFIX.decode(), DOCUMENT_LINKS_PREFIX.decode()
STRUCTURAL_PAIR_COUNT = STRUCTURAL_FEATURE_COUNT * (STRUCTURAL_FEATURE_COUNT + 1) // 2
WHOLE_PHRASE = 1  # The low bit of a PhraseSet entry: a complete phrase, not just a prefix.


class _Output(NamedTuple):
    feature_indices: FeatureIndices
    trace: FeatureTrace
    bits: int
    with_pairs_and_grams: bool


@kernel
def hash_features(
    excerpts: bytes,
    phrases: PhraseSet,
    words: Words,
    seen: NDArray[np.uint8],
    feature_indices: FeatureIndices,
    trace: FeatureTrace,
    view_offsets: ViewOffsets,
    structural_rows: NDArray[np.int64],
    bits: int,
    with_pairs_and_grams: bool,
    max_features: int,
) -> int:
    """Fill `feature_indices` from the concatenated `excerpts`, and return the number of features.

    Each excerpt also gets a row of `view_offsets` and of `structural_rows`. `words` is scratch space, and
    `seen` is a zeroed bit set. Unless `seen` is empty, duplicates are dropped and each view keeps only its
    first `max_features` features.
    """
    out = _Output(feature_indices, trace, bits, with_pairs_and_grams)
    start = size = 0
    for row in range(len(view_offsets)):
        sections = find_sections(excerpts, start)
        compute_structural_features(excerpts, sections, structural_rows[row])
        for view in range(OFFSET_COUNT - 1):
            view_offsets[row, view] = size
            size = _add_view(
                view, excerpts, sections, structural_rows[row], phrases, words, max_features, out, size
            )
            if len(seen) and view != views.FACT_PAIRS:
                size = _drop_duplicates(out, view_offsets[row, view], size, seen, max_features)
        view_offsets[row, OFFSET_COUNT - 1], start = size, sections.next_excerpt
        if len(seen):
            _clear_seen(seen, feature_indices, view_offsets[row, 0], view_offsets[row, views.FACT_PAIRS])
            _clear_seen(seen, feature_indices, view_offsets[row, views.VIEWS], size)
    return size


@helper
def _add_view(
    view: int,
    text: bytes,
    sections: Sections,
    structural_row: StructuralRow,
    phrases: PhraseSet,
    words: Words,
    max_features: int,
    out: _Output,
    size: int,
) -> int:
    """Add the features of `view`, in text order.

    The two views after the last hold the possibly hidden words and the features of attached documents.
    """
    headers, subject, body, markup, links, annotations, end = sections
    if view == views.HEADER_WORDS:
        size = _add_annotations(text, annotations, end - 1, out, size)
        if not out.with_pairs_and_grams:
            for column in range(STRUCTURAL_FEATURE_COUNT):
                if structural_row[column] != UNKNOWN_ID:
                    value_hash = mix_hash(Hash(1), structural_row[column])
                    size = _add_feature(out, size, kinds.FACT, value_hash, column, column)
        size = _add_headers(text, headers, subject - 1, words, out, size)
        return _add_markup(text, markup, links - 1, words, out, size)
    if view == views.SUBJECT_WORDS:
        count = split_words(text, subject, body - 1, words)[0]
        size = _add_words(text, words, count, kinds.SUBJECT, Hash(0), out, size)
        return _add_grams(text, subject, body - 1, kinds.SUBJECT_GRAM, out, size)
    if view == views.TEXT_WORDS:
        body_end = min(markup - 1, body + _BYTES_PER_NEW_WORD * max_features)
        size = _add_subject_rules(text, subject, body - 1, phrases, words, out, size)
        size = _add_links(text, links, annotations - 1, out, size)
        size = _add_links(text, body, body_end, out, size)
        return _add_body(text, body, body_end, phrases, words, out, size)
    if view == views.TEXT_GRAMS:
        for first, last in (
            (subject, min(markup - 1, body + _TEXT_GRAM_BYTES)),
            (markup, min(links - 1, markup + _TAG_GRAM_BYTES)),
            (links, min(annotations - 1, links + _TAG_GRAM_BYTES)),
        ):
            size = _add_grams(text, first, last, kinds.TEXT_GRAM, out, size)
        return size
    if view == views.FACT_PAIRS:
        return _add_structural_pairs(structural_row, out, size) if out.with_pairs_and_grams else size
    while annotations < end - 1:
        stop = find_byte(text, NEWLINE, annotations, end - 1)
        if view == views.VIEWS:
            has_words = has_prefix(text, annotations, stop, _POSSIBLY_HIDDEN_PREFIX)
        else:
            has_words = has_prefix(text, annotations, stop, _DOCUMENT_TEXT_PREFIX)
            if has_prefix(text, annotations, stop, _DOCUMENT_LINKS_PREFIX):
                size = _add_links(text, annotations, stop, out, size)
        if has_words:
            count = split_words(text, find_byte(text, ord(" "), annotations, stop) + 1, stop, words)[0]
            size = _add_words(text, words, count, kinds.BODY, Hash(0), out, size)
        annotations = stop + 1
    return size


@helper
def _drop_duplicates(out: _Output, start: int, end: int, seen: NDArray[np.uint8], max_features: int) -> int:
    """Deduplicate the features from `start` to `end`, keeping first occurrences. Return the new end.

    `seen` has one bit per feature index, which is set for each feature kept.
    """
    output_index = start
    for index in range(start, end):
        feature_index = get_item(out.feature_indices, index)
        seen_byte = get_item(seen, feature_index >> 3)
        set_item(out.feature_indices, output_index, feature_index)
        if index < len(out.trace):
            for column in range(3):
                out.trace[output_index, column] = out.trace[index, column]
        output_index += 1 - (seen_byte >> (feature_index & 7) & 1)
        set_item(seen, feature_index >> 3, seen_byte | 1 << (feature_index & 7))
        if output_index == start + max_features:
            break
    return output_index


@inlined
def _clear_seen(seen: NDArray[np.uint8], feature_indices: FeatureIndices, start: int, end: int) -> None:
    for index in range(start, end):
        set_item(seen, get_item(feature_indices, index) >> 3, 0)


@helper
def _add_structural_pairs(structural_row: StructuralRow, out: _Output, size: int) -> int:
    """Add every pair of structural features. A feature paired with itself represents that feature alone."""
    if size + STRUCTURAL_PAIR_COUNT > len(out.feature_indices):
        return size
    for first in range(STRUCTURAL_FEATURE_COUNT):
        if get_item(structural_row, first) == UNKNOWN_ID:
            continue
        base = views.FACT_PAIRS << out.bits | get_item(structural_row, first) * VALUE_ID_COUNT
        for second in range(first, STRUCTURAL_FEATURE_COUNT):
            set_item(out.feature_indices, size, base + get_item(structural_row, second))
            if size < len(out.trace):
                out.trace[size, 0], out.trace[size, 1], out.trace[size, 2] = kinds.FACT_PAIR, first, second
            size += get_item(structural_row, second) != UNKNOWN_ID
    return size


@inlined
def _compute_feature_index(kind: int, state: Hash, bits: int) -> int:
    return kind >> kinds.VIEW_SHIFT << bits | np.int64(mix_hash(state, kind) >> Hash(64 - bits))  # type: ignore[return-value]


@inlined
def _add_feature(out: _Output, size: int, kind: int, state: Hash, start: int, end: int) -> int:
    if size >= len(out.feature_indices):
        return size
    set_item(out.feature_indices, size, _compute_feature_index(kind, state, out.bits))
    if size < len(out.trace):
        out.trace[size, 0], out.trace[size, 1], out.trace[size, 2] = kind, start, end
    return size + 1


@helper
def _add_rule(out: _Output, size: int, rule: int, is_matched: bool) -> int:
    kind = (
        kinds.SENDER_RULE if rule in (kinds.SENDER_STARTS_WITH_DIGIT, kinds.SENDER_ALL_DIGITS) else kinds.RULE
    )
    return _add_feature(out, size, kind, mix_hash(Hash(1), rule), rule, rule) if is_matched else size


@helper
def _add_words(text: bytes, words: Words, count: int, kind: int, salt: Hash, out: _Output, size: int) -> int:
    """Add `count` words as `kind`, and adjacent pairs as `kind + 1`.

    Two adjacent characters of an unspaced script count as a word, not as a pair.
    """
    for index in range(count):
        start, end, word = words[index, START], words[index, END], get_word_hash(words, index)
        size = _add_feature(out, size, kind, word ^ salt, start, end)
        if index:
            pair = mix_hash(get_word_hash(words, index - 1) ^ salt, word)
            if words[index - 1, END] == start and is_unspaced(text, words, index) & is_unspaced(
                text, words, index - 1
            ):
                size = _add_feature(out, size, kind, pair, words[index - 1, START], end)
            elif out.with_pairs_and_grams and kind != kinds.BODY:
                size = _add_feature(out, size, kind + 1, pair, words[index - 1, START], end)
    return size


@helper
def _add_headers(text: bytes, start: int, end: int, words: Words, out: _Output, size: int) -> int:
    line = previous_line = start
    previous = Hash(0)
    while line < end:
        stop = find_byte(text, NEWLINE, line, end)
        colon = find_byte(text, ord(":"), line, stop)
        name = hash_span(text, line, colon)
        size = _add_feature(out, size, kinds.HEADER_NAME, name, line, colon)
        if out.with_pairs_and_grams and line > start:
            size = _add_feature(out, size, kinds.HEADER_ORDER, mix_hash(previous, name), previous_line, colon)
        count = split_words(text, colon + 1, stop, words)[0]
        size = _add_words(text, words, count, kinds.HEADER_WORD, name * Hash(3), out, size)
        if has_prefix(text, line, stop, "from:"):
            size = _add_sender_rules(text, colon + 1, stop, out, size)
        previous, previous_line, line = name, line, stop + 1
    return size


@helper
def _add_sender_rules(text: bytes, start: int, end: int, out: _Output, size: int) -> int:
    start, _, end = find_address(text, start, end)
    stop = start
    while stop < end and is_digit(get_item(text, stop)):
        stop += 1
    size = _add_rule(out, size, kinds.SENDER_STARTS_WITH_DIGIT, stop > start)
    return _add_rule(out, size, kinds.SENDER_ALL_DIGITS, stop > start and has_prefix(text, stop, end, "@"))


@helper
def _add_subject_rules(
    text: bytes, start: int, end: int, phrases: PhraseSet, words: Words, out: _Output, size: int
) -> int:
    count, _, has_uppercase_line = split_words(text, start, end, words)
    has_uppercase_free = False
    for index in range(count):
        first, last = words[index, START], words[index, END]
        has_uppercase_free |= last - first == 4 and find_text(text, "FREE", first, last) == first
    size = _add_rule(out, size, kinds.FREE_IN_SUBJECT, has_uppercase_free)
    size = _add_rule(out, size, kinds.SUBJECT_IN_CAPITALS, has_uppercase_line)
    return _add_phrases(words, count, phrases, out, size)


@helper
def _add_body(
    text: bytes, start: int, end: int, phrases: PhraseSet, words: Words, out: _Output, size: int
) -> int:
    count, punctuation, has_uppercase_line = split_words(text, start, end, words)
    for threshold_index, percent in enumerate(kinds.PUNCTUATION_THRESHOLDS):
        is_over = punctuation > 0 and 100 * punctuation > percent * (end - start)
        size = _add_rule(out, size, kinds.PUNCTUATION_SHARE + threshold_index, is_over)
    size = _add_rule(out, size, kinds.LINE_IN_CAPITALS, has_uppercase_line)
    size = _add_phrases(words, count, phrases, out, size)
    return _add_words(text, words, count, kinds.BODY, Hash(0), out, size)


@helper
def _add_annotations(text: bytes, start: int, end: int, out: _Output, size: int) -> int:
    while start < end:
        stop = find_byte(text, NEWLINE, start, end)
        if not (
            has_prefix(text, start, stop, _POSSIBLY_HIDDEN_PREFIX)
            or has_prefix(text, start, stop, _DOCUMENT_TEXT_PREFIX)
            or has_prefix(text, start, stop, _DOCUMENT_LINKS_PREFIX)
        ):
            size = _add_feature(out, size, kinds.ANNOTATION, hash_span(text, start, stop), start, stop)
        start = stop + 1
    return size


@inlined
def find_phrase_bucket(phrases: PhraseSet, state: Hash) -> Hash:
    """Return the bucket of `phrases` that holds the hash `state`, or the empty one where it belongs.

    Bounds: the length of `phrases` is a power of two, and it is never full.
    """
    bucket = state >> Hash(40) & Hash(len(phrases) - 1)
    while phrases[bucket] and phrases[bucket] >> Hash(1) != state >> Hash(1):
        bucket = (bucket + Hash(1)) & Hash(len(phrases) - 1)
    return bucket


@helper
def _add_phrases(words: Words, count: int, phrases: PhraseSet, out: _Output, size: int) -> int:
    for first in range(count):
        state = Hash(0)
        for last in range(first, count):
            state = mix_hash(state, get_word_hash(words, last))
            entry = phrases[find_phrase_bucket(phrases, state)]
            if not entry:
                break
            if entry & Hash(WHOLE_PHRASE):
                size = _add_feature(out, size, kinds.PHRASE, state, words[first, START], words[last, END])
    return size


@helper
def _add_markup(text: bytes, start: int, end: int, words: Words, out: _Output, size: int) -> int:
    count = split_words(text, start, end, words)[0]
    for index in range(count):
        first, last = words[index, START], words[index, END]
        if get_item(text, first - 1) == ord("<"):
            size = _add_feature(out, size, kinds.TAG, get_word_hash(words, index), first, last)
        elif index and _is_color_attribute(text, words[index - 1, START], words[index - 1, END]):
            size = _add_feature(out, size, kinds.COLOR, get_word_hash(words, index), first, last)
    return size


@inlined
def _is_color_attribute(text: bytes, start: int, end: int) -> bool:
    return (
        end - start == 5 and has_prefix(text, start, end, "color") and get_item(text, start - 1) != ord("-")
    )


@helper
def _add_links(text: bytes, start: int, end: int, out: _Output, size: int) -> int:
    """Add the host of each URL, and its last one, two and three labels."""
    while start < end:
        host, stop = find_next_host(text, start, end)
        start = stop
        labels = 0
        for first in range(stop - 1, host - 1, -1):
            if first == host or (get_item(text, first - 1) == ord(".") and labels < 3):
                size = _add_feature(out, size, kinds.LINK, hash_span(text, first, stop), first, stop)
                labels += 1
    return size


@helper
def _add_grams(text: bytes, start: int, end: int, kind: int, out: _Output, size: int) -> int:
    count = max(min(end - start - 3, len(out.feature_indices) - size), 0) * out.with_pairs_and_grams
    view, shift = np.uint32(kind >> kinds.VIEW_SHIFT << out.bits), np.uint32(32 - out.bits)
    for index in range(count):  # Simple enough for the compiler to vectorize.
        first = start + index
        gram = (
            get_item(text, first)
            | get_item(text, first + 1) << 8
            | get_item(text, first + 2) << 16
            | get_item(text, first + 3) << 24
        )
        feature_index = view | np.uint32(np.uint32(gram) * np.uint32(0x9E3779B1)) >> shift
        set_item(out.feature_indices, size + index, feature_index)  # type: ignore[arg-type]
    for index in range(min(count, len(out.trace) - size)):
        row = size + index
        out.trace[row, 0], out.trace[row, 1], out.trace[row, 2] = kind, start + index, start + index + 4
    return size + count
