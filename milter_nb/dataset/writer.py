"""Writes label requests to the store in batched transactions, counts the results, and demotes bulk moves."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from milter_nb.config import DAY, Settings
from milter_nb.dataset.label_rules import Action, LabelRequest, LabelRules, Outcome
from milter_nb.dataset.parsing import SPAM_VERDICTS, ParsedMail, PriorVerdict
from milter_nb.dataset.retention import evict_examples
from milter_nb.store.examples import ExampleStore
from milter_nb.store.keys import (
    SHARED_ID,
    ExampleKey,
    build_key,
)
from milter_nb.store.records import USER_ACTION_SOURCES, LabelPriority, LabelSource

_MAX_MOVES_PER_HOUR = 50
_HOUR_SECONDS = 3600
_MAX_BATCH_SIZE = 5000  # Messages per transaction. LMDB holds a transaction's dirty pages in memory.
_MAX_BATCH_BYTES = 12 << 20
# Interned, so that a large import does not allocate one tuple per message.
_INTERNED_RESULTS = {(action, outcome): (action, outcome) for action in Action for outcome in Outcome}
_CONFLICT = (None, Outcome.SKIPPED)


class Observer(Protocol):
    """Receives progress, in numbers of folder entries, and warnings."""

    def add_total(self, entries: int) -> None: ...
    def add_progress(self, entries: int) -> None: ...
    def warn(self, text: str) -> None: ...


class WriteRequest(NamedTuple):
    """One message to write. `source` identifies it in warnings."""

    source: str
    parsed: ParsedMail
    label_request: LabelRequest | None  # None means that the message is only counted as skipped.


class WriteCounts:
    """The results of one batch or of a whole run."""

    def __init__(self) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.moves: Counter[tuple[bytes, bool]] = Counter()  # Effective moves, by owner and label.
        self.demoted: Counter[bytes] = Counter()  # Bulk moves that were demoted, by owner.
        # Misclassifications that users corrected: the time and the true `is_spam`.
        self.misclassifications: list[tuple[float, bool]] = []
        self.evicted_count = 0  # Examples evicted during the import.
        self.erased_count = 0
        # For each example: the first action (None after a conflict) and its outcome.
        self.first_results: dict[ExampleKey, tuple[Action | None, Outcome]] = {}
        self.conflicts: list[str] = []

    def add_counts(self, other: WriteCounts) -> None:
        self.outcomes.update(other.outcomes)
        self.moves.update(other.moves)
        self.demoted.update(other.demoted)
        self.misclassifications += other.misclassifications
        self.evicted_count += other.evicted_count
        self.first_results |= other.first_results


class ExampleWriter:
    """Writes examples to `store` under the limits in `settings`, and sends warnings to `observer`."""

    def __init__(self, store: ExampleStore, settings: Settings, observer: Observer) -> None:
        self.store, self.settings, self.observer = store, settings, observer
        self.rules = LabelRules(store, time.time(), settings.max_lessons)
        self.counts = WriteCounts()

    def write_requests(self, requests: Iterable[WriteRequest], *, in_sequence: bool = False) -> None:
        """Write `requests` in batches.

        Opposite labels for one message conflict and neither is kept. With `in_sequence`, the later one wins.
        """
        batch, batch_bytes = [], 0
        for request in requests:
            batch.append(request)
            batch_bytes += len(request.parsed.compressed_excerpt or b"")
            if len(batch) >= _MAX_BATCH_SIZE or batch_bytes >= _MAX_BATCH_BYTES:
                self._commit_batch(batch, in_sequence)
                batch, batch_bytes = [], 0
        if batch:
            self._commit_batch(batch, in_sequence)

    def _commit_batch(self, batch: list[WriteRequest], in_sequence: bool) -> None:
        with self.store.begin_transaction():
            counts = WriteCounts()  # Added to the totals only once the transaction has committed.
            first_move_times: dict[bytes, float] = {}
            for source, mail, label_request in batch:
                if label_request is None:
                    outcome = Outcome.SKIPPED
                elif in_sequence or label_request.labeled_at:
                    outcome = self._apply_request(mail, label_request, counts)
                else:
                    outcome = self._apply_unless_conflicting(source, mail, label_request, counts)
                counts.outcomes[outcome] += 1
                if (
                    label_request
                    and label_request.labeled_at
                    and label_request.label_source in USER_ACTION_SOURCES
                    and label_request.owner != SHARED_ID
                ):
                    is_own_verdict = (
                        label_request.label_source == LabelSource.APPEND
                        and label_request.is_spam
                        and mail.prior_verdict in SPAM_VERDICTS
                    )
                    self.store.add_move(
                        build_key(mail.digest, label_request.owner), label_request.labeled_at, is_own_verdict
                    )
                    first_move_times[label_request.owner] = min(
                        label_request.labeled_at,
                        first_move_times.get(label_request.owner, label_request.labeled_at),
                    )
            for owner, since in first_move_times.items():
                counts.demoted[owner] = demote_bulk_moves(self.store, owner, since)
            capacity = max(self.settings.max_lessons, self.store.metadata.retained_count)
            if self.store.count_examples() > capacity + _MAX_BATCH_SIZE:
                evicted = evict_examples(self.store, self.settings, self.rules.now)
                counts.evicted_count = evicted.over_capacity_count + evicted.expired_count

        self.counts.add_counts(counts)
        for source in counts.conflicts:
            self.observer.warn(
                f"{source}: given as both spam and ham, so learned as neither. Remove one copy."
            )

    def _apply_unless_conflicting(
        self, source: str, mail: ParsedMail, label_request: LabelRequest, counts: WriteCounts
    ) -> Outcome:
        key = build_key(mail.digest, label_request.owner)
        first_result = counts.first_results.get(key) or self.counts.first_results.get(key)
        if first_result and label_request.action not in (Action.FORGET, first_result[0]):
            if first_result[0] not in (None, Action.FORGET):
                self.rules.withdraw_example(key, label_request)
                counts.conflicts.append(source)
                counts.outcomes[first_result[1]] -= 1
                counts.outcomes[Outcome.SKIPPED] += 1
            counts.first_results[key] = _CONFLICT
            return Outcome.SKIPPED
        outcome = self._apply_request(mail, label_request, counts)
        if not first_result:
            counts.first_results[key] = _INTERNED_RESULTS[label_request.action, outcome]
        return outcome

    def _apply_request(self, mail: ParsedMail, label_request: LabelRequest, counts: WriteCounts) -> Outcome:
        if label_request.owner == SHARED_ID or label_request.action == Action.FORGET:
            return self.rules.apply_request(mail, label_request)
        # A replicated request has its storage time set, and was already accepted as a move.
        if (
            label_request.label_source == LabelSource.APPEND
            and not label_request.stored_at
            and not self.rules.is_move(mail, label_request)
        ):
            return Outcome.SKIPPED
        key = build_key(mail.digest, label_request.owner)
        stored = self.store.get_example(key) if label_request.label_source in USER_ACTION_SOURCES else None
        outcome = self.rules.apply_request(mail, label_request)
        if label_request.label_source in USER_ACTION_SOURCES and self.store.get_example(key) != stored:
            counts.moves[label_request.owner, label_request.is_spam] += 1
        if outcome in (Outcome.LEARNED, Outcome.RELABELED) and _contradicts_verdict(mail, label_request):
            counts.misclassifications.append(
                (
                    label_request.labeled_at or self._estimate_mistake_time(mail, label_request),
                    label_request.is_spam,
                )
            )
        return outcome

    def _estimate_mistake_time(self, mail: ParsedMail, label_request: LabelRequest) -> float:
        """Return the arrival time for an inferred label, since a first scan covers months of mail."""
        is_dated = label_request.priority == LabelPriority.INFERRED and 0 < mail.received_at < self.rules.now
        return mail.received_at if is_dated else self.rules.now


def _contradicts_verdict(mail: ParsedMail, label_request: LabelRequest) -> bool:
    """Return whether a user's new label contradicts our verdict. Unscored mail has no verdict."""
    if label_request.label_source == LabelSource.FOLDER or (
        label_request.label_source == LabelSource.SCAN and not label_request.is_spam
    ):
        return False
    if label_request.is_spam:
        return mail.prior_verdict == PriorVerdict.OWN_HAM or mail.claims_ham_verdict
    return mail.prior_verdict == PriorVerdict.OWN_SPAM


