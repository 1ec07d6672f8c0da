"""The example store: an LMDB file that only the training user can read.

LMDB does not validate its pages, so a checksum is appended to the file when it is closed. A file without a
valid checksum is corrupt, has format 1, or had its writer killed. It is copied record by record before use.
"""

import io
import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import lmdb
lazy import numpy as np
lazy from numpy.typing import NDArray

from milter_nb.processes import release_memory
from milter_nb.store.access import get_descriptor_path, open_descriptor, open_for_reading
from milter_nb.store.files import (
    FILE_CHECKSUM_BYTES,
    PRIVATE_MODE,
    append_checksum,
    has_valid_checksum,
    lock_directory,
    open_lmdb,
    remove_cache_files,
    replace_atomically,
    translate_errors,
)
from milter_nb.store.health import track_run, update_health
from milter_nb.store.keys import (
    KEY_BYTES,
    ExampleKey,
    build_key,
    compute_owner_id,
    get_key_digest,
    get_key_owner,
)
from milter_nb.store.metadata import Metadata
from milter_nb.store.records import (
    CHECKSUM_BYTES,
    DATABASE_NAMES,
    ERASED_AT_STRUCT,
    EXAMPLE_STRUCT,
    FORMAT_VERSION,
    TOMBSTONE_STRUCT,
    Tombstone,
    TrainingExample,
    append_record_checksum,
)
lazy from milter_nb.store.rebuild import copy_store

STORE_FILE = "lessons.mdb"
DAMAGED_FILE = "lessons.mdb.damaged"

# Free space in the map at the start of a transaction, beyond what copy-on-write can need.
# The map is sparse: it uses only address space, and does not change the file's length or checksum.
_MAP_RESERVE_BYTES = 2 << 30
_LIMITED_MAP_RESERVE_BYTES = 64 << 20  # Under RLIMIT_AS. Several times the size of a batch.
_PAGE_BYTES = 4096  # LMDB's page size is a multiple of this, so any remainder is a file checksum.
_COLUMN_DTYPE = [
    *(
        ("key", f"V{KEY_BYTES}"),
        ("is_spam", "?"),
        ("priority", "u1"),
        ("received_at", ">i8"),
        ("stored_at", ">f8"),
    ),
    *(
        ("serial", ">u8"),
        ("label_source", "u1"),
        ("labeled_at", ">f8"),
        ("mailbox_id", "V8"),
        ("sender_fingerprint", "V64"),
    ),
    ("checksum", "V8"),
]


