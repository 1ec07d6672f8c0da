"""Opens files in the live directory. The milter can write there, so symbolic links are not followed."""

import os
from datetime import date
from pathlib import Path

from milter_nb.store.access import create_live_directory, open_descriptor, read_bytes

_MODE = 0o660
_EPOCH = date(1970, 1, 1).toordinal()


def encode_day(day: date) -> int:
    """Return `day` as days since 1970, modulo 2**16."""
    return (day.toordinal() - _EPOCH) & 0xFFFF


def decode_day(number: int) -> date:
    return date.fromordinal(_EPOCH + number)


def open_for_writing(path: Path) -> int:
    """Return a read-write descriptor for `path`, creating the file and its directory if necessary."""
    try:
        return open_descriptor(path, os.O_RDWR, is_live=True)
    except FileNotFoundError:
        create_live_directory(path.parent)
    try:
        return open_descriptor(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, _MODE, adopt=True, is_live=True)
    except FileExistsError:  # Another worker created it first.
        return open_descriptor(path, os.O_RDWR, is_live=True)


def read_file(path: Path, *, is_live: bool = True) -> bytes:
    """Return the content of `path`, or no bytes if it does not exist."""
    try:
        return read_bytes(path, is_live=is_live)
    except FileNotFoundError:
        return b""
