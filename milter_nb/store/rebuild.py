"""Copies the store with validation of each record, for backup, restore, migration, repair and scrubbing.

LMDB can crash with a signal on a corrupt file, so a child process reads the source.
"""

import faulthandler
import os
import pickle
import resource
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from milter_nb.errors import StoreError
from milter_nb.processes import fork_child
from milter_nb.store.access import get_descriptor_path, open_for_reading
from milter_nb.store.files import append_checksum, open_lmdb
from milter_nb.store.metadata import Metadata
from milter_nb.store.migrations import find_migration
from milter_nb.store.records import (
    CHECKSUM_BYTES,
    DATABASE_NAMES,
    EXAMPLE_STRUCT,
    FORMAT_VERSION,
    append_record_checksum,
)
from milter_nb.store.salvage import PageScanner

_Record = tuple[bytes, bytes]
_BATCH_BYTES = 4 << 20  # LMDB holds a transaction's pages in memory.
_MAX_TOLERATED_LOSS = 100  # Repair is refused if it would lose more examples than this and over 10%.


class LostRecords(NamedTuple):
    """The numbers of examples and of other records that a copy had to drop."""

    example_count: int = 0
    other_count: int = 0

    def __str__(self) -> str:
        counts = zip(self, ("lesson", "other record"), strict=True)
        return " and ".join(f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)


def copy_store(source: Path, target_path: Path, *, salvage: bool = False) -> LostRecords:
    """Copy the valid records of `source` to the empty `target_path`, in the current format.

    With `salvage`, scan the raw pages of `source` instead of opening it with LMDB.
    """
    loss: LostRecords = _run_in_child(source, lambda: _copy_records(source, target_path, salvage))
    append_checksum(target_path)
    return loss


def validate_store(path: Path) -> LostRecords:
    """Validate every record in `path`, and return what a copy would drop."""
    loss: LostRecords = _run_in_child(path, lambda: _copy_records(path, None))
    return loss


def _run_in_child(source: Path, operation: Callable[[], LostRecords]) -> Any:
    """Return the result of `operation`, run in a child process. A crash means that `source` is corrupt."""
    read_descriptor, write_descriptor = os.pipe()

    def run_operation() -> None:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Discard LMDB's assertion messages.
        try:
            result: object = operation()
        except (StoreError, OSError, MemoryError, lmdb.Error) as error:
            result = error
        os.write(write_descriptor, pickle.dumps(result))

    child_pid = fork_child(run_operation)
    os.close(write_descriptor)
    with open(read_descriptor, "rb") as pipe:
        pickled_result = pipe.read()
    if os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]) == -signal.SIGKILL:
        raise MemoryError
    result = pickle.loads(pickled_result) if pickled_result else _build_unrepairable_error(source)
    if isinstance(result, Exception):
        raise result
    return result


def _build_unrepairable_error(path: Path) -> StoreError:
    return StoreError(
        f"{path} is damaged beyond repair, or truncated. Nothing was changed. Restore a backup with "
        f"`milter-nb restore`. If there is none, `milter-nb restore --salvage {path}` recovers what it can."
    )


