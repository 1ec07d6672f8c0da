import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from milter_nb.config import MODELS
from milter_nb.message.excerpt import POSSIBLY_HIDDEN_PREFIX, join_sections, split_sections
from milter_nb.message.reader import GTUBE
from milter_nb.samples import generate_sample_mail
from milter_nb.scoring.model_scorer import ModelScorer
from milter_nb.store.model_file import MODEL_FILE
from tests.support.classifier import InProcessClassifier
from tests.support.reading import read_message

SPAM, HAM = generate_sample_mail(True, 200), generate_sample_mail(False, 200)
NEW_SPAM, NEW_HAM = generate_sample_mail(True, 40, seed=1), generate_sample_mail(False, 40, seed=1)
HAM_WORDS = b"\n" + b" ".join(
    b" ".join(raw.partition(b"\n\n")[2] for raw in HAM if b"<p" not in raw).split()[:200]
)


@pytest.fixture(scope="module", params=MODELS)
def classifier(request, tmp_path_factory):
    return InProcessClassifier(tmp_path_factory.mktemp("db"), model=request.param).train(SPAM, HAM)


def test_unseen_mail_is_classified_correctly(classifier):
    assert {classifier.get_verdict(raw).name for raw in NEW_SPAM} == {"spam"}
    assert {classifier.get_verdict(raw).name for raw in NEW_HAM} == {"ham"}


def test_bias_and_weights_add_up_to_the_score(classifier):
    for raw in [*NEW_SPAM[:5], *(raw + HAM_WORDS for raw in NEW_SPAM[:9]), *NEW_HAM[:5], b"", b"\n" + GTUBE]:
        verdict, bias, weights = classifier.explain(raw)[:3]
        assert bias + sum(weights.values()) == pytest.approx(verdict.score, abs=1e-6)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_the_heuristic_rules(tmp_path, model):
    template = (
        "From: 12%d@example.net\nSubject: FREE OFFER\nContent-Type: multipart/mixed; boundary=b\n\n"
        "--b\nContent-Type: text/html\n\n<font color=red><a href=http://example.com>UNIVERSITY DIPLOMA!!!\n"
        "--b\nContent-Type: application/zip\n\n--b--"
    )
    classifier = InProcessClassifier(tmp_path, model=model).train([template % n for n in range(5)], HAM[:5])
    weights = classifier.explain(template % 9).weights
    rules = ["subject in capitals", "FREE in capitals in the subject", "body line in capitals"]
    rules += ["sender starts with digits", "sender is all digits", "punctuation over 10%"]
    others = [("html-tag", "font"), ("font-colour", "red"), ("link", "example.com")]
    others += [("attachment", "application/zip"), ("phrase", "university diploma")]
    assert [feature for feature in [("rule", rule) for rule in rules] + others if weights[feature] <= 0] == []


@pytest.mark.parametrize("position", [0, 0.5, 1])
def test_spam_padded_with_ham_words_at_any_position_is_flagged(tmp_path, position):
    def insert_padding(raw):
        header, _, body = raw.partition(b"\n\n")
        words = body.split(b" ")
        words.insert(round(position * len(words)), HAM_WORDS + b"\n")
        return header + b"\n\n" + b" ".join(words)

    classifier = InProcessClassifier(tmp_path).train(SPAM, HAM)
    single_part = [raw for raw in NEW_SPAM if b"multipart" not in raw]
    assert {classifier.get_verdict(insert_padding(raw)).name for raw in single_part} == {"spam"}


def test_possibly_hidden_words_only_raise_the_score(classifier, tmp_path):
    def compute_score(raw, hidden_words=b""):
        excerpt = split_sections(read_message(raw).excerpt)
        return scorer.score(
            join_sections(*excerpt[:-1], excerpt.annotations + b"\n" + POSSIBLY_HIDDEN_PREFIX + hidden_words)
        ).score

    model_path = Path(shutil.copy(Path(classifier.settings.db, MODEL_FILE), tmp_path))
    with closing(ModelScorer(model_path, classifier.settings)) as scorer:
        spam_words = b" ".join(split_sections(read_message(SPAM[0]).excerpt).text.split())
        assert all(compute_score(raw, HAM_WORDS.strip()) >= compute_score(raw) for raw in NEW_SPAM)
        assert compute_score(NEW_HAM[0], spam_words) > compute_score(NEW_HAM[0])


