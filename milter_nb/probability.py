"""Converts between probabilities and log odds, without loading NumPy or Numba."""

import math


def logit(probability: float) -> float:
    """Return the natural log odds of `probability`, which must be strictly between 0 and 1."""
    return math.log(probability / (1 - probability))


def sigmoid(log_odds: float) -> float:
    """Return the probability for `log_odds`. Unlike the usual form with exp, this cannot overflow."""
    return 0.5 + 0.5 * math.tanh(log_odds / 2)
