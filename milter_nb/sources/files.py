"""Reads plain files: the files in a directory, one named file, a pipe or standard input."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from functools import partial

from milter_nb.errors import SourceError
from milter_nb.sources.decoding import DBOX_FORMAT
from milter_nb.sources.detection import read_file_messages
from milter_nb.sources.folder import Entry, Folder, Mail, NotMail, create_format_error, create_read_error

# Opening must not block if a FIFO has replaced the file.
OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


class DirectoryFiles(Folder):
    """The files called `names` in `directory`. Each is a message or an mbox."""

    def __init__(self, directory: str, names: list[str]) -> None:
        self.identity = os.path.abspath(directory)
        self._prefix = os.path.join(directory, "")
        self._names = names

    def list_entries(self) -> list[Entry]:
        return [Entry(name, self._get_entry_key(name), False) for name in self._names]

    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        path = self._prefix + entry.name
        if entry.key is None:
            if os.path.lexists(path):
                yield NotMail(path, "it is not a regular file")
            return
        try:
            descriptor = os.open(path, OPEN_FLAGS)
            try:
                yield from read_file_messages(partial(os.read, descriptor), path)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return
        except OSError as error:
            raise create_read_error(path, error) from error

    def get_stored_time(self, entry: Entry) -> float:
        return _get_modification_time(self._prefix + entry.name)

    def _get_entry_key(self, name: str) -> bytes | None:
        try:
            return _build_file_key(name, os.stat(self._prefix + name))
        except PermissionError as error:
            raise create_read_error(self._prefix + name, error) from error
        except OSError:  # The file was deleted, or is a dangling symbolic link.
            return None


class DboxDirectory(DirectoryFiles):
    """An unsupported dbox directory. Only listing it raises, so the rest of its tree is still read."""

    def list_entries(self) -> list[Entry]:
        raise create_format_error(self.identity, DBOX_FORMAT)


class NamedFile(Folder):
    """A file or a pipe that the user named as `path`. `stat_result` is the result of os.stat(path)."""

    def __init__(self, path: str, stat_result: os.stat_result) -> None:
        self.identity = os.path.abspath(path)
        self.forkable = stat.S_ISREG(stat_result.st_mode)
        name = os.path.basename(path)
        self._path, self._entry = path, Entry(name, _build_file_key(name, stat_result), False)

    def list_entries(self) -> list[Entry]:
        return [self._entry]

    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        try:
            with open(self._path, "rb") as file:
                yield from read_file_messages(file.read, self._path, is_named=True)
        except OSError as error:
            raise create_read_error(self._path, error) from error

    def get_stored_time(self, entry: Entry) -> float:
        return _get_modification_time(self._path)


class StandardInput(Folder):
    """A message or an mbox on standard input. Every message counts as standalone."""

    identity = "-"
    forkable = False

    def list_entries(self) -> list[Entry]:
        return [Entry("-", None, False)]

    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        if sys.stdin is None:
            raise SourceError("standard input is closed. Pipe a message in, or name a file.")
        try:
            for result in read_file_messages(sys.stdin.buffer.read, "-", is_named=True):
                yield Mail(result.source, result.raw, True) if isinstance(result, Mail) else result
        except OSError as error:
            raise create_read_error("standard input", error) from error

    def get_stored_time(self, entry: Entry) -> float:
        return time.time()


def _build_file_key(name: str, stat_result: os.stat_result) -> bytes | None:
    """Return a key that changes when the file changes, or None if it is not a regular file."""
    if not stat.S_ISREG(stat_result.st_mode):
        return None
    return os.fsencode(f"{name}/{stat_result.st_ino}/{stat_result.st_size}/{stat_result.st_mtime_ns}")


def _get_modification_time(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except FileNotFoundError:
        return time.time()
    except OSError as error:
        raise create_read_error(path, error) from error