def test_every_weight_is_attributed_to_a_header_line_or_structural_feature(classifier):
    for raw in [*NEW_SPAM[:9], NEW_SPAM[0] + HAM_WORDS, NEW_HAM[0]]:
        explanation = classifier.explain(raw)
        assert explanation.bias + sum(cause.weight for cause in explanation.causes) == pytest.approx(
            explanation.verdict.score
        )
        assert {"From", "Subject", "text", "fact"} <= {cause.place for cause in explanation.causes}
        lines = split_sections(read_message(raw).excerpt).text.decode().split("\n")
        assert {cause.text for cause in explanation.causes if cause.place == "text"} <= set(lines)


def test_a_language_seen_only_in_spam_does_not_flag_mail_with_familiar_headers(tmp_path):
    def translate_to_greek(raw, number):
        header = raw.partition(b"\nMIME-Version")[0]
        text = f"Αύριο στις {number} θα είναι έτοιμη η παραγγελία σας και θα την στείλουμε στο σπίτι"
        return re.sub(rb"Subject: .*", "Subject: Η παραγγελία σας".encode(), header) + b"\n\n" + text.encode()

    classifier = InProcessClassifier(tmp_path).train(
        [*map(translate_to_greek, SPAM[:60], range(60), strict=True), *SPAM[60:]], HAM
    )
    assert "spam" not in {classifier.get_verdict(translate_to_greek(raw, 99)).name for raw in NEW_HAM}


def test_ham_in_a_new_language_from_a_new_sender_is_not_flagged(tmp_path):
    classifier = InProcessClassifier(tmp_path).train(generate_sample_mail(True, 2000), HAM[:100])
    raw = "From: Ελένη <eleni@paradeigma.test>\nSubject: Αύριο\n\nΘα συναντηθούμε αύριο στη βιβλιοθήκη;"
    assert classifier.get_verdict(raw).name != "spam"


def test_thresholds_are_settings(tmp_path):
    InProcessClassifier(tmp_path).train(SPAM, HAM)
    assert InProcessClassifier(tmp_path, spam_threshold=1 - 1e-12).get_verdict(NEW_SPAM[0]).name == "unsure"
    assert InProcessClassifier(tmp_path, unsure_threshold=1e-9).get_verdict(NEW_HAM[0]).name == "unsure"


@pytest.mark.parametrize(("model", "name"), [("fused", "unscored"), ("bernoulli", "unsure")])
def test_nothing_is_flagged_below_the_minimum(tmp_path, model, name):
    classifier = InProcessClassifier(tmp_path, model=model, min_lessons=150).train(SPAM, HAM[:149])
    assert classifier.get_verdict(NEW_SPAM[0]).name == name
    assert classifier.train(ham=HAM[149:150]).get_verdict(NEW_SPAM[0]).name == "spam"


def test_fused_scores_mail_without_a_connection_from_20_spam_and_50_ham(tmp_path):
    classifier = InProcessClassifier(tmp_path, min_lessons=None).train(SPAM[:60], HAM[:49])
    local_spam = NEW_SPAM[0][NEW_SPAM[0].index(b"From: ") :]
    assert classifier.get_verdict(local_spam).reason == "untrained"
    assert classifier.train(ham=HAM[:50]).get_verdict(local_spam).name == "spam"


@pytest.mark.parametrize("spam_count", [20, 400])
def test_a_message_with_an_empty_subject_and_body_is_not_flagged(tmp_path, spam_count):
    classifier = InProcessClassifier(tmp_path, min_lessons=None).train(
        generate_sample_mail(True, spam_count), HAM[:50]
    )
    header = (
        "Received: from mail.novel.example (mail.novel.example [192.0.2.9])\n"
        "\tby mx.example.org (Postfix) with ESMTPS id 4A1B2C\n"
        "From: Ines Roca <ines@novel.example>\nTo: kim@example.org\nMessage-ID: <1@novel.example>\n"
    )
    for raw in ("", "Subject:\n\n", header + "Subject:\n\n", header + "\n"):
        assert classifier.get_verdict(raw).name in ("ham", "unsure"), raw


def test_gtube_is_flagged_without_any_training(tmp_path):
    assert InProcessClassifier(tmp_path).get_verdict(b"Subject: test\n\n" + GTUBE).name == "spam"
