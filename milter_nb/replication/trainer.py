"""The trainer role: applies the members' changes, fits the model and publishes the snapshots.

Each change carries its own timestamps, so applying it twice has no further effect.
"""

import os
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from milter_nb.config import Settings
from milter_nb.dataset.label_rules import Action, LabelRequest
from milter_nb.dataset.parsing import ParsedMail, PriorVerdict
from milter_nb.dataset.undo import UndoRequest, apply_undo, read_undo_log
from milter_nb.dataset.writer import ExampleWriter, WriteRequest
from milter_nb.replication.member import CHANGES_PER_BATCH
from milter_nb.replication.protocol import (
    CHANGES_KEY,
    EPOCH_BYTES,
    EPOCH_KEY,
    POLL_SECONDS,
    Change,
    ChangeKind,
    StreamEntry,
    parse_entry,
)
from milter_nb.replication.snapshots import ModelSnapshot, ReputationSnapshot
from milter_nb.stats.logins import create_key_pair
from milter_nb.store.examples import ExampleStore, open_store
from milter_nb.store.keys import DIGEST_BYTES, ExampleKey
from milter_nb.store.records import Tombstone, TombstoneReason
from milter_nb.training.erasure import erase_examples
from milter_nb.training.publishing import update_model_file, update_reputation_file

CONSUMER_GROUP = "trainer"


