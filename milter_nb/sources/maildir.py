"""Reads one Maildir while the mail server concurrently renames and deletes its files.

ConfinedMaildir also prevents a Maildir's owner from redirecting a privileged reader to another user's files.
Below a trusted root, it opens each path component relative to its parent and never follows a symbolic link,
so there is no race between check and use. It keeps no descriptor open between calls.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from milter_nb.errors import SourceError
from milter_nb.escaping import escape_unprintable
from milter_nb.sources.decoding import CorruptFileError, decode_stream
from milter_nb.sources.detection import read_file_messages
from milter_nb.sources.files import OPEN_FLAGS
from milter_nb.sources.folder import Entry, Folder, Mail, NotMail, create_read_error

# Messages move from new to cur, so listing in this order cannot miss one that moves meanwhile.
MESSAGE_SUBDIRECTORIES = ("new", "cur")
_MAX_RENAMES = 3
_HEAD_BYTES = 16 << 10


def is_maildir(path: str) -> bool:
    return os.path.isdir(f"{path}/cur") or (os.path.isdir(f"{path}/new") and os.path.isdir(f"{path}/tmp"))


class Maildir(Folder):
    """The Maildir at `path`, or only its subdirectory `only_subdirectory` ("new" or "cur").

    An entry's name is `new/FILE` or `cur/FILE`. Listing does not stat any file.
    """

    _follows_links = True

    def __init__(self, path: str, only_subdirectory: str | None = None) -> None:
        self.identity = os.path.abspath(os.path.join(path, only_subdirectory or ""))
        self._prefix = os.path.join(path, "")
        self._subdirectories = (only_subdirectory,) if only_subdirectory else MESSAGE_SUBDIRECTORIES
        self._relisted_entries: dict[bytes | None, Entry] | None = None

    def list_entries(self) -> list[Entry]:
        self._relisted_entries = None
        return list(self._list_subdirectories(self._subdirectories).values())

    def read_messages(self, entry: Entry) -> Iterator[Mail | NotMail]:
        if open_file := self._open_entry(entry):
            descriptor, path = open_file
            try:
                yield from self._parse_file(descriptor, path)
            except OSError as error:
                raise create_read_error(path, error) from error
            finally:
                os.close(descriptor)

    def get_stored_time(self, entry: Entry) -> float:
        try:
            return self._stat_file(entry.name).st_mtime
        except FileNotFoundError:
            renamed_entry = self._find_renamed_entry(entry)
            return self.get_stored_time(renamed_entry) if renamed_entry else time.time()
        except OSError as error:
            raise create_read_error(self._prefix + entry.name, error) from error

    def filter_entries(self, entries: Iterable[Entry], text: bytes) -> Iterator[Entry]:
        """Drop the `entries` whose first lines lack `text`, several times faster than reading them."""
        with ExitStack() as exit_stack:
            descriptors: dict[str, int] = {}
            for entry in entries:
                subdirectory, _, file_name = entry.name.partition("/")
                try:
                    if subdirectory not in descriptors:
                        descriptors[subdirectory] = self._open_subdirectory(subdirectory)
                        exit_stack.callback(os.close, descriptors[subdirectory])
                    if text not in _read_file_head(
                        file_name, descriptors[subdirectory], self._prefix + entry.name
                    ):
                        continue
                except OSError, CorruptFileError:
                    pass  # `read_messages` follows a rename, or reports the error.
                yield entry

    def _open_subdirectory(self, subdirectory: str) -> int:
        return os.open(self._prefix + subdirectory, os.O_RDONLY | os.O_DIRECTORY)

    def _open_file(self, name: str) -> int:
        return os.open(self._prefix + name, OPEN_FLAGS)

    def _stat_file(self, name: str) -> os.stat_result:
        return os.stat(self._prefix + name)

    def _parse_file(self, descriptor: int, path: str) -> Iterator[Mail | NotMail]:
        return read_file_messages(partial(os.read, descriptor), path, is_single_message=True)

    def _list_subdirectories(self, subdirectories: tuple[str, ...]) -> dict[bytes | None, Entry]:
        entries_by_key: dict[bytes | None, Entry] = {}
        for subdirectory in subdirectories:
            try:
                descriptor = self._open_subdirectory(subdirectory)
                try:
                    self._collect_entries(descriptor, subdirectory, entries_by_key)
                finally:
                    os.close(descriptor)
            except FileNotFoundError:
                continue  # Archivers omit empty directories.
            except OSError as error:
                raise create_read_error(self._prefix + subdirectory, error) from error
        return entries_by_key

    def _collect_entries(
        self, descriptor: int, subdirectory: str, entries_by_key: dict[bytes | None, Entry]
    ) -> None:
        follows_links = self._follows_links
        with os.scandir(descriptor) as files:
            for file in files:
                name = file.name
                unique_name, _, flags = name.partition(":")
                if "T" in flags or name.startswith((".", "dovecot")):
                    continue
                if file.is_file(follow_symlinks=follows_links):
                    key = f"{unique_name}/{file.inode()}".encode("utf-8", "surrogateescape")
                    # Entry(...) would add a Python call for each file.
                    entries_by_key[key] = tuple.__new__(
                        Entry, (f"{subdirectory}/{name}", key, "S" not in flags)
                    )

    def _open_entry(self, entry: Entry) -> tuple[int, str] | None:
        """Open `entry`, following renames. Return its descriptor and path, or None if it was deleted."""
        for _ in range(_MAX_RENAMES + 1):
            try:
                return self._open_file(entry.name), self._prefix + entry.name
            except FileNotFoundError:
                if not (renamed_entry := self._find_renamed_entry(entry)):
                    break
                entry = renamed_entry
            except OSError as error:
                raise create_read_error(self._prefix + entry.name, error) from error
        return None

    def _find_renamed_entry(self, missing_entry: Entry) -> Entry | None:
        """Return the renamed entry for `missing_entry`, or None. One new listing serves many renames."""
        if self._relisted_entries is None or self._relisted_entries.get(missing_entry.key) == missing_entry:
            self._relisted_entries = self._list_subdirectories(MESSAGE_SUBDIRECTORIES)
        renamed_entry = self._relisted_entries.get(missing_entry.key)
        return None if renamed_entry == missing_entry else renamed_entry


def _read_file_head(file_name: str, directory_fd: int, path: str) -> bytes:
    """Return the first bytes of `file_name` in `directory_fd`, decompressed if necessary."""
    descriptor = os.open(file_name, OPEN_FLAGS | os.O_NOFOLLOW, dir_fd=directory_fd)
    try:
        head = os.pread(descriptor, _HEAD_BYTES, 0)
        # A file without a Received field may be compressed.
        return head if b"Received:" in head else decode_stream(partial(os.read, descriptor), path)[0]
    finally:
        os.close(descriptor)


@contextmanager
def _open_directory_below(root: str, components: Sequence[str]) -> Iterator[int]:
    """Open `root` joined with `components`, following no symbolic link below `root`.

    The descriptor is only usable as a `dir_fd`, so it needs no read permission.
    """
    descriptor = os.open(root, os.O_PATH | os.O_DIRECTORY)
    try:
        for depth, component in enumerate(components, 1):
            try:
                child_fd = os.open(component, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            except NotADirectoryError as error:
                if stat.S_ISLNK(os.lstat(component, dir_fd=descriptor).st_mode):
                    link_path = os.path.join(root, *components[:depth])
                    raise SourceError(
                        f"{escape_unprintable(link_path)} is a symbolic link, which the scan "
                        "does not follow. Scan its target by a pattern, or add the user to scan_skip_users."
                    ) from error
                raise
            os.close(descriptor)
            descriptor = child_fd
        yield descriptor
    finally:
        os.close(descriptor)


def open_listing(root: str, components: Sequence[str]) -> int:
    """Like `_open_directory_below`, but return a descriptor that can be listed. The caller closes it."""
    with _open_directory_below(root, components) as directory_fd:
        return os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory_fd)


class ConfinedMaildir(Maildir):
    """The Maildir at `components` below the trusted directory `root`.

    It follows no symbolic link, and reads only regular files that belong to the Maildir's owner.
    """

    _follows_links = False

    def __init__(self, root: str, components: Sequence[str]) -> None:
        super().__init__(os.path.join(root, *components))
        self._root, self._components = root, components
        with _open_directory_below(root, components) as directory_fd:
            self._owner_uid = os.fstat(directory_fd).st_uid

    def _open_subdirectory(self, subdirectory: str) -> int:
        return open_listing(self._root, [*self._components, subdirectory])

    def _open_file(self, name: str) -> int:
        subdirectory, _, file_name = name.partition("/")
        with _open_directory_below(self._root, [*self._components, subdirectory]) as directory_fd:
            return os.open(file_name, OPEN_FLAGS | os.O_NOFOLLOW, dir_fd=directory_fd)

    def _stat_file(self, name: str) -> os.stat_result:
        subdirectory, _, file_name = name.partition("/")
        with _open_directory_below(self._root, [*self._components, subdirectory]) as directory_fd:
            return os.lstat(file_name, dir_fd=directory_fd)

    def _parse_file(self, descriptor: int, path: str) -> Iterator[Mail | NotMail]:
        stat_result = os.fstat(descriptor)
        if not stat.S_ISREG(stat_result.st_mode):
            yield NotMail(path, "it is not a regular file")
        elif stat_result.st_uid != self._owner_uid:  # It may be a hard link to another user's file.
            yield NotMail(path, "it does not belong to the owner of the mailbox")
        else:
            yield from super()._parse_file(descriptor, path)
