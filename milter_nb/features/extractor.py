"""Runs the feature kernel with the configuration that each model needs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from milter_nb.features import facts, kinds
from milter_nb.features.attribution import Feature, FeatureAttribution
from milter_nb.features.fact_names import STRUCTURAL_FEATURE_COUNT
from milter_nb.features.hashing import (
    OFFSET_COUNT,
    STRUCTURAL_PAIR_COUNT,
    FeatureIndices,
    FeatureTrace,
    ViewOffsets,
    hash_features,
)
from milter_nb.features.phrases import build_phrase_set
from milter_nb.models import views
lazy from milter_nb.features.stems import stem_word

__all__ = ["ALL_FEATURES", "FEATURE_CONFIGS", "Extractor", "Feature", "FeatureBatch", "FeatureConfig"]

_MAX_WORDS = 1 << 16
_MAX_FEATURES_PER_BYTE = 4  # Words, pairs, 4-grams and phrases each yield at most about one.
_NO_TRACE = np.empty((0, 3), np.int32)
ALL_FEATURES = 1 << 20


class FeatureConfig(NamedTuple):
    """A model's feature space. `counts_repeats` keeps duplicate features, and `use_stems` stems words."""

    view_count: int
    bits: int  # Each view has 2**bits feature indices.
    counts_repeats: bool = False
    use_stems: bool = False


FEATURE_CONFIGS = {
    "fused": FeatureConfig(views.VIEWS, views.BITS),
    # More bits: a collision gives an unseen word a weight, and naive Bayes cannot compensate for that.
    "bernoulli": FeatureConfig(views.WORD_VIEWS, 21, use_stems=True),
    "multinomial": FeatureConfig(views.WORD_VIEWS, 21, counts_repeats=True),
}


class FeatureBatch(NamedTuple):
    """The features of several excerpts. Each array but the first has a row per excerpt. A hash of 0 means
    none.
    """

    feature_indices: FeatureIndices
    view_offsets: ViewOffsets
    sender_hashes: NDArray[np.int64]  # A hash of From's registrable domain.
    address_hashes: NDArray[np.int64]
    relay_hashes: NDArray[np.int64]  # Hashes of the IP addresses of the clients that relayed it.
    value_ids: NDArray[np.int16]  # Of the structural features.


