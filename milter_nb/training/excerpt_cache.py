"""Caches on disk what is computed from each excerpt, so that a run processes only the new ones.

A cache is a fixed number of shard files. A shard that lacks a record, or has one too many, is replaced whole.
So its bytes depend only on the current excerpts, and a removed example leaves nothing in it.

A shard has the records, the checksum of each one's excerpt in ascending order, the end offset of each record,
a footer, and the file checksum.
"""

import mmap
import shutil
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from milter_nb.errors import StoreError
from milter_nb.native.cache_key import compute_cache_key
from milter_nb.store.access import open_for_reading
from milter_nb.store.examples import STORE_FILE
from milter_nb.store.files import (
    CACHE_PREFIX,
    FILE_CHECKSUM_BYTES,
    PRIVATE_MODE,
    append_checksum,
    has_valid_checksum,
    remove_cache_files,
    replace_atomically,
)

MIN_CACHED_EXCERPTS = 5000  # Fewer are processed in a fraction of a second.
_SERIALS_PER_STRIPE = 512  # Consecutive serials share a shard, so that a run replaces few shards.
_RECORDS_PER_WRITE = 128
_MIN_FREE_BYTES = 256 << 20  # For the next shard and the model file.
_FOOTER = struct.Struct("<16sQ")  # The version and the record count.

type Rows = NDArray[np.int64]
type Record = bytes | memoryview


class CacheKind(NamedTuple):
    """The records of the cache `name` become invalid when `source_file` or one of its imports changes."""

    name: str
    shard_count: int
    source_file: str


class CacheScope(NamedTuple):
    """The database `directory`, and the rows of `ExampleStore.load_excerpt_ids` that need a record."""

    directory: Path
    excerpt_ids: NDArray[Any]

    def select_rows(self, rows: Rows) -> CacheScope:
        return CacheScope(self.directory, self.excerpt_ids[rows])


class ExcerptCache:
    """The records that `compute_records` returns for rows of `scope`. They also depend on `parameters`.

    The caller must hold the directory lock.
    """

    def __init__(
        self,
        kind: CacheKind,
        scope: CacheScope,
        compute_records: Callable[[Rows], Iterable[Record]],
        parameters: object = None,
    ) -> None:
        self._kind, self._directory, self._compute_records = kind, scope.directory, compute_records
        self._parameters, self._checksums = parameters, scope.excerpt_ids["checksum"]
        self._shards = scope.excerpt_ids["serial"] // _SERIALS_PER_STRIPE % kind.shard_count
        self._spans = np.full((len(self._checksums), 2), -1, np.int64)  # Negative if the row has no record.
        self._contents = [memoryview(b"")] * kind.shard_count

    def update_files(self, parallel_map: Callable[..., Iterable[None]] = map) -> bool:
        """Make the shards match the scope. If it is too small to cache, delete them and return False."""
        if len(self._checksums) < MIN_CACHED_EXCERPTS:
            remove_cache_files(self._directory, self._kind.name)
            return False
        source_key = compute_cache_key(Path(self._kind.source_file))
        version = xxhash.xxh3_128_digest(source_key + ascii(self._parameters).encode())
        [*parallel_map(lambda shard: self._update_shard(shard, version), range(self._kind.shard_count))]
        return True

    def get_records(self, rows: Rows) -> Sequence[Record]:
        """Return the record of each of `rows`. Those that no shard has are computed."""
        spans, contents = self._spans[rows], self._contents
        missing_rows = rows[spans[:, 0] < 0]
        computed = iter(self._compute_records(missing_rows) if len(missing_rows) else ())
        return [
            next(computed) if start < 0 else contents[shard][start:end]
            for shard, start, end in zip(self._shards[rows].tolist(), *spans.T.tolist(), strict=True)
        ]

    def _update_shard(self, shard: int, version: bytes) -> None:
        path = self._directory / f"{CACHE_PREFIX}{self._kind.name}-{shard:02}"
        rows = np.flatnonzero(self._shards == shard)
        rows = rows[np.argsort(self._checksums[rows], kind="stable")]
        if self._map_shard(path, shard, rows, version):
            return
        remove_cache_files(self._directory, path.name.removeprefix(CACHE_PREFIX))  # Its mapping stays valid.
        with suppress(StoreError, OSError):  # Without the file, training is only slower.
            if self._has_free_space():
                self._write_shard(path, rows, version)
                self._map_shard(path, shard, rows, version)

    def _has_free_space(self) -> bool:
        """Repairing or scrubbing the store needs space for a copy of it, which a cache must not take."""
        store_size = (self._directory / STORE_FILE).stat().st_size
        return shutil.disk_usage(self._directory).free >= store_size + _MIN_FREE_BYTES

    def _map_shard(self, path: Path, shard: int, rows: Rows, version: bytes) -> bool:
        """Locate the records of `rows` in `path`. Return whether it has all of them and no others."""
        try:
            with open_for_reading(path) as file:
                if not has_valid_checksum(file.fileno()):
                    return False
                content = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, trackfd=False))
        except OSError:
            return False
        footer_start = len(content) - FILE_CHECKSUM_BYTES - _FOOTER.size
        if footer_start < 0 or (footer := _FOOTER.unpack_from(content, footer_start))[0] != version:
            return False
        count = footer[1]
        index = np.frombuffer(content[footer_start - 16 * count : footer_start], "<i8")
        checksums, offsets = index[:count], np.concatenate([[0], index[count:]])
        found_rows = rows[np.isin(self._checksums[rows], checksums)]
        positions = checksums.searchsorted(self._checksums[found_rows])
        self._spans[found_rows] = np.column_stack([offsets[positions], offsets[positions + 1]])
        self._contents[shard] = content
        return bool(len(found_rows) == len(rows) == count)

    def _write_shard(self, path: Path, rows: Rows, version: bytes) -> None:
        sizes: list[int] = []
        with replace_atomically(path, PRIVATE_MODE, durable=False) as temporary_path:
            with temporary_path.open("wb") as file:
                for start in range(0, len(rows), _RECORDS_PER_WRITE):
                    records = self.get_records(rows[start : start + _RECORDS_PER_WRITE])
                    sizes += map(len, records)
                    file.write(b"".join(records))
                index = np.concatenate([self._checksums[rows], np.cumsum(sizes, dtype=np.int64)])
                file.write(index.astype("<i8").tobytes() + _FOOTER.pack(version, len(rows)))
            append_checksum(temporary_path)
