"""The member role: sends local changes to the trainer, and installs the snapshots that it publishes.

The unsent changes are computed by comparing the example store with a checkpoint of what has been sent.
"""

import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from milter_nb.config import Settings
from milter_nb.dataset.undo import read_undo_log
from milter_nb.file_version import get_file_version
from milter_nb.replication.protocol import (
    CHANGE_FORMAT,
    CHANGES_KEY,
    POLL_SECONDS,
    SNAPSHOTS_KEY,
    Change,
    ChangeKind,
    StreamEntry,
    read_epoch,
)
from milter_nb.replication.snapshots import ModelSnapshot, ReputationSnapshot
from milter_nb.stats.logins import create_key_pair
from milter_nb.store.examples import STORE_FILE, ExampleStore, open_store
from milter_nb.store.keys import KEY_BYTES, SHARED_ID, ExampleKey, get_key_digest, get_key_owner
from milter_nb.store.records import Tombstone, TombstoneReason, TrainingExample

_CHECKPOINT_NAME = "relayed"
CHANGES_PER_BATCH = 2000
_SENT_CHANGE_FORMAT = struct.Struct(f">{KEY_BYTES}sBBBQ")


class _SentChange(NamedTuple):
    """The checkpoint's record of one change that was sent."""

    key: ExampleKey
    kind: int
    rank: int
    how: int
    checksum: int


class MemberRole:
    """Replicates `settings.db` through the Redis `client`. `log` receives status lines."""

    def __init__(self, settings: Settings, client: Any, log: Callable[[str], None]) -> None:
        self._directory, self._redis, self._log = Path(settings.db), client, log
        self._snapshots = ReputationSnapshot(self._directory, client), ModelSnapshot(self._directory, client)
        self._caught_up: object = None  # The epoch and the file's state when nothing was left to send.

    def run_once(self) -> None:
        """Install any new snapshots, then send one batch of changes or sleep for POLL_SECONDS."""
        for snapshot in self._snapshots:
            try:
                if snapshot.download_if_changed():
                    self._log(f"took a new {snapshot.name}")
            except ValueError:
                self._log(
                    f"warning: the published {snapshot.name} is damaged, too large or from another release, "
                    f"so the old one stays. Run one release on all hosts, "
                    f"then delete the key {SNAPSHOTS_KEY}."
                )
        if not self._send_batch():
            time.sleep(POLL_SECONDS)

    def _send_batch(self) -> bool:
        """Send one batch of changes, and return whether there were any."""
        epoch = read_epoch(self._redis)
        if self._caught_up == (epoch, self._file_state()):  # Opening the store reads the whole file.
            return False
        with open_store(self._directory) as store:
            create_key_pair(self._directory)
            if store.damage_warning:
                self._log(f"warning: {store.damage_warning}")
            with store.begin_transaction():
                entries, checkpoint = _collect_unsent_changes(store, epoch)
            if not entries:
                self._caught_up = epoch, self._file_state()
                return False
        with self._redis.pipeline(transaction=False) as pipeline:
            for entry in entries:
                pipeline.xadd(CHANGES_KEY, entry.encode_fields())
            pipeline.execute()
        with open_store(self._directory) as store, store.begin_transaction():
            store.set_checkpoint(_CHECKPOINT_NAME, checkpoint)
        self._log(f"sent {len(entries)} changes")
        return True

    def _file_state(self) -> object:
        try:
            return get_file_version(self._directory / STORE_FILE)
        except OSError:
            return None


