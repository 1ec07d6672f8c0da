"""Converts the records of earlier store formats to the current one, as `rebuild` copies them.

Format 1 also lacks sender fingerprints. Computing one needs the message parser, a higher layer, so
`training.sender_reputation` fills them in when it first needs them.
"""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import zstandard

from milter_nb.errors import StoreError
from milter_nb.store.keys import KEY_BYTES, SHARED_ID, ExampleKey, get_key_owner
from milter_nb.store.records import (
    DATABASE_NAMES,
    EXAMPLE_STRUCT,
    FORMAT_VERSION,
    TOMBSTONE_STRUCT,
    LabelPriority,
    LabelSource,
    Tombstone,
    TrainingExample,
    append_record_checksum,
)

_FORMAT_1_SECTION_COUNT = 6  # NUL-terminated sections in an excerpt.


class Migration(NamedTuple):
    """How to read one earlier format."""

    database_names: tuple[bytes, ...]  # The sub-databases to carry over.
    # Takes a sub-database name, key and value. Returns the new value and checksum, or None if corrupt.
    convert_record: Callable[[bytes, bytes, bytes], bytes | None]


def find_migration(path: Path, stored_format: bytes) -> Migration | None:
    """Return the migration from `stored_format`, if it needs one. Raise StoreError if `path` is too new."""
    if stored_format.isdigit() and int(stored_format) > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format {int(stored_format)}, from a newer release of milter-nb; this one reads "
            f"format {FORMAT_VERSION}. Nothing was changed. Upgrade milter-nb."
        )
    return _MIGRATIONS.get(stored_format)


def _convert_format_1_record(database_name: bytes, key: bytes, value: bytes) -> bytes | None:
    try:
        return append_record_checksum(key, _convert_format_1_value(database_name, key, value))
    except ValueError, struct.error, zstandard.ZstdError:
        return None


def _convert_format_1_value(database_name: bytes, key: bytes, value: bytes) -> bytes:
    """Format 1 has no checksums, so only a structurally invalid `key` or `value` raises an error."""
    if database_name in (b"lessons", b"closed") and len(key) != KEY_BYTES:
        raise ValueError
    match database_name:
        case b"lessons":
            is_spam, priority, received_at, stored_at, serial = struct.unpack(">?BqqQ", value)
            explicit_source = (
                LabelSource.SINGLE_FILE
                if get_key_owner(ExampleKey(key)) == SHARED_ID
                else LabelSource.LEGACY_CORRECTION
            )
            source = (LabelSource.SCAN, LabelSource.FOLDER, explicit_source)[LabelPriority(priority)]
            stored_at = min(max(stored_at, 0), 1 << 36)
            return EXAMPLE_STRUCT.pack(
                *TrainingExample(is_spam, priority, received_at, stored_at, serial, source, stored_at)
            )
        case b"closed":
            return TOMBSTONE_STRUCT.pack(*Tombstone(*struct.unpack(">B?q", value)))
        case b"excerpts":
            size = zstandard.frame_content_size(value)
            excerpt = zstandard.decompress(value) if 0 < size < 1 << 24 else b""
            if excerpt.count(0) != _FORMAT_1_SECTION_COUNT or excerpt[-1]:
                raise ValueError
        case b"meta":
            value.decode("ascii")
    return value


# Format 1 also has `folders`, but its scan caches have another layout, so they are dropped.
_MIGRATIONS = {b"1": Migration(DATABASE_NAMES[:4], _convert_format_1_record)}
