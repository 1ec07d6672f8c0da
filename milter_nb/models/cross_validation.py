"""Scores each example with a model that has seen nothing from its sender."""

import numpy as np

from milter_nb.models.fused import FeatureMatrix, Fitter, compute_margins
from milter_nb.models.inference import FeatureIndices, Floats, Indices, Labels, ViewOffsets
from milter_nb.models.label_noise import ExampleMetadata, count_minority_class

_FOLD_COUNT, _EPOCH_COUNT = 3, 2
_MIN_CLASS_SIZE = 7  # In the training part of every fold.
_ALL_FOLDS = -1


class CrossValidator:
    """Fits one model per fold to the rows `is_used` of `sample`, which `metadata` describes."""

    def __init__(
        self, fitter: Fitter, sample: FeatureMatrix, metadata: ExampleMetadata, is_used: Labels
    ) -> None:
        self._senders, self._sender_folds = _assign_folds(metadata.select_rows(is_used))
        folds = self._get_folds(metadata)
        matrices = [sample.select_rows(is_used & (folds != fold)) for fold in range(_FOLD_COUNT)]
        self.is_fitted = all(count_minority_class(each.is_spam) >= _MIN_CLASS_SIZE for each in matrices)
        self._models = fitter.fit_models(matrices, _EPOCH_COUNT) if self.is_fitted else []

    def predict_out_of_fold(
        self, feature_indices: FeatureIndices, view_offsets: ViewOffsets, metadata: ExampleMetadata
    ) -> Floats:
        """Return the margin of each row of `view_offsets`, or zeros if there were too few examples."""
        margins, folds = np.zeros(len(view_offsets)), self._get_folds(metadata)
        for fold, model in enumerate(self._models):
            margins[folds == fold] = compute_margins(model, feature_indices, view_offsets[folds == fold])
        return margins

    def _get_folds(self, metadata: ExampleMetadata) -> Indices:
        senders = metadata.sender_hashes
        index = np.minimum(self._senders.searchsorted(senders), len(self._senders) - 1)
        folds = np.where(self._senders[index] == senders, self._sender_folds[index], senders % _FOLD_COUNT)
        return np.where(folds == _ALL_FOLDS, metadata.content_hashes % _FOLD_COUNT, folds)


def _assign_folds(metadata: ExampleMetadata) -> tuple[Indices, Indices]:
    """Return the sorted senders and a fold for each, such that both classes are spread evenly."""
    senders, sender_index, counts = np.unique(metadata.sender_hashes, return_inverse=True, return_counts=True)
    spam_counts = np.bincount(sender_index, metadata.is_spam)
    fold_sizes, folds = [[0] * _FOLD_COUNT, [0] * _FOLD_COUNT], np.zeros(len(senders), np.int64)
    for index in np.argsort(-counts, kind="stable").tolist():
        sizes = fold_sizes[int(2 * spam_counts[index] > counts[index])]
        folds[index] = fold = sizes.index(min(sizes))
        sizes[fold] += int(counts[index])
    # Holding out a sender who is most of a class would leave too little of that class.
    for class_counts in spam_counts, counts - spam_counts:
        folds[2 * class_counts > class_counts.sum()] = _ALL_FOLDS
    return senders, folds
