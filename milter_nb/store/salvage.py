"""Recovers records from a store file that LMDB cannot read, such as a truncated one.

It scans every page and recognizes a record by its size and checksum. Free pages hold earlier versions of
records, so the most recent version of each is used.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import zstandard

from milter_nb.errors import StoreError
from milter_nb.store.access import open_for_reading
from milter_nb.store.keys import (
    KEY_BYTES,
    SHARED_ID,
    ExampleKey,
    build_key,
    compute_owner_id,
    get_key_digest,
)
from milter_nb.store.records import (
    CHECKSUM_BYTES,
    ERASED_AT_STRUCT,
    EXAMPLE_STRUCT,
    TOMBSTONE_STRUCT,
    Tombstone,
    TombstoneReason,
    TrainingExample,
    append_record_checksum,
)

_PAGE_HEADER = struct.Struct("=10xHH2x")  # The page flags, and the end of the array of node offsets.
_NODE_HEADER = struct.Struct("=IHH")  # The value size, the overflow page flag, and the key size.
_LEAF_PAGE = 2


class PageScanner:
    """Recovers the examples, tombstones and owners from the raw pages of `path`."""

    needs_new_metadata = True

    def __init__(self, path: Path) -> None:
        self._excerpts: dict[bytes, slice | None] = {}  # None if the serial was used twice.
        self._databases: dict[bytes, dict[bytes, bytes]] = {b"lessons": {}, b"closed": {}, b"owners": {}}
        with open_for_reading(path) as file:
            if file.read(1):
                self._file = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                for key, value_slice in _iterate_nodes(self._file):
                    self._collect_record(key, value_slice)
        live_examples = {
            example.serial: (key, value) for example, key, value in self._iterate_live_examples()
        }
        self._databases[b"lessons"] = dict(live_examples.values())
        if not live_examples:
            raise StoreError(
                f"no intact lesson is left in {path}. Nothing was changed. Move it away, and train again."
            )

    def count_records(self, name: bytes) -> int:
        return len(self._databases.get(name, ()))

    def iterate_records(self, name: bytes) -> Iterator[tuple[bytes, bytes]]:
        yield from sorted(self._databases.get(name, {}).items())

    def get_excerpt(self, serial: bytes) -> bytes | None:
        return self._file[value_slice] if (value_slice := self._excerpts.get(serial)) else None

    def _collect_record(self, key: bytes, value_slice: slice) -> None:
        record = self._file[value_slice]
        if record != append_record_checksum(key, value := record[:-CHECKSUM_BYTES]):
            return
        if len(key) == 8 and value.startswith(zstandard.FRAME_HEADER):
            is_unique = key not in self._excerpts or self.get_excerpt(key) == record
            self._excerpts[key] = value_slice if is_unique else None
        elif name := _identify_database(key, value):
            database = self._databases[name]
            database[key] = max(
                record, database.get(key, record), key=lambda version: _get_recency(name, version)
            )

    def _iterate_live_examples(self) -> Iterator[tuple[TrainingExample, bytes, bytes]]:
        """Yield the examples that have an excerpt and no later tombstone, oldest first."""
        tombstones = self._databases[b"closed"]
        for key, value in sorted(
            self._databases[b"lessons"].items(), key=lambda item: _get_recency(b"lessons", item[1])
        ):
            example = TrainingExample._make(EXAMPLE_STRUCT.unpack_from(value))
            shared_key = build_key(get_key_digest(ExampleKey(key)), SHARED_ID)
            matches = (tombstones[candidate] for candidate in (key, shared_key) if candidate in tombstones)
            if all(_get_recency(b"closed", tombstone)[0] < example.stored_at for tombstone in matches):
                tombstones.pop(key, None)
                if self._excerpts.get(example.serial.to_bytes(8)):
                    yield example, key, value


def _identify_database(key: bytes, value: bytes) -> bytes | None:
    if len(key) == KEY_BYTES:
        if len(value) == EXAMPLE_STRUCT.size and value[0] <= 1:
            return b"lessons"
        return b"closed" if len(value) == TOMBSTONE_STRUCT.size and value[0] <= max(TombstoneReason) else None
    name = value[ERASED_AT_STRUCT.size :].decode(errors="surrogateescape")
    is_erased = len(key) == len(value) == ERASED_AT_STRUCT.size
    return b"owners" if is_erased or (name and compute_owner_id(name) == key) else None


def _get_recency(database_name: bytes, value: bytes) -> tuple[float, ...]:
    """Return a sort key that orders the versions of one record from oldest to newest."""
    if database_name == b"lessons":
        example = TrainingExample._make(EXAMPLE_STRUCT.unpack_from(value))
        return example.stored_at, example.labeled_at, example.serial, -example.priority
    if database_name == b"closed":
        return (Tombstone._make(TOMBSTONE_STRUCT.unpack_from(value)).created_at,)
    return (*ERASED_AT_STRUCT.unpack_from(value), len(value))


def _iterate_nodes(file: mmap.mmap) -> Iterator[tuple[bytes, slice]]:
    """Yield each key in every apparent leaf page of `file`, with the slice that holds its value."""
    for page in range(0, len(file), mmap.PAGESIZE):
        with suppress(struct.error):
            page_flags, end = _PAGE_HEADER.unpack_from(file, page)
            for offset in range(_PAGE_HEADER.size, min(end, mmap.PAGESIZE) * (page_flags == _LEAF_PAGE), 2):
                node = page + struct.unpack_from("=H", file, page + offset)[0]
                size, is_overflow, key_size = _NODE_HEADER.unpack_from(file, node)
                start = node + _NODE_HEADER.size + key_size
                key = file[start - key_size : start]
                if is_overflow:
                    start = struct.unpack_from("=Q", file, start)[0] * mmap.PAGESIZE + _PAGE_HEADER.size
                if start + size <= len(file):
                    yield key, slice(start, start + size)
