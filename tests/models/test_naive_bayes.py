"""The worked example is from D. Madigan, "Statistics and The War on Spam"."""

import math
from collections import Counter
from random import Random

import numpy as np
import pytest

from milter_nb.models.naive_bayes import compute_bernoulli_weights
from tests.support.classifier import InProcessClassifier

HAM = ["the quick brown fox", "rabbit run run run"]
SPAM = ["the quick rabbit ran and ran", "rabbit at rest"]
PUBLISHED = {  # Present and absent.
    "brown": (-1.10, 0.51),
    "fox": (-1.10, 0.51),
    "quick": (0, 0),
    "rabbit": (0.51, -1.10),
    "rest": (1.10, -0.51),
    "run": (0, 0),
}


def test_the_published_example_through_the_commands(site):
    def build_arguments(option, texts):
        return option, site.write_folder([text.encode() for text in texts])

    site.train("--model", "bernoulli", *build_arguments("--spam", SPAM), *build_arguments("--ham", HAM))
    [result] = site.score_paths(site.write_file(b"The quick rabbit rests"))
    assert (round(result["score"], 2), round(result["probability"], 2)) == (2.63, 0.93)
    assert result["verdict"] == "unsure"


def test_all_twelve_published_weights(tmp_path):
    classifier = InProcessClassifier(tmp_path, model="bernoulli").train(SPAM, HAM)

    def extract_terms(text):
        return {name for _, name in classifier.explain(text).weights}

    assert set().union(*map(extract_terms, HAM + SPAM)) == set(PUBLISHED)
    counts = [
        [sum(term in extract_terms(text) for text in texts) for texts in (HAM, SPAM)] for term in PUBLISHED
    ]
    present, absent = compute_bernoulli_weights(np.array(counts), np.array([2.0, 2.0]), 0.5)
    assert np.column_stack([present, absent]) == pytest.approx(np.array([*PUBLISHED.values()]), abs=0.005)
    for index, term in enumerate(PUBLISHED):
        assert classifier.get_score(term) == pytest.approx(
            absent.sum() - absent[index] + present[index], abs=1e-5
        )


def test_multinomial_equals_the_closed_form(tmp_path):
    # Ham has 8 words, spam 9, and there are 10 different ones.
    # quick: 1 in ham and 1 in spam. rabbit: 1 and 2. run: 3 and 0.
    ratio = (1.5 / 13) / (1.5 / 14) * (1.5 / 13) / (2.5 / 14) * ((3.5 / 13) / (0.5 / 14)) ** 2
    verdict = (
        InProcessClassifier(tmp_path, model="multinomial")
        .train(SPAM, HAM)
        .get_verdict("quick rabbit run run unheard")
    )
    assert verdict.probability == pytest.approx(1 / (1 + ratio), rel=1e-5)
    assert verdict.name == "unsure"


@pytest.mark.parametrize("model", ["bernoulli", "multinomial"])
@pytest.mark.parametrize(("prior", "smoothing"), [(None, 0.5), (0.2, 1.0)])
def test_the_kernel_agrees_with_plain_python(tmp_path, model, prior, smoothing):
    random = Random(5)
    vocabulary = [f"w{number}" for number in range(60)]
    spam = [random.choices(vocabulary[:45], k=20) for _ in range(30)]
    ham = [random.choices(vocabulary[15:], k=25) for _ in range(50)]
    classifier = InProcessClassifier(tmp_path, model=model, prior=prior, smoothing=smoothing)
    classifier.train(map(" ".join, spam), map(" ".join, ham))

    def compute_log_likelihood(examples, message):
        if model == "multinomial":
            counts = Counter(word for example in examples for word in example)
            return sum(
                math.log((counts[word] + smoothing) / (counts.total() + 60 * smoothing)) for word in message
            )
        match_counts = (
            sum((word in example) == (word in message) for example in examples) for word in vocabulary
        )
        return sum(math.log((count + smoothing) / (len(examples) + smoothing)) for count in match_counts)

    for _ in range(10):
        message = random.choices(vocabulary, k=30)
        expected = (
            math.log(0.25 if prior else 30 / 50)
            + compute_log_likelihood(spam, message)
            - compute_log_likelihood(ham, message)
        )
        assert classifier.get_score(" ".join(message)) == pytest.approx(expected, abs=1e-4)


def test_max_terms_keeps_the_most_informative(tmp_path):
    spam, ham = (
        ["prize common x1", "prize common x2", "prize x3"],
        ["agenda common", "agenda common y", "agenda"],
    )
    classifier = InProcessClassifier(tmp_path, model="bernoulli", max_terms=2).train(spam, ham)
    weights = classifier.explain("prize agenda common x1").weights
    assert {name for (_, name), weight in weights.items() if weight} == {"prize", "agenda"}
