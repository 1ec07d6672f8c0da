import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milter_nb.config import load_settings
from milter_nb.evaluation import metrics

SCORES = st.lists(st.integers(-60, 50).map(lambda half: half / 2), min_size=1, max_size=30)


def build_arrays(spam, ham):
    return np.arange(len(spam) + len(ham)) < len(spam), np.array(spam + ham, float)


@pytest.mark.parametrize(
    ("count", "total", "low", "high"),
    [
        (0, 10, 0, 0.2775),
        (1, 10, 0.0179, 0.4042),
        (50, 100, 0.4038, 0.5962),
        (10, 10, 0.7225, 1),
        (0, 0, 0, 1),
    ],
)
def test_wilson_interval(count, total, low, high):
    rate = metrics.compute_rate(np.arange(total) < count)
    assert (rate.messages, rate.of, rate.low, rate.high) == pytest.approx((count, total, low, high), abs=1e-4)


@given(SCORES, SCORES)
def test_roc_loss_is_the_share_of_misordered_pairs_and_the_area_under_the_curve(spam, ham):
    misordered = np.mean([(h > s) + (h == s) / 2 for s in spam for h in ham])
    flagged, missed = metrics.compute_roc_curve(*build_arrays(spam, ham))
    assert metrics.compute_roc_loss(*build_arrays(spam, ham)) == pytest.approx(misordered)
    assert np.trapezoid(missed, flagged) == pytest.approx(misordered)


def test_calibration_error_weights_each_bin_by_message_count():
    bins = metrics.compute_calibration_bins(
        np.array([True, True, False, False]), np.array([1.0, 0.9, 0.95, 0.05])
    )
    assert metrics.compute_calibration_error(bins) == pytest.approx((3 * (0.95 - 2 / 3) + 0.05) / 4)


@given(SCORES, SCORES, st.sampled_from([0, 0.001, 0.1, 0.5, 0.999]))
def test_threshold_is_a_valid_setting_that_meets_the_rate_and_misses_the_least(spam, ham, target_rate):
    result = metrics.find_threshold(*build_arrays(spam, ham), target_rate)
    threshold = metrics.logit(load_settings("/dev/null", spam_threshold=result.spam_threshold).spam_threshold)
    assert (
        sum(score >= threshold for score in ham)
        == result.mistakes.ham_flagged.messages
        <= target_rate * len(ham)
    )
    allowed = [
        candidate
        for candidate in [*spam, np.inf]
        if sum(h >= candidate for h in ham) <= target_rate * len(ham)
    ]
    assert result.mistakes.spam_missed.messages == sum(score < threshold for score in spam)
    assert result.mistakes.spam_missed.messages <= sum(score < max(min(allowed), -8.5) for score in spam)


def test_a_threshold_beyond_any_probability_is_not_offered():
    assert metrics.find_threshold(*build_arrays([500], [-3, 200]), 0).spam_threshold is None
