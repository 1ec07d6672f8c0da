"""Accuracy metrics over arrays with one entry per message. Scores are log odds; rates are fractions."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.probability import logit, sigmoid

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]

_Z = 1.959964  # For 95% confidence.
_BIN_COUNT = 10
_MAX_DIGITS = 15  # The decimal precision of a float close to 1.
_MIN_THRESHOLD = -9.0


class Rate(NamedTuple):
    """`messages` out of `of`, as a `rate` with the 95% confidence interval `low` to `high`."""

    messages: int
    of: int
    rate: float
    low: float
    high: float


class ErrorRates(NamedTuple):
    """The false positive rate (`ham_flagged`) and the false negative rate (`spam_missed`)."""

    ham_flagged: Rate
    spam_missed: Rate


class CalibrationBin(NamedTuple):
    """One calibration bin: its message count, mean predicted `probability` and observed `spam_rate`."""

    messages: int
    probability: float
    spam_rate: float


class Threshold(NamedTuple):
    """A `spam_threshold` setting, its log-odds `score`, and the error rates at that threshold."""

    spam_threshold: float | None  # None if it is too close to 1 to represent as a probability.
    score: float
    mistakes: ErrorRates


def compute_rate(outcomes: Flags) -> Rate:
    """Return the rate of true `outcomes`, with the Wilson interval, which is valid near zero."""
    count, total = int(outcomes.sum()), len(outcomes)
    if not total:
        return Rate(0, 0, 0.0, 0.0, 1.0)
    center, scale = count + _Z**2 / 2, total + _Z**2
    margin = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low = (center - margin) / scale if count else 0.0
    return Rate(count, total, count / total, low, min((center + margin) / scale, 1.0))


def compute_error_rates(is_spam: Flags, flagged: Flags) -> ErrorRates:
    return ErrorRates(compute_rate(flagged[~is_spam]), compute_rate(~flagged[is_spam]))


def compute_roc_loss(is_spam: Flags, scores: Floats) -> float:
    """1-ROCA: the chance that a random ham scores above a random spam. A tie counts half."""
    spam, ham = np.sort(scores[is_spam]), scores[~is_spam]
    below = spam.searchsorted(ham, "left") + spam.searchsorted(ham, "right")
    return float(below.sum() / (2 * len(spam) * len(ham)))


def compute_roc_curve(is_spam: Flags, scores: Floats) -> tuple[Floats, Floats]:
    """Return the false positive and false negative rates at each distinct score, in descending order."""
    spam, ham = np.sort(scores[is_spam]), np.sort(scores[~is_spam])
    thresholds = np.unique(np.append(scores, np.inf))[::-1]
    return 1 - ham.searchsorted(thresholds) / len(ham), spam.searchsorted(thresholds) / len(spam)


def compute_calibration_bins(is_spam: Flags, probabilities: Floats) -> list[CalibrationBin]:
    bin_indices = np.minimum((probabilities * _BIN_COUNT).astype(int), _BIN_COUNT - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return [
        CalibrationBin(int(mask.sum()), float(probabilities[mask].mean()), float(is_spam[mask].mean()))
        for mask in masks
    ]


def compute_calibration_error(bins: list[CalibrationBin]) -> float:
    """Return the expected calibration error (ECE) over `bins`."""
    gaps = [abs(item.probability - item.spam_rate) for item in bins]
    return float(np.average(gaps, weights=[item.messages for item in bins]))


def find_threshold(is_spam: Flags, scores: Floats, target_rate: float) -> Threshold:
    """Return the threshold with the fewest digits that misses the least spam at a false positive rate of at
    most `target_rate`.
    """
    ham = np.sort(scores[~is_spam])[::-1]
    max_passed_score = float(ham[min(int(target_rate * len(ham) + 1e-9), len(ham) - 1)])
    min_flagged_score = float(scores[is_spam & (scores > max_passed_score)].min(initial=np.inf))
    ceiling = sigmoid(max(min_flagged_score, max_passed_score + 0.01, _MIN_THRESHOLD))
    for digits in range(1, _MAX_DIGITS + 1):
        setting = (math.ceil(ceiling * 10**digits) - 1) / 10**digits
        if setting and (score := logit(setting)) > max_passed_score:
            return Threshold(setting, score, compute_error_rates(is_spam, scores >= score))
    return Threshold(None, max_passed_score, compute_error_rates(is_spam, scores > max_passed_score))
