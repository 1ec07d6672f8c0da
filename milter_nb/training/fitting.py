"""Fits a model to examples and publishes it. The result is a pure function of the examples and settings."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard

from milter_nb.config import Settings
from milter_nb.features import fact_names
from milter_nb.features.extractor import ALL_FEATURES, FEATURE_CONFIGS, Extractor, FeatureBatch
from milter_nb.models.base_model import BaseModel
from milter_nb.models.calibration import (
    compute_bias,
    compute_score_quantiles,
    compute_sender_weights,
    compute_threshold,
    compute_upper_quantile,
)
from milter_nb.models.fused import Background, Fitter, ParallelMap
from milter_nb.models.hyperparameters import HYPERPARAMETERS, Hyperparameters
from milter_nb.models.inference import Floats, Indices, Labels, Model
from milter_nb.models.label_noise import SHARED_OWNER, ExampleMetadata, ExclusionReason, exclude_by_policy
from milter_nb.processes import count_usable_cores
from milter_nb.scoring.base_weights import load_base_model
from milter_nb.store.files import remove_cache_files
from milter_nb.store.keys import ExampleKey, split_key_words
from milter_nb.store.model_file import ModelSummary, publish_model
from milter_nb.store.records import LabelPriority
from milter_nb.training.background import find_bounce_features, load_background_mail, readdress_excerpts
from milter_nb.training.excerpt_cache import CacheScope
from milter_nb.training.feature_batches import BatchExtractor
from milter_nb.training.sampling import MAX_FEATURES_PER_VIEW, TrainingSet
lazy from milter_nb.models.naive_bayes import count_terms, fit_naive_bayes

_MAX_THREADS = 4  # Each needs about 15 MB.
_MAX_PENDING_BATCHES = 16
_RECIPIENT_SAMPLE_SIZE = 20
_EPOCH_COUNT, _LARGE_SET_EPOCH_COUNT, _LARGE_SET_SIZE = 6, 4, 6000
_REASON_TEXTS = {
    ExclusionReason.LOOKS_LIKE_SPAM: "it looks like spam",
    ExclusionReason.LOOKS_LIKE_HAM: "it looks like ham",
    ExclusionReason.UNRELIABLE_USER: "the others contradict too many of this user's lessons",
    ExclusionReason.OVER_QUOTA: "this user has given more lessons than all others",
    ExclusionReason.HAM_FOR_ANOTHER_OWNER: "someone else taught the same message as ham",
}


class Example(NamedTuple):
    received_at: int
    key: ExampleKey
    is_spam: bool
    priority: int
    compressed_excerpt: bytes | memoryview


class FitResult(NamedTuple):
    """`model` is None unless both classes have examples. The score is its log odds plus `base_gain` times
    those of `base_model`. `base_threshold` is for `base_model` alone.
    """

    model: Model | None
    base_model: BaseModel
    base_gain: float
    base_threshold: float
    connection_count: int  # The ham whose connection is known.
    score_quantiles: dict[str, list[float]]
    exclusions: dict[ExampleKey, str]


def fit_and_publish(
    directory: Path,
    examples: Sequence[Example],
    model_name: str,
    settings: Settings,
    fingerprint: str = "",
    cache_scope: CacheScope | None = None,
) -> dict[ExampleKey, str]:
    """Return the keys of the examples that the fit left out, each with the reason in plain words.

    With `cache_scope`, which has a row for each of `examples`, their features are cached.
    """
    result = fit_model(examples, model_name, settings, load_base_model(), HYPERPARAMETERS, cache_scope)
    parameters: dict[str, Any] = {
        "base_gain": result.base_gain,
        "base_threshold": result.base_threshold,
        "connection_count": result.connection_count,
        "unusable_evidence": _list_unusable_evidence(result.base_model),
    }
    arrays = {"base_weights": result.base_model.weights.data}
    if model := result.model:
        parameters |= {"views": model.views.tolist(), "bias": model.bias, "normalised": len(model.guards) > 0}
        parameters |= {"outlook": result.score_quantiles, "left_out": len(result.exclusions)}
        arrays["weights"] = model.weights.data
    spam_count = sum(example.is_spam for example in examples)
    owners = split_key_words([example.key for example in examples])[:, -1]
    counts = spam_count, len(examples) - spam_count, len(np.unique(owners[owners != SHARED_OWNER]))
    summary = ModelSummary(model_name, *counts, time.time(), fingerprint, [*settings.phrases], parameters)
    publish_model(directory, summary, arrays)
    return result.exclusions


def fit_model(
    examples: Sequence[Example],
    model_name: str,
    settings: Settings,
    base_model: BaseModel,
    parameters: Hyperparameters,
    cache_scope: CacheScope | None = None,
) -> FitResult:
    if not examples:
        if cache_scope:
            remove_cache_files(cache_scope.directory)
        return FitResult(None, base_model, 0, parameters.base_threshold, 0, {}, {})
    order, metadata, is_inferred = _sort_examples(examples)
    excerpts = [examples[index].compressed_excerpt for index in order.tolist()]
    config = FEATURE_CONFIGS["fused"]
    mail = load_background_mail()
    # The latest mail of both classes, so that the recipient is no evidence either way.
    latest_rows = (
        np.flatnonzero(metadata.is_spam == label)[-_RECIPIENT_SAMPLE_SIZE:] for label in (False, True)
    )
    site_excerpts = [zstandard.decompress(excerpts[row]) for rows in latest_rows for row in rows]
    count = len(mail.excerpts) if any(parameters.bulk_background_costs) else 0  # Zero for an ablation.
    batch = Extractor(config, settings.phrases).extract_batch(
        b"".join(readdress_excerpts(mail.excerpts, site_excerpts)), count
    )
    with ThreadPoolExecutor(min(count_usable_cores(), _MAX_THREADS)) as pool:
        map_batches = partial(pool.map, buffersize=_MAX_PENDING_BATCHES)
        extractor = BatchExtractor(excerpts, config, settings.phrases, MAX_FEATURES_PER_VIEW, map_batches)
        if cache_scope:
            extractor.enable_cache(cache_scope.select_rows(order))
        training_set = TrainingSet(metadata, exclude_by_policy(metadata, is_inferred), extractor, batch)
        model = None
        if 0 < metadata.is_spam.sum() < len(examples):
            muted_features = np.union1d(
                training_set.find_muted_features(parameters),
                find_bounce_features(batch, mail.is_bounce[:count]),
            )
            fitter = Fitter(
                pool.map,
                settings.smoothing,
                parameters,
                Background(batch.view_offsets, mail.is_bulk[:count]),
                muted_features,
            )
            training_set.cross_validate(fitter, parameters)
            if model_name == "fused":
                matrix = training_set.build_final_matrix()
                is_large = len(matrix.is_spam) >= _LARGE_SET_SIZE
                [model] = fitter.fit_models([matrix], _LARGE_SET_EPOCH_COUNT if is_large else _EPOCH_COUNT)
            else:
                rows = np.flatnonzero(training_set.reasons == ExclusionReason.NONE)
                model = _fit_naive_bayes(model_name, excerpts, metadata.is_spam, rows, settings, map_batches)
    reasons = training_set.reasons
    exclusions = {
        examples[order[row]].key: _REASON_TEXTS[ExclusionReason(reasons[row])]
        for row in np.flatnonzero(reasons)
    }
    result = _adapt_base_model(training_set, base_model, parameters)._replace(
        model=model, exclusions=exclusions
    )
    return (
        _calibrate_model(result, training_set, settings.prior, parameters)
        if model_name == "fused"
        else result
    )


def _sort_examples(examples: Sequence[Example]) -> tuple[Indices, ExampleMetadata, Labels]:
    """Return the indices of `examples`, oldest first, their metadata without senders, and `is_inferred`."""
    words = split_key_words([example.key for example in examples])
    received_at = np.array([example.received_at for example in examples], np.int64)
    order = np.lexsort(np.vstack([words.T, received_at]))
    is_spam = np.array([example.is_spam for example in examples], np.bool_)
    priorities = np.array([example.priority for example in examples], np.int64)
    sender_hashes, address_hashes = np.zeros((2, len(examples)), np.int64)
    metadata = ExampleMetadata(
        is_spam,
        priorities == LabelPriority.EXPLICIT,
        words[:, -1],
        words[:, 0],
        sender_hashes,
        address_hashes,
    )
    is_inferred = priorities[order] == LabelPriority.INFERRED
    return order, metadata.select_rows(order), is_inferred


def _select_typical_ham(training_set: TrainingSet) -> tuple[Labels, Floats]:
    """Return the rows of ham that represent future ham, and their weights.

    Rescued mail does not, because it was selected for looking like spam.
    """
    metadata = training_set.metadata
    rows = ~metadata.is_spam & ~metadata.is_explicit & (training_set.reasons == ExclusionReason.NONE)
    return rows, compute_sender_weights(metadata.sender_hashes[rows])


def _adapt_base_model(
    training_set: TrainingSet, base_model: BaseModel, parameters: Hyperparameters
) -> FitResult:
    """Check `base_model` against the site's ham, rescued mail included."""
    metadata = training_set.metadata
    rows = (
        ~metadata.is_spam
        & (training_set.reasons == ExclusionReason.NONE)
        & training_set.value_ids.any(axis=1)
    )
    value_ids, weights = training_set.value_ids[rows], compute_sender_weights(metadata.sender_hashes[rows])
    is_known = value_ids != fact_names.UNKNOWN_ID
    counts = np.bincount(value_ids.ravel(), (weights[:, None] * is_known).ravel(), fact_names.VALUE_ID_COUNT)
    totals = (weights @ is_known)[fact_names.VALUE_COLUMNS]
    base_model = base_model.adapt_to_ham(
        counts.astype(np.float64), totals, parameters.base_prior_count, parameters.base_rate_tolerance
    )
    threshold = parameters.base_threshold
    if rows.any():
        threshold = max(
            threshold, compute_upper_quantile(base_model.compute_log_odds(value_ids), weights, parameters)
        )
    return FitResult(None, base_model, 0, threshold, int(is_known[:, fact_names.TLS].sum()), {}, {})


