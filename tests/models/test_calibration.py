from itertools import pairwise

import numpy as np
import pytest

from milter_nb.models.calibration import (
    compute_bias,
    compute_sender_weights,
    compute_threshold,
    compute_upper_quantile,
)
from milter_nb.models.hyperparameters import HYPERPARAMETERS


def generate_ham_margins(mean):
    return np.random.RandomState(1).normal(mean, 0.3, 2000)


def choose_threshold(margins, spam_count=400):
    quantile = compute_upper_quantile(margins, np.ones(len(margins)), HYPERPARAMETERS)
    return compute_threshold(quantile, spam_count, HYPERPARAMETERS)


def test_harder_ham_raises_the_threshold_and_at_most_2_in_1000_exceed_it():
    easy, hard = generate_ham_margins(-0.8), generate_ham_margins(-0.5)
    assert choose_threshold(easy) + 0.1 < choose_threshold(hard) < HYPERPARAMETERS.threshold_range[1]
    for margins in (easy, hard):
        assert np.mean(margins > choose_threshold(margins)) <= 0.002


@pytest.mark.parametrize("spam_count", [1, 20, 400, 50_000])
def test_the_threshold_is_monotonic_and_below_the_margin_of_typical_spam(spam_count):
    thresholds = [compute_threshold(margin, spam_count, HYPERPARAMETERS) for margin in np.linspace(-3, 3, 61)]
    assert all(-1 < low <= high < 1 for low, high in pairwise(thresholds))


def test_a_sender_weighs_the_square_root_of_its_message_count():
    assert compute_sender_weights(np.array([7, 7, 3, 7, 7])).tolist() == [0.5, 0.5, 1, 0.5, 0.5]


def test_the_upper_quantile_with_equal_weights_is_the_hazen_quantile():
    margins = generate_ham_margins(0)
    expected = np.quantile(margins, HYPERPARAMETERS.ham_quantile, method="hazen")
    assert compute_upper_quantile(margins, np.ones(2000), HYPERPARAMETERS) == pytest.approx(expected)


@pytest.mark.parametrize(("prior", "expected_odds"), [(None, 99), (0.2, 99 / 4)])
def test_a_margin_at_the_threshold_has_the_default_spam_probability(prior, expected_odds):
    assert np.exp(10 * 0.3 + compute_bias(0.3, 10, prior)) == pytest.approx(expected_odds)
