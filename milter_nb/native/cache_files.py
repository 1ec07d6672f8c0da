"""Finds the directories of the kernel cache, and reads and writes their files.

The shared directory is inside the package, so only a user who can change the source can write it. A user who
cannot write it compiles any missing kernel into a private directory.

A file holds pickled machine code, so it is read only if no less trusted user could have written it.
"""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

SHARED_DIRECTORY_VARIABLE = "MILTER_NB_KERNEL_CACHE"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_CHECKSUM_BYTES = 16


def get_shared_directory() -> Path:
    return Path(os.environ.get(SHARED_DIRECTORY_VARIABLE) or _PACKAGE_DIRECTORY / "__kernels__")


def list_directories() -> list[Path]:
    """Return the directories to search, the shared one first."""
    if private_root := os.environ.get("NUMBA_CACHE_DIR"):
        return [get_shared_directory(), Path(private_root, "kernels")]
    user_root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [get_shared_directory(), *([Path(user_root, "milter-nb")] if os.path.isabs(user_root) else [])]


def find_writable_directory() -> Path | None:
    """Return the first directory in which this process can save kernels, creating it if need be."""
    return next(filter(prepare_directory, list_directories()), None)


def prepare_directory(directory: Path) -> bool:
    """Create `directory` if it is missing. Return whether it is writable and its files would be trusted."""
    with suppress(OSError):
        with suppress(FileExistsError):
            directory.mkdir(0o755, parents=True)
            directory.chmod(0o755)  # The services must be able to read it, whatever the umask.
        return _is_trusted(directory.stat()) and os.access(directory, os.W_OK | os.X_OK, effective_ids=True)
    return False


def read_file(path: Path, key: bytes) -> bytes | None:
    """Return the content saved under `key`, or None if `path` is missing, stale, corrupt or untrusted."""
    with suppress(OSError):
        if _is_trusted(path.parent.stat()):
            with path.open("rb") as file:
                if _is_trusted(os.fstat(file.fileno())):
                    checksum, content = file.read(_CHECKSUM_BYTES), file.read()
                    return content if checksum == _compute_checksum(key, content) else None
    return None


def write_file(path: Path, key: bytes, content: bytes) -> None:
    """Replace `path` atomically with a world-readable file. Raises OSError."""
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp") as file:
        file.write(_compute_checksum(key, content) + content)
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        os.replace(file.name, path)


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    return xxhash.xxh3_128_digest(key + content)


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only root, this user or the owner of the source can write the file with `status`."""
    trusted_uids = (0, os.geteuid(), _PACKAGE_DIRECTORY.stat().st_uid)
    return status.st_uid in trusted_uids and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
