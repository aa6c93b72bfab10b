"""The probability that a run of one method beats a run of another, with a 95% interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import beta, rankdata

import sauna

Samples = Sequence[np.ndarray]  # for each task, one score per seed
MIN_SEED_COUNT = 3  # for an interval
MARGIN = 0.15  # a probability within this of 0.5 is a small difference
UNDECIDED = "cannot tell at this size"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    pair_count: float = 0  # the effective number of independent pairs of runs

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


def compute_interval(probability: float, pair_count: float) -> Estimate:
    """The Clopper–Pearson interval of a fraction of wins in `pair_count` independent pairs."""
    wins, losses = probability * pair_count, (1 - probability) * pair_count
    low = beta.ppf(0.025, wins, losses + 1) if wins > 0 else 0
    high = beta.ppf(0.975, wins + 1, losses) if losses > 0 else 1
    return Estimate(probability, float(low), float(high), pair_count)


def compute_win_rates(scores: np.ndarray, opponents: np.ndarray) -> np.ndarray:
    """The fraction of `opponents` that each score beats. A tie counts half."""
    joint_ranks = rankdata(np.concatenate([scores, opponents]))[: len(scores)]
    return (joint_ranks - rankdata(scores)) / len(opponents)


def estimate_improvement(a: Samples, b: Samples) -> Estimate:
    """The probability that a run of A beats a run of B on a random task, from all pairs of runs.

    Its interval is that of a binomial fraction with the same variance. The effective number of
    pairs is at least the number of seeds, which is the worst case for any distribution. It is at
    most 1.5 times that at 0.5, as for equal distributions, and less toward 0 and 1, where few seeds
    can miss a whole cluster of scores. A bootstrap is too narrow in that case.
    """
    if not all(np.isfinite(scores).all() for scores in (*a, *b)):
        raise sauna.Error("a score is NaN or infinite: no episode of that run ended")
    wins, losses = list(map(compute_win_rates, a, b)), list(map(compute_win_rates, b, a))
    probability = float(np.mean([rates.mean() for rates in wins]))
    variance = sum(rates.var(ddof=1) / len(rates) for rates in wins + losses) / len(a) ** 2
    minimum = len(a) ** 2 / sum(1 / min(len(x), len(y)) for x, y in zip(a, b))
    bernoulli_variance = probability * (1 - probability)
    pair_count = bernoulli_variance / variance if variance else minimum
    maximum = minimum * (1 + 2 * bernoulli_variance)
    return compute_interval(probability, float(np.clip(pair_count, minimum, maximum)))


def compute_difference_p_value(a: Samples, b: Samples, permutation_count: int = 100_000) -> float:
    """A two-sided test of P = 0.5, from random permutations of the runs within each task."""
    rng, observed, permuted = np.random.default_rng(0), 0.0, np.zeros(permutation_count)
    for x, y in zip(a, b):
        # With ranks centered and scaled like this, the sum of A's is P − 0.5.
        ranks = rankdata(np.concatenate([x, y]))
        ranks = (ranks - ranks.mean()) / (len(x) * len(y))
        observed += ranks[: len(x)].sum()
        permuted += rng.permuted(np.tile(ranks, (permutation_count, 1)), axis=1)[:, : len(x)].sum(1)
    extreme_count = np.sum(abs(permuted) >= abs(observed) - 1e-9)
    return float(1 + extreme_count) / (1 + permutation_count)


def compute_bound_p_value(estimate: Estimate) -> float:
    """Twice the p-value of P ≥ 0.5 + MARGIN. It is under 0.05 if the interval ends below that."""
    wins, losses = estimate.value * estimate.pair_count, (1 - estimate.value) * estimate.pair_count
    return min(1.0, 2 * float(beta.sf(0.5 + MARGIN, wins + 1, losses))) if losses > 0 else 1.0


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Multiply the smallest of n by n, the next by n − 1, and so on, without changing the order."""
    order = np.argsort(p_values)
    scaled = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return scaled.clip(max=1)[np.argsort(order)].tolist()


def classify_difference(estimate: Estimate) -> str:
    if estimate.low > 0.5:
        return "better"
    if estimate.high < 0.5:
        return "worse"
    is_small = estimate.low > 0.5 - MARGIN and estimate.high < 0.5 + MARGIN
    return "no large difference" if is_small else UNDECIDED


def estimate_required_seeds(estimate: Estimate, seed_count: int) -> int:
    """The fewest seeds per task that give a verdict, if the probability stays as it is."""
    required, pairs_per_seed = seed_count, estimate.pair_count / seed_count
    while classify_difference(estimate) == UNDECIDED:
        required += 1
        estimate = compute_interval(estimate.value, required * pairs_per_seed)
    return required


def classify_improvement_claim(estimate: Estimate) -> str:
    """On the claim that A beats B. It fails once all but a small advantage is excluded."""
    if estimate.low > 0.5:
        return "holds"
    return "does not hold" if estimate.high < 0.5 + MARGIN else UNDECIDED


def classify_no_change_claim(estimate: Estimate) -> str:
    """On the claim that A and B do as well. A wide interval around 0.5 does not show that."""
    if estimate.low > 0.5 - MARGIN and estimate.high < 0.5 + MARGIN:
        return "holds"
    return UNDECIDED if estimate.low <= 0.5 <= estimate.high else "does not hold"
