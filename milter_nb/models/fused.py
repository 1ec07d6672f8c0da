"""The site's part of the fused model: an SVM for each view, and the mean of their margins."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.hyperparameters import Hyperparameters
from milter_nb.models.inference import (
    STEP,
    FeatureIndices,
    Floats,
    Indices,
    Labels,
    Model,
    ViewOffsets,
    compute_batch_log_odds,
    create_scratch,
)
from milter_nb.models.svm import fit_view
from milter_nb.models.views import BITS, VIEWS

_VIEWS_BY_SIZE = (3, 4, 0, 2, 1)  # Largest first, so that the threads finish together.

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class FeatureMatrix(NamedTuple):
    """Examples whose features are in memory, oldest first."""

    feature_indices: FeatureIndices
    view_offsets: ViewOffsets
    is_spam: Labels

    def select_rows(self, rows: Indices | Labels) -> FeatureMatrix:
        return FeatureMatrix(self.feature_indices, self.view_offsets[rows], self.is_spam[rows])


class Background(NamedTuple):
    """Built-in ham, with its features in the site's array. `is_bulk` marks newsletters and notices."""

    view_offsets: ViewOffsets
    is_bulk: Labels


class Fitter:
    """Fits models whose score is the mean margin, with `parallel_map` over their views.

    Every fit also gets the ham in `background`. The features in `muted_features` get no weight.
    """

    def __init__(
        self,
        parallel_map: ParallelMap,
        smoothing: float,
        hyperparameters: Hyperparameters,
        background: Background,
        muted_features: Indices,
    ) -> None:
        self._parallel_map, self._hyperparameters = parallel_map, hyperparameters
        self._smoothing = smoothing * hyperparameters.smoothing_factor
        self._background, self._muted_features = background, muted_features
        self._thread_state = threading.local()

    def fit_models(self, matrices: Sequence[FeatureMatrix], epoch_count: int) -> list[Model]:
        """Return one model for each of `matrices`."""
        models = [self._create_model(matrix) for matrix in matrices]
        problems = [self._build_problem(matrix, epoch_count) for matrix in matrices]

        def fit_one_view(task: tuple[int, int]) -> None:
            view, index = task
            (feature_indices, view_offsets, is_spam), costs, orders = problems[index]
            models[index].views[view, STEP] = fit_view(
                feature_indices,
                view_offsets,
                view,
                is_spam,
                costs,
                orders,
                self._muted_features[self._muted_features >> BITS == view] - (view << BITS),
                self._smoothing,
                self._get_state(),
                np.zeros((len(is_spam), 2)),
                models[index].weights[view << BITS : view + 1 << BITS],
            )

        tasks = [(view, index) for view in _VIEWS_BY_SIZE for index in range(len(matrices))]
        [*self._parallel_map(fit_one_view, tasks)]
        return models

    def _get_state(self) -> NDArray[np.float32]:
        if not hasattr(self._thread_state, "array"):
            self._thread_state.array = np.zeros((1 << BITS, 2), np.float32)
        return np.asarray(self._thread_state.array)

    def _create_model(self, matrix: FeatureMatrix) -> Model:
        # An archive without headers leaves two views empty. They must not dilute the others.
        coverage = (np.diff(matrix.view_offsets[:, : VIEWS + 1]) > 0).mean(axis=0)
        gains = self._hyperparameters.view_weights * (np.minimum(2 * coverage, 1) + 1e-9)
        views = np.column_stack([gains / gains.sum(), np.ones(VIEWS)])
        return Model(np.empty(VIEWS << BITS, np.int32), views, 0.0, build_guards(self._hyperparameters))

    def _build_problem(
        self, matrix: FeatureMatrix, epoch_count: int
    ) -> tuple[FeatureMatrix, Floats, Indices]:
        """Return `matrix` with the background appended, each example's cost and each epoch's order."""
        labels, parameters = matrix.is_spam.astype(np.int64), self._hyperparameters
        class_weights = len(labels) / 2 / np.bincount(labels)[labels]
        costs = (
            parameters.cost
            * class_weights
            * np.exp(parameters.recency * np.linspace(-0.75, 0.25, len(labels)))
        )
        spam_factor = min(labels.sum() / parameters.full_background_spam_count, 1) ** 2
        bulk_cost, personal_cost = (
            np.interp(spam_factor, (0, 1), cost_range)
            for cost_range in (parameters.bulk_background_costs, parameters.personal_background_costs)
        )
        padding = 0, len(self._background.is_bulk)
        view_offsets = np.concatenate([matrix.view_offsets, self._background.view_offsets])
        random = np.random.RandomState(0)  # Its sequence is fixed across NumPy versions.
        return (
            FeatureMatrix(matrix.feature_indices, view_offsets, np.pad(matrix.is_spam, padding)),
            np.concatenate([costs, np.where(self._background.is_bulk, bulk_cost, personal_cost)]),
            np.array([random.permutation(len(view_offsets)) for _ in range(epoch_count)]),
        )


def build_guards(parameters: Hyperparameters) -> Floats:
    """Return `Model.guards` for the fused model."""
    limits = parameters.max_structural_margin, parameters.max_span_margin
    return np.array(
        [
            *limits,
            *parameters.dilution_range,
            *parameters.familiar_header_range,
            *parameters.subject_range,
            parameters.empty_view_margin,
        ]
    )


def compute_margins(model: Model, feature_indices: FeatureIndices, view_offsets: ViewOffsets) -> Floats:
    margins = np.empty(len(view_offsets))
    compute_batch_log_odds(*model, feature_indices, view_offsets, create_scratch(model), margins)
    return margins