class TrainerRole:
    """Applies changes from the Redis `client` to `settings.db`. `log` receives status lines."""

    def __init__(self, settings: Settings, client: Any, log: Callable[[str], None]) -> None:
        self._settings, self._directory, self._redis, self.warn = settings, Path(settings.db), client, log
        self._model_snapshot, self._reputation_snapshot = (
            ModelSnapshot(self._directory, client),
            ReputationSnapshot(self._directory, client),
        )
        self._next_fit_at = 0.0
        self._has_learned = False  # Until then, publishing would replace the members' files with empty ones.

    def add_total(self, entry_count: int) -> None:
        """Ignore the progress that ExampleWriter reports to its observer."""

    add_progress = add_total

    def run_once(self) -> None:
        """Apply one batch of changes, publish sender reputation, and fit the model if that is due."""
        # Draining the stream uses no command that Redis rejects at maxmemory, such as SET or MULTI.
        has_group = self._redis.exists(CHANGES_KEY) and self._redis.xinfo_groups(CHANGES_KEY)
        if not (has_group and self._redis.exists(EPOCH_KEY)):
            self._redis.set(EPOCH_KEY, os.urandom(EPOCH_BYTES // 2).hex())
            self.warn("this Redis has no replication state, so the members will send all their lessons")
        if not has_group:
            self._redis.xgroup_create(CHANGES_KEY, CONSUMER_GROUP, "0", mkstream=True)
        # Read the entries that an earlier run left unacknowledged before any new ones.
        if raw_entries := self._read_stream("0") or self._read_stream(">"):
            # An entry without fields was deleted, by a run that died before acknowledging it.
            entries = [
                entry
                for raw_entry in raw_entries
                if raw_entry[1] and (entry := self._parse_entry_or_warn(*raw_entry))
            ]
            with open_store(self._directory) as store:
                _apply_entries(ExampleWriter(store, self._settings, self), entries)
                # Sender reputation does not wait for a fit.
                if self._check_store(store) and len(raw_entries) < CHANGES_PER_BATCH:
                    update_reputation_file(store)
            entry_ids = [entry_id for entry_id, _ in raw_entries]
            self._redis.xdel(CHANGES_KEY, *entry_ids)
            self._redis.xack(CHANGES_KEY, CONSUMER_GROUP, *entry_ids)
            self.warn(f"took {len(raw_entries)} changes")
        if self._has_learned:
            self._publish_snapshot(self._reputation_snapshot)
        if time.monotonic() >= self._next_fit_at:
            try:
                self._fit_and_publish()
            finally:
                self._next_fit_at = time.monotonic() + self._settings.redis_publish_seconds

    def _read_stream(self, start_id: str) -> list[tuple[bytes, dict[bytes, bytes]]]:
        streams = self._redis.xreadgroup(
            CONSUMER_GROUP,
            CONSUMER_GROUP,
            {CHANGES_KEY: start_id},
            CHANGES_PER_BATCH,
            int(1000 * POLL_SECONDS),
        )
        return streams[0][1] if streams else []

    def _parse_entry_or_warn(self, entry_id: bytes, fields: dict[bytes, bytes]) -> StreamEntry | None:
        if not (entry := parse_entry(fields)):
            self.warn(
                f"warning: dropped the malformed entry {entry_id.decode()}. Run one release on all hosts."
            )
        return entry

    def _check_store(self, store: ExampleStore) -> bool:
        """Log any damage to `store`, and return whether it has ever held an example."""
        if store.damage_warning:
            self.warn(f"warning: {store.damage_warning}")
        with store.begin_transaction():
            self._has_learned = bool(store.metadata.examples_revision)
        return self._has_learned

    def _fit_and_publish(self) -> None:
        with open_store(self._directory) as store:
            if not self._check_store(store):
                return
            create_key_pair(self._directory)
            evicted = update_model_file(store, self._settings)
        if evicted.expired_count or evicted.over_capacity_count:
            self.warn(
                f"retired {evicted.expired_count} lessons for their age "
                f"and {evicted.over_capacity_count} to make room"
            )
        self._publish_snapshot(self._model_snapshot)

    def _publish_snapshot(self, snapshot: ModelSnapshot) -> None:
        if snapshot.publish_if_changed():
            self.warn(f"published a new {snapshot.name}")


def _apply_entries(writer: ExampleWriter, entries: list[StreamEntry]) -> None:
    """Apply `entries` through `writer`, in order."""
    for are_examples, group in groupby(entries, lambda entry: entry.change.kind >= ChangeKind.HAM):
        if are_examples:
            _add_examples(writer, [*group])
        else:
            with writer.store.begin_transaction():
                _apply_removals(writer, [*group])


def _add_examples(writer: ExampleWriter, entries: list[StreamEntry]) -> None:
    store = writer.store
    with store.begin_transaction():
        undos = read_undo_log(store)
    # An undo on one host also covers examples that were still in transit from another.
    entries = [
        entry
        for entry in entries
        if not any(_is_covered_by_undo(undo_record, entry.change) for undo_record in undos)
    ]
    with store.begin_transaction():
        removed_tombstones = _remove_undo_tombstones(store, entries)
    writer.write_requests(map(_build_write_request, entries), in_sequence=True)

    with store.begin_transaction():
        for key, tombstone in removed_tombstones.items():
            store.put_tombstone(key, tombstone)
        for name in {entry.name for entry in entries if entry.name and store.get_example(entry.change.key)}:
            store.set_owner_name(name)


def _is_covered_by_undo(undo_record: UndoRequest, change: Change) -> bool:
    return undo_record.owner == change.owner and undo_record.since <= change.stored_at <= undo_record.until


def _remove_undo_tombstones(store: ExampleStore, entries: list[StreamEntry]) -> dict[ExampleKey, Tombstone]:
    """Remove and return the tombstones that would block examples in `entries` that an undo restored.

    The undo restored them on the member, but could not do so here if they had never arrived.
    """
    removed_tombstones = {}
    for change, _, _ in entries:
        if (
            change.restored_at
            and (tombstone := store.get_tombstone(change.key))
            and tombstone.created_at == change.restored_at
        ):
            removed_tombstones[change.key] = tombstone
            store.put_tombstone(change.key, None)
    return removed_tombstones


def _build_write_request(entry: StreamEntry) -> WriteRequest:
    change = entry.change
    mail = ParsedMail(change.digest, PriorVerdict.NONE, change.received_at, entry.data, change.fingerprint)
    return WriteRequest(CHANGES_KEY, mail, _build_label_request(change))


def _build_label_request(change: Change) -> LabelRequest:
    action = Action(change.kind == ChangeKind.SPAM) if change.kind >= ChangeKind.HAM else Action.FORGET
    return LabelRequest(
        action,
        change.owner,
        change.priority,
        False,
        change.label_source,
        change.labeled_at,
        change.stored_at,
        change.mailbox,
    )


def _apply_removals(writer: ExampleWriter, entries: list[StreamEntry]) -> None:
    store = writer.store
    for change, data, _ in entries:
        if change.kind == ChangeKind.ERASE and store.get_erasure_time(change.owner) < change.labeled_at:
            digests = {
                data[start_id : start_id + DIGEST_BYTES] for start_id in range(0, len(data), DIGEST_BYTES)
            }
            erase_examples(store, change.owner, change.labeled_at, digests)
            # Also if the owner's examples have not arrived yet.
            store.set_erasure_time(change.owner, change.labeled_at)
        elif change.kind == ChangeKind.UNDO:
            apply_undo(store, UndoRequest(change.owner, change.stored_at, change.labeled_at))
        elif change.kind == ChangeKind.WITHDRAW:
            writer.rules.withdraw_example(change.key, _build_label_request(change))
        elif change.kind == ChangeKind.FORGET and not _is_outdated(store, change):
            writer.rules.apply_request(
                ParsedMail(change.digest, PriorVerdict.NONE), _build_label_request(change)
            )


def _is_outdated(store: ExampleStore, forget_change: Change) -> bool:
    if example := store.get_example(forget_change.key):
        return example.labeled_at > forget_change.labeled_at
    tombstone = store.get_tombstone(forget_change.key)
    return (
        tombstone is not None
        and tombstone.reason == TombstoneReason.FORGOTTEN
        and tombstone.created_at >= forget_change.labeled_at
    )
