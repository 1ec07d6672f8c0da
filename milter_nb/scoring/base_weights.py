"""Loads the base model from base_weights.toml, which `benchmarks/fit_base_model.py` writes."""

import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from milter_nb.features.fact_names import VALUE_ID_COUNT, VALUE_NAMES
from milter_nb.models.base_model import BaseModel

BASE_WEIGHTS_FILE = Path(__file__).with_suffix(".toml")


@cache
def load_base_model() -> BaseModel:
    table = tomllib.loads(BASE_WEIGHTS_FILE.read_text(encoding="utf-8"))
    weights, ham_rates = np.zeros(VALUE_ID_COUNT), np.ones(VALUE_ID_COUNT)
    for name, (weight, ham_rate) in table["features"].items():
        value_id = VALUE_NAMES.index(name)
        weights[value_id], ham_rates[value_id] = weight, ham_rate
    return BaseModel(weights, table["bias"], ham_rates)