class Extractor:
    """Extracts features as `config` specifies, with `phrases` added to DEFAULT_PHRASES.

    Not thread-safe: the returned arrays are reused buffers, which the next call overwrites.
    """

    def __init__(self, config: FeatureConfig, phrases: Iterable[str]) -> None:
        self.config = config
        self._with_pairs_and_grams = config.view_count == views.VIEWS
        self._words = np.empty((_MAX_WORDS, 3), np.int64)
        self._phrases = build_phrase_set(phrases, self._words)
        self._seen = np.zeros(0 if config.counts_repeats else config.view_count << config.bits >> 3, np.uint8)
        self._feature_indices = np.empty(0, np.int32)
        self._view_offsets, self._structural_rows = _allocate_rows(1)
        # The structural features of the last excerpt that was extracted alone.
        self.value_ids = self._structural_rows[0, :STRUCTURAL_FEATURE_COUNT]

    def extract_features(self, excerpt: bytes) -> tuple[FeatureIndices, ViewOffsets]:
        """Return the feature indices and view offsets of `excerpt`."""
        self._run_kernel(
            excerpt, self._view_offsets, self._structural_rows, ALL_FEATURES, self.config.use_stems
        )
        return self._feature_indices, self._view_offsets

    def extract_batch(self, excerpts: bytes, count: int, max_features: int = ALL_FEATURES) -> FeatureBatch:
        """Extract from `count` concatenated `excerpts`, keeping at most `max_features` per view of each."""
        view_offsets, structural_rows = _allocate_rows(count)
        self._run_kernel(excerpts, view_offsets, structural_rows, max_features, self.config.use_stems)
        relays = structural_rows[:, facts.RELAY_HASHES : facts.RELAY_HASHES + facts.MAX_RELAYS]
        senders, addresses = structural_rows[:, [facts.SENDER_HASH, facts.ADDRESS_HASH]].T
        value_ids = structural_rows[:, :STRUCTURAL_FEATURE_COUNT].astype(np.int16)
        feature_indices = self._feature_indices[: view_offsets[:, -1].max(initial=0)]
        return FeatureBatch(feature_indices, view_offsets, senders, addresses, relays.copy(), value_ids)

    def extract_with_attribution(
        self, excerpt: bytes
    ) -> tuple[FeatureIndices, ViewOffsets, FeatureAttribution]:
        """Like `extract_features`, and also return the attribution of each feature."""
        trace = self._run_kernel(
            excerpt, self._view_offsets, self._structural_rows, ALL_FEATURES, is_traced=True
        )[: self._view_offsets[0, -1]]
        attribution = FeatureAttribution(
            excerpt, trace.tolist(), self._structural_rows[0].tolist(), self.config.use_stems
        )
        return self._feature_indices, self._view_offsets, attribution

    def extract_with_names(self, excerpt: bytes) -> tuple[FeatureIndices, ViewOffsets, list[Feature]]:
        """Like `extract_features`, and also return the name of each feature."""
        feature_indices, view_offsets, attribution = self.extract_with_attribution(excerpt)
        return feature_indices, view_offsets, attribution.list_features()

    def _run_kernel(
        self,
        text: bytes,
        view_offsets: ViewOffsets,
        structural_rows: NDArray[np.int64],
        max_features: int,
        is_traced: bool,
    ) -> FeatureTrace:
        capacity = _MAX_FEATURES_PER_BYTE * len(text) + (STRUCTURAL_PAIR_COUNT + 16) * len(view_offsets)
        if capacity > len(self._feature_indices):
            self._feature_indices = np.empty(2 * capacity, np.int32)
        trace = np.empty((capacity, 3), np.int32) if is_traced else _NO_TRACE
        size = hash_features(
            text,
            self._phrases,
            self._words,
            self._seen,
            self._feature_indices,
            trace,
            view_offsets,
            structural_rows,
            self.config.bits,
            self._with_pairs_and_grams,
            max_features,
        )
        return self._apply_stemming(text, trace[:size], view_offsets) if self.config.use_stems else trace

    def _apply_stemming(self, text: bytes, trace: FeatureTrace, view_offsets: ViewOffsets) -> FeatureTrace:
        """Replace subject and body words by their stems. Drop stop words and the resulting duplicates."""
        feature_indices, bits = self._feature_indices[: len(trace)], self.config.bits
        word_indices = np.flatnonzero((trace[:, 0] == kinds.SUBJECT) | (trace[:, 0] == kinds.BODY))
        stems = [
            stem_word(text[start:end]) for start, end in zip(*trace[word_indices, 1:].T.tolist(), strict=True)
        ]
        hashes = np.array([xxhash.xxh32_intdigest(word.encode()) if word else -1 for word in stems], np.int64)
        feature_indices[word_indices] = np.where(
            hashes < 0, -1, feature_indices[word_indices] >> bits << bits | hashes >> (32 - bits)
        )
        excerpt_indices = np.repeat(np.arange(len(view_offsets)), view_offsets[:, -1] - view_offsets[:, 0])
        kept_indices = np.sort(
            np.unique(excerpt_indices << 32 | feature_indices.astype(np.uint32), return_index=True)[1]
        )
        kept_indices = kept_indices[feature_indices[kept_indices] >= 0]
        feature_indices[: len(kept_indices)] = feature_indices[kept_indices]
        view_offsets[:] = np.searchsorted(kept_indices, view_offsets)
        return trace[kept_indices]


def _allocate_rows(count: int) -> tuple[ViewOffsets, NDArray[np.int64]]:
    return np.zeros((count, OFFSET_COUNT), np.int64), np.zeros((count, facts.COLUMN_COUNT), np.int64)
