"""Reverts the labels that one user gave in a time range. The caller holds a transaction."""

from typing import NamedTuple

from milter_nb.store.examples import ExampleStore
from milter_nb.store.records import Tombstone, TombstoneReason

_MAX_LOG_LENGTH = 100


class UndoRequest(NamedTuple):
    """An idempotent request to revert the examples of `owner` stored from `since` to `until`."""

    owner: bytes
    since: float
    until: float


class UndoResult(NamedTuple):
    """The result of an undo."""

    undone_count: int = 0
    restored_count: int = 0  # How many of them were reverted to an earlier version, not removed.


def apply_undo(store: ExampleStore, request: UndoRequest, *, keep_later: bool = True) -> UndoResult:
    """Apply and log `request`.

    If `keep_later` is false, also revert examples that a wrong clock dated after `request.until`.
    """
    undone_count = restored_count = 0
    for key, example in [*store.iterate_owner_examples(request.owner)]:
        if example.stored_at < request.since or (keep_later and example.stored_at > request.until):
            continue
        undone_count += 1
        if history := [
            version for version in store.get_label_history(key) if version.stored_at < request.since
        ]:
            restored_count += 1
            previous = history.pop()._replace(
                received_at=example.received_at,
                serial=example.serial,
                sender_fingerprint=example.sender_fingerprint,
            )
            store.put_example(key, previous)
            store.set_label_history(key, history)
        else:
            store.remove_example(key, example)
        store.put_tombstone(
            key, Tombstone(TombstoneReason.UNDONE, example.is_spam, example.received_at, request.until)
        )
    if request not in (log := read_undo_log(store)):
        entries = [*log, request][-_MAX_LOG_LENGTH:]
        store.metadata.undo_log = [(owner.hex(), since, until) for owner, since, until in entries]
        store.mark_changed()
    return UndoResult(undone_count, restored_count)


def read_undo_log(store: ExampleStore) -> list[UndoRequest]:
    """Return the most recent undo requests, oldest first, for replication."""
    return [
        UndoRequest(bytes.fromhex(owner), since, until) for owner, since, until in store.metadata.undo_log
    ]
