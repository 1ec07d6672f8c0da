"""Phrases that count as one feature. Their weights are learned like any other."""

from collections.abc import Iterable
from unicodedata import normalize

import numpy as np

from milter_nb.features.hashing import WHOLE_PHRASE, PhraseSet, find_phrase_bucket
from milter_nb.features.tokenizer import Hash, Words, get_word_hash, mix_hash, split_words
from milter_nb.native.jit import kernel

DEFAULT_PHRASES = (
    "university diploma",
    "free money",
    "be over 21",
    "act now",
    "click here",
    "limited time offer",
    "money back guarantee",
    "no prescription",
    "no credit check",
    "work from home",
    "risk free",
    "you have won",
    "claim your prize",
    "dear friend",
    "next of kin",
    "million dollars",
    "this is not spam",
    "to be removed",
    "verify your account",
    "account has been suspended",
    "confirm your password",
    "bitcoin wallet",
    "lose weight",
    "lowest price",
    "extra income",
)


def build_phrase_set(extra_phrases: Iterable[str], words: Words) -> PhraseSet:
    """Build the hash set of DEFAULT_PHRASES and `extra_phrases`. `words` is scratch space."""
    texts = [normalize("NFKC", phrase).encode() for phrase in (*DEFAULT_PHRASES, *extra_phrases)]
    # A low load factor, so that most lookups end at the first bucket.
    phrases = np.zeros(1 << (4 * sum(map(len, texts))).bit_length(), np.uint64)
    for text in texts:
        _insert_phrase(text, words, phrases)
    return phrases


@kernel
def _insert_phrase(text: bytes, words: Words, phrases: PhraseSet) -> None:
    count, state = split_words(text, 0, len(text), words)[0], Hash(0)
    for index in range(count):
        state = mix_hash(state, get_word_hash(words, index))
        phrases[find_phrase_bucket(phrases, state)] |= state >> Hash(1) << Hash(1) | Hash(
            WHOLE_PHRASE * (index == count - 1)
        )