def _collect_unsent_changes(store: ExampleStore, epoch: bytes) -> tuple[list[StreamEntry], bytes]:
    """Return the next batch of entries from `store`, and the checkpoint to save once they are sent.

    A checkpoint from another `epoch` is ignored, so everything is sent again after Redis loses its data.
    """
    checkpoint = store.get_checkpoint(_CHECKPOINT_NAME)
    packed_records = _SENT_CHANGE_FORMAT.iter_unpack(
        checkpoint[len(epoch) :] if checkpoint.startswith(epoch) else b""
    )
    previously_sent = {sent.key: sent for sent in map(_SentChange._make, packed_records)}
    examples, tombstones, owner_names = (
        dict(store.list_examples()),
        dict(store.iterate_tombstones()),
        store.get_owner_names(),
    )
    # Digests of the shared examples that each erasure removed, by erasure time.
    erased_digests = {erased_at: bytearray() for erased_at in store.get_erasure_times().values()}
    current_changes = {change.key: change for change in _iter_erasures_and_undos(store)}
    for key, tombstone in tombstones.items():
        # An erasure or undo change covers the examples that it removed. Evictions are not sent, because each
        # host applies its own limits.
        if (
            tombstone.reason == TombstoneReason.FORGOTTEN
            and tombstone.created_at in erased_digests
            and get_key_owner(key) == SHARED_ID
        ):
            erased_digests[tombstone.created_at] += get_key_digest(key)
        elif tombstone.reason == TombstoneReason.FORGOTTEN:
            current_changes[key] = Change(
                ChangeKind.FORGET, *_split_key(key), labeled_at=tombstone.created_at
            )
    current_changes |= {
        key: _build_example_change(key, example, tombstones.get(key)) for key, example in examples.items()
    }
    for key, sent in previously_sent.items():
        if sent.kind >= ChangeKind.HAM and key not in examples and key not in tombstones:
            current_changes[key] = Change(ChangeKind.WITHDRAW, *_split_key(key), sent.rank, sent.how)

    now_sent = {key: previously_sent[key] for key in current_changes if key in previously_sent}
    unsent_changes = [
        change
        for key, change in current_changes.items()
        if _build_sent_change(change) != previously_sent.get(key)
    ]
    entries = []
    for change in sorted(unsent_changes, key=lambda change: (change.kind, change.labeled_at))[
        :CHANGES_PER_BATCH
    ]:
        now_sent[change.key] = _build_sent_change(change)
        if change.kind >= ChangeKind.HAM:
            entries.append(
                StreamEntry(
                    change, store.get_excerpt(examples[change.key]), owner_names.get(change.owner, "")
                )
            )
        else:
            entries.append(
                StreamEntry(
                    change,
                    bytes(erased_digests[change.labeled_at]) if change.kind == ChangeKind.ERASE else b"",
                )
            )
    return entries, epoch + b"".join(_SENT_CHANGE_FORMAT.pack(*sent) for sent in now_sent.values())


def _iter_erasures_and_undos(store: ExampleStore) -> Iterator[Change]:
    """Yield the ERASE and UNDO changes. They have no message, so their timestamps serve as the digest."""
    for owner, erased_at in store.get_erasure_times().items():
        yield Change(ChangeKind.ERASE, struct.pack(">dd", -1, erased_at), owner, labeled_at=erased_at)
    for owner, since, until in read_undo_log(store):
        yield Change(
            ChangeKind.UNDO,
            struct.pack(">dd", since, until),
            owner,
            stored_at=max(since, 0),
            labeled_at=until,
        )


def _build_example_change(key: ExampleKey, example: TrainingExample, tombstone: Tombstone | None) -> Change:
    return Change(
        ChangeKind.SPAM if example.is_spam else ChangeKind.HAM,
        *_split_key(key),
        example.priority,
        example.label_source,
        example.received_at,
        example.stored_at,
        example.labeled_at,
        tombstone.created_at if tombstone else 0,
        example.mailbox_id,
        example.sender_fingerprint,
    )


def _build_sent_change(change: Change) -> _SentChange:
    return _SentChange(
        change.key,
        change.kind,
        change.priority,
        change.label_source,
        xxh3_64_intdigest(CHANGE_FORMAT.pack(*change)),
    )


def _split_key(key: ExampleKey) -> tuple[bytes, bytes]:
    return get_key_digest(key), get_key_owner(key)
