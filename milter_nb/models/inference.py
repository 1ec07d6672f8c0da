"""The layout of the weight array, and the log-sum that scores a message under every model.

An entry is one int32: a signed weight in the high 24 bits, and in the low 8 the feature's squared scale,
by which the fused model normalizes each view.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.views import FACT_PAIRS, HEADER_WORDS, SUBJECT_WORDS, TEXT_GRAMS, TEXT_WORDS
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.libc import prefetch
from milter_nb.native.octets import get_item

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Labels = NDArray[np.bool_]
FeatureIndices = NDArray[np.int32]
# A row per message: where each view starts among the feature indices. The last three columns enclose
# the possibly hidden words and the features of attached documents.
ViewOffsets = NDArray[np.int64]

MAX_SCALE = 255
MAX_WEIGHT = (1 << 23) - 2

# Columns of `Model.views`. GAIN converts a view's margin to log odds. STEP is one unit of its weights.
GAIN, STEP = range(2)
# Entries of `Model.guards`, as `Hyperparameters` describes them. A range takes two.
_MAX_STRUCTURAL_MARGIN, _MAX_SPAN_MARGIN, _DILUTION_RANGE, _FAMILIAR_HEADER_RANGE = 0, 1, 2, 4
_SUBJECT_RANGE, _EMPTY_VIEW_MARGIN = 6, 8
# Columns of the scratch array. It has a row per view, and a last row for the maximum-scoring span of text.
# A view contributes OWN_WEIGHT times its own margin, plus SPAN_WEIGHT times the span's.
_MARGIN, _NORM, _OWN_WEIGHT, _SPAN_WEIGHT, _START, _END = range(6)
_SPAN_STRIDE = 8  # Spans start and end at multiples of this many words.
_MIN_DOCUMENT_MARGIN = 0.5  # Invoices at a site that has learned none have small positive margins.


class Model(NamedTuple):
    """`guards` is empty for the naive Bayes models, whose views are not normalized either."""

    weights: NDArray[np.int32]
    views: Floats
    bias: float
    guards: Floats


def create_scratch(model: Model) -> Floats:
    return np.zeros((len(model.views) + 1, 6))


@kernel
def compute_log_odds(
    weights: NDArray[np.int32],
    views: Floats,
    bias: float,
    guards: Floats,
    feature_indices: FeatureIndices,
    view_offsets: ViewOffsets,
    row: int,
    scratch: Floats,
) -> float:
    """Return the natural log of the odds of spam for `row` of `view_offsets`.

    Bounds: the scorer refuses `weights` of another length than the feature configuration produces.
    """
    for index in range(view_offsets[row, 0], view_offsets[row, -1]):
        prefetch(weights, get_item(feature_indices, index))
    span, is_fused = scratch[len(views)], len(guards) > 0
    for view in range(len(views)):
        start, end, step = view_offsets[row, view], view_offsets[row, view + 1], views[view, STEP]
        if view == TEXT_WORDS:
            ranges = (start, end), (view_offsets[row, -3], view_offsets[row, -2])
            weight, scale = _sum_words(weights, feature_indices, ranges, step, is_fused, scratch[view], span)
            start, end = view_offsets[row, -2], view_offsets[row, -1]
            document_weight, document_scale = _sum_entries(weights, feature_indices, start, end)
            weight, scale = weight + document_weight, scale + document_scale
            # Documents count only if they indicate spam and raise the margin. Otherwise the neutral words of
            # an invoice would enlarge the norm, and so move the negative margin of ham towards zero.
            margin = step * weight / _compute_norm(scale, is_fused)
            if document_weight > 0 and margin > max(scratch[view, _MARGIN], _MIN_DOCUMENT_MARGIN):
                _set_margin(scratch[view], step * weight, scale, is_fused)
                scratch[view, _END] = end
        else:
            weight, scale = _sum_entries(weights, feature_indices, start, end)
            _set_margin(scratch[view], step * weight, scale, is_fused)
        scratch[view, _OWN_WEIGHT], scratch[view, _SPAN_WEIGHT] = 1.0, 0.0
    if is_fused:
        _apply_guards(views, guards, scratch)
    score = bias
    for view in range(len(views)):
        own_margin = scratch[view, _OWN_WEIGHT] * scratch[view, _MARGIN]
        score += views[view, GAIN] * (own_margin + scratch[view, _SPAN_WEIGHT] * span[_MARGIN])
        if is_fused and view_offsets[row, view] == view_offsets[row, view + 1]:
            score += views[view, GAIN] * guards[_EMPTY_VIEW_MARGIN]
    return score


@kernel
def compute_batch_log_odds(
    weights: NDArray[np.int32],
    views: Floats,
    bias: float,
    guards: Floats,
    feature_indices: FeatureIndices,
    view_offsets: ViewOffsets,
    scratch: Floats,
    scores: Floats,
) -> None:
    for row in range(len(view_offsets)):
        scores[row] = compute_log_odds(
            weights, views, bias, guards, feature_indices, view_offsets, row, scratch
        )


@helper
def _apply_guards(views: Floats, guards: Floats, scratch: Floats) -> None:
    # Structural features are few and easily shared by chance, so they must not decide alone.
    max_margin = guards[_MAX_STRUCTURAL_MARGIN]
    scratch[FACT_PAIRS, _OWN_WEIGHT] = max_margin / max(scratch[FACT_PAIRS, _MARGIN], max_margin)
    other_margin, gain = 0.0, 1e-9
    for view in (HEADER_WORDS, SUBJECT_WORDS, FACT_PAIRS):
        other_margin += views[view, GAIN] * scratch[view, _OWN_WEIGHT] * scratch[view, _MARGIN]
        gain += views[view, GAIN]
    # Innocent words dilute the text views. If the other views indicate spam, raise them towards the span.
    suspicion = _interpolate_range(other_margin / gain, guards, _DILUTION_RANGE)
    suspicion *= _interpolate_range(scratch[SUBJECT_WORDS, _MARGIN], guards, _SUBJECT_RANGE)
    span_margin = scratch[len(views), _MARGIN]
    target = min(span_margin, guards[_MAX_SPAN_MARGIN])
    for view in (TEXT_WORDS, TEXT_GRAMS):
        margin = scratch[view, _MARGIN]
        if margin < target:
            scratch[view, _SPAN_WEIGHT] = suspicion * (target - margin) / (span_margin - margin)
            scratch[view, _OWN_WEIGHT] = 1 - scratch[view, _SPAN_WEIGHT]
    # With headers typical of ham, discount a language or topic that was seen only in spam.
    familiarity = _interpolate_range(scratch[HEADER_WORDS, _MARGIN], guards, _FAMILIAR_HEADER_RANGE)
    for view in range(len(views)):
        scratch[view, _OWN_WEIGHT] *= 1 - familiarity * (scratch[view, _MARGIN] > 0)


@inlined
def _interpolate_range(value: float, guards: Floats, index: int) -> float:
    """Map `value` linearly from the range at guards[index] to 0..1, and clamp it."""
    return float(min(max((value - guards[index]) / (guards[index + 1] - guards[index]), 0.0), 1.0))


@helper
def _sum_words(
    weights: NDArray[np.int32],
    feature_indices: FeatureIndices,
    ranges: tuple[tuple[int, int], tuple[int, int]],
    step: float,
    is_normalized: bool,
    result: Floats,
    span: Floats,
) -> tuple[int, int]:
    """Sum the visible words in ranges[0] into `result`, and find the maximum-scoring `span`.

    The possibly hidden words in ranges[1] count only if they raise the margin. Return the total weight and
    scale of both ranges.
    """
    total = total_scale = best = 0
    span[_MARGIN], span[_NORM], span[_START], span[_END] = 0.0, 1.0, 0, 0
    for is_hidden, (start, end) in enumerate(ranges):
        run = run_scale = 0
        run_start = start
        for first in range(start, end, _SPAN_STRIDE):
            stop = min(first + _SPAN_STRIDE, end)
            weight, scale = _sum_entries(weights, feature_indices, first, stop)
            if run <= 0:
                run, run_scale, run_start = 0, 0, first
            run, run_scale = run + weight, run_scale + scale
            total, total_scale = total + weight, total_scale + scale
            if run > best:
                best, span[_START], span[_END] = run, run_start, stop
                _set_margin(span, step * run, run_scale, is_normalized)
        if not is_hidden or step * total / _compute_norm(total_scale, is_normalized) > result[_MARGIN]:
            _set_margin(result, step * total, total_scale, is_normalized)
            result[_END] = end
    return total, total_scale


@inlined
def _sum_entries(
    weights: NDArray[np.int32], feature_indices: FeatureIndices, start: int, end: int
) -> tuple[int, int]:
    weight = scale = 0
    for index in range(start, end):
        entry = get_item(weights, get_item(feature_indices, index))
        weight += entry >> 8
        scale += entry & MAX_SCALE
    return weight, scale


@inlined
def _compute_norm(scale: int, is_normalized: bool) -> float:
    return float(np.sqrt(max(scale, 1))) if is_normalized else 1.0


@inlined
def _set_margin(result: Floats, weight: float, scale: int, is_normalized: bool) -> None:
    result[_NORM] = _compute_norm(scale, is_normalized)
    result[_MARGIN] = weight / result[_NORM]


def compute_contributions(
    model: Model, feature_indices: FeatureIndices, view_offsets: ViewOffsets, scratch: Floats
) -> Floats:
    """Return what each feature of row 0 added to the score that `compute_log_odds` left in `scratch`."""
    factors = np.zeros(view_offsets[0, -1])
    *_, span_start, span_end = span = scratch[-1]
    span_gain = model.views[:, GAIN] @ scratch[:-1, _SPAN_WEIGHT]
    for view, (gain, step) in enumerate(model.views):
        factor = gain * step * scratch[view, _OWN_WEIGHT] / scratch[view, _NORM]
        factors[view_offsets[0, view] : view_offsets[0, view + 1]] += factor
        if view == TEXT_WORDS:
            factors[view_offsets[0, -3] : int(scratch[view, _END])] += factor
            factors[int(span_start) : int(span_end)] += span_gain * step / span[_NORM]
    return np.asarray(factors * (model.weights[feature_indices[: len(factors)]] >> 8))
