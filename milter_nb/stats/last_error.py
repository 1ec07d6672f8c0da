"""Keeps the milter's most recent internal error in the live directory, where `doctor` finds it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.stats.files import open_for_writing, read_file

_FILE_NAME = "last-error"
_RECORD_BYTES = 512


class LastError(NamedTuple):
    """The `description` and `timestamp` of an internal error, and the `path` of its record."""

    path: Path
    timestamp: float
    description: str


def record_last_error(settings: Settings, description: str) -> None:
    """Overwrite the record with `description`, which must not quote mail. A failure to write is ignored."""
    with suppress(OSError), open(open_for_writing(settings.live_directory / _FILE_NAME), "wb") as file:
        file.write(description.encode(errors="replace")[:_RECORD_BYTES].ljust(_RECORD_BYTES))


def read_last_error(settings: Settings) -> LastError | None:
    """Return None if no error is recorded. Raises OSError."""
    path = settings.live_directory / _FILE_NAME
    if not os.path.lexists(path):
        return None
    return LastError(path, path.lstat().st_mtime, read_file(path).decode(errors="replace").strip())
