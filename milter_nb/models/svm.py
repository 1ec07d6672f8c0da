"""Fits one view: a squared-hinge linear model over features scaled by their naive Bayes ratio.

Bounds: a feature index is masked to the length of `state`, which is a power of two, and `view_offsets` lies
inside `feature_indices`.
"""

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.inference import (
    MAX_SCALE,
    MAX_WEIGHT,
    FeatureIndices,
    Floats,
    Indices,
    Labels,
    ViewOffsets,
)
from milter_nb.native.jit import helper, inlined, kernel
from milter_nb.native.octets import get_item

_UNIT_SCALE = 24  # The squared scale for a log ratio of 1. Unseen features have it too, and dilute the rest.
_SHRINKING_MARGIN = 1.2  # An example past this margin is visited only in every third epoch, and the last.

# A row per feature: first its counts in ham and spam, later its scaled weight and its squared scale.
State = NDArray[np.float32]


@kernel
def fit_view(
    feature_indices: FeatureIndices,
    view_offsets: ViewOffsets,
    view: int,
    is_spam: Labels,
    costs: Floats,
    orders: Indices,
    muted: Indices,
    smoothing: float,
    state: State,
    duals: Floats,
    weights: NDArray[np.int32],
) -> float:
    """Fill `weights` for `view` by dual coordinate descent, and return the value of one weight unit.

    Each row of `orders` is one epoch's order of examples, and `costs` has each example's C. The features in
    `muted` get no weight. `state` is zero before and after. `duals` has a zeroed row per example, for its
    dual variable and its last margin.
    """
    sizes = _count_features(feature_indices, view_offsets, view, is_spam, state)
    _set_scales(sizes, smoothing, state)
    for feature in muted:
        state[feature, 1] = 0
    for epoch in range(len(orders)):
        for example in orders[epoch]:
            if (
                duals[example, 0] > 0
                or duals[example, 1] < _SHRINKING_MARGIN
                or (len(orders) - epoch) % 3 == 1
            ):
                span = view_offsets[example, view], view_offsets[example, view + 1]
                _update_dual(
                    feature_indices,
                    span,
                    1.0 if is_spam[example] else -1.0,
                    costs[example],
                    duals[example],
                    state,
                )
    return _pack_weights(state, weights)


@helper
def _count_features(
    feature_indices: FeatureIndices, view_offsets: ViewOffsets, view: int, is_spam: Labels, state: State
) -> tuple[float, float]:
    """Return the number of features in ham and in spam, over the mean of the two."""
    ham = spam = 1.0
    for example in range(len(view_offsets)):
        start, end, label = (
            view_offsets[example, view],
            view_offsets[example, view + 1],
            np.uint64(is_spam[example]),
        )
        for index in range(start, end):
            state[_get_row(feature_indices, index, state), label] += 1
        ham, spam = (ham, spam + end - start) if label else (ham + end - start, spam)
    return 2 * ham / (ham + spam), 2 * spam / (ham + spam)


@helper
def _set_scales(sizes: tuple[float, float], smoothing: float, state: State) -> None:
    for feature in range(len(state)):
        ham, spam = state[feature, 0], state[feature, 1]
        if not ham + spam:
            state[feature, 1] = _UNIT_SCALE
            continue
        scale = abs(np.log((spam / sizes[1] + smoothing) / (ham / sizes[0] + smoothing)))
        scale *= 0.5 if ham + spam == 1 else 1.0
        state[feature, 0], state[feature, 1] = 0, min(np.rint(scale * _UNIT_SCALE), MAX_SCALE)


@helper
def _update_dual(
    feature_indices: FeatureIndices,
    span: tuple[int, int],
    sign: float,
    cost: float,
    dual: Floats,
    state: State,
) -> None:
    weight = scale = np.float32(0)
    for index in range(span[0], span[1]):
        row = _get_row(feature_indices, index, state)
        weight += state[row, 0]
        scale += state[row, 1]
    inverse_norm, regularizer = 1 / np.sqrt(max(float(scale), 1.0)), 0.5 / cost
    dual[1] = sign * weight * inverse_norm
    change = max((1 - dual[1] - regularizer * dual[0]) / (1 + regularizer), -dual[0])
    if change:
        dual[0] += change
        step = np.float32(sign * change * inverse_norm)
        for index in range(span[0], span[1]):
            row = _get_row(feature_indices, index, state)
            state[row, 0] += step * state[row, 1]


@helper
def _pack_weights(state: State, weights: NDArray[np.int32]) -> float:
    max_weight = np.float32(1e-9)
    for feature in range(len(state)):
        max_weight = max(max_weight, abs(state[feature, 0]))
    multiplier = MAX_WEIGHT / float(max_weight)
    for feature in range(len(state)):
        weights[feature] = np.int32(np.rint(state[feature, 0] * multiplier)) << 8 | np.int32(
            state[feature, 1]
        )
        state[feature, 0] = state[feature, 1] = 0
    return 1 / multiplier


@inlined
def _get_row(feature_indices: FeatureIndices, index: int, state: State) -> np.uint64:
    return np.uint64(get_item(feature_indices, index) & (len(state) - 1))
