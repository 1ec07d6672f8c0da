"""Evicts examples to enforce `max_lessons` and `lesson_days`, and limits how fast the store shrinks.

A wrong clock or a mistyped setting is indistinguishable from a valid reason to evict. So each new example may
evict one old one, and beyond that the store loses at most 5% a day.
"""

import heapq
from collections.abc import Callable
from typing import Any, NamedTuple

lazy import numpy as np
lazy from numpy.typing import NDArray

from milter_nb.config import DAY, Settings
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    get_owner_column,
)
from milter_nb.store.records import LabelPriority, Tombstone, TombstoneReason

_MIN_RETAINED_PER_CLASS = 150  # Regardless of age.
_MAX_DAILY_LOSS_PERCENT = 5
_TOMBSTONES_PER_EXAMPLE = 20
_MIN_TOMBSTONE_CAPACITY = 100_000


class EvictionCounts(NamedTuple):
    """The numbers of examples that an eviction pass removed or deferred."""

    expired_count: int = 0  # Older than `lesson_days`.
    over_capacity_count: int = 0  # Beyond `max_lessons`.
    deferred_count: int = 0  # Due for either reason, but deferred by the daily limit.


def log_evictions(counts: EvictionCounts, settings: Settings, warn: Callable[[str], None]) -> None:
    expired_count, over_capacity_count, deferred_count = counts
    if expired_count:
        warn(f"Retired {format_lesson_count(expired_count)} older than lesson_days, {settings.lesson_days}.")
    if over_capacity_count:
        warn(
            f"Retired {format_lesson_count(over_capacity_count)} beyond max_lessons, {settings.max_lessons}."
        )
    if deferred_count:
        warn(
            f"Warning: {format_lesson_count(deferred_count)} more will be retired, "
            "at most 5% of the store a day. If that is not intended, check the clock, "
            "lesson_days and max_lessons."
        )


def format_lesson_count(count: int) -> str:
    return f"{count} lesson{'s' * (count != 1)}"


def evict_examples(store: ExampleStore, settings: Settings, now: float) -> EvictionCounts:
    """Evict expired and over-capacity examples. The result does not depend on the order of training."""
    example_count, expired_before = store.count_examples(), now - settings.lesson_days * DAY
    previous_count = min(store.metadata.retained_count, example_count)
    if example_count <= settings.max_lessons and store.metadata.min_stored_at >= expired_before:
        store.metadata.retained_count = example_count
        return EvictionCounts()

    # If the clock was set back, treat future log entries as having just occurred.
    recent_losses = [
        (min(timestamp, now), lost_count) for timestamp, lost_count in store.metadata.eviction_log
    ]
    recent_losses = [
        (timestamp, lost_count) for timestamp, lost_count in recent_losses if timestamp > now - DAY
    ]
    recent_loss_count = sum(lost_count for _, lost_count in recent_losses)
    loss_budget = max(
        (previous_count + recent_loss_count) * _MAX_DAILY_LOSS_PERCENT // 100 - recent_loss_count, 0
    )
    min_per_class = max(settings.min_lessons or 0, _MIN_RETAINED_PER_CLASS)

    rows = store.load_columns()
    is_expired, is_spam = rows["stored_at"] < expired_before, rows["is_spam"]
    retention_rank = compute_retention_ranks(rows, is_expired)
    spam_count = int(is_spam.sum())

    def is_beyond_quota(capacity: int) -> NDArray[np.bool_]:
        ham_quota, spam_quota = compute_class_quotas(example_count - spam_count, spam_count, capacity)
        return retention_rank >= np.where(is_spam, spam_quota, ham_quota)

    target_capacity = max(settings.max_lessons, min(previous_count, 2 * min_per_class))
    is_evicted = is_beyond_quota(max(target_capacity, previous_count - loss_budget))
    over_capacity_count = int(is_evicted.sum())
    lost_count = max(previous_count - (example_count - over_capacity_count), 0)
    is_due = is_expired & (retention_rank >= min_per_class)
    due_indices = np.flatnonzero(is_due & ~is_evicted)
    expired_indices = due_indices[np.argsort(-retention_rank[due_indices], kind="stable")][
        : loss_budget - lost_count
    ]
    is_evicted[expired_indices] = True

    for key in rows["key"][is_evicted].tolist():
        if example := store.get_example(key):
            store.remove_example(key, example)
            was_over_capacity = example.stored_at >= expired_before
            store.put_tombstone(
                key,
                Tombstone(
                    TombstoneReason.EVICTED, example.is_spam, example.received_at, now, was_over_capacity
                ),
            )
    lost_count += len(expired_indices)
    store.metadata.eviction_log = [*recent_losses, (now, lost_count)] if lost_count else recent_losses
    store.metadata.retained_count = store.count_examples()
    store.metadata.min_stored_at = float(rows["stored_at"][~is_evicted].min(initial=now))
    _prune_tombstones(store, max(_TOMBSTONES_PER_EXAMPLE * settings.max_lessons, _MIN_TOMBSTONE_CAPACITY))
    return EvictionCounts(
        len(expired_indices),
        over_capacity_count,
        int(((is_due | is_beyond_quota(target_capacity)) & ~is_evicted).sum()),
    )


def compute_class_quotas(ham_count: int, spam_count: int, capacity: int) -> tuple[int, int]:
    """Return the ham and spam quotas: half of `capacity` each, unless one class needs less."""
    ham_quota = max(capacity - spam_count, (capacity + 1) // 2)
    return ham_quota, capacity - min(ham_count, ham_quota)


def compute_retention_ranks(rows: NDArray[Any], is_expired: NDArray[Any]) -> NDArray[Any]:
    """Return the retention rank of each of `rows` within its class. The highest is evicted first.

    Expired examples rank last. Otherwise owners are interleaved round-robin, each with explicit labels first,
    then the newest messages.
    """

    def enumerate_groups(order: NDArray[Any], group: NDArray[Any]) -> NDArray[Any]:
        """Number the members of each group from 0. `order` must sort `group` in ascending order."""
        numbers, ordered = np.empty_like(order), group[order]
        numbers[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
        return numbers

    is_spam = rows["is_spam"]
    owner = np.unique(get_owner_column(rows["key"]), return_inverse=True)[1]
    group = 2 * owner + is_spam
    # Clamp future dates, which would otherwise never be evicted.
    age = -np.minimum(rows["received_at"], rows["stored_at"])
    owner_rank = enumerate_groups(
        np.lexsort((age, 4 * group + 2 * is_expired + (rows["priority"] != LabelPriority.EXPLICIT))), group
    )
    sort_key = ((2 * is_spam + is_expired) * len(owner_rank) + owner_rank) * len(owner_rank) + owner
    return enumerate_groups(np.argsort(sort_key), is_spam)


def _prune_tombstones(store: ExampleStore, capacity: int) -> None:
    """Delete the oldest eviction tombstones beyond `capacity`.

    If such a message is imported again, it is the first to be evicted.
    """
    if (excess := store.count_tombstones() - capacity) > 0:
        evicted = (
            (tombstone.received_at, key)
            for key, tombstone in store.iterate_tombstones()
            if tombstone.reason == TombstoneReason.EVICTED
        )
        for _, key in heapq.nsmallest(excess + capacity // 50, evicted):
            store.put_tombstone(key, None)