class ExampleStore:
    """The open store file at `path`. All reads and writes must be inside `begin_transaction`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.damage_warning = ""  # A warning for the administrator, if the file had to be repaired.
        self.metadata = Metadata(partial(self._read_record, "meta"), partial(self._update_record, "meta"))
        self._has_checksum = True
        is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
        self._map_reserve = _LIMITED_MAP_RESERVE_BYTES if is_limited else _MAP_RESERVE_BYTES
        with translate_errors("open", path), ExitStack() as on_failure:
            self._open_file(path)
            on_failure.callback(lambda: self._file.close())
            is_valid = has_valid_checksum(self._file.fileno())
            had_checksum = self._get_file_size() % _PAGE_BYTES > 0
            if not (is_valid and self._open_environment()):
                self._rewrite_file(is_corrupt=had_checksum and not is_valid)
            on_failure.pop_all()

    def _open_file(self, path: Path) -> None:
        """All access goes through this descriptor, because the directory's owner can replace the name."""
        self._file = io.FileIO(open_descriptor(path, os.O_RDWR), "r+")
        self._descriptor_path = get_descriptor_path(self._file.fileno())

    def _get_file_size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _open_environment(self) -> bool:
        """Open the validated file with LMDB. Return False, leaving it closed, if it has another format."""
        self._columns: NDArray[Any] | None = None
        map_size = 2 * (self._get_file_size() + self._map_reserve)
        self._environment = open_lmdb(self._descriptor_path, map_size=map_size, max_dbs=len(DATABASE_NAMES))
        with self._environment.begin(self._environment.open_db(b"meta", create=False)) as txn:
            is_current = txn.get(b"format") == b"%d" % FORMAT_VERSION
        if not is_current:
            self._environment.close()
            return False
        self._databases = {
            name.decode(): self._environment.open_db(name, create=False) for name in DATABASE_NAMES
        }
        return True

    def _rewrite_file(self, *, is_corrupt: bool) -> None:
        """Replace the file with a validated copy. `is_corrupt`: its checksum was present but wrong."""
        with replace_atomically(self.path, PRIVATE_MODE) as temporary_path:
            loss = copy_store(self.path, temporary_path)
            if any(loss):
                quarantine_store_file(self.path.parent)
                self.damage_warning = (
                    f"{self.path} was damaged: {loss} set aside in {DAMAGED_FILE}, and the rest is in use. "
                    "Check the disk and the memory. `milter-nb restore` restores a backup."
                )
                update_health(self.path.parent, damage=self.damage_warning)
            elif is_corrupt:
                self.damage_warning = (
                    f"{self.path} was damaged, and was repaired with no records lost. Check the disk."
                )
            # Reopen through the temporary file's descriptor, so that LMDB gets the validated file.
            self._file.close()
            self._open_file(temporary_path)
        self._open_environment()

    def scrub(self) -> None:
        """Rewrite the file without its free pages, so that deleted text cannot be recovered from it."""
        self.close()
        remove_cache_files(self.path.parent)
        self._rewrite_file(is_corrupt=False)
        with translate_errors("write to", self.path.parent):
            self.path.with_name(DAMAGED_FILE).unlink(missing_ok=True)

    def close(self) -> None:
        with suppress(OSError, lmdb.Error):  # Without a checksum, the next run validates every record.
            if not self._has_checksum:
                # LMDB alternates between two meta pages and falls back to the older if the newer is corrupt.
                # Commit one extra transaction so that both refer to the current data.
                with self._environment.begin(self._databases["meta"], write=True) as txn:
                    txn.put(b"format", b"%d" % FORMAT_VERSION)
                append_checksum(self._descriptor_path)
        self._has_checksum = True
        self._environment.close()
        self._file.close()

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Run the block as one transaction, which is committed unless the block raises."""
        with translate_errors("use", self.path):
            # LMDB cannot resize the map during a transaction, and copy-on-write may duplicate every page.
            min_map_size = 2 * self._get_file_size() + self._map_reserve
            if self._environment.info()["map_size"] < min_map_size:
                self._environment.set_mapsize(min_map_size + self._map_reserve)
            try:
                with self._environment.begin(write=True) as self._txn:
                    self._last_serial = 0
                    self._has_changed = self._examples_changed = False
                    yield
                    if self._has_changed or self._examples_changed:
                        self.metadata.renew_revision(examples_changed=self._examples_changed)
            except BaseException:
                self._columns = None  # They may include changes that were rolled back.
                raise

    def _read_record(self, database_name: str, key: bytes) -> bytes:
        value: bytes | None = self._txn.get(key, None, self._databases[database_name])
        return value[:-CHECKSUM_BYTES] if value else b""

    def _write_record(self, database_name: str, key: bytes, value: bytes, append: bool = False) -> None:
        """Store `value` under `key`. An empty `value` deletes the record."""
        if self._has_checksum:
            self._file.truncate(self._get_file_size() - FILE_CHECKSUM_BYTES)
            self._has_checksum = False
        if database_name == "lessons":
            self._columns = None
        if value:
            self._txn.put(
                key, append_record_checksum(key, value), append=append, db=self._databases[database_name]
            )
        else:
            self._txn.delete(key, db=self._databases[database_name])

    def _update_record(self, database_name: str, key: bytes, value: bytes) -> None:
        """Write `value` only if it differs, so that a run without changes leaves the file untouched."""
        if value != self._read_record(database_name, key):
            self._write_record(database_name, key, value)

    def _iterate_records(self, database_name: str, prefix: bytes = b"") -> Iterator[tuple[Any, bytes]]:
        cursor: Any = self._txn.cursor(self._databases[database_name])
        if cursor.set_range(prefix):
            for key, value in cursor:
                if not key.startswith(prefix):
                    break
                yield key, value[:-CHECKSUM_BYTES]

    def count_examples(self) -> int:
        return self._txn.stat(self._databases["lessons"])["entries"]

    def get_example(self, key: ExampleKey) -> TrainingExample | None:
        value = self._read_record("lessons", key)
        return TrainingExample._make(EXAMPLE_STRUCT.unpack(value)) if value else None

    def list_examples(self, prefix: bytes = b"") -> list[tuple[ExampleKey, TrainingExample]]:
        """Return every example whose key starts with `prefix`: a digest, a full key, or empty."""
        return [
            (key, TrainingExample._make(EXAMPLE_STRUCT.unpack(value)))
            for key, value in self._iterate_records("lessons", prefix)
        ]

    def iterate_owner_examples(self, owner: bytes) -> Iterator[tuple[ExampleKey, TrainingExample]]:
        cursor: Any = self._txn.cursor(self._databases["lessons"])
        for key, value in cursor:
            if get_key_owner(key) == owner:
                yield key, TrainingExample._make(EXAMPLE_STRUCT.unpack_from(value))

    def load_columns(self) -> NDArray[Any]:
        """Return every example as one row of a structured array. This is much faster than a list.

        The array is read-only, because later calls return it again until an example changes.
        """
        if self._columns is None:
            rows = io.BytesIO()
            rows.writelines(chain.from_iterable(self._txn.cursor(self._databases["lessons"])))
            self._columns = np.frombuffer(rows.getvalue(), _COLUMN_DTYPE)
        return self._columns

    def get_excerpt(self, example: TrainingExample) -> bytes:
        """Return the compressed excerpt of `example`."""
        return self.get_excerpt_by_serial(example.serial)

    def get_excerpt_by_serial(self, serial: int) -> bytes:
        return self._read_record("excerpts", serial.to_bytes(8))

    def load_excerpt_ids(self) -> NDArray[Any]:
        """Return the `serial` and the `checksum` of every excerpt, in serial order.

        A serial can be reused, so only both together identify an excerpt. Do not call this in a transaction.
        """
        ids = bytearray()
        with self._environment.begin(self._databases["excerpts"], buffers=True) as txn:
            for serial, value in txn.cursor():
                ids += serial
                ids += value[-CHECKSUM_BYTES:]
        return np.frombuffer(ids, [("serial", ">i8"), ("checksum", "<i8")])

    @contextmanager
    def map_excerpts(self) -> Iterator[Iterator[memoryview]]:
        """Yield an iterator over the compressed excerpts, in serial order, as views of the mapped file.

        The views are valid only inside the block. Do not call this inside a transaction.
        """
        self._environment.close()  # Reopening frees the dirty pages that LMDB caches.
        self._open_environment()
        release_memory()
        with self._environment.begin(self._databases["excerpts"], buffers=True) as txn:
            yield (memoryview(value)[:-CHECKSUM_BYTES] for value in txn.cursor().iternext(keys=False))

    def add_excerpt(self, compressed_excerpt: bytes) -> int:
        """Store `compressed_excerpt` and return its serial. Appending keeps LMDB's pages full."""
        if not self._last_serial:
            cursor = self._txn.cursor(self._databases["excerpts"])
            self._last_serial = int.from_bytes(cursor.key()) if cursor.last() else 0
        self._last_serial += 1
        self._write_record("excerpts", self._last_serial.to_bytes(8), compressed_excerpt, append=True)
        return self._last_serial

    def replace_excerpt(self, example: TrainingExample, compressed_excerpt: bytes) -> int:
        """Replace the excerpt of `example`. The caller must store `example` with the returned serial."""
        self._write_record("excerpts", example.serial.to_bytes(8), b"")
        return self.add_excerpt(compressed_excerpt)

    def mark_changed(self) -> None:
        """Renew `metadata.revision` at commit, although no example has changed."""
        self._has_changed = True

    def put_example(self, key: ExampleKey, example: TrainingExample) -> None:
        self._examples_changed = True
        self._write_record("lessons", key, EXAMPLE_STRUCT.pack(*example))

    def remove_example(self, key: ExampleKey, example: TrainingExample) -> None:
        self._examples_changed = True
        self._write_record("excerpts", example.serial.to_bytes(8), b"")
        for database_name in ("lessons", "past", "unused"):
            self._write_record(database_name, key, b"")

    def get_label_history(self, key: ExampleKey) -> list[TrainingExample]:
        """Return the earlier versions of the example `key`, oldest first."""
        return [*map(TrainingExample._make, EXAMPLE_STRUCT.iter_unpack(self._read_record("past", key)))]

    def set_label_history(self, key: ExampleKey, history: list[TrainingExample]) -> None:
        self._update_record("past", key, b"".join(EXAMPLE_STRUCT.pack(*example) for example in history))

    def get_exclusions(self) -> dict[ExampleKey, str]:
        """Return the reason for each example that the last fit excluded."""
        return {key: reason.decode() for key, reason in self._iterate_records("unused")}

    def set_exclusions(self, reasons: dict[ExampleKey, str]) -> None:
        for key, _ in self.get_exclusions().items() ^ reasons.items():
            self._update_record("unused", key, reasons.get(key, "").encode())

    def get_tombstone(self, key: ExampleKey) -> Tombstone | None:
        value = self._read_record("closed", key)
        return Tombstone._make(TOMBSTONE_STRUCT.unpack(value)) if value else None

    def iterate_tombstones(self) -> Iterator[tuple[ExampleKey, Tombstone]]:
        return (
            (key, Tombstone._make(TOMBSTONE_STRUCT.unpack(value)))
            for key, value in self._iterate_records("closed")
        )

    def list_tombstones(self) -> list[tuple[ExampleKey, Tombstone]]:
        return [*self.iterate_tombstones()]

    def count_tombstones(self) -> int:
        return self._txn.stat(self._databases["closed"])["entries"]

    def put_tombstone(self, key: ExampleKey, tombstone: Tombstone | None) -> None:
        """Store `tombstone` under `key`, or delete the existing one if `tombstone` is None."""
        self._has_changed = True
        self._write_record("closed", key, TOMBSTONE_STRUCT.pack(*tombstone) if tombstone else b"")

    def get_owner_names(self) -> dict[bytes, str]:
        """Return the address of each owner id, except for erased owners and those only in format 1 data."""
        encoded_names = (
            (owner, value[ERASED_AT_STRUCT.size :]) for owner, value in self._iterate_records("owners")
        )
        return {owner: name.decode(errors="surrogateescape") for owner, name in encoded_names if name}

    def get_erasure_time(self, owner: bytes) -> float:
        """Return the time at which `owner` was last erased, or 0."""
        value = self._read_record("owners", owner)
        return ERASED_AT_STRUCT.unpack_from(value)[0] if value else 0

    def get_erasure_times(self) -> dict[bytes, float]:
        times = (
            (owner, ERASED_AT_STRUCT.unpack_from(value)[0])
            for owner, value in self._iterate_records("owners")
        )
        return {owner: erased_at for owner, erased_at in times if erased_at}

    def set_owner_name(self, name: str) -> None:
        owner = compute_owner_id(name)
        erased_at = ERASED_AT_STRUCT.pack(self.get_erasure_time(owner))
        self._update_record("owners", owner, erased_at + name.encode(errors="surrogateescape"))

    def set_erasure_time(self, owner: bytes, erased_at: float) -> None:
        """Record `erased_at`, and delete the address and the move log of `owner`."""
        self._has_changed = True
        self._write_record("owners", owner, ERASED_AT_STRUCT.pack(erased_at))
        self.drop_moves(owner, erased_at + 1e9)

    def add_move(self, key: ExampleKey, labeled_at: float, is_own_verdict: bool) -> None:
        """Log a move, even one that changes no example.

        `is_own_verdict`: a message that was already flagged as spam was uploaded to Junk.
        """
        move_key = _build_move_key(get_key_owner(key), labeled_at) + get_key_digest(key)
        self._update_record("moves", move_key, bytes([is_own_verdict]))

    def list_moves(
        self, owner: bytes, since: float, preceding_count: int
    ) -> list[tuple[float, ExampleKey, bool]]:
        """Return the moves of `owner` from `since` on, and up to `preceding_count` moves before that.

        Each is a tuple of its time, the example's key and `is_own_verdict`.
        """
        cursor: Any = self._txn.cursor(self._databases["moves"])
        if not cursor.set_range(_build_move_key(owner, since)):
            return []
        for _ in range(preceding_count):
            if not (cursor.prev() and cursor.key().startswith(owner)):
                cursor.set_range(owner)
                break
        moves = []
        for move_key, value in cursor:
            if not move_key.startswith(owner):
                break
            moves.append(
                (int.from_bytes(move_key[8:16]) / 1e6, build_key(move_key[16:], owner), bool(value[0]))
            )
        return moves

    def drop_moves(self, owner: bytes, before: float) -> None:
        cursor: Any = self._txn.cursor(self._databases["moves"])
        while cursor.set_range(owner) and cursor.key() < _build_move_key(owner, before):
            self._write_record("moves", cursor.key(), b"")

    def get_checkpoint(self, name: str) -> bytes:
        """Return the scan cache or relay checkpoint called `name`. Losing one only causes repeated work."""
        return self._read_record("folders", compute_owner_id(name))

    def set_checkpoint(self, name: str, content: bytes) -> None:
        self._update_record("folders", compute_owner_id(name), content)


