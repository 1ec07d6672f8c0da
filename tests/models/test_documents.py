"""The words of attached documents can raise a score, and never lower it."""

import pytest

from milter_nb.config import MODELS
from milter_nb.samples import generate_sample_mail
from tests.support.classifier import InProcessClassifier
from tests.support.documents import attach_parts, build_attachment, build_page, build_pdf
from tests.support.reading import extract_text

SPAM, HAM = generate_sample_mail(True, 200), generate_sample_mail(False, 200)
NEW_SPAM, NEW_HAM = generate_sample_mail(True, 8, seed=1), generate_sample_mail(False, 8, seed=1)


@pytest.fixture(scope="module", params=MODELS)
def classifier(request, tmp_path_factory):
    return InProcessClassifier(tmp_path_factory.mktemp("db"), model=request.param).train(SPAM, HAM)


def attach_pdf(raw, text):
    return attach_parts(raw, build_attachment(build_pdf(build_page(text))))


def compute_score_change(classifier, raw, text):
    return (
        classifier.get_verdict(attach_pdf(raw, text)).score
        - classifier.get_verdict(attach_pdf(raw, "")).score
    )


def test_ham_words_lower_no_score(classifier):
    text = "\n".join(map(extract_text, HAM[:9]))
    hidden = b"Subject: s\nContent-Type: text/html\n\n<details>" + extract_text(SPAM[0]).encode()
    assert min(compute_score_change(classifier, raw, text) for raw in [*NEW_SPAM, hidden]) >= 0


def test_unknown_words_do_not_raise_the_score_of_ham(classifier):
    text = "\n".join(f"qzx{letter}{other}" for letter in "abcdefgh" for other in "abcdefgh")
    assert {compute_score_change(classifier, raw, text) for raw in NEW_HAM} == {0}


def test_spam_words_raise_the_score_and_are_explained(classifier):
    cover, text = b"Subject: s\n\n", extract_text(NEW_SPAM[0])
    assert compute_score_change(classifier, cover, text) > 0
    explanation = classifier.explain(attach_pdf(cover, text))
    assert sum(cause.weight for cause in explanation.causes if cause.place == "attachment") > 0
