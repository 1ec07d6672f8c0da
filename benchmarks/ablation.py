"""Measures the fused model with one hyperparameter changed at a time.

    python -m benchmarks.ablation CORPUS... [--strangers CORPUS] [--change NAME=VALUE]...

Each CORPUS has the layout that `benchmarks.corpora` reads. Without --change, each guard is turned off in
turn. Every cell is the percentage of spam missed, then of ham flagged.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from hashlib import blake2b
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import NamedTuple

import click
import numpy as np
import zstandard

from benchmarks.corpora import Corpus, extract_features, read_corpus
from benchmarks.fit_base_model import fit_base_model
from milter_nb.config import Settings
from milter_nb.message.excerpt import join_sections, split_sections
from milter_nb.models.base_model import BaseModel
from milter_nb.models.fused import compute_margins
from milter_nb.models.hyperparameters import HYPERPARAMETERS, Hyperparameters
from milter_nb.models.inference import Floats
from milter_nb.probability import logit
from milter_nb.scoring.base_weights import load_base_model
from milter_nb.store.keys import SHARED_ID, ExampleKey
from milter_nb.store.records import LabelPriority
from milter_nb.training.fitting import Example, fit_model

GUARDS_OFF = (
    "bulk_background_costs=(0,0)",
    "base_weight=0",
    "empty_view_margin=0",
    "max_structural_margin=99",
    "max_span_margin=-99",
    "subject_range=(-99,-98)",
    "familiar_header_range=(-98,-99)",
    "min_spam_margin=99",
    "noise_offset=0",
    "max_ham_margin=-99",
    "min_relay_ratio=1e9",
)
YOUNG_SIZES = ((20, 200), (50, 500), (150, 1500))
_RELAY_HOP = b"Received: from mx2.spare.test (mx2.spare.test [192.0.2.77])\n"


class Trial(NamedTuple):
    """One fit to `spam` and `ham`, and the test spam and ham of each cell that it contributes to."""

    spam: list[bytes]
    ham: list[bytes]
    tests: dict[str, tuple[list[bytes], list[bytes]]]


def select_class(corpus: Corpus, is_spam: bool, start: int, end: int | None) -> list[bytes]:
    rows = np.flatnonzero(corpus.is_spam[start:end] == is_spam) + start
    return [corpus.excerpts[row] for row in rows]


def build_young_trials(corpus: Corpus, strangers: list[bytes]) -> Iterator[Trial]:
    """Learn a few recent examples at three points, and score what follows. At the end, score `strangers`."""
    size = len(corpus.is_spam)
    for spam_count, ham_count in YOUNG_SIZES:
        for start, end in pairwise([2 * size // 5, 3 * size // 5, 4 * size // 5, size, size]):
            spam, ham = select_class(corpus, True, 0, start), select_class(corpus, False, 0, start)
            test_mail = (
                select_class(corpus, True, start, end)[:400],
                select_class(corpus, False, start, end)[:1000],
            )
            tests = (
                {f"young {spam_count}": test_mail}
                if start < end
                else {f"strangers {spam_count}": ([], strangers)}
            )
            if len(ham) >= 50 and (start < end or strangers):
                yield Trial(spam[-spam_count:], ham[-ham_count:], tests)


def build_mature_trials(corpus: Corpus) -> Iterator[Trial]:
    size = len(corpus.is_spam)
    for start, end in pairwise([size * tenth // 10 for tenth in range(1, 11)] if size > 1000 else []):
        spam, ham, *test_mail = (
            select_class(corpus, label, *rows)
            for rows in ((0, start), (start, end))
            for label in (True, False)
        )
        if min(len(spam), len(ham)) >= 200:
            yield Trial(spam, ham, {"mature": (test_mail[0], test_mail[1])})


def build_stress_trials(corpus: Corpus) -> Iterator[Trial]:
    """Wrong labels, innocent words in spam, ham on topics seen only in spam, and a spam-only backup MX."""
    start, random = 2 * len(corpus.is_spam) // 3, Random(0)
    if start < 1000:
        return
    spam, ham = select_class(corpus, True, 0, start)[-400:], select_class(corpus, False, 0, start)[-3000:]
    test_spam, test_ham = (
        select_class(corpus, True, start, None)[:600],
        select_class(corpus, False, start, None)[:2000],
    )
    words = b" ".join(split_sections(excerpt).text for excerpt in ham[-200:]).split()

    def edit_text(excerpts: list[bytes], edit: Callable[[bytes], bytes]) -> list[bytes]:
        sections = map(split_sections, excerpts)
        return [join_sections(*each._replace(text=edit(each.text))) for each in sections]

    diluted = edit_text(test_spam, lambda text: b" ".join([*random.sample(words, 200), text]))
    off_topic = edit_text(test_ham, lambda _: split_sections(random.choice(test_spam)).text)
    yield Trial(
        spam, ham, {"clean": (test_spam, test_ham), "diluted": (diluted, []), "topic": ([], off_topic)}
    )
    yield Trial(
        [each for index, each in enumerate(spam) if index % 4],
        ham + spam[::4],
        {"1/4 as ham": (test_spam, test_ham)},
    )
    yield Trial(spam + ham[-20:], ham[:-20], {"20 as spam": (test_spam, test_ham)})
    relayed_spam = [_RELAY_HOP * (index % 3 == 0) + each for index, each in enumerate(spam)]
    yield Trial(relayed_spam, ham, {"backup MX": ([], [_RELAY_HOP + each for each in test_ham])})


@cache
def build_example(excerpt: bytes, is_spam: bool) -> Example:
    key = ExampleKey(blake2b(excerpt, digest_size=16).digest() + SHARED_ID)
    return Example(0, key, is_spam, LabelPriority.BATCH, zstandard.compress(excerpt, 1))


def run_trial(trial: Trial, base_model: BaseModel, parameters: Hyperparameters) -> dict[str, list[Floats]]:
    """Return the scores of each test's spam and ham."""
    examples = [
        build_example(excerpt, is_spam)._replace(received_at=10**6 * index // len(excerpts))
        for is_spam, excerpts in ((True, trial.spam), (False, trial.ham))
        for index, excerpt in enumerate(excerpts)
    ]
    result = fit_model(examples, "fused", Settings(), base_model, parameters)

    def compute_scores(excerpts: list[bytes]) -> Floats:
        batch = extract_features(excerpts)
        base_scores = result.base_gain * result.base_model.compute_log_odds(batch.value_ids)
        return compute_margins(result.model, batch.feature_indices, batch.view_offsets) + base_scores

    return {name: [*map(compute_scores, classes)] for name, classes in trial.tests.items()}


def format_row(trials: list[Trial], base_model: BaseModel, parameters: Hyperparameters) -> str:
    results = [run_trial(trial, base_model, parameters) for trial in trials]
    cells = []
    for name in sorted({name for result in results for name in result}):
        spam, ham = (
            np.concatenate([each[name][index] for each in results if name in each]) for index in (0, 1)
        )
        rates = ((spam < logit(0.99)), (ham >= logit(0.99)))
        cells.append(
            f"{name}: " + "/".join(f"{100 * each.mean():.2f}" if len(each) else "-" for each in rates)
        )
    return "  ".join(cells)


@click.command(help=__doc__)
@click.argument("directories", nargs=-1, required=True, type=Path)
@click.option("--strangers", type=Path, help="Legitimate mail of kinds that the sites have not seen.")
@click.option("--change", "changes", multiple=True, default=GUARDS_OFF)
@click.option("--leave-out", is_flag=True, help="Fit the base model to the other corpora, for each one.")
def main(
    directories: tuple[Path, ...], strangers: Path | None, changes: tuple[str, ...], leave_out: bool
) -> None:
    corpora = [*map(read_corpus, directories)]
    stranger_excerpts = read_corpus(strangers).excerpts if strangers else []
    for directory, corpus in zip(directories, corpora, strict=True):
        others = [other for other in corpora if other is not corpus]
        base_model = fit_base_model(others) if leave_out else load_base_model()
        trials = [
            *build_young_trials(corpus, stranger_excerpts),
            *build_mature_trials(corpus),
            *build_stress_trials(corpus),
        ]
        print(f"{directory.name}, defaults  {format_row(trials, base_model, HYPERPARAMETERS)}", flush=True)
        for change in filter(None, changes):
            name, _, value = change.partition("=")
            parameters = replace(HYPERPARAMETERS, **{name: ast.literal_eval(value)})
            print(f"{directory.name}, {change}  {format_row(trials, base_model, parameters)}", flush=True)


if __name__ == "__main__":
    main()
