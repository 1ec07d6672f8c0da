"""Finds the header features of a backup MX or forwarder that has relayed almost only spam.

They describe the route and not the sender, so they would count against the first ham that takes it.
"""

import math

import numpy as np

from milter_nb.models.fused import FeatureMatrix
from milter_nb.models.inference import Indices
from milter_nb.models.views import BITS, HEADER_WORDS

MIN_FORWARDED_DOMAINS = 3
_MAX_RELAYS = 8
# A feature is muted if it is in this share of the relay's spam, which is this share of all spam that has it.
_MIN_COVERAGE, _MIN_PRECISION = 0.95, 0.6


def find_relay_features(
    matrix: FeatureMatrix, sender_hashes: Indices, relay_hashes: Indices, min_ratio: float
) -> Indices:
    """Return the features to mute. `relay_hashes` has a row per example: its relaying clients, or zeros."""
    is_spam = matrix.is_spam
    hashes, counts = np.unique(relay_hashes[is_spam], return_counts=True)
    frequent_hashes = hashes[np.argsort(-counts)][: (counts >= MIN_FORWARDED_DOMAINS).sum()]
    is_muted, spam_counts = np.zeros(1 << BITS, np.bool_), None
    for relay in frequent_hashes[frequent_hashes != 0][:_MAX_RELAYS]:
        is_relayed = (relay_hashes == relay).any(axis=1)
        rows = is_relayed & is_spam
        is_mostly_spam = is_relayed[is_spam].mean() >= min_ratio * max(is_relayed[~is_spam].mean(), 1e-6)
        if is_mostly_spam and len(set(sender_hashes[rows].tolist())) >= MIN_FORWARDED_DOMAINS:
            if spam_counts is None:
                spam_counts = _count_header_features(matrix.select_rows(is_spam))
            relayed_counts = _count_header_features(matrix.select_rows(rows))
            common = np.flatnonzero(relayed_counts >= math.ceil(_MIN_COVERAGE * rows.sum()))
            is_muted[common[relayed_counts[common] >= _MIN_PRECISION * spam_counts[common]]] = True
    muted = np.flatnonzero(is_muted)
    if spam_counts is None or not len(muted):
        return muted
    # A feature that is as common in ham does not count against ham.
    ham_rates = _count_header_features(matrix.select_rows(~is_spam))[muted] / (~is_spam).sum()
    return np.asarray(muted[spam_counts[muted] / is_spam.sum() > ham_rates])


def _count_header_features(matrix: FeatureMatrix) -> Indices:
    """Count the examples that have each feature. No example has a feature twice."""
    spans = matrix.view_offsets[:, HEADER_WORDS : HEADER_WORDS + 2].tolist()
    features = np.concatenate(
        [matrix.feature_indices[:0], *(matrix.feature_indices[start:end] for start, end in spans)]
    )
    return np.bincount(features, minlength=1 << BITS)
