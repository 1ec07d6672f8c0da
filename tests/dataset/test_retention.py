"""A wrong clock or a mistyped setting cannot empty the store."""

import pytest

from milter_nb.dataset import writer
from milter_nb.dataset.label_rules import Outcome
from milter_nb.samples import generate_sample_mail
from milter_nb.training import publishing


@pytest.fixture
def sources(training_site):
    sources = {
        "spam": [training_site.write_folder(generate_sample_mail(True, 160))],
        "ham": [training_site.write_folder(generate_sample_mail(False, 240))],
    }
    training_site.run_training(**sources)
    return sources


def count_labels(training_site):
    labels = training_site.list_labels()
    return labels.count("spam folder"), labels.count("ham folder")


def test_a_clock_jump_evicts_five_percent_and_the_examples_are_readmitted(training_site, sources, set_clock):
    set_clock(400)
    assert training_site.run_training().evicted == (20, 0, 80)
    assert training_site.run_training().evicted == (0, 0, 80)
    set_clock(0)
    assert training_site.run_training().evicted == (0, 0, 0)
    training_site.configure(**sources)
    assert training_site.run_nightly().outcome_counts[Outcome.LEARNED] == 20


def test_a_run_that_fails_in_the_fit_has_reported_its_changes(training_site, sources, set_clock, monkeypatch):
    monkeypatch.setattr(publishing, "_refit_if_stale", lambda *_: 1 / 0)
    training_site.spool_moves("ann", "spam", b"Subject: new\n\nspam")
    set_clock(400)
    with pytest.raises(ZeroDivisionError):
        training_site.run_nightly()
    assert training_site.warnings[:2] == [
        "Corrections from ann@example.org: 1 spam, 0 ham.",
        "Retired 20 lessons older than lesson_days, 365.",
    ]


def test_expiry_continues_daily_down_to_the_minimum_per_class(training_site, sources, set_clock):
    training_site.configure(min_lessons=1, **sources)
    sizes = []
    for day in range(8):
        set_clock(400 + 1.01 * day)
        training_site.run_nightly()
        sizes.append(len(training_site.list_labels()))
    assert (sizes, count_labels(training_site)) == ([380, 361, 343, 326, 310, 300, 300, 300], (150, 150))
    assert training_site.run_training(**sources).outcome_counts[Outcome.LEARNED] == 100


@pytest.mark.parametrize("is_nightly", [False, True])
def test_a_lowered_max_lessons_evicts_five_percent_and_the_examples_are_readmitted(
    training_site, sources, is_nightly
):
    training_site.configure(max_lessons=50, **sources)
    for evicted_count in (20, 0):
        assert training_site.run_training(**sources).evicted == (0, evicted_count, 80)
    training_site.configure(max_lessons=50_000)
    assert (
        training_site.run_nightly() if is_nightly else training_site.run_training(**sources)
    ).outcome_counts[Outcome.LEARNED] == 20


def test_new_examples_evict_old_ones_from_a_full_store(training_site, sources):
    training_site.configure(max_lessons=400)
    assert training_site.run_training(
        spam=[training_site.write_folder(generate_sample_mail(True, 100, seed=1))]
    ).evicted == (
        0,
        100,
        0,
    )
    assert count_labels(training_site) == (200, 200)


def test_a_first_import_ends_within_max_lessons(training_site, monkeypatch):
    monkeypatch.setattr(writer, "_MAX_BATCH_SIZE", 50)
    training_site.configure(max_lessons=100)
    result = training_site.run_training(
        spam=[training_site.write_folder(generate_sample_mail(True, 300))],
        ham=[training_site.write_folder(generate_sample_mail(False, 300))],
    )
    assert (result.evicted, count_labels(training_site)) == ((0, 500, 0), (50, 50))


def test_a_quiet_run_reports_evictions(trained):
    trained.configure(max_lessons=50)
    result = trained.train("--quiet")
    assert "Retired 20 lessons beyond max_lessons" in result.stderr
    assert "80 lessons more will be retired" in result.stderr
