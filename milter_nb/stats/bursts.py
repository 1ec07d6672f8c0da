"""Stores each SASL login's current burst of outgoing spam, and decides whether the login is hijacked.

A login gets a file of fixed size, named by a hash, when it first sends spam. Workers cache nothing, so they
share the state, and deleting the file resets it.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from milter_nb.config import DAY, Settings
from milter_nb.stats.files import open_for_writing, read_file
from milter_nb.stats.logins import BURST_PREFIX, encrypt_name, get_login_path, try_lock
from milter_nb.stats.text_sketch import SKETCH_BYTES, are_similar
from milter_nb.store.access import open_descriptor

HIJACK_EXPIRY_DAYS = 7  # Since the login's last spam.
_MAX_GAP_SECONDS, _MAX_BURST_SECONDS = 3600, DAY
_MIN_SPAM_COUNT = 10
_MIN_SPAM_SHARE = 0.25  # A busy application's login has some false positives every hour.
_MIN_RECIPIENT_BITS = 20  # Reports of spam go to few addresses.
_MIN_UNLISTED_DELIVERIES = 2000
_BITMAP_BYTES = 32
_RECORD = struct.Struct(f"<3d5Q{_BITMAP_BYTES}s{_MIN_SPAM_COUNT * SKETCH_BYTES}s")  # The fields of Burst.


class SentSpam(NamedTuple):
    """An outgoing message that scored as spam."""

    recipients: Sequence[bytes]
    sketch: bytes  # From `compute_sketch`.
    is_certain: bool  # Its score is above the range of legitimate newsletters.
    has_unsubscribe: bool


@dataclass(slots=True)
class Burst:
    """A login's mail since the spam at `started_at`. Times are Unix times."""

    started_at: float = 0
    last_spam_at: float = 0
    detected_at: float = 0  # Zero unless the login is hijacked.
    message_count: int = 0
    spam_count: int = 0
    certain_count: int = 0
    delivery_count: int = 0  # The sum of the recipient counts of the spam.
    unlisted_delivery_count: int = 0  # The same, for spam without List-Unsubscribe.
    recipient_bitmap: bytes = bytes(_BITMAP_BYTES)  # One bit for each hash of a recipient of spam.
    sketches: bytes = b""  # Of dissimilar spam texts, concatenated.

    def is_current(self, now: float) -> bool:
        if self.detected_at:
            return now - self.last_spam_at < HIJACK_EXPIRY_DAYS * DAY
        return now - self.last_spam_at < _MAX_GAP_SECONDS and now - self.started_at < _MAX_BURST_SECONDS

    def add_spam(self, spam: SentSpam, now: float) -> None:
        self.last_spam_at = now
        self.spam_count += 1
        self.certain_count += spam.is_certain
        self.delivery_count += len(spam.recipients)
        self.unlisted_delivery_count += 0 if spam.has_unsubscribe else len(spam.recipients)
        bitmap = int.from_bytes(self.recipient_bitmap)
        for recipient in spam.recipients:
            bitmap |= 1 << crc32(recipient.lower()) % (8 * _BITMAP_BYTES)
        self.recipient_bitmap = bitmap.to_bytes(_BITMAP_BYTES)
        sketches = self._list_sketches()
        if len(sketches) < _MIN_SPAM_COUNT and not any(are_similar(spam.sketch, each) for each in sketches):
            self.sketches = b"".join([*sketches, spam.sketch])

    def is_bulk_spam(self) -> bool:
        """A newsletter that the model dislikes is one text with a moderate score, so it does not qualify."""
        return (
            self.spam_count >= _MIN_SPAM_SHARE * self.message_count
            and int.from_bytes(self.recipient_bitmap).bit_count() >= _MIN_RECIPIENT_BITS
            and (
                max(self.certain_count, len(self._list_sketches())) >= _MIN_SPAM_COUNT
                or self.unlisted_delivery_count >= _MIN_UNLISTED_DELIVERIES
            )
        )

    def _list_sketches(self) -> list[bytes]:
        slots = (self.sketches[n : n + SKETCH_BYTES] for n in range(0, len(self.sketches), SKETCH_BYTES))
        return [slot for slot in slots if any(slot)]


class HijackedLogin(NamedTuple):
    """The `burst` of a hijacked login, and the `path` of its file."""

    path: Path
    burst: Burst
    encrypted_name: bytes


def update_burst(settings: Settings, owner: str, login: str, spam: SentSpam | None, now: float) -> Burst:
    """Count a message that `owner` sent as the SASL user `login`. `spam` is None unless it scored as spam.

    The result's `detected_at` equals `now` if this message caused the detection. Raises OSError.
    """
    path = get_login_path(settings.db, owner, BURST_PREFIX)
    if not (spam or os.path.lexists(path)):
        return Burst()
    try:
        descriptor = open_for_writing(path) if spam else open_descriptor(path, os.O_RDWR, is_live=True)
    except FileNotFoundError:  # The postmaster has just deleted it.
        return Burst()
    try:
        try_lock(descriptor)
        burst = _unpack_burst(os.pread(descriptor, _RECORD.size, 0))
        if not burst.is_current(now):
            if not spam:
                return Burst()
            burst = Burst(started_at=now)
        burst.message_count += 1
        if spam:
            burst.add_spam(spam, now)
            if not burst.detected_at and burst.is_bulk_spam():
                burst.detected_at = now
                with suppress(OSError):  # An unreadable key must not prevent the detection.
                    os.pwrite(descriptor, encrypt_name(settings, login), _RECORD.size)
        os.pwrite(descriptor, _RECORD.pack(*astuple(burst)), 0)
        return burst
    finally:
        os.close(descriptor)


def read_hijacked_logins(settings: Settings, now: float) -> Iterator[HijackedLogin]:
    """Yield the logins that count as hijacked at `now`. Raises OSError."""
    try:
        paths = sorted(settings.live_directory.iterdir())  # `glob` would hide a permission error.
    except FileNotFoundError:
        return
    for path in paths:
        if path.name.startswith(BURST_PREFIX):
            burst = _unpack_burst(content := read_file(path))
            if burst.detected_at and burst.is_current(now):
                yield HijackedLogin(path, burst, content[_RECORD.size :])


def _unpack_burst(content: bytes) -> Burst:
    return Burst(*_RECORD.unpack_from(content)) if len(content) >= _RECORD.size else Burst()
