"""The two naive Bayes models, from counts with a row per feature and the columns ham and spam."""

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.inference import MAX_WEIGHT, FeatureIndices, Floats, Labels, Model, ViewOffsets
from milter_nb.models.views import WORD_VIEWS
from milter_nb.native.jit import kernel
from milter_nb.probability import logit

Counts = NDArray[np.int32]


def compute_bernoulli_weights(counts: Counts, class_sizes: Floats, smoothing: float) -> tuple[Floats, Floats]:
    """Return each term's weight when present and when absent. `class_sizes` counts ham and spam."""

    def compute_log_ratios(document_counts: NDArray[np.number]) -> Floats:
        rates = (document_counts + smoothing) / (class_sizes + smoothing)
        return np.asarray(np.log(rates[:, 1] / rates[:, 0]))

    return compute_log_ratios(counts), compute_log_ratios(class_sizes - counts)


def compute_multinomial_weights(counts: Counts, smoothing: float) -> Floats:
    rates = (counts + smoothing) / (counts.sum(axis=0) + smoothing * len(counts))
    return np.asarray(np.log(rates[:, 1] / rates[:, 0]))


def fit_naive_bayes(
    name: str, counts: Counts, class_sizes: Floats, prior: float | None, smoothing: float, max_terms: int
) -> Model:
    terms = np.flatnonzero(counts[:, 0] | counts[:, 1])
    if max_terms:
        terms = terms[
            np.argsort(-_compute_mutual_information(counts[terms], class_sizes), kind="stable")[:max_terms]
        ]
    bias = np.log(class_sizes[1] / class_sizes[0]) if prior is None else logit(prior)
    if name == "bernoulli":
        # Start from a message with no term at all; each term that it has then swaps one weight for the other.
        present, absent = compute_bernoulli_weights(counts[terms], class_sizes, smoothing)
        weights = present - absent
        bias += absent.sum()
    else:
        weights = compute_multinomial_weights(counts[terms], smoothing)
    packed_weights = np.zeros(len(counts), np.int32)
    step = float(np.abs(weights).max(initial=0)) / MAX_WEIGHT or 1.0
    packed_weights[terms] = np.rint(weights / step).astype(np.int32) << 8
    return Model(packed_weights, np.array([(1.0, step)] * WORD_VIEWS), float(bias), np.zeros(0))


@kernel
def count_terms(
    feature_indices: FeatureIndices, view_offsets: ViewOffsets, is_spam: Labels, counts: Counts
) -> None:
    """Bounds: `counts` has a row for every feature index."""
    for example in range(len(view_offsets)):
        for index in range(view_offsets[example, 0], view_offsets[example, WORD_VIEWS]):
            counts[feature_indices[index], np.uint64(is_spam[example])] += 1


def _compute_mutual_information(counts: Counts, class_sizes: Floats) -> Floats:
    """Return the mutual information between each term's presence and the label."""
    present = np.minimum(counts, class_sizes)
    joint = (np.stack([present, class_sizes - present]) + 1e-9) / class_sizes.sum()
    expected = joint.sum(axis=2, keepdims=True) * class_sizes / class_sizes.sum()
    return np.asarray((joint * np.log(joint / expected)).sum(axis=(0, 2)))
