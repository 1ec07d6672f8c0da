"""Fits and scores round by round, with the code that the trainer and the milter use."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import zstandard

from milter_nb.config import Settings
from milter_nb.dataset.writer import Observer
from milter_nb.evaluation.metrics import Flags, Floats
from milter_nb.evaluation.splits import Schedule
from milter_nb.features.extractor import Feature
from milter_nb.scoring.model_scorer import ModelScorer
from milter_nb.scoring.verdict import Verdict
from milter_nb.store.model_file import MODEL_FILE
from milter_nb.training.fitting import Example, fit_and_publish

_SAMPLE_SIZE = 100  # Per class. Resolving a message's feature names takes milliseconds.
_MIN_DOCUMENT_FREQUENCY = 8
_decompress_excerpt = zstandard.ZstdDecompressor().decompress


class FeatureContribution(NamedTuple):
    """The mean `weight` of one `feature` of a `field`."""

    field: str
    feature: str
    weight: float  # Its mean contribution to the score, over the sampled messages that have it.


class ReplayResult(NamedTuple):
    """The arrays have one entry for each scored message, oldest first."""

    scores: Floats
    probabilities: Floats
    flagged: Flags
    unsure: Flags
    contributions: list[FeatureContribution]  # In ascending order of weight; empty unless requested.


def replay_schedule(
    examples: Sequence[Example],
    schedule: Schedule,
    model: str,
    settings: Settings,
    observer: Observer,
    *,
    with_contributions: bool,
) -> ReplayResult:
    """Fit `model` on `examples` for each round of `schedule`, and score that round's test set."""
    if any(settings.count_missing_examples(model, *schedule.min_class_counts)):
        settings = replace(settings, min_lessons=min(schedule.min_class_counts))
    by_index: dict[int, Verdict] = {}
    contributions = []
    with TemporaryDirectory(prefix="milter-nb-") as directory:  # It holds hashed weights, and no text.
        model_path = Path(directory, MODEL_FILE)
        for train_indices, test_indices in schedule.rounds:
            fit_and_publish(model_path.parent, [examples[index] for index in train_indices], model, settings)
            with closing(ModelScorer(model_path, settings)) as scorer:
                by_index |= {
                    index: scorer.score(_decompress_excerpt(examples[index].compressed_excerpt))
                    for index in test_indices.tolist()
                }
            observer.add_progress(len(train_indices))
        if with_contributions:
            with closing(ModelScorer(model_path, settings)) as scorer:
                contributions = _compute_contributions(scorer, examples)
    verdicts = [by_index[index] for index in sorted(by_index)]
    names = np.array([verdict.name for verdict in verdicts])
    scores, probabilities = np.array([(verdict.score, verdict.probability) for verdict in verdicts]).T
    return ReplayResult(scores, probabilities, names == "spam", names == "unsure", contributions)


def _compute_contributions(scorer: ModelScorer, examples: Sequence[Example]) -> list[FeatureContribution]:
    """Return the common features of a sample of `examples`.

    The model file stores only hashes, so the names must come from mail.
    """
    by_key = sorted(examples, key=lambda example: example.key)
    spam, ham = ([example for example in by_key if example.is_spam == label] for label in (True, False))
    weights: defaultdict[Feature, list[float]] = defaultdict(list)
    for example in spam[:_SAMPLE_SIZE] + ham[:_SAMPLE_SIZE]:
        for feature, weight in scorer.compute_feature_weights(
            _decompress_excerpt(example.compressed_excerpt)
        )[1].items():
            if not feature.field.endswith(("-gram", "fact-pair")):
                weights[feature].append(weight)
    common = (
        FeatureContribution(*name, fmean(values))
        for name, values in weights.items()
        if len(values) >= _MIN_DOCUMENT_FREQUENCY
    )
    return sorted(common, key=lambda contribution: contribution.weight)