def _build_move_key(owner: bytes, timestamp: float) -> bytes:
    return owner + min(max(round(timestamp * 1e6), 0), 1 << 63).to_bytes(8)


def quarantine_store_file(directory: Path) -> None:
    """Preserve the store file in `directory` as DAMAGED_FILE before it is replaced."""
    (directory / DAMAGED_FILE).unlink(missing_ok=True)
    with suppress(OSError):  # Some file systems do not support hard links.
        os.link(directory / STORE_FILE, directory / DAMAGED_FILE, follow_symlinks=False)


def peek_metadata(path: Path) -> Metadata | None:
    """Return a detached copy of the metadata in `path`, or None if the file needs repair or migration."""
    with translate_errors("read", path), open_for_reading(path) as file:
        if not has_valid_checksum(file.fileno()):
            return None
        with (
            open_lmdb(get_descriptor_path(file.fileno()), readonly=True, max_dbs=1) as environment,
            environment.begin(environment.open_db(b"meta", create=False)) as txn,
        ):
            records = {bytes(key): bytes(value)[:-CHECKSUM_BYTES] for key, value in txn.cursor()}
    return Metadata(lambda key: records.get(key, b""), records.__setitem__)


def _create_store_file(path: Path) -> None:
    with (
        open_lmdb(path, max_dbs=len(DATABASE_NAMES), sync=False) as environment,
        environment.begin(write=True) as txn,
    ):
        databases = [environment.open_db(name, txn) for name in DATABASE_NAMES]
        txn.put(b"format", b"%d" % FORMAT_VERSION, db=databases[0])
    append_checksum(path)


@contextmanager
def open_store(directory: Path, *, run: str = "") -> Iterator[ExampleStore]:
    """Lock `directory` and open its store, creating both if necessary.

    `run` is the kind of training run to record in the health file, if any. The caller reports the store's
    `damage_warning`.
    """
    path = directory / STORE_FILE
    with lock_directory(directory), track_run(directory, run) if run else nullcontext():
        if not path.exists():
            with replace_atomically(path, PRIVATE_MODE) as temporary_path:
                _create_store_file(temporary_path)
        store = ExampleStore(path)
        try:
            yield store
        finally:
            store.close()
