import json
import math
import re

import pytest

from milter_nb.config import MODELS
from milter_nb.dataset.parsing import parse_mail
from milter_nb.models.hyperparameters import HYPERPARAMETERS
from milter_nb.samples import generate_sample_mail
from milter_nb.store.examples import open_store
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.model_file import read_summary
from milter_nb.store.records import LabelPriority
from milter_nb.training import sampling
from tests.support.classifier import InProcessClassifier

SPAM, HAM = generate_sample_mail(True, 200), generate_sample_mail(False, 300)
NEW_SPAM, NEW_HAM = generate_sample_mail(True, 40, seed=1), generate_sample_mail(False, 40, seed=1)
MORE_SPAM, MORE_HAM = generate_sample_mail(True, 20, seed=2), generate_sample_mail(False, 20, seed=2)


def read_exclusions(directory):
    with open_store(directory) as store, store.begin_transaction():
        return store.get_exclusions()


def compute_keys(messages, user=""):
    return {parse_mail(raw).digest + compute_owner_id(user) for raw in messages}


def count_flagged(classifier, messages):
    return sum(classifier.get_verdict(raw).name == "spam" for raw in messages)


def test_the_site_model_starts_at_20_spam_and_50_ham(site):
    site.train("--spam", site.write_folder(SPAM[:19]), "--ham", site.write_folder(HAM[:50]))
    test_directory = site.write_folder(NEW_SPAM + NEW_HAM)
    assert site.get_status()["flagging"] == "base_model"
    assert "spam" not in {result["verdict"] for result in site.score_paths(test_directory)[40:]}
    site.train("--spam", site.write_folder(SPAM[19:20]))
    is_flagged = [result["verdict"] == "spam" for result in site.score_paths(test_directory)]
    assert sum(is_flagged[:40]) >= 30
    assert not any(is_flagged[40:])
    status = json.loads(site.run("status", "--json").stdout)
    assert 0 < status["expected_spam_flagged"] <= 1
    assert status["expected_ham_flagged"] < 0.02
    [percent] = re.findall(r"catch about (\d+) of 100", " ".join(site.run("status").stdout.split()))
    assert int(percent) == pytest.approx(100 * sum(is_flagged[:40]) / 40, abs=25)  # The rate on unseen spam.


def test_correctly_labeled_examples_are_all_used(tmp_path):
    InProcessClassifier(tmp_path).train(SPAM, HAM)
    assert read_exclusions(tmp_path) == {}


def test_examples_too_few_to_cross_validate_are_all_used(tmp_path):
    ham = [b"From: friend%d@mail.example\n" % n + raw for n, raw in enumerate(HAM[:20])]
    InProcessClassifier(tmp_path).train([b"From: crook@mail.example\n" + SPAM[0], *SPAM[1:4]], ham)
    assert read_exclusions(tmp_path) == {}


@pytest.mark.parametrize("model", MODELS)
def test_label_errors_in_both_classes_are_excluded_and_recorded(tmp_path, model):
    classifier = InProcessClassifier(tmp_path, model=model).train(SPAM + MORE_HAM, HAM + MORE_SPAM)
    reasons = read_exclusions(tmp_path)
    assert set(reasons) <= compute_keys(MORE_HAM + MORE_SPAM)
    assert sum(reasons.get(key) == "it looks like spam" for key in compute_keys(MORE_SPAM)) >= 15
    assert sum(reasons.get(key) == "it looks like ham" for key in compute_keys(MORE_HAM)) >= 15
    assert count_flagged(classifier, NEW_SPAM) >= 38
    assert count_flagged(classifier, NEW_HAM) == 0


def test_excluded_examples_count_towards_min_lessons(tmp_path):
    classifier = InProcessClassifier(tmp_path, min_lessons=220).train(SPAM + MORE_HAM, HAM)
    assert read_exclusions(tmp_path)
    assert count_flagged(classifier, NEW_SPAM) >= 38


def test_an_explicit_correction_is_learned_even_if_it_resembles_ham(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM)
    phishing = MORE_HAM[0] + b"\nSign in at https://payroll.lure.example/ to keep your salary.\n"
    before = classifier.get_score(phishing)
    classifier.train(spam=[phishing], user="ann", rank=LabelPriority.EXPLICIT)
    assert read_exclusions(tmp_path) == {}
    assert classifier.get_score(phishing) > max(before + 5, 0)


