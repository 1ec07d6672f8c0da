"""The result types of scoring."""

from typing import NamedTuple

from milter_nb.features.extractor import Feature
from milter_nb.probability import sigmoid


class Verdict(NamedTuple):
    """The classification of a message. `score` is in log odds, and `limit` names a parser limit it hit."""

    name: str  # spam, unsure, ham or unscored
    score: float | None = None
    reason: str | None = None  # Why the message is unscored, or the rule that overrode the model.
    limit: str | None = None

    @property
    def probability(self) -> float:
        return sigmoid(self.score or 0.0)


class Cause(NamedTuple):
    """The total `weight` that one part of a message contributes to its score."""

    place: str  # A header's name, "text", "doubtful text", "link", "HTML", "fact", or a verdict's reason.
    text: str
    weight: float


class Explanation(NamedTuple):
    """A `verdict` with its terms: the score is `bias` plus the sum of `weights`."""

    verdict: Verdict
    bias: float
    weights: dict[Feature, float]
    causes: list[Cause]  # The same weights, summed by source. An overriding rule comes first.
    remarks: list[str]  # Complete sentences, such as why an allow entry did not apply.
