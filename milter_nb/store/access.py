"""Opens and creates files in the database directory, where root must not trust a name.

The directory's owner can replace any entry at any time. So root follows no link there, and every check and
change applies to an open descriptor.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_LIVE_DIRECTORY_MODE = 0o2770
_DESCRIPTOR_PATH = re.compile(r"/proc/\d+/fd/\d+")


class UnsafeFileError(OSError):
    """A path is a link or a special file, where a regular file or a real directory is required."""

    def __init__(self, path: Path) -> None:
        super().__init__(errno.ELOOP, "it is a link or a special file", str(path))

    def __reduce__(self) -> tuple[type[UnsafeFileError], tuple[str]]:
        return type(self), (self.filename,)


def open_descriptor(
    path: Path, flags: int, mode: int = 0, *, adopt: bool = False, is_live: bool = False
) -> int:
    """Open the regular file `path`. With `adopt`, root gives it to the directory's owner.

    `is_live`: the parent is the `live` directory. The milter can write there, so no user follows a link in
    it. The database's owner can replace it, so root does not follow it if it is a link itself.
    """
    if _DESCRIPTOR_PATH.fullmatch(str(path)):  # From `get_descriptor_path`: the file is already checked.
        return os.open(path, flags)
    is_root = os.geteuid() == 0
    if is_root or is_live or flags & os.O_CREAT:
        flags |= os.O_NOFOLLOW
    with _open_directory(path.parent, follow_link=not (is_root and is_live)) as parent:
        try:
            descriptor = os.open(path.name or ".", flags | os.O_NONBLOCK, mode, dir_fd=parent)
        except OSError as error:
            error.filename = str(path)
            if error.errno == errno.ELOOP:
                raise UnsafeFileError(path) from error
            raise
        try:
            status = os.fstat(descriptor)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
            if not stat.S_ISREG(status.st_mode) or (is_root and _is_foreign_link(path.name, status, parent)):
                raise UnsafeFileError(path)
            if flags & os.O_EXCL:
                os.fchmod(descriptor, mode)
            if adopt:
                _copy_owner(parent, descriptor)
        except OSError:
            os.close(descriptor)
            raise
    return descriptor


def open_for_reading(path: Path, *, is_live: bool = False) -> BinaryIO:
    return open(open_descriptor(path, os.O_RDONLY, is_live=is_live), "rb")


def read_bytes(path: Path, *, is_live: bool = False) -> bytes:
    with open_for_reading(path, is_live=is_live) as file:
        return file.read()


def get_descriptor_path(descriptor: int) -> Path:
    """Return a path to the open file itself, for libraries and child processes that take only paths."""
    return Path("/proc", os.readlink("/proc/self"), "fd", str(descriptor))


def create_live_directory(path: Path) -> None:
    """Create `path` unless it exists, with the owner of its parent and the mode that tmpfiles.conf has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), _open_directory(path.parent, follow_link=True) as parent:
        os.mkdir(path.name, 0o770, dir_fd=parent)
        descriptor = os.open(path.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            _copy_owner(parent, descriptor)
            with suppress(PermissionError):  # systemd's RestrictSUIDSGID forbids the setgid bit.
                os.fchmod(descriptor, _LIVE_DIRECTORY_MODE)
        finally:
            os.close(descriptor)


@contextmanager
def _open_directory(path: Path, *, follow_link: bool) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_DIRECTORY | (0 if follow_link else os.O_NOFOLLOW))
    except NotADirectoryError as error:
        if not follow_link and path.is_symlink():
            raise UnsafeFileError(path) from error
        raise
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_foreign_link(name: str, status: os.stat_result, parent: int) -> bool:
    """Return whether the opened file may be a hard link to a file that the directory's owner cannot open."""
    if os.fstat(parent).st_uid in (0, status.st_uid):
        return False
    # The count in `status` is not enough: the link may have been removed since it was opened.
    entry = os.lstat(name, dir_fd=parent)
    return entry.st_nlink > 1 or not os.path.samestat(entry, status)


def _copy_owner(parent: int, descriptor: int) -> None:
    if os.geteuid() == 0:
        status = os.fstat(parent)
        with suppress(PermissionError):  # NFS may map root to nobody.
            os.fchown(descriptor, status.st_uid, status.st_gid)
