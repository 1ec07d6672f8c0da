"""Protects a milter worker from the two faults of SQLite's -shm file that SQLite cannot report in time.

SQLite maps that file, so reading it after truncation raises SIGBUS. And while another process holds an
exclusive lock on its reader slots, SQLite retries for 10 seconds, regardless of busy_timeout.
The offsets are from https://sqlite.org/walformat.html.
"""

import fcntl
import os
import sqlite3
import struct
import time

_MIN_BYTES = 32 << 10
_REPAIRED_BYTES = 1 << 20  # Covers the mapping for a write-ahead log of 500 MB.
_HEADER_BYTES = 96
_FLOCK = struct.Struct("hhqqi4x")
_READER_SLOTS_QUERY = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 124, 5, 0)

# By path. Closing a descriptor would release this process's SQLite locks on the same file, so each stays
# open until the file is unlinked.
_descriptors: dict[str, int] = {}


def check_wal_index(path: str, is_mapped: bool, timeout: float) -> None:
    """Repair the -shm file at `path` if it `is_mapped` and truncated, and wait for its reader slots.

    Raises sqlite3.OperationalError if they are still locked after `timeout` seconds.
    """
    if path not in _descriptors:
        try:
            _descriptors[path] = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        except OSError:  # SQLite creates the file, or reports the error.
            return
    descriptor = _descriptors[path]
    status = os.fstat(descriptor)
    if is_mapped and status.st_size < _MIN_BYTES:
        os.pwrite(descriptor, bytes(_HEADER_BYTES), 0)  # An invalid header makes SQLite rebuild the index.
        os.ftruncate(descriptor, _REPAIRED_BYTES)
    if not status.st_nlink:
        os.close(_descriptors.pop(path))
        check_wal_index(path, is_mapped, timeout)
        return
    deadline = time.monotonic() + timeout
    while _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, _READER_SLOTS_QUERY))[0] != fcntl.F_UNLCK:
        if time.monotonic() >= deadline:
            raise sqlite3.OperationalError("database is locked")
        time.sleep(0.001)
