"""Fits the base model and rewrites its table: python -m benchmarks.fit_base_model CORPUS...

Each CORPUS is one site's mail as its MX stored it, in the layout that `benchmarks.corpora` reads. The script
also prints how a fit to the other sites does on each.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.corpora import Corpus, extract_features, read_corpus
from milter_nb.features import fact_names as fact
from milter_nb.models.base_model import BaseModel
from milter_nb.models.calibration import compute_sender_weights
from milter_nb.models.hyperparameters import HYPERPARAMETERS
from milter_nb.scoring.base_weights import BASE_WEIGHTS_FILE
from milter_nb.training.background import load_background_mail

# These describe a site or its archive more than its spam: list archives strip HTML and signatures, for one.
EXCLUDED_COLUMNS = (
    *(fact.RETURN_PATH, fact.TO, fact.RECIPIENTS, fact.HEADERS, fact.TEXT_SIZE, fact.TOP_LEVEL_DOMAIN),
    *(fact.HTML, fact.LAYOUT, fact.SIGNATURE, fact.ATTACHMENT),
)
CONTENT_SCALE = (
    0.4  # Content transfers between sites less well than the connection, so it is regularized more.
)
L2_PENALTY = 0.001
MIN_HAM_RATE = 0.005
_NEWTON_STEPS = 15
_BIAS_SCALE = 10


def fit_base_model(corpora: list[Corpus]) -> BaseModel:
    """Both classes weigh the same, as do all sites within a class. The background ham is one site."""
    background = load_background_mail().excerpts
    corpora = [*corpora, Corpus(background, np.zeros(len(background), np.bool_))]
    batches = [extract_features(corpus.excerpts) for corpus in corpora]
    is_spam = np.concatenate([corpus.is_spam for corpus in corpora])
    sites = np.repeat(range(len(corpora)), [len(corpus.is_spam) for corpus in corpora])
    senders = np.concatenate([batch.sender_hashes for batch in batches])
    example_weights = np.zeros(len(is_spam))
    for label in False, True:
        for site in (site_ids := np.unique(sites[is_spam == label])):
            rows = (sites == site) & (is_spam == label)
            weights = compute_sender_weights(senders[rows])
            example_weights[rows] = weights / weights.sum() / len(site_ids)
    inputs = np.zeros((len(is_spam), fact.VALUE_ID_COUNT))
    np.put_along_axis(inputs, np.concatenate([batch.value_ids for batch in batches]), 1, axis=1)

    columns = fact.VALUE_COLUMNS
    scales = np.where(np.isin(columns, (fact.TLS, fact.CLIENT_NAME)), 1, CONTENT_SCALE)
    scales[np.isin(columns, EXCLUDED_COLUMNS)] = 0
    # An unknown connection scores like the first value of each feature, which is the one typical of ham.
    scales[[fact.UNKNOWN_ID, *fact.FIRST_VALUE_ID[[*fact.CONNECTION_COLUMNS]]]] = 0
    used = np.flatnonzero(scales)
    design = np.column_stack([inputs[:, used] * scales[used], np.full(len(is_spam), _BIAS_SCALE)])
    coefficients = np.zeros(len(used) + 1)
    for _ in range(_NEWTON_STEPS):
        probabilities = 1 / (1 + np.exp(-design @ coefficients))
        gradient = design.T @ (example_weights * (probabilities - is_spam)) + L2_PENALTY * coefficients
        hessian = design.T * (example_weights * probabilities * (1 - probabilities)) @ design
        coefficients -= np.linalg.solve(hessian + L2_PENALTY * np.eye(len(coefficients)), gradient)
    weights = np.zeros(fact.VALUE_ID_COUNT)
    weights[used] = coefficients[:-1] * scales[used]
    ham_rates = np.maximum(example_weights[~is_spam] @ inputs[~is_spam], MIN_HAM_RATE)
    return BaseModel(weights.round(2), round(_BIAS_SCALE * float(coefficients[-1]), 2), ham_rates.round(3))


def format_table(model: BaseModel) -> str:
    lines = [
        "# Written by benchmarks/fit_base_model.py. docs/models.md explains it, and names the corpora.",
        f"bias = {model.bias}",
        "",
        "[features]  # The weight in log odds of spam, and the frequency in ham.",
        *(
            f"{json.dumps(fact.VALUE_NAMES[index])} = [{model.weights[index]}, {model.ham_rates[index]}]"
            for index in np.argsort(-model.weights, kind="stable")
            if model.weights[index]
        ),
    ]
    return "\n".join(lines) + "\n"


def main(directories: list[str]) -> None:
    corpora = [read_corpus(Path(directory)) for directory in directories]
    for directory, corpus in zip(directories, corpora, strict=True) if len(corpora) > 2 else ():
        model = fit_base_model([other for other in corpora if other is not corpus])
        log_odds = model.compute_log_odds(extract_features(corpus.excerpts).value_ids)
        is_flagged = log_odds >= HYPERPARAMETERS.unchecked_base_threshold
        flagged = is_flagged[~corpus.is_spam].mean()
        missed = f"{np.mean(~is_flagged[corpus.is_spam]):.1%}" if corpus.is_spam.any() else "no"
        print(f"{directory}, left out: {missed} spam missed, {flagged:.2%} ham flagged")
    BASE_WEIGHTS_FILE.write_text(format_table(fit_base_model(corpora)), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
