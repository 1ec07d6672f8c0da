"""Splits a corpus into training and test sets. Messages are identified by index, oldest first."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.config import Settings
from milter_nb.dataset.retention import compute_class_quotas, compute_retention_ranks
from milter_nb.errors import SourceError
from milter_nb.evaluation.corpus import MIN_CLASS_SIZE, LabeledMessage
from milter_nb.evaluation.metrics import Flags
from milter_nb.store.keys import (
    get_key_digest,
)

Indices = NDArray[np.intp]

_MIN_TEST_SIZE = MIN_CLASS_SIZE // 2
# A batch is a quarter of the mail before it, and at most a twentieth of all. Each message is then fitted
# about ten times, whatever the size of the archive.
_GROWTH_DIVISOR, _MIN_BATCHES = 4, 20
_RECORD_DTYPE = np.dtype(
    [("received_at", "i8"), ("key", "V24"), ("is_spam", "?"), ("priority", "u1"), ("stored_at", "f8")]
)


class Round(NamedTuple):
    """One training set and its test set."""

    train_indices: Indices
    test_indices: Indices


class Schedule(NamedTuple):
    """The `rounds` of an evaluation, in order."""

    rounds: list[Round]
    min_class_counts: tuple[int, int]  # The minimum spam and ham counts over all training sets.
    undated: int  # Messages left out for having no date.


def make_schedule(
    messages: Sequence[LabeledMessage], folds: int | None, models: Sequence[str], settings: Settings
) -> Schedule:
    """Split `messages` into `folds` for cross-validation, or in time order if `folds` is None.

    Raise SourceError if the mail is insufficient to evaluate `models`.
    """
    records = np.array([(*message.example[:4], np.inf) for message in messages], _RECORD_DTYPE)
    is_spam = records["is_spam"]
    is_learned = np.array([message.is_learned for message in messages], bool)
    is_scored = np.array([message.is_scored for message in messages], bool)
    spam, ham = _count_classes(is_spam[is_scored])
    if min(spam, ham) < max(MIN_CLASS_SIZE, folds or 0):
        raise SourceError(
            f"{spam} distinct spam and {ham} ham are too few to measure. "
            f"Give at least {max(MIN_CLASS_SIZE, folds or 0)} of each, and better some thousands."
        )
    if folds:
        splits, undated = _split_into_folds(messages, folds), 0
    else:
        dated = np.flatnonzero(records["received_at"])
        undated = int((is_scored & (records["received_at"] == 0)).sum())
        if min(_count_classes(is_spam[dated])) < max(MIN_CLASS_SIZE, min(spam, ham) / 2):
            raise SourceError(
                f"{undated} of {spam + ham} messages have no date in Received or Date, "
                "so the mail cannot be replayed in time order. Use --folds 10."
            )
        required_counts = [settings.count_missing_examples(model) for model in models]
        splits = _split_by_time(dated, is_spam, is_learned, is_scored, required_counts)
    rounds = [
        Round(
            _apply_capacity(before[is_learned[before]], records, settings.max_lessons),
            after[is_scored[after]],
        )
        for before, after in splits
        if is_scored[after].any()
    ]
    min_spam, min_ham = np.min(
        [_count_classes(is_spam[train_indices]) for train_indices, _ in rounds], axis=0
    ).tolist()
    if not (min_spam and min_ham):
        raise SourceError("too little of this mail would be learned. Give more, or use more --folds.")
    return Schedule(rounds, (min_spam, min_ham), undated)


def _split_into_folds(messages: Sequence[LabeledMessage], folds: int) -> list[Round]:
    """Assign stratified folds in digest order, which is pseudorandom and deterministic."""
    labels = {get_key_digest(message.example.key): message.example.is_spam for message in messages}
    ordered = sorted(labels, key=lambda digest: (labels[digest], digest))
    by_digest = {digest: index % folds for index, digest in enumerate(ordered)}
    fold_indices = np.array([by_digest[get_key_digest(message.example.key)] for message in messages])
    return [
        Round(np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
        for fold in range(folds)
    ]


def _split_by_time(
    dated: Indices,
    is_spam: Flags,
    is_learned: Flags,
    is_scored: Flags,
    required_counts: list[tuple[int, int]],
) -> list[Round]:
    """Split `dated` into growing batches, starting once each class has its `required_counts`.

    If that would leave less than a quarter of a class to score, start after half of the class.
    """
    start = 0
    for label, *counts in zip((True, False), *required_counts, strict=True):
        class_indices = np.flatnonzero((is_learned & (is_spam == label))[dated])
        count = max(
            required if 4 * required <= 3 * len(class_indices) else len(class_indices) // 2
            for required in counts
        )
        start = max(start, 1 + int(class_indices[:count].max(initial=0)))
    spam, ham = _count_classes(is_spam[dated[start:]][is_scored[dated[start:]]])
    if min(spam, ham) < _MIN_TEST_SIZE:
        raise SourceError(
            f"the spam and the ham are from different periods: once enough of each has arrived, {spam} spam "
            f"and {ham} ham remain to score. Give mail from the same months, or use --since or --folds 10."
        )
    rounds = []
    while start < len(dated):
        end = start + max(min(start // _GROWTH_DIVISOR, len(dated) // _MIN_BATCHES), 1)
        rounds.append(Round(dated[:start], dated[start:end]))
        start = end
    return rounds


def _apply_capacity(train_indices: Indices, records: NDArray[np.void], capacity: int) -> Indices:
    """Return the `train_indices` that a store of `capacity` examples would retain."""
    if len(train_indices) <= capacity:
        return train_indices
    is_spam = records["is_spam"][train_indices]
    spam, ham = _count_classes(is_spam)
    ham_quota, spam_quota = compute_class_quotas(ham, spam, capacity)
    ranks = compute_retention_ranks(records[train_indices], np.zeros(len(train_indices), bool))
    return train_indices[ranks < np.where(is_spam, spam_quota, ham_quota)]


def _count_classes(is_spam: Flags) -> tuple[int, int]:
    return int(is_spam.sum()), int((~is_spam).sum())