def test_a_user_who_labels_everything_spam_does_not_change_the_scores(tmp_path):
    classifier = InProcessClassifier(tmp_path)
    for seed in range(3, 7):
        classifier.train(
            generate_sample_mail(True, 60, seed),
            generate_sample_mail(False, 60, seed),
            user=f"user{seed}",
            publish=seed == 6,
        )
    before = [classifier.get_score(raw) for raw in NEW_HAM]
    classifier.train(spam=SPAM[:60] + HAM[:200], user="junker")
    assert set(read_exclusions(tmp_path)) >= compute_keys(SPAM[:60] + HAM[:200], "junker")
    assert [classifier.get_score(raw) for raw in NEW_HAM] == pytest.approx(before, abs=0.05)


def test_a_user_whose_spam_is_inferred_to_be_ham_does_not_reduce_recall(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(SPAM[:120], HAM, publish=False)
    unread = generate_sample_mail(True, 200, seed=7)
    classifier.train(ham=unread + MORE_HAM, user="pop3", rank=LabelPriority.INFERRED)
    assert compute_keys(unread, "pop3") <= set(read_exclusions(tmp_path))
    assert count_flagged(classifier, NEW_SPAM) >= 38


def test_at_a_young_site_one_users_bulk_errors_do_not_exclude_two_other_users(tmp_path):
    classifier = InProcessClassifier(tmp_path)
    for seed, user in enumerate(("kim", "bob"), 3):
        classifier.train(
            generate_sample_mail(True, 20, seed),
            generate_sample_mail(False, 50, seed),
            user=user,
            publish=False,
        )
    classifier.train(ham=SPAM[:90] + HAM[:20], user="ann", rank=LabelPriority.INFERRED)
    assert compute_keys(SPAM[:90], "ann") <= set(read_exclusions(tmp_path))
    assert {key[-8:] for key in read_exclusions(tmp_path)} == {compute_owner_id("ann")}


def test_spam_that_another_user_labels_ham_is_not_shared(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM, publish=False)
    classifier.train(spam=MORE_HAM[:2], user="ann", rank=LabelPriority.EXPLICIT, publish=False)
    classifier.train(ham=MORE_HAM[:1], user="bob", publish=False).train(
        ham=MORE_HAM[1:2], user="bob", rank=LabelPriority.INFERRED
    )
    assert {
        key for key in read_exclusions(tmp_path) if key.endswith(compute_owner_id("ann"))
    } == compute_keys(MORE_HAM[:1], "ann")


def test_a_store_larger_than_the_buffer_is_validated_completely(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_CAPACITY", 450_000)  # About 300 examples.
    classifier = InProcessClassifier(tmp_path).train(
        generate_sample_mail(True, 600, seed=8), generate_sample_mail(False, 900, seed=8) + MORE_SPAM
    )
    assert len(compute_keys(MORE_SPAM) & set(read_exclusions(tmp_path))) >= 15
    assert (count_flagged(classifier, NEW_SPAM), count_flagged(classifier, NEW_HAM)) == (40, 0)


def test_a_backup_mx_that_relayed_only_spam_does_not_raise_ham_scores(tmp_path):
    def add_relay_hop(raw):
        return (
            b"Received: from mx2.spare.test (mx2.spare.test [192.0.2.77])\n\tby mx.example.org (Postfix)\n"
            + raw
        )

    classifier = InProcessClassifier(tmp_path).train([*map(add_relay_hop, SPAM[:120]), *SPAM[120:]], HAM)
    assert max(classifier.get_score(add_relay_hop(raw)) - classifier.get_score(raw) for raw in NEW_HAM) < 0.5


def test_spam_among_the_ham_does_not_raise_the_threshold_above_new_spam(tmp_path):
    mislabeled = generate_sample_mail(True, 20, seed=9)
    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM + mislabeled)
    assert (count_flagged(classifier, NEW_SPAM), count_flagged(classifier, NEW_HAM)) == (40, 0)


def test_rescued_ham_is_not_used_for_calibration(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM, publish=False)
    classifier.train(ham=MORE_SPAM[:8], user="ann", rank=LabelPriority.EXPLICIT)
    assert max(read_summary(tmp_path).parameters["outlook"]["ham"]) < math.log(99)


def test_with_too_few_examples_to_calibrate_the_threshold_is_the_highest(tmp_path):
    InProcessClassifier(tmp_path).train(SPAM[:5], HAM)
    threshold = (
        math.log(99) - read_summary(tmp_path).parameters["bias"]
    ) / HYPERPARAMETERS.log_odds_per_margin
    assert threshold == pytest.approx(HYPERPARAMETERS.threshold_range[1])
