"""Stores the addresses that users have written to, and defines the keys of those records.

The workers, the trainer and the relay all write one SQLite file. LMDB is unsuitable: its write lock has no
timeout, and a corrupt file crashes the reader. Adding records is commutative and idempotent, so hosts can
replicate them.
"""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from milter_nb.config import DAY, Settings
from milter_nb.errors import StoreError
from milter_nb.senders.addresses import hash_parts
from milter_nb.senders.wal_index import check_wal_index
from milter_nb.stats.files import open_for_writing
from milter_nb.store.access import UnsafeFileError, open_descriptor

CORRESPONDENTS_FILE = "correspondents.sqlite"
RETENTION_DAYS = 365
REPLY_DAYS = 30
MAX_RECIPIENTS = 100  # Per message.
MAX_RECORDS = 3_000_000
_EXPIRY_BATCH_SIZE = 200
_LOCK_TIMEOUT_SECONDS = 30
_SCORING_LOCK_TIMEOUT_SECONDS = 0.25
_NO_WAIT_SECONDS = 60  # After a failure while scoring, so that one stuck lock does not delay every message.
_SCHEMA = """
CREATE TABLE records (
    serial INTEGER PRIMARY KEY AUTOINCREMENT, key BLOB UNIQUE, owner BLOB, made REAL, expires INTEGER, is_ours
);
CREATE INDEX by_expiry ON records (expires);
CREATE TABLE memos (name BLOB PRIMARY KEY, value BLOB);
"""
_INSERT_SQL = """
INSERT OR REPLACE INTO records (key, owner, made, expires, is_ours) SELECT ?, ?, ?, ?, ?
WHERE NOT EXISTS (SELECT 1 FROM records WHERE key IN (?, ?) AND made >= ?)
"""
_EXPIRE_SQL = "DELETE FROM records WHERE serial IN (SELECT serial FROM records WHERE expires < ? LIMIT ?)"
_EVICT_SQL = "DELETE FROM records WHERE serial <= (SELECT max(serial) FROM records) - ?"


class CorrespondentRecord(NamedTuple):
    """A hashed `key` that belongs to `owner`, with its creation and expiry times in Unix seconds."""

    key: bytes  # From one of the compute_*_key functions.
    owner: bytes
    created_at: float
    expires_at: int

    @property
    def is_erasure(self) -> bool:
        return self.key == _compute_erasure_key(self.owner)


def create_record(
    key: bytes, owner: bytes, created_at: float, days: int = RETENTION_DAYS
) -> CorrespondentRecord:
    return CorrespondentRecord(key, owner, created_at, int(created_at) + days * DAY)


def create_erasure_record(owner: bytes) -> CorrespondentRecord:
    """Return a tombstone that deletes all earlier records of `owner`, and blocks their reinsertion."""
    return create_record(_compute_erasure_key(owner), owner, time.time())


def _compute_erasure_key(owner: bytes) -> bytes:
    return hash_parts(b"erased", owner)