def demote_bulk_moves(store: ExampleStore, owner: bytes, since: float) -> int:
    """Demote the moves of `owner` to INFERRED in every hour that has too many, and return the count.

    `since` is the time of the earliest new move. The priority is stored, so that all readers agree on it.
    """
    store.drop_moves(owner, since - 2 * DAY)
    moves = store.list_moves(owner, since, preceding_count=_MAX_MOVES_PER_HOUR)
    demoted_count = next_index = 0
    for last_index in range(_MAX_MOVES_PER_HOUR, len(moves)):
        if moves[last_index][0] - moves[last_index - _MAX_MOVES_PER_HOUR][0] > _HOUR_SECONDS:
            continue
        for labeled_at, key, is_own_verdict in moves[
            max(next_index, last_index - _MAX_MOVES_PER_HOUR) : last_index + 1
        ]:
            example = store.get_example(key)
            if (
                not example
                or example.label_source not in USER_ACTION_SOURCES
                or abs(example.labeled_at - labeled_at) > 1e-5
            ):
                continue
            if is_own_verdict and not store.get_label_history(key):  # An unreviewed Junk folder upload.
                store.remove_example(key, example)
            elif example.priority == LabelPriority.EXPLICIT:
                store.put_example(key, example._replace(priority=LabelPriority.INFERRED))
                demoted_count += 1
        next_index = last_index + 1
    return demoted_count
