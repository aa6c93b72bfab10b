"""The statistics against hand-worked values, and their coverage by simulation."""

import numpy as np
import pytest
from pytest import approx
from scipy.stats import binomtest, mannwhitneyu, norm

import sauna
from experiments.analysis import statistics
from experiments.analysis.statistics import Estimate, compute_interval, estimate_improvement


def test_the_probability_by_hand():
    a, b = [np.array([1, 3]), np.array([9, 9])], [np.array([1, 2]), np.array([0, 0, 0])]
    assert estimate_improvement(a, b).value == approx((2.5 / 4 + 1) / 2)


def test_equal_distributions_give_the_mann_whitney_statistic_and_its_standard_error():
    x, y = np.random.default_rng(0).normal(size=(2, 300))
    estimate = estimate_improvement([x], [y])
    assert estimate.value == approx(mannwhitneyu(x, y).statistic / 300**2)
    assert estimate.high - estimate.low == approx(2 * 1.96 * (601 / 12) ** 0.5 / 300, rel=0.05)


@pytest.mark.parametrize("wins", [0, 3, 10])
def test_against_a_constant_baseline_the_interval_is_the_exact_binomial_one(wins):
    estimate = estimate_improvement([(np.arange(10) < wins) * 1.0], [np.full(30, 0.5)])
    assert estimate[:3] == approx((wins / 10, *binomtest(wins, 10).proportion_ci()))


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_a_non_finite_score_is_an_error(score):
    with pytest.raises(sauna.Error, match="NaN or infinite"):
        estimate_improvement([np.array([1, 2, score])], [np.ones(3)])


@pytest.mark.parametrize("seed_count", [3, 5, 6, 10])
def test_a_larger_lead_never_lowers_the_interval(seed_count):
    scores = np.arange(seed_count)
    estimates = [estimate_improvement([scores + lead], [scores]) for lead in np.arange(0, 11, 0.5)]
    assert [x.low for x in estimates] == sorted(x.low for x in estimates)


# Mixtures of normals, as (weight, mean, standard deviation).
NORMAL, TIGHT = [(1, 2500, 500)], [(1, 1800, 20)]
TWO_CLUSTERS = [(0.7, 1700, 60), (0.3, 4500, 500)]  # like HalfCheetah's scores
PAIRS = [
    (NORMAL, NORMAL),
    ([(1, 3200, 500)], NORMAL),
    (NORMAL, TIGHT),
    (TWO_CLUSTERS, TWO_CLUSTERS),
    ([(0.3, 1700, 60), (0.7, 4500, 500)], TWO_CLUSTERS),
    (TWO_CLUSTERS, TIGHT),
]


def draw_scores(rng, mixture, shape):
    weights, means, deviations = np.array(mixture).T
    clusters = rng.choice(len(mixture), shape, p=weights)
    return rng.normal(means[clusters], deviations[clusters])


@pytest.mark.parametrize(
    "seed_count, task_count", [(3, 1), (4, 1), (6, 1), (10, 1), (20, 1), (6, 3)]
)
@pytest.mark.parametrize("a, b", PAIRS)
def test_a_95_percent_interval_covers_at_least_93_percent(a, b, seed_count, task_count):
    truth = sum(w * v * norm.cdf((m - n) / np.hypot(s, t)) for w, m, s in a for v, n, t in b)
    rng, shape = np.random.default_rng(0), (400, task_count, seed_count)
    estimates = map(estimate_improvement, draw_scores(rng, a, shape), draw_scores(rng, b, shape))
    assert np.mean([x.low <= truth <= x.high for x in estimates]) >= 0.93


@pytest.mark.parametrize(
    "low, high, difference, improvement, no_change",
    [
        (0.51, 0.7, "better", "holds", "does not hold"),
        (0.2, 0.49, "worse", "does not hold", "does not hold"),
        (0.4, 0.6, "no large difference", "does not hold", "holds"),
        (0.3, 0.6, statistics.UNDECIDED, "does not hold", statistics.UNDECIDED),
        (0.4, 0.7, *[statistics.UNDECIDED] * 3),
    ],
)
def test_verdicts(low, high, difference, improvement, no_change):
    estimate = Estimate((low + high) / 2, low, high)
    assert statistics.classify_difference(estimate) == difference
    assert statistics.classify_improvement_claim(estimate) == improvement
    assert statistics.classify_no_change_claim(estimate) == no_change


def test_required_seeds_by_hand():
    # With only wins, the lower bound is 0.025^(1/n), which first exceeds 0.5 at n = 6.
    for probability in 0, 1:
        assert statistics.estimate_required_seeds(compute_interval(probability, 3), 3) == 6
    # At 0.5, the normal approximation needs (1.96 · 0.5 / 0.15)² = 43 pairs, here 2 for each seed.
    assert statistics.estimate_required_seeds(compute_interval(0.5, 6), 3) == approx(43 / 2, abs=3)