class CorrespondentStore:
    """The correspondents database. Every method may raise StoreError.

    The file is opened on first use, so an instance may be created before a fork. With `is_scoring`, a message
    is waiting, so the lock timeout is short.
    """

    def __init__(self, settings: Settings, *, is_scoring: bool = False) -> None:
        self._path = settings.live_directory.absolute() / CORRESPONDENTS_FILE
        self._path_string = str(self._path)
        self._is_scoring = is_scoring
        self._no_wait_until = 0.0
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._next_file_check = 0.0

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._inode = None, 0

    def exists(self) -> bool:
        return self._connection is not None or os.access(self._path_string, os.F_OK)

    def has_record(self, key: bytes) -> bool:
        """Return whether an unexpired record has `key`."""
        try:
            self._check_wal_index()
            if not (self._connection and time.monotonic() < self._next_file_check):
                self._reconnect_if_replaced()
            if not self._connection:
                return False
            rows = self._connection.execute("SELECT expires FROM records WHERE key = ?", (key,)).fetchall()
        except (OSError, sqlite3.Error) as error:
            raise self._handle_error("read", error) from error
        return bool(rows) and rows[0][0] > time.time()

    def add_records(self, records: Sequence[CorrespondentRecord], *, are_local: bool = True) -> int:
        """Insert `records`, and return how many rows the tombstones among them deleted."""
        erasures = [record for record in records if record.is_erasure]
        rows = [
            (*record, are_local, record.key, _compute_erasure_key(record.owner), record.created_at)
            for record in records
        ]
        with self._open_for_writing() as connection:
            connection.execute(f"PRAGMA busy_timeout = {1000 * self._get_lock_timeout():.0f}")
            connection.execute("BEGIN IMMEDIATE")
            connection.executemany(_INSERT_SQL, rows)
            erased = connection.executemany(
                "DELETE FROM records WHERE key != ? AND owner = ? AND made <= ?",
                [record[:3] for record in erasures],
            ).rowcount
            connection.execute(_EXPIRE_SQL, (time.time(), _EXPIRY_BATCH_SIZE + len(rows)))
            connection.execute(_EVICT_SQL, (MAX_RECORDS,))
            connection.execute("COMMIT")
            if erasures:  # The write-ahead log still contains the erased data.
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        return erased

    def read_local_records(self, serial: int, max_count: int) -> tuple[list[CorrespondentRecord], int]:
        """Read up to `max_count` records after `serial`. Return those created on this host, and the last
        serial.
        """
        with self._open_for_writing() as connection:
            query = "SELECT * FROM records WHERE serial > ? ORDER BY serial LIMIT ?"
            rows = connection.execute(query, (serial, max_count)).fetchall()
        return [CorrespondentRecord(*row[1:5]) for row in rows if row[5]], rows[-1][0] if rows else serial

    def get_checkpoint(self, name: str) -> bytes:
        """Return the checkpoint `name`. It is stored with the records so that both are lost together."""
        with self._open_for_writing() as connection:
            rows = connection.execute(
                "SELECT value FROM memos WHERE name = ?", (_hash_checkpoint_name(name),)
            ).fetchall()
        return bytes(rows[0][0]) if rows else b""

    def set_checkpoint(self, name: str, value: bytes) -> None:
        with self._open_for_writing() as connection:
            connection.execute(
                "INSERT OR REPLACE INTO memos VALUES (?, ?)", (_hash_checkpoint_name(name), value)
            )

    def check_integrity(self) -> None:
        """Read the whole file, if there is one, and raise StoreError if it is corrupt."""
        try:
            self._reconnect_if_replaced()
            if self._connection:
                self._connection.execute("SELECT 1 FROM records, memos LIMIT 1").fetchall()
                if self._connection.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
                    raise sqlite3.DatabaseError("it is corrupt")
        except (OSError, sqlite3.Error) as error:
            raise self._handle_error("read", error) from error

    def _get_lock_timeout(self) -> float:
        if not self._is_scoring:
            return _LOCK_TIMEOUT_SECONDS
        return 0 if time.monotonic() < self._no_wait_until else _SCORING_LOCK_TIMEOUT_SECONDS

    def _check_wal_index(self) -> None:
        if self._is_scoring:
            check_wal_index(
                self._path_string + "-shm", self._connection is not None, self._get_lock_timeout()
            )

    @contextmanager
    def _open_for_writing(self) -> Iterator[sqlite3.Connection]:
        try:
            self._check_wal_index()
            self._reconnect_if_replaced()
            if not self._connection:
                self._create_database()
                self._reconnect_if_replaced()
            if not self._connection:
                raise OSError(0, "it was removed")
            yield self._connection
        except (OSError, sqlite3.Error) as error:
            raise self._handle_error("write", error) from error

    def _reconnect_if_replaced(self) -> None:
        """Connect to the file that is now at the path, or disconnect if there is none."""
        try:
            stat = os.lstat(self._path_string)
        except FileNotFoundError:
            self.close()
            return
        if stat.st_ino != self._inode:
            self.close()
            # Refuse a symlink, because root runs this too. Closing an O_PATH descriptor releases no lock.
            os.close(open_descriptor(self._path, os.O_PATH, is_live=True))
            self._connection = connection = sqlite3.connect(
                f"{self._path.as_uri()}?mode=rw",
                timeout=self._get_lock_timeout(),
                isolation_level=None,
                uri=True,
            )
            connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; PRAGMA cache_size = -500;"
            )
            self._inode = stat.st_ino
        self._next_file_check = time.monotonic() + 1

    def _create_database(self) -> None:
        """Create the file atomically, without replacing one that another process has just created."""
        temporary_path = self._path.with_name(f"{CORRESPONDENTS_FILE}.{os.urandom(4).hex()}")
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(_SCHEMA)
            content = bytearray(connection.serialize())
        content[18:20] = b"\2\2"  # The header's write and read versions: 2 selects WAL mode.
        descriptor = open_for_writing(
            temporary_path
        )  # SQLite would reopen the name, which another user can replace.
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            with suppress(FileExistsError):
                os.link(temporary_path, self._path, follow_symlinks=False)
        finally:
            temporary_path.unlink()

    def _handle_error(self, action: str, error: OSError | sqlite3.Error) -> StoreError:
        """Close the connection, and return a StoreError for `error`, which occurred during `action`."""
        self.close()  # This also rolls back an open transaction.
        self._no_wait_until = time.monotonic() + _NO_WAIT_SECONDS
        remedy = "Run `milter-nb doctor` as root, and check the free space."
        # SQLite takes an empty file for a new database, and reports the missing table as SQLITE_ERROR.
        is_empty = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
        if is_empty or type(error) in (sqlite3.DatabaseError, UnsafeFileError):
            remedy = "Remove it and its -wal and -shm files. The next scan of Sent folders refills it."
        cause = error.strerror if isinstance(error, OSError) else error
        return StoreError(
            f"cannot {action} {self._path}: {cause}. Until this is fixed, the reply and correspondent "
            f"rules do not apply. {remedy}"
        )


def _hash_checkpoint_name(name: str) -> bytes:
    return hash_parts(os.fsencode(name))


def compute_pair_key(owner: bytes, address_hash: bytes) -> bytes:
    """Return the key for the pair of `owner` and a correspondent's `address_hash`."""
    return hash_parts(owner, address_hash)


def compute_reply_key(pair: bytes, message_id: bytes) -> bytes:
    return hash_parts(b"reply", pair, message_id)


def compute_list_key(address: bytes) -> bytes:
    return hash_parts(b"list", address)


def compute_post_key(list_address: bytes, message_id: bytes) -> bytes:
    """Return the key for an incoming `message_id` whose unverified List-Post named `list_address`."""
    return hash_parts(b"post", list_address, message_id)


def compute_public_key(message_id: bytes) -> bytes:
    """Return the key for a `message_id` that a mailing list has published."""
    return hash_parts(b"public", message_id)


def compute_sent_key(owner: bytes, message_id: bytes) -> bytes:
    """Return the key for a `message_id` that `owner` sent, to any recipient."""
    return hash_parts(b"sent", owner, message_id)


def compute_binding_key(login: bytes, owner: bytes = b"") -> bytes:
    """Return the key that binds a `login` without a domain to `owner`, or by default to any owner."""
    return hash_parts(b"binding", login, owner)
