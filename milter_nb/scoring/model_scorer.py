"""Scores excerpts with the published model, and with the base model before there is one."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from milter_nb.config import DEFAULT_MODEL, Settings
from milter_nb.errors import StoreError
from milter_nb.features.attribution import FeatureAttribution, Source
from milter_nb.features.extractor import FEATURE_CONFIGS, Extractor, Feature
from milter_nb.features.fact_names import CLIENT_NAME, TLS, UNKNOWN_ID, VALUE_ID_COUNT, VALUE_NAMES
from milter_nb.message.reader import Reader
from milter_nb.models.base_model import sum_weights
from milter_nb.models.calibration import compute_bias
from milter_nb.models.fused import build_guards
from milter_nb.models.hyperparameters import HYPERPARAMETERS
from milter_nb.models.inference import Model, compute_contributions, compute_log_odds, create_scratch
from milter_nb.probability import logit
from milter_nb.scoring.base_weights import load_base_model
from milter_nb.scoring.verdict import Cause, Verdict
from milter_nb.stats.clients import MIN_DELIVERIES
from milter_nb.store.model_file import ModelFile

_DEFAULT_UNSURE_THRESHOLDS = {"fused": 0.5, "bernoulli": 0.5, "multinomial": 0.01}
_UNTRAINED = Verdict("unscored", reason="untrained")


class ModelScorer:
    """Scores excerpts with the model file at `path`, which stays memory-mapped until `close`.

    With no `path`, or too few examples, `fused` scores with its base model alone, and only mail whose
    connection is known.
    """

    def __init__(self, path: Path | None, settings: Settings) -> None:
        self._model_file = ModelFile(path) if path else None
        summary = self._model_file and self._model_file.summary
        self.name = name = summary.model if summary else settings.model or DEFAULT_MODEL
        parameters = summary.parameters if summary else {}
        counts = (summary.spam, summary.ham) if summary else (0, 0)
        self._has_enough_examples = not any(settings.count_missing_examples(name, *counts))
        self.knows_route = parameters.get("connection_count", 0) >= MIN_DELIVERIES  # From the site's ham.
        self.spam_log_odds = logit(settings.spam_threshold)
        self.unsure_log_odds = min(
            logit(settings.unsure_threshold or _DEFAULT_UNSURE_THRESHOLDS[name]), self.spam_log_odds
        )
        self._extractor = Extractor(FEATURE_CONFIGS[name], summary.phrases if summary else ())
        self._model: Model | None = None
        self._base_weights, self._base_bias = np.zeros(VALUE_ID_COUNT), 0.0
        self._is_base_only = name == "fused" and not self._has_enough_examples and not settings.min_lessons
        if self._model_file and "views" in parameters and (self._has_enough_examples or name != "fused"):
            self._load_site_model(self._model_file, path)
        if self._is_base_only or (self._model and name == "fused"):
            self._load_base_model(parameters, settings.prior)

    def _load_site_model(self, model_file: ModelFile, path: Path | None) -> None:
        parameters, config = model_file.summary.parameters, self._extractor.config
        weights = np.frombuffer(model_file.get_array("weights"), np.int32)
        views = np.array(parameters["views"], np.float64)
        if len(weights) != config.view_count << config.bits or views.shape != (config.view_count, 2):
            del weights
            self.close()
            raise StoreError(f"{path} has the wrong size. Remove it and run milter-nb-train.")
        guards = build_guards(HYPERPARAMETERS) if parameters["normalised"] else np.zeros(0)
        self._model = Model(weights, views, parameters["bias"], guards)
        self._scratch = create_scratch(self._model)

    def _load_base_model(self, parameters: dict[str, Any], prior: float | None) -> None:
        """Scale the base model's weights and bias to log odds of the final score."""
        base_model = load_base_model()
        weights = base_model.weights
        if self._model_file:  # It has them as adapted to the site's ham.
            stored = np.frombuffer(self._model_file.get_array("base_weights"), np.float64)
            weights = stored if len(stored) == VALUE_ID_COUNT else weights
        gain = HYPERPARAMETERS.base_log_odds_factor if self._is_base_only else parameters["base_gain"]
        self._base_weights, self._base_bias = gain * weights, gain * base_model.bias
        if self._is_base_only:
            threshold = parameters.get("base_threshold", 0)
            if not self.knows_route:
                threshold = max(threshold, HYPERPARAMETERS.unchecked_base_threshold)
            self._base_bias += compute_bias(threshold, gain, prior)

    def close(self) -> None:
        self._model = None
        if self._model_file:
            self._model_file.close()

    def score(self, excerpt: bytes, limit: str | None = None) -> Verdict:
        """Return the verdict for `excerpt`. `limit` names the parser limit that the message hit, if any."""
        if not (self._model or self._is_base_only):
            return _UNTRAINED
        features, value_ids = self._extractor.extract_features(excerpt), self._extractor.value_ids
        score = self._base_bias + sum_weights(self._base_weights, value_ids)
        if self._model:
            score += compute_log_odds(*self._model, *features, 0, self._scratch)
        elif not self._has_connection():
            return _UNTRAINED
        if score >= self.spam_log_odds and (self._has_enough_examples or self._is_base_only):
            return Verdict("spam", score, None, limit)
        return Verdict("unsure" if score >= self.unsure_log_odds else "ham", score, None, limit)

    def _has_connection(self) -> bool:
        """Return whether the last excerpt has TLS or client name evidence."""
        return bool((self._extractor.value_ids[[TLS, CLIENT_NAME]] != UNKNOWN_ID).any())

    def compute_feature_weights(self, excerpt: bytes) -> tuple[float, dict[Feature, float]]:
        """Return the bias and the weight of each feature of `excerpt`."""
        weights: defaultdict[Feature, float] = defaultdict(float)
        if (score := self.score(excerpt).score) is None:
            return 0.0, weights
        if self._model:
            attribution, contributions = self._attribute_score(self._model, excerpt)
            for feature, weight in zip(attribution.list_features(), contributions, strict=True):
                weights[feature] += weight
        for name, weight in self._list_base_contributions():
            weights[Feature("fact", name)] += weight
        return score - sum(weights.values()), weights  # The bias includes the constant for each empty view.

    def compute_causes(self, excerpt: bytes) -> list[Cause]:
        """Return the weights of `excerpt` summed by header, line or structural feature, largest first."""
        weights: defaultdict[Source, float] = defaultdict(float)
        if self.score(excerpt).score is None:
            return []
        if self._model:
            attribution, contributions = self._attribute_score(self._model, excerpt)
            for sources, weight in zip(attribution.list_sources(), contributions, strict=True):
                for source in sources:
                    weights[source] += weight / len(sources)
        for name, weight in self._list_base_contributions():
            weights[Source("fact", name)] += weight
        return sorted(
            (Cause(*source, weight) for source, weight in weights.items()),
            key=lambda cause: -abs(cause.weight),
        )

    def _attribute_score(self, model: Model, excerpt: bytes) -> tuple[FeatureAttribution, list[float]]:
        feature_indices, view_offsets, attribution = self._extractor.extract_with_attribution(excerpt)
        compute_log_odds(*model, feature_indices, view_offsets, 0, self._scratch)
        return attribution, compute_contributions(
            model, feature_indices, view_offsets, self._scratch
        ).tolist()

    def _list_base_contributions(self) -> list[tuple[str, float]]:
        """Return the name and weight of each structural feature of the last excerpt that has a weight."""
        weights = self._base_weights
        return [
            (VALUE_NAMES[each], float(weights[each])) for each in self._extractor.value_ids if weights[each]
        ]


def warm_up_kernels() -> None:
    """Compile or load every kernel that scoring needs, so that no message waits for it."""
    config = FEATURE_CONFIGS["fused"]
    extractor = Extractor(config, ())
    weights = np.zeros(config.view_count << config.bits, np.int32)
    weights.flags.writeable = False  # Like a mapped array, or Numba compiles another specialization.
    model = Model(weights, np.zeros((config.view_count, 2)), 0.0, build_guards(HYPERPARAMETERS))
    compute_log_odds(
        *model, *extractor.extract_features(Reader().warm_up().excerpt), 0, create_scratch(model)
    )
    sum_weights(load_base_model().weights, extractor.value_ids)