def _copy_records(path: Path, target_path: Path | None, salvage: bool = False) -> LostRecords:
    """Copy the valid records of `path` to `target_path`. If that is None, only validate them."""
    source = PageScanner(path) if salvage else _LmdbReader(path)
    map_size = 2 * path.stat().st_size + (64 << 20)
    target = target_path and open_lmdb(
        target_path, map_size=map_size, max_dbs=len(DATABASE_NAMES), sync=False
    )

    def write_records(database_name: bytes, records: Iterable[_Record]) -> int:
        count = 0
        for batch in _split_batches(records):
            count += len(batch)
            if target:
                with target.begin(target.open_db(database_name), write=True) as txn:
                    txn.cursor().putmulti(batch, append=database_name != b"meta")
        return count

    examples = dict(source.iterate_records(b"lessons"))
    serials = {EXAMPLE_STRUCT.unpack_from(value)[4].to_bytes(8): key for key, value in examples.items()}

    for serial in sorted(serials):
        if not source.get_excerpt(serial):
            del examples[serials.pop(serial)]
    write_records(b"lessons", examples.items())
    # Each example has one excerpt, so the smaller count guards against a corrupt one.
    lost_count = max(
        min(source.count_records(b"lessons"), source.count_records(b"excerpts")) - len(examples), 0
    )
    if lost_count > max(_MAX_TOLERATED_LOSS, len(examples) // 9):
        raise _build_unrepairable_error(path)
    other_lost_count = 0
    for database_name in DATABASE_NAMES:
        if database_name not in (b"lessons", b"excerpts"):
            missing_count = source.count_records(database_name) - write_records(
                database_name, source.iterate_records(database_name)
            )
            # Caches.
            other_lost_count += max(missing_count, 0) * (
                database_name not in (b"folders", b"unused", b"moves")
            )
    # Excerpts go last, so that truncating the file loses some text rather than every label.
    write_records(b"excerpts", ((serial, source.get_excerpt(serial) or b"") for serial in sorted(serials)))
    loss, metadata_records = LostRecords(lost_count, other_lost_count), dict[bytes, bytes]()
    metadata = Metadata(metadata_records.__getitem__, metadata_records.__setitem__)
    if source.needs_new_metadata:
        metadata.retained_count = len(examples)
    if any(loss) or (source.needs_new_metadata and examples):
        metadata.renew_revision(examples_changed=True)
    write_records(
        b"meta",
        [
            (b"format", b"%d" % FORMAT_VERSION),
            *((key, append_record_checksum(key, value)) for key, value in metadata_records.items()),
        ],
    )
    return loss


def _split_batches(records: Iterable[_Record]) -> Iterator[list[_Record]]:
    """Yield at least one batch, so that an empty sub-database is created too."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[1]) + 200
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


class _LmdbReader:
    """Reads the valid records of the store file at `path`, converted to the current format."""

    def __init__(self, path: Path) -> None:
        self._file = open_for_reading(path)
        if not self._file.read(1):
            raise _build_unrepairable_error(path)
        try:
            descriptor_path = get_descriptor_path(self._file.fileno())
            self._environment = open_lmdb(descriptor_path, readonly=True, max_dbs=len(DATABASE_NAMES))
            self._databases = {b"meta": self._environment.open_db(b"meta", create=False)}
            with self._environment.begin(self._databases[b"meta"]) as txn:
                stored_format = bytes(txn.get(b"format") or b"")
            self._migration = find_migration(path, stored_format)
            self.needs_new_metadata = self._migration is not None
            for database_name in (self._migration.database_names if self._migration else DATABASE_NAMES)[1:]:
                self._databases[database_name] = self._environment.open_db(database_name, create=False)
            self._txn: Any = self._environment.begin()
        except lmdb.Error as error:
            raise _build_unrepairable_error(path) from error

    def count_records(self, database_name: bytes) -> int:
        with self._environment.begin() as txn:
            return (
                txn.stat(self._databases[database_name])["entries"] if database_name in self._databases else 0
            )

    def get_excerpt(self, serial: bytes) -> bytes | None:
        try:
            return self._validate_record(
                b"excerpts", serial, self._txn.get(serial, b"", self._databases[b"excerpts"])
            )
        except lmdb.Error:
            self._txn = self._environment.begin()  # The error invalidated the previous transaction.
            return None

    def iterate_records(self, database_name: bytes) -> Iterator[_Record]:
        """Yield the records in key order. After a corrupt page, read the remainder backward from the end."""
        last_key = b""
        if database_name not in self._databases:
            return
        with suppress(lmdb.Error), self._environment.begin(self._databases[database_name]) as txn:
            for key, value in txn.cursor():
                if key > last_key and (valid_value := self._validate_record(database_name, key, value)):
                    yield (last_key := key), valid_value
            return
        remaining_records = {}
        with suppress(lmdb.Error), self._environment.begin(self._databases[database_name]) as txn:
            for key, value in txn.cursor().iterprev():
                if key > last_key and (valid_value := self._validate_record(database_name, key, value)):
                    remaining_records[key] = valid_value
        yield from sorted(remaining_records.items())

    def _validate_record(self, database_name: bytes, key: bytes, value: bytes) -> bytes | None:
        # It has no checksum, so that every release can read it.
        if (database_name, key) == (b"meta", b"format"):
            return value
        if self._migration:
            return self._migration.convert_record(database_name, key, value)
        return value if value == append_record_checksum(key, value[:-CHECKSUM_BYTES]) else None
