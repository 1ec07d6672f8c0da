"""Reads the corrections that the Dovecot hook writes to the spool directory.

The hook writes `part.RANDOM` and renames it to `ready.PID.RANDOM`. The first line is `milter-nb LABEL USER`,
and the message follows. LABEL is `spam` or `ham`, with the suffix `-append` for an IMAP APPEND. Any local
user can create files there, so the uid that owns a file determines which USER it may name.
"""

import errno
import os
import pwd
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from milter_nb.config import Settings
from milter_nb.errors import SourceError
from milter_nb.escaping import escape_unprintable
from milter_nb.owners import SHARED_OWNER, OwnerResolver
from milter_nb.sources.detection import classify_content
from milter_nb.sources.files import OPEN_FLAGS
from milter_nb.sources.folder import MAX_READ_BYTES, NotMail, create_read_error

STALE_SECONDS = 3600  # Dovecot kills the hook after ten seconds.
_READY_NAME = re.compile(r"ready\.(?P<pid>[0-9]{1,10})\.\w+")
_FIRST_LINE = re.compile(r"milter-nb (?P<label>spam|ham)(?P<appended>-append)? (?P<user>.+)\n")
_FIRST_LINE_BYTES = 400
# Opening a symbolic link, a socket or a leased file fails with these.
_SPECIAL_FILE_ERRNOS = (errno.ELOOP, errno.ENXIO, errno.EWOULDBLOCK)


class Correction(NamedTuple):
    """A message that `user` moved into or out of Junk, read from the spool file at `path`."""

    user: str  # Dovecot's user name.
    is_spam: bool
    raw: bytes
    path: str
    appended: bool  # Stored by IMAP APPEND. The source folder is unknown, so it may not be a move.
    moved_at: float


def read_corrections(settings: Settings) -> Iterator[Correction | NotMail]:
    """Yield the corrections in `settings.spool`, oldest first.

    A correction's file remains until `remove_correction`. A rejected file is deleted and yielded as NotMail.
    """
    owners = OwnerResolver(settings)
    for file in _list_oldest_first(settings.spool):
        try:
            result = _read_spool_file(file, settings, owners)
        except FileNotFoundError:  # Renamed by the hook, or removed by another training run.
            continue
        except PermissionError as error:
            raise SourceError(
                f"cannot read {escape_unprintable(file.path)}: {error.strerror}. It is kept. "
                "Run the trainer as root, or with the capability CAP_DAC_READ_SEARCH."
            ) from error
        except OSError as error:
            if error.errno not in _SPECIAL_FILE_ERRNOS:
                raise create_read_error(file.path, error) from error
            result = NotMail(file.path, "the hook did not write it")
        if isinstance(result, NotMail):
            _remove_file(file.path)
        if result:
            yield result


def remove_correction(correction: Correction) -> None:
    """Delete the spool file of `correction`. Call this only after its training example is committed."""
    _remove_file(correction.path)


def _list_oldest_first(spool_directory: str) -> list[os.DirEntry[str]]:
    sort_keys = {}
    try:
        with os.scandir(spool_directory) as files:
            for file in files:
                ready_match = _READY_NAME.fullmatch(file.name)
                with suppress(FileNotFoundError):
                    # File timestamps are coarse, so the process id breaks ties.
                    mtime_ns = file.stat(follow_symlinks=False).st_mtime_ns
                    sort_keys[file] = (mtime_ns, int(ready_match["pid"]) if ready_match else 0)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise create_read_error(spool_directory, error) from error
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _read_spool_file(
    file: os.DirEntry[str], settings: Settings, owners: OwnerResolver
) -> Correction | NotMail | None:
    """Return the correction in `file`, NotMail if it is rejected, or None if it must be left in place."""
    if file.is_dir(follow_symlinks=False):
        return None  # The trainer may not empty a directory, and would report it on every run.
    if file.name.startswith("part."):
        is_stale = abs(time.time() - file.stat(follow_symlinks=False).st_mtime) > STALE_SECONDS
        return NotMail(file.path, "the hook never finished writing it") if is_stale else None
    if not _READY_NAME.fullmatch(file.name):
        return NotMail(file.path, "the hook did not write it")
    descriptor = os.open(file.path, OPEN_FLAGS | os.O_NOFOLLOW)
    try:
        stat_result = os.fstat(descriptor)
        # A hard link would let one user impersonate the file's owner.
        if not stat.S_ISREG(stat_result.st_mode) or stat_result.st_nlink > 1:
            return NotMail(file.path, "the hook did not write it")
        first_line = _FIRST_LINE.match(
            os.read(descriptor, _FIRST_LINE_BYTES).decode(errors="surrogateescape")
        )
        if (
            not first_line
            or not first_line["user"].isprintable()
            or owners.get_owner(first_line["user"]) == SHARED_OWNER
        ):
            return NotMail(file.path, "the hook did not write it")
        if reason := _get_rejection_reason(stat_result.st_uid, first_line["user"], settings, owners):
            return NotMail(file.path, reason)
        message_offset = len(first_line[0].encode())
        raw = os.pread(descriptor, min(stat_result.st_size, MAX_READ_BYTES), message_offset)
    finally:
        os.close(descriptor)
    mail = classify_content(file.path, raw, True)
    if isinstance(mail, NotMail):
        return mail
    is_spam = first_line["label"] == "spam"
    return Correction(
        first_line["user"], is_spam, raw, file.path, bool(first_line["appended"]), stat_result.st_mtime
    )


def _get_rejection_reason(uid: int, user: str, settings: Settings, owners: OwnerResolver) -> str | None:
    """Return why a file owned by `uid` may not name `user`, or None if it may."""
    try:
        login = pwd.getpwuid(uid).pw_name
    except KeyError:  # Dovecot's virtual users often share a uid that has no account.
        login = None
    if uid == 0 or {login, str(uid)} & set(settings.spool_trusted_users):
        return None
    if login and owners.get_owner(login) == owners.get_owner(user):
        return None
    return (
        f"it names the user {user}, but {login or uid} wrote it. "
        "If Dovecot stores everyone's mail as that user, add it to spool_trusted_users"
    )


def _remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError, IsADirectoryError:
        pass
    except OSError as error:
        raise SourceError(
            f"cannot remove {escape_unprintable(path)}: {error.strerror}. "
            "The spool directory must be writable, and belong to the user who runs the trainer."
        ) from error
