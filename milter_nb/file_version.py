"""Detects that a file has changed, without reading it."""

import os
from pathlib import Path

# Inode, ctime in nanoseconds, and size. A plain tuple, because workers build two before most messages.
type FileVersion = tuple[int, int, int]


def get_file_version(path: str | Path) -> FileVersion:
    """Return a value that changes when the file at `path` is replaced or modified. Raises OSError."""
    stat = os.stat(path)
    return stat.st_ino, stat.st_ctime_ns, stat.st_size
