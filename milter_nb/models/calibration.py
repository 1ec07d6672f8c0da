"""Chooses the threshold from the site's held-out ham, and converts margins to log odds."""

import math

import numpy as np

from milter_nb.models.hyperparameters import Hyperparameters
from milter_nb.models.inference import Floats, Indices
from milter_nb.probability import logit

_THRESHOLD_LOG_ODDS = logit(0.99)  # The default spam_threshold.


def compute_sender_weights(sender_hashes: Indices) -> Floats:
    """Return a weight per message, such that a sender's n messages weigh √n together."""
    _, sender_index, counts = np.unique(sender_hashes, return_inverse=True, return_counts=True)
    return np.asarray(1 / np.sqrt(counts[sender_index]))


def compute_upper_quantile(values: Floats, weights: Floats, parameters: Hyperparameters) -> float:
    order = np.argsort(values, kind="stable")
    positions = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return float(np.interp(parameters.ham_quantile, positions, values[order]))


def compute_threshold(ham_margin: float, spam_count: int, parameters: Hyperparameters) -> float:
    """Return the margin from which mail is spam. `ham_margin` is the upper quantile of the held-out ham."""
    offset = parameters.threshold_offset + parameters.threshold_growth * math.log(spam_count)
    return float(np.clip(parameters.ham_factor * ham_margin + offset, *parameters.threshold_range))


def compute_bias(threshold: float, gain: float, prior: float | None) -> float:
    """Return the bias with which `gain` times a margin of `threshold` gives a probability of 0.99."""
    return _THRESHOLD_LOG_ODDS - gain * threshold + (0 if prior is None else logit(prior))


def compute_score_quantiles(scores: Floats, quantile_count: int) -> list[float]:
    """Summarize held-out `scores` for `status`."""
    quantiles: list[float] = (
        np.quantile(scores, (np.arange(quantile_count) + 0.5) / quantile_count).round(2).tolist()
    )
    return quantiles
