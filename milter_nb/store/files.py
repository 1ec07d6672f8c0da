"""File operations for the database directory: locking, atomic replacement, checksums and error messages."""

import fcntl
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
lazy import subprocess

import lmdb
import xxhash

from milter_nb.errors import StoreError
from milter_nb.store.access import UnsafeFileError, get_descriptor_path, open_descriptor, open_for_reading

PRIVATE_MODE, READABLE_MODE = 0o600, 0o644
FILE_CHECKSUM_BYTES = 16
CACHE_PREFIX = "cache-"  # Of the files that hold data derived from each example.
_TMPFILES_CONFIG = "milter-nb.conf"
_TRAINER_USER = "milter-nb-train"


def open_lmdb(path: Path | str, **options: Any) -> lmdb.Environment:
    """Open `path` without LMDB's lock: `lock_directory` admits one writer, and model files are immutable."""
    return lmdb.open(os.fsencode(path), subdir=False, lock=False, mode=PRIVATE_MODE, lib_version=0, **options)


@contextmanager
def translate_errors(action: str, path: Path) -> Iterator[None]:
    """Convert OS and LMDB errors into a StoreError that names `action`, `path` and a remedy."""
    try:
        yield
    except PermissionError as error:
        denial = _describe_denial(Path(error.filename or path))
        raise StoreError(f"cannot {action} {path}: {denial}") from error
    except UnsafeFileError as error:
        raise StoreError(
            f"cannot {action} {path}: {error.filename} is a link or a special file, which could lead outside "
            "the database. Find out who put it there, then remove it or replace it by a regular file."
        ) from error
    except (FileExistsError, NotADirectoryError) as error:
        raise StoreError(f"cannot {action} {path}: a directory is needed there. Check the path.") from error
    except (
        lmdb.InvalidError,
        lmdb.NotFoundError,
        lmdb.CorruptedError,
        lmdb.PageNotFoundError,
        lmdb.VersionMismatchError,
    ) as error:
        raise StoreError(f"cannot {action} {path}: it is damaged. Use `milter-nb restore`.") from error
    except (OSError, lmdb.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StoreError(
            f"cannot {action} {path}: {cause}. What was learned before is safe. "
            "Check the path and the free space, then repeat the command."
        ) from error


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if necessary and hold its exclusive lock, waiting for any other writer."""
    with translate_errors("write to", directory):
        if os.geteuid() == 0 and not os.path.lexists(directory / "lock"):
            _apply_tmpfiles(directory)
        for ancestor in reversed((directory, *directory.parents)):
            if not ancestor.is_dir():
                ancestor.mkdir(exist_ok=True)
                ancestor.chmod(0o755)  # The milter must reach the model file, regardless of the umask.
        lock = open_descriptor(directory / "lock", os.O_RDWR | os.O_CREAT, PRIVATE_MODE, adopt=True)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Unlike flock, this is not inherited by forked readers.
        yield
    finally:
        os.close(lock)


@contextmanager
def try_lock_directory(directory: Path) -> Iterator[bool]:
    """Hold a shared lock on `directory` and yield True, or yield False at once if a writer has it."""
    with translate_errors("read", directory), ExitStack() as stack:
        is_free = True
        with suppress(FileNotFoundError):
            lock = stack.enter_context(open_for_reading(directory / "lock"))
            try:
                fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                is_free = False
        yield is_free


@contextmanager
def replace_atomically(path: Path, mode: int, *, adopt: bool = True, durable: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file with `mode`, which replaces `path` unless the block raises.

    The yielded path refers to an open descriptor, so replacing the temporary file's name cannot redirect a
    write. Without `adopt`, a file that root creates stays root's. Without `durable`, nothing is synced.
    """
    temporary_path = path.with_name(path.name + ".new")
    with translate_errors("write", path):
        temporary_path.unlink(missing_ok=True)
        descriptor = open_descriptor(temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, adopt=adopt)
        try:
            yield get_descriptor_path(descriptor)
            if durable:
                os.fsync(descriptor)
            temporary_path.replace(path)
            if durable:
                _sync_directory(path.parent)
        finally:
            os.close(descriptor)
            temporary_path.unlink(missing_ok=True)


def remove_cache_files(directory: Path, name: str = "") -> None:
    """Delete the cache files whose names continue with `name`, including those that a killed run left."""
    with translate_errors("write to", directory):
        for path in directory.glob(f"{CACHE_PREFIX}{name}*"):
            path.unlink(missing_ok=True)


def append_checksum(path: Path) -> None:
    """Append a checksum to `path`. LMDB ignores it, and does not validate pages, so verify it first."""
    with path.open("r+b") as file:
        file.write(_compute_checksum(file.fileno(), file.seek(0, os.SEEK_END)))


def has_valid_checksum(descriptor: int) -> bool:
    """Return whether the file `descriptor` ends with the correct checksum."""
    size = os.fstat(descriptor).st_size - FILE_CHECKSUM_BYTES
    return size > 0 and os.pread(descriptor, FILE_CHECKSUM_BYTES, size) == _compute_checksum(descriptor, size)


def _compute_checksum(descriptor: int, size: int) -> bytes:
    checksum, chunk_size = xxhash.xxh3_128(), 1 << 16
    for offset in range(0, size, chunk_size):
        checksum.update(os.pread(descriptor, min(chunk_size, size - offset), offset))
    return checksum.digest()


def _apply_tmpfiles(directory: Path) -> None:
    """Create `directory` and `live` with the services' owners, if `setup` has installed rules for them."""
    command = ["systemd-tmpfiles", "--create", f"--prefix={os.path.abspath(directory)}", _TMPFILES_CONFIG]
    with suppress(FileNotFoundError):  # Without systemd or the rules, there are no services to own it.
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)


def _describe_denial(path: Path) -> str:
    """Return the cause and the remedy of a PermissionError for `path`."""
    existing = next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))
    status, user = existing.stat(), _get_user_name(os.geteuid())
    if status.st_uid == os.geteuid():
        return (
            f"permission denied on {existing}, which is yours and has mode "
            f"{stat.S_IMODE(status.st_mode):04o}. Run `chmod u+rwX {existing}`, "
            "and check the mode of its directory and any security policy."
        )
    cause = f"{existing} belongs to {_get_user_name(status.st_uid)}, and you are {user}."
    directory = existing if existing.is_dir() else existing.parent
    if existing != directory and directory.stat().st_uid == os.geteuid():
        return f"{cause} As root, run `chown -R --from={status.st_uid} --reference={directory} {directory}`."
    if user == _TRAINER_USER:
        return (
            f"{cause} If this is the services' database, run `systemd-tmpfiles --create {_TMPFILES_CONFIG}` "
            "as root, and repeat the command. Otherwise choose another directory with --db."
        )
    return f"{cause} Repeat the command with sudo, or choose another directory with --db."


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _get_user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
