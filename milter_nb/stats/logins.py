"""Counts the mail that each SASL login sends, to detect compromised accounts.

Each login has a small file, named by a hash, with a ring buffer of daily counts. When a login sends spam, its
name is appended, encrypted with a public key. The milter cannot read the private key.
"""

import fcntl
import hashlib
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import date
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

lazy from nacl.exceptions import CryptoError
lazy from nacl.public import PrivateKey, PublicKey, SealedBox

from milter_nb.config import DAY, Settings
from milter_nb.errors import StoreError
from milter_nb.stats.files import decode_day, encode_day, open_for_writing, read_file
lazy from milter_nb.store.files import PRIVATE_MODE, READABLE_MODE, replace_atomically

RETENTION_DAYS = 64
_PREFIX = "login-"
BURST_PREFIX = "burst-"  # The files of `stats.bursts`, which expire and are erased with the counts.
_PUBLIC_KEY, _PRIVATE_KEY = "logins.pub", "logins.key"
_LOCK_ATTEMPTS, _LOCK_RETRY_SECONDS = 10, 0.001
_KEY_BYTES = 32
_NAME_BYTES = 256
_DAY_RECORD = struct.Struct("<HII")  # Day number, message count, spam count.
_RING_BYTES = RETENTION_DAYS * _DAY_RECORD.size


class LoginStats(NamedTuple):
    """One login's counts for recent `days`, and its encrypted name if it has sent spam."""

    days: dict[date, tuple[int, int]]  # Message count and spam count.
    encrypted_name: bytes


def record_sent_message(settings: Settings, owner: str, day: date, is_spam: bool) -> None:
    """Count one message that `owner` sent on `day`. Raises OSError."""
    number = encode_day(day)
    offset = number % RETENTION_DAYS * _DAY_RECORD.size
    descriptor = open_for_writing(get_login_path(settings.db, owner))
    try:
        try_lock(descriptor)
        stored_day, sent, spam = _DAY_RECORD.unpack(
            os.pread(descriptor, _DAY_RECORD.size, offset).ljust(_DAY_RECORD.size, b"\0")
        )
        if stored_day != number:
            sent = spam = 0
        os.pwrite(descriptor, _DAY_RECORD.pack(number, sent + 1, spam + is_spam), offset)
        # Repeat at powers of two, in case the key changed. Encryption costs as much as scoring.
        if is_spam and spam & (spam - 1) == 0:
            os.pwrite(descriptor, encrypt_name(settings, owner), _RING_BYTES)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> None:
    """Wait briefly for another worker. After that, a lost update is better than a delayed message."""
    for _ in range(_LOCK_ATTEMPTS):
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_LOCK_RETRY_SECONDS)
    return None


def read_logins(settings: Settings) -> Iterator[LoginStats]:
    """Yield the counts of every login. Raises OSError."""
    for path in _list_login_paths(settings):
        content = read_file(path)
        ring = _DAY_RECORD.iter_unpack(content[:_RING_BYTES].ljust(_RING_BYTES, b"\0"))
        days = {decode_day(number): (sent, spam) for number, sent, spam in ring if sent}
        yield LoginStats(days, content[_RING_BYTES:])


def decrypt_name(encrypted_name: bytes, settings: Settings) -> str | None:
    """Return the login name, or None without the private key, which only the trainer and root read."""
    with suppress(OSError, CryptoError):
        key = PrivateKey(read_file(Path(settings.db, _PRIVATE_KEY), is_live=False))
        return SealedBox(key).decrypt(encrypted_name).rstrip(b"\0").decode(errors="replace")
    return None


def expire_logins(settings: Settings) -> None:
    """Delete the files of logins that have sent nothing for the length of the ring buffer."""
    for path in (*_list_login_paths(settings), *_list_login_paths(settings, BURST_PREFIX)):
        with suppress(OSError):
            if path.lstat().st_mtime < time.time() - RETENTION_DAYS * DAY:
                path.unlink()


def erase_login(settings: Settings, owner: str) -> bool:
    """Delete the counts of `owner`, with and without its domain, and return whether there were any."""
    paths = {
        get_login_path(settings.db, name, prefix)
        for name in (owner, owner.partition("@")[0])
        for prefix in (_PREFIX, BURST_PREFIX)
    }
    try:
        existing_paths = [path for path in paths if path.exists()]
        for path in existing_paths:
            path.unlink()
    except OSError as error:
        raise StoreError(
            f"cannot remove {error.filename}: {error.strerror}. Repeat the command with sudo."
        ) from error
    return bool(existing_paths)


def create_key_pair(db: Path) -> None:
    """Create the key pair in `db`, unless it exists or the directory is not writable."""
    if (db / _PUBLIC_KEY).exists() or not os.access(db, os.W_OK):
        return
    key = PrivateKey.generate()
    with suppress(OSError, StoreError), ExitStack() as stack:  # Tagging and training must continue.
        stack.callback(os.close, directory := os.open(db, os.O_RDONLY))
        fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Or the two keys might not match.
        if not (db / _PUBLIC_KEY).exists():
            with replace_atomically(db / _PRIVATE_KEY, PRIVATE_MODE) as temporary_path:
                temporary_path.write_bytes(bytes(key))
            with replace_atomically(db / _PUBLIC_KEY, READABLE_MODE) as temporary_path:
                temporary_path.write_bytes(bytes(key.public_key))


def encrypt_name(settings: Settings, owner: str) -> bytes:
    # No trainer may have run yet. A milter that can write the key here can read the examples too.
    create_key_pair(Path(settings.db))
    key = read_file(Path(settings.db, _PUBLIC_KEY), is_live=False)
    if len(key) != _KEY_BYTES:
        return b""
    name = owner.encode(errors="replace")[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
    return SealedBox(PublicKey(key)).encrypt(name)


@lru_cache(1024)  # Building the Path would dominate the cost of counting.
def get_login_path(db: str, owner: str, prefix: str = _PREFIX) -> Path:
    digest = hashlib.blake2b(owner.encode(errors="replace"), digest_size=12, person=b"login").hexdigest()
    return Settings(db=db).live_directory / f"{prefix}{digest}"


def _list_login_paths(settings: Settings, prefix: str = _PREFIX) -> Iterator[Path]:
    return settings.live_directory.glob(f"{prefix}*")
