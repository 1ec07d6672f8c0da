"""Every tuned number of the models. `python -m benchmarks.ablation` measures the effect of changing one."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hyperparameters:
    """Margins are in the units of the SVMs: about +1 for typical spam, and -1 for typical ham."""

    # The five SVMs.
    view_weights: tuple[float, ...] = (1.2, 0.65, 1.0, 1.2, 0.75)
    cost: float = 40.0
    recency: float = 1.0  # The newest example weighs e**recency times the oldest.
    smoothing_factor: float = 0.3  # Times the `smoothing` setting.
    # The cost of a background example, with no spam and from `full_background_spam_count` on. Between them it
    # rises with the square of the spam count, so that more spam does not outweigh the background.
    bulk_background_costs: tuple[float, float] = (0.08, 0.25)
    personal_background_costs: tuple[float, float] = (0.0, 3.0)
    full_background_spam_count: float = 120.0

    # The base model. Its weight in the margin halves at `base_half_life` spam examples.
    base_weight: float = 0.14
    base_half_life: float = 150.0
    base_separation: float = 6.0  # It gets less weight if the mean log odds of the classes differ less.
    base_threshold: float = 2.0  # The log odds from which it flags alone, once ham has checked it.
    unchecked_base_threshold: float = 2.5
    base_log_odds_factor: float = 2.0  # Alone, its log odds are scaled by this.
    base_prior_count: float = 20.0  # These two are the arguments of `BaseModel.adapt_to_ham`.
    base_rate_tolerance: float = 2.0

    # The threshold is a linear function of the held-out ham margins and the log of the spam count.
    ham_quantile: float = 0.99
    ham_factor: float = 0.5
    threshold_offset: float = -0.38
    threshold_growth: float = 0.125
    threshold_range: tuple[float, float] = (-0.25, 0.7)
    log_odds_per_margin: float = 10.0

    # Guards in inference. Each pair is the range of margins over which the guard goes from off to full.
    empty_view_margin: float = -0.4  # The threshold can be negative, and no evidence must not mean spam.
    max_structural_margin: float = 1.0
    max_span_margin: float = 0.5
    dilution_range: tuple[float, float] = (0.15, 0.6)
    subject_range: tuple[float, float] = (-1.1, -0.4)  # A subject typical of ham turns that guard off.
    familiar_header_range: tuple[float, float] = (-0.2, -0.8)

    # Label noise.
    min_spam_margin: float = 0.25  # Ham above this, and within `spam_spread` of the median spam, is an error.
    spam_spread: float = 0.4
    max_ham_margin: float = -0.6  # Spam below this is an error.
    max_error_rate: float = 0.003  # Above this share of the ham, those two margins drop by `noise_offset`.
    noise_offset: float = 0.4
    regular_ham_count: int = 3  # The ham of a sender with this many, and no spam, is never an error.
    min_relay_ratio: float = 10.0  # A relay is muted if its share of spam is this many times that of ham.
    dispute_margin: float = 0.3
    max_disputed_rates: tuple[float, float] = (0.5, 0.2)  # Of one user's ham, and of their spam.


HYPERPARAMETERS = Hyperparameters()
