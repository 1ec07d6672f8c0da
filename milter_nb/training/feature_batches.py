"""Extracts the features of stored excerpts in batches, so that few are in memory at once."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import zstandard

from milter_nb.features.extractor import Extractor, FeatureBatch, FeatureConfig
from milter_nb.features.fact_names import STRUCTURAL_FEATURE_COUNT
from milter_nb.features.facts import MAX_RELAYS
from milter_nb.features.hashing import OFFSET_COUNT
from milter_nb.models.fused import ParallelMap
from milter_nb.models.inference import FeatureIndices, Indices
from milter_nb.training.excerpt_cache import CacheKind, CacheScope, ExcerptCache, Record

_MAX_BATCH_SIZE, _MAX_BATCH_BYTES = 128, 768 << 10  # Examples, and their compressed size.
_CACHE_KIND = CacheKind("features", 32, __file__)
# A cache record is this header and then the feature indices. The fields are those of FeatureBatch.
_HEADER_DTYPE = np.dtype(
    [
        ("view_offsets", np.int32, (OFFSET_COUNT,)),  # Relative to the example's first feature.
        ("sender_hashes", np.int64),
        ("address_hashes", np.int64),
        ("relay_hashes", np.int64, (MAX_RELAYS,)),
        ("value_ids", np.int16, (STRUCTURAL_FEATURE_COUNT,)),
    ]
)
_HEADER_FIELDS = FeatureBatch._fields[1:]


class BatchExtractor:
    """Extracts at most `max_features` per view from `compressed_excerpts`, which examples index."""

    def __init__(
        self,
        compressed_excerpts: Sequence[bytes | memoryview],
        config: FeatureConfig,
        phrases: Sequence[str],
        max_features: int,
        parallel_map: ParallelMap,
    ) -> None:
        self._excerpts, self._config, self._phrases = compressed_excerpts, config, phrases
        self._max_features, self._parallel_map = max_features, parallel_map
        self._thread_state = threading.local()
        self._cache: ExcerptCache | None = None

    def enable_cache(self, scope: CacheScope) -> None:
        """Update the feature cache and read from it. `scope` has a row for each excerpt."""
        parameters = self._config, self._phrases, self._max_features
        cache = ExcerptCache(_CACHE_KIND, scope, self._compute_records, parameters)
        self._cache = cache if cache.update_files(self._parallel_map) else None

    def map_batches[Result](
        self, examples: Indices, function: Callable[[Indices, FeatureBatch], Result]
    ) -> Iterator[Result]:
        """Call `function` on each batch of `examples`, in order. The next batch overwrites its features."""
        batches = self._split_batches(examples)
        return iter(self._parallel_map(lambda rows: function(rows, self._load_batch(rows)), batches))

    def fill_buffer(self, examples: Indices, buffer: FeatureIndices, start: int, end: int) -> FeatureBatch:
        """Write the features of as many of `examples` as fit into buffer[start:end]."""
        parts: list[tuple[Any, ...]] = []
        for batch in self.map_batches(
            examples, lambda _, batch: batch._replace(feature_indices=batch.feature_indices.copy())
        ):
            if parts and start + len(batch.feature_indices) > end:
                break
            buffer[start : start + len(batch.feature_indices)] = batch.feature_indices
            parts.append((batch.view_offsets + start, *batch[2:]))
            start += len(batch.feature_indices)
        return FeatureBatch(buffer, *map(np.concatenate, zip(*parts, strict=True)))

    def _split_batches(self, examples: Indices) -> list[Indices]:
        min_bytes = _MAX_BATCH_BYTES // _MAX_BATCH_SIZE
        offsets = np.cumsum([max(len(self._excerpts[example]), min_bytes) for example in examples.tolist()])
        return (
            np.split(examples, np.flatnonzero(np.diff(offsets // _MAX_BATCH_BYTES)) + 1)
            if len(examples)
            else []
        )

    def _load_batch(self, examples: Indices) -> FeatureBatch:
        if self._cache:
            return _unpack_records(self._cache.get_records(examples))
        return self._extract_batch(examples)

    def _compute_records(self, examples: Indices) -> Iterator[bytes]:
        for rows in self._split_batches(examples):
            yield from _pack_records(self._extract_batch(rows))

    def _extract_batch(self, examples: Indices) -> FeatureBatch:
        state = self._thread_state
        if not hasattr(state, "extractor"):
            state.extractor = Extractor(self._config, self._phrases)
            state.decompressor = zstandard.ZstdDecompressor()
        extractor: Extractor = state.extractor
        # One call, so that the other threads get the GIL for the whole batch.
        frames = b"".join([self._excerpts[example] for example in examples.tolist()])
        text = state.decompressor.stream_reader(frames, read_across_frames=True).readall()
        return extractor.extract_batch(text, len(examples), self._max_features)


def _pack_records(batch: FeatureBatch) -> list[bytes]:
    headers = np.empty(len(batch.view_offsets), _HEADER_DTYPE)
    relative_batch = batch._replace(view_offsets=batch.view_offsets - batch.view_offsets[:, :1])
    for name in _HEADER_FIELDS:
        headers[name] = getattr(relative_batch, name)
    features = batch.feature_indices.data
    header_bytes = headers.view(f"V{headers.itemsize}").tolist()
    spans = batch.view_offsets[:, [0, -1]].tolist()
    return [header + features[start:end] for header, (start, end) in zip(header_bytes, spans, strict=True)]


def _unpack_records(records: Sequence[Record]) -> FeatureBatch:
    header_size = _HEADER_DTYPE.itemsize
    headers = np.frombuffer(b"".join([record[:header_size] for record in records]), _HEADER_DTYPE)
    # A bytearray, because Numba compiles a kernel again for a read-only array.
    features = np.frombuffer(bytearray().join([record[header_size:] for record in records]), np.int32)
    batch = FeatureBatch(features, *(headers[name] for name in _HEADER_FIELDS))
    sizes = batch.view_offsets[:, -1].astype(np.int64)
    return batch._replace(view_offsets=batch.view_offsets + (sizes.cumsum() - sizes)[:, None])
