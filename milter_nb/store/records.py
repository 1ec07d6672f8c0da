"""The record types of the example store and their binary layouts. docs/storage.md describes the format."""

import struct
from enum import IntEnum
from typing import NamedTuple

from xxhash import xxh3_64_digest, xxh3_64_intdigest

from milter_nb.store.keys import SHARED_ID

FORMAT_VERSION = 2
CHECKSUM_BYTES = 8
DATABASE_NAMES = (
    b"meta",
    b"lessons",
    b"excerpts",
    b"closed",
    b"folders",
    b"past",
    b"unused",
    b"owners",
    b"moves",
)
EXAMPLE_STRUCT = struct.Struct(">?BqdQBd8s64p")
TOMBSTONE_STRUCT = struct.Struct(">B?qd?")
ERASED_AT_STRUCT = struct.Struct(">d")


class LabelPriority(IntEnum):
    """How deliberately a label was given. The values are stored."""

    INFERRED = 0  # Inferred by the mailbox scan, or part of a bulk move.
    BATCH = 1  # The message is in a folder that an administrator specified.
    EXPLICIT = 2  # A person labeled this individual message.


class LabelSource(IntEnum):
    """The operation that supplied a label. The values are stored."""

    SCAN = 0
    FOLDER = 1
    SINGLE_FILE = 2  # A single message file, specified by its own path.
    LEGACY_CORRECTION = 3  # MOVE or SINGLE_FILE: format 1 did not record which.
    MOVE = 4
    APPEND = 5  # A move by an IMAP client that uploads the message again.
    REPORT = 6  # Forwarded to the report mailbox.


# Actions by mailbox users. Each has its own timestamp, which may be much earlier than when it is stored.
USER_ACTION_SOURCES = frozenset((LabelSource.MOVE, LabelSource.APPEND, LabelSource.REPORT))


class TombstoneReason(IntEnum):
    """Why an example was removed. The values are stored."""

    EVICTED = 0  # Over `max_lessons`, or older than `lesson_days`.
    FORGOTTEN = 1
    ERASED = 2
    UNDONE = 3


class TrainingExample(NamedTuple):
    """One labeled message of one owner, stored under an ExampleKey. Users know it as a lesson."""

    is_spam: bool
    priority: int
    received_at: int
    stored_at: float
    serial: int  # The key of its excerpt, the part of the message from which features are extracted.
    label_source: int
    labeled_at: (
        float  # The time of the user's action, for USER_ACTION_SOURCES. Otherwise the time of storage.
    )
    # For a shared example: the owner id of the mailbox that it came from, if known.
    mailbox_id: bytes = SHARED_ID
    sender_fingerprint: bytes = b""  # The packed SenderFingerprint, at most 63 bytes.


class Tombstone(NamedTuple):
    """The record of a removed example, which prevents automatic training from adding it again."""

    reason: int
    was_spam: bool
    received_at: int
    created_at: float = 0
    was_over_capacity: bool = False  # Evicted because of `max_lessons`, not because of its age.


def append_record_checksum(key: bytes, value: bytes) -> bytes:
    """Return `value` followed by a checksum of `key` and `value`."""
    return value + xxh3_64_digest(value, xxh3_64_intdigest(key))