def _calibrate_model(
    result: FitResult, training_set: TrainingSet, prior: float | None, parameters: Hyperparameters
) -> FitResult:
    """Add the base model to the site's, choose the threshold, and scale both to log odds."""
    if not (model := result.model):
        return result
    spam_rows = training_set.metadata.is_spam & (training_set.reasons == ExclusionReason.NONE)
    spam_count, gain = int(spam_rows.sum()), parameters.log_odds_per_margin
    base_log_odds = result.base_model.compute_log_odds(training_set.value_ids)
    separation = base_log_odds[spam_rows].mean() - base_log_odds[~training_set.metadata.is_spam].mean()
    base_weight = parameters.base_weight * float(np.clip(separation / parameters.base_separation, 0, 1)) ** 2
    base_weight /= 1 + spam_count / parameters.base_half_life
    margins = training_set.margins + base_weight * base_log_odds
    ham_rows, ham_weights = _select_typical_ham(training_set)
    is_calibrated = training_set.has_margins and ham_rows.any()
    threshold = parameters.threshold_range[1]
    if is_calibrated:
        ham_margin = compute_upper_quantile(margins[ham_rows], ham_weights, parameters)
        threshold = compute_threshold(ham_margin, spam_count, parameters)
    bias = compute_bias(threshold, gain, prior)
    classes = (("spam", spam_rows, 100), ("ham", ham_rows, 1000)) if is_calibrated else ()
    return result._replace(
        model=model._replace(views=model.views * (gain, 1), bias=bias),
        base_gain=gain * base_weight,
        score_quantiles={
            name: compute_score_quantiles(gain * margins[rows] + bias, count) for name, rows, count in classes
        },
    )


