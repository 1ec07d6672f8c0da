"""The built-in logistic regression over structural features, which needs no examples from the site."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milter_nb.models.inference import Floats
from milter_nb.native.jit import kernel


class BaseModel(NamedTuple):
    """The arrays are indexed by value ID. `ham_rates` has each value's frequency in the training ham."""

    weights: Floats
    bias: float
    ham_rates: Floats

    def compute_log_odds(self, value_ids: NDArray[np.integer]) -> Floats:
        """`value_ids` has a row per message."""
        return np.asarray(self.weights[value_ids].sum(axis=1) + self.bias)

    def adapt_to_ham(self, counts: Floats, totals: Floats, prior_count: float, tolerance: float) -> BaseModel:
        """Reduce each positive weight by the log of how much more common its value is in the site's ham.

        A value occurs in `counts` of the `totals` ham for which its feature is known. `prior_count`
        pseudo-examples at the built-in rate keep a few examples from deciding, and a ratio up to `tolerance`
        is normal variation between sites.
        """
        site_rates = (counts + prior_count * self.ham_rates) / (totals + prior_count)
        excess = np.log(np.maximum(site_rates / self.ham_rates / tolerance, 1))
        return self._replace(weights=self.weights - np.clip(self.weights, 0, excess))


@kernel
def sum_weights(weights: Floats, value_ids: NDArray[np.int64]) -> float:
    """Bounds: `weights` has an entry for every value ID."""
    total = 0.0
    for value_id in value_ids:
        total += weights[value_id]
    return total
