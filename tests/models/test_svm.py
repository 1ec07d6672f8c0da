"""The fused fit against a dense solver that shares none of its code."""

from dataclasses import replace

import numpy as np
import pytest

from milter_nb.models.fused import Background, FeatureMatrix, Fitter, compute_margins
from milter_nb.models.hyperparameters import HYPERPARAMETERS
from milter_nb.models.views import BITS, VIEWS

FEATURE_COUNT, SMOOTHING = 300, 0.5


def generate_examples(view, count=120):
    """Overlapping classes, with features in one view only."""
    random = np.random.RandomState(3)
    is_spam = random.rand(count) < 0.3
    is_present = random.rand(count, FEATURE_COUNT) < 0.05 + 0.06 * (
        is_spam[:, None] == (np.arange(FEATURE_COUNT) % 2)
    )
    is_present[:, 250:] &= random.rand(count, 50) < 0.1  # Some are seen once, and some never.
    ends = np.cumsum(is_present.sum(axis=1))
    starts = ends - is_present.sum(axis=1)
    view_offsets = np.where(np.arange(VIEWS + 3) <= view, starts[:, None], ends[:, None])
    return is_present, FeatureMatrix(
        (np.nonzero(is_present)[1] | view << BITS).astype(np.int32), view_offsets, is_spam
    )


def fit_model(matrix, epoch_count):
    """Fit without background. Empty views add nothing, so the margin is that of the one SVM."""
    parameters = replace(HYPERPARAMETERS, empty_view_margin=0.0)
    background = Background(np.zeros((0, VIEWS + 3), np.int64), np.zeros(0, np.bool_))
    fitter = Fitter(map, SMOOTHING, parameters, background, np.zeros(0, np.int64))
    return fitter.fit_models([matrix], epoch_count)[0]


def solve_by_newton(is_present, is_spam):
    """Minimise ½|w|² + Σ cost × max(0, 1 − y w·x)² by Newton's method, as docs/models.md states it."""
    counts = np.stack([is_present[~is_spam].sum(axis=0), is_present[is_spam].sum(axis=0)])
    sizes = counts.sum(axis=1) + 1
    ham, spam = counts / (sizes / sizes.mean())[:, None] + HYPERPARAMETERS.smoothing_factor * SMOOTHING
    totals = counts.sum(axis=0)
    squared_scales = np.rint(
        24 * np.where(totals, np.abs(np.log(spam / ham)) * np.where(totals == 1, 0.5, 1), 1)
    )
    x = is_present * np.sqrt(squared_scales)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    y = np.where(is_spam, 1.0, -1.0)
    costs = HYPERPARAMETERS.cost * len(y) / 2 / np.where(is_spam, is_spam.sum(), (~is_spam).sum())
    costs *= np.exp(HYPERPARAMETERS.recency * np.linspace(-0.75, 0.25, len(y)))
    w = np.zeros(FEATURE_COUNT)
    for _ in range(30):
        active_costs = 2 * costs * (y * (x @ w) < 1)
        w = np.linalg.solve(np.eye(FEATURE_COUNT) + (x.T * active_costs) @ x, x.T @ (active_costs * y))
    assert np.abs(w - 2 * x.T @ (costs * y * np.maximum(1 - y * (x @ w), 0))).max() < 1e-8
    return w * np.sqrt(squared_scales), x @ w


@pytest.mark.parametrize("view", [0, 1])
def test_the_fit_converges_on_the_optimum(view):
    is_present, matrix = generate_examples(view)
    weights, margins = solve_by_newton(is_present, matrix.is_spam)
    model = fit_model(matrix, 300)
    assert (model.weights[view << BITS :][:FEATURE_COUNT] >> 8) * model.views[view, 1] == pytest.approx(
        weights, abs=2e-3
    )
    assert compute_margins(model, *matrix[:2]) == pytest.approx(margins, abs=1e-3)


def test_six_epochs_approximate_the_optimum():
    is_present, matrix = generate_examples(1)
    margins = compute_margins(fit_model(matrix, 6), *matrix[:2])
    assert np.abs(margins - solve_by_newton(is_present, matrix.is_spam)[1]).mean() < 0.05