def _list_unusable_evidence(base_model: BaseModel) -> list[str]:
    """Return the names of the main connection features that lost all their weight at this site."""
    names = "connection without TLS", "client has no verified name"
    return [name for name in names if base_model.weights[fact_names.VALUE_NAMES.index(name)] <= 0]


def _fit_naive_bayes(
    model_name: str,
    excerpts: Sequence[bytes | memoryview],
    is_spam: Labels,
    rows: Indices,
    settings: Settings,
    parallel_map: ParallelMap,
) -> Model:
    config, lock = FEATURE_CONFIGS[model_name], threading.Lock()
    counts = np.zeros((config.view_count << config.bits, 2), np.int32)

    def count_batch(batch_rows: Indices, batch: FeatureBatch) -> None:
        with lock:
            count_terms(batch.feature_indices, batch.view_offsets, is_spam[batch_rows], counts)

    # Stemming is Python code, which threads would only slow down.
    extractor = BatchExtractor(
        excerpts, config, settings.phrases, ALL_FEATURES, map if config.use_stems else parallel_map
    )
    [*extractor.map_batches(rows, count_batch)]
    class_sizes = np.bincount(is_spam[rows], minlength=2).astype(np.float64)
    return fit_naive_bayes(
        model_name, counts, class_sizes, settings.prior, settings.smoothing, settings.max_terms
    )
