"""Runs an evaluation and collects its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from milter_nb.config import Settings
from milter_nb.dataset.writer import Observer
from milter_nb.evaluation import metrics
from milter_nb.evaluation.corpus import Corpus, LabeledMessage
from milter_nb.evaluation.metrics import Flags, Floats, Rate, Threshold
from milter_nb.evaluation.other_filters import FilterComparison, compare_filters
from milter_nb.evaluation.replay import ReplayResult, replay_schedule
from milter_nb.evaluation.splits import make_schedule
from milter_nb.message.summary import summarize_message

_MAX_MISLABELED_PER_CLASS = 8


class Metrics(NamedTuple):
    """One model's accuracy. The field names are keys of `evaluate --json`."""

    ham_flagged: Rate
    spam_missed: Rate  # Includes spam with an unsure verdict.
    unsure: Rate
    one_minus_roca_percent: float
    calibration_error: float
    at_wanted_rate: Threshold


class LikelyMislabeled(NamedTuple):
    """A message whose score contradicts its `label`.

    `sender`, `subject` and `source` are untrusted: escape them for output.
    """

    label: str
    score: float
    sender: str
    subject: str
    source: str


class EvaluationResults(NamedTuple):
    """The results of an evaluation. The field names are keys of `evaluate --json`."""

    spam: int
    ham: int
    duplicates: int
    disputed: list[str]
    gtube: int
    undated: int
    unconfirmed: int  # Excluded from training, as the trainer would exclude them.
    unconfirmed_learned: bool
    folds: int | None
    rounds: int
    min_lessons: int
    min_lessons_lowered: bool
    lowered_for: list[str]
    spam_threshold: float
    wanted_rate: float
    models: dict[str, Metrics]
    other_filters: list[FilterComparison]
    mislabelled: list[LikelyMislabeled]  # According to the first model.


class Evaluation(NamedTuple):
    """The `results`, and the per-message data for the charts."""

    results: EvaluationResults
    is_spam: Flags
    received_at: list[int]
    replays: dict[str, ReplayResult]


class EvaluationRequest(NamedTuple):
    """The `models` to evaluate, the number of `folds` (None for time order) and the target false positive
    rate.
    """

    models: Sequence[str]
    folds: int | None
    target_rate: float
    with_contributions: bool


def run_evaluation(
    corpus: Corpus, request: EvaluationRequest, settings: Settings, observer: Observer
) -> Evaluation:
    examples = [message.example for message in corpus.messages]
    schedule = make_schedule(corpus.messages, request.folds, request.models, settings)
    observer.add_total(len(request.models) * sum(len(train_indices) for train_indices, _ in schedule.rounds))
    first_model = request.models[0]
    replays = {
        name: replay_schedule(
            examples,
            schedule,
            name,
            settings,
            observer,
            with_contributions=request.with_contributions and name == first_model,
        )
        for name in request.models
    }
    indices = np.sort(np.concatenate([split.test_indices for split in schedule.rounds]))
    scored = [corpus.messages[index] for index in indices]
    is_spam = np.array([message.example.is_spam for message in scored])
    flagged = {model: result.flagged for model, result in replays.items()}
    labels = [message.example.is_spam for message in corpus.messages if message.is_scored]
    lowered = [
        name
        for name in request.models
        if any(settings.count_missing_examples(name, *schedule.min_class_counts))
    ]
    findings = EvaluationResults(
        spam=sum(labels),
        ham=len(labels) - sum(labels),
        duplicates=corpus.duplicates,
        disputed=corpus.disputed,
        gtube=corpus.gtube,
        undated=schedule.undated,
        unconfirmed=sum(not message.is_learned for message in corpus.messages),
        unconfirmed_learned=corpus.unconfirmed_learned,
        folds=request.folds,
        rounds=len(schedule.rounds),
        min_lessons=min(
            schedule.min_class_counts if lowered else settings.count_missing_examples(first_model)
        ),
        min_lessons_lowered=bool(lowered),
        lowered_for=lowered,
        spam_threshold=settings.spam_threshold,
        wanted_rate=request.target_rate,
        models={
            model: _compute_metrics(is_spam, result, request.target_rate) for model, result in replays.items()
        },
        other_filters=compare_filters([message.other_verdicts for message in scored], is_spam, flagged),
        mislabelled=_find_mislabeled(scored, is_spam, replays[first_model].scores),
    )
    return Evaluation(findings, is_spam, [message.example.received_at for message in scored], replays)


def convert_to_dicts(value: Any) -> Any:
    """Turn named tuples into dictionaries, at any depth."""
    if isinstance(value, list):
        return [convert_to_dicts(item) for item in value]
    if isinstance(value, tuple):
        value = value._asdict()  # type: ignore[attr-defined]
    return (
        {name: convert_to_dicts(item) for name, item in value.items()} if isinstance(value, dict) else value
    )


def _compute_metrics(is_spam: Flags, result: ReplayResult, target_rate: float) -> Metrics:
    return Metrics(
        *metrics.compute_error_rates(is_spam, result.flagged),
        metrics.compute_rate(result.unsure),
        100 * metrics.compute_roc_loss(is_spam, result.scores),
        metrics.compute_calibration_error(metrics.compute_calibration_bins(is_spam, result.probabilities)),
        metrics.find_threshold(is_spam, result.scores, target_rate),
    )


def _find_mislabeled(
    scored: Sequence[LabeledMessage], is_spam: Flags, scores: Floats
) -> list[LikelyMislabeled]:
    """Return the messages of each class whose `scores` most contradict their label."""
    mislabeled = []
    for label, mask, error_margins in (("ham", ~is_spam, scores), ("spam", is_spam, -scores)):
        misclassified = np.flatnonzero(mask & (error_margins > 0))
        for index in misclassified[
            np.argsort(-error_margins[misclassified], kind="stable")[:_MAX_MISLABELED_PER_CLASS]
        ]:
            message = scored[index]
            summary = summarize_message(message.summary_header)
            mislabeled.append(
                LikelyMislabeled(label, float(scores[index]), summary.sender, summary.subject, message.source)
            )
    return mislabeled
