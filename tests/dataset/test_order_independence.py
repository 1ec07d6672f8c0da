"""The model depends on the set of stored examples, not on the order of operations."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from milter_nb.dataset import writer
from milter_nb.dataset.parsing import parse_mail
from milter_nb.samples import generate_sample_mail
from milter_nb.store import examples
from milter_nb.store.keys import compute_owner_id
from milter_nb.store.records import LabelPriority
from tests.support.classifier import InProcessClassifier

SPAM, HAM = generate_sample_mail(True, 12), generate_sample_mail(False, 12)
PROBES = generate_sample_mail(True, 2, seed=1) + generate_sample_mail(False, 2, seed=1)
MESSAGE_POOL = SPAM[:4] + HAM[:4]


def build_dated_message(day, word="note"):
    return f"Date: {day} Jan 2025 10:00 +0000\nSubject: {word} {day}\n\n{word}".encode()


def check_stored(classifier, messages, user=""):
    keys = classifier.get_examples()
    return [parse_mail(raw).digest + compute_owner_id(user) in keys for raw in messages]


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from(MESSAGE_POOL), st.sampled_from(["spam", "ham", "forget"])), max_size=14
    )
)
def test_any_history_scores_the_same_as_its_final_labels(tmp_path_factory, history):
    incremental, direct = (InProcessClassifier(tmp_path_factory.mktemp("db")) for _ in range(2))
    incremental.train(SPAM[4:], HAM[4:], publish=False)
    for raw, action in history:
        incremental.train(**{action: [raw]}, publish=False)
    final = {
        label: [raw for raw, last in dict(history).items() if last == label] for label in ("spam", "ham")
    }
    direct.train((SPAM[4:] + final["spam"])[::-1], (HAM[4:] + final["ham"])[::-1])
    assert [*map(incremental.train().get_score, PROBES)] == [*map(direct.get_score, PROBES)]


def test_the_retained_copy_does_not_depend_on_import_order(tmp_path):
    copies = [b"Received: from relay%d.example by mx.example.org\n" % n + SPAM[0] for n in range(2)]
    forward, backward = (
        InProcessClassifier(tmp_path / str(step)).train(copies[::step], HAM) for step in (1, -1)
    )
    assert len(forward.get_examples()) == len(HAM) + 1
    assert forward.get_score(copies[0]) == backward.get_score(copies[0])


def test_eviction_keeps_the_newest_examples_and_balances_the_classes(tmp_path):
    spam, ham = (
        [build_dated_message(day, "prize") for day in range(1, 21)],
        [build_dated_message(day) for day in range(1, 4)],
    )
    classifier = InProcessClassifier(tmp_path, max_lessons=10).train(spam, ham)
    assert check_stored(classifier, spam + ham) == [False] * 13 + [True] * 10


def test_eviction_balances_owners_and_removes_explicit_labels_last(tmp_path):
    mail = [build_dated_message(day) for day in range(1, 11)]
    classifier = InProcessClassifier(tmp_path, max_lessons=5)
    classifier.train(ham=mail[:1], user="busy", rank=LabelPriority.EXPLICIT).train(ham=mail[1:], user="busy")
    classifier.train(ham=mail[:2], user="quiet")
    assert check_stored(classifier, mail, "busy") == [True] + [False] * 7 + [True] * 2
    assert check_stored(classifier, mail[:2], "quiet") == [True, True]


def test_eviction_does_not_depend_on_training_order(tmp_path):
    at_once = InProcessClassifier(tmp_path / "a", max_lessons=9).train(SPAM, HAM)
    in_steps = (
        InProcessClassifier(tmp_path / "b", max_lessons=9)
        .train(SPAM[5:])
        .train(ham=HAM[:7])
        .train(SPAM[:5], HAM[7:])
    )
    assert at_once.get_examples().keys() == in_steps.get_examples().keys()


def test_the_lmdb_map_grows_between_transactions(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_MAP_RESERVE_BYTES", 64 << 10)
    monkeypatch.setattr(writer, "_MAX_BATCH_SIZE", 10)
    assert len(
        InProcessClassifier(tmp_path).train(generate_sample_mail(True, 900), HAM).get_examples()
    ) == 900 + len(HAM)


def test_new_settings_refit_without_new_mail(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM)
    before = classifier.get_score(PROBES[0])
    classifier.settings = replace(classifier.settings, prior=0.1)
    assert round(before - classifier.train().get_score(PROBES[0]), 3) == 2.197
