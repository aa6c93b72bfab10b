"""The checks of Eq. 3, GAE, Eq. 5, the log-probability and the loss.

Each oracle uses another formulation than the solution and sauna.py do.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from sauna import Array, Config

from .comparison import Case, Mistakes, Sampler, compare_with_oracle, make_samplers


def make_variable(values: Array) -> Tensor:
    """An input whose gradient is compared."""
    return torch.tensor(values, requires_grad=True)


# ---- Exercise 1: Eq. 3 ---------------------------------------------------------------------------


def compute_surrogate(ratios: Tensor, advantages: Tensor, delta: float) -> Tensor:
    """The ratio is limited from above if A > 0, and from below if A < 0."""
    upper, lower = ratios.clamp(max=1 + delta), ratios.clamp(min=1 - delta)
    return torch.where(advantages > 0, upper, lower) * advantages


def sample_ratios(sampler: Sampler) -> tuple[Array, float]:
    """Ratios and δ. No ratio equals 1 ± δ, where the gradient is not defined."""
    if sampler.is_simple:
        ratios = sampler.rng.choice([0.25, 0.75, 0.95, 1, 1.25, 2], sampler.size)
        return ratios, float(sampler.rng.choice([0.1, 0.2, 0.5]))
    return np.exp(sampler.sample_array(sampler.sample_scale(0.05, 3))), sampler.sample_fraction()


def generate_surrogate_cases() -> Iterator[Case]:
    for sampler in make_samplers():
        ratios, delta = sample_ratios(sampler)
        advantages = torch.tensor(sampler.sample_array(sampler.sample_scale()))
        yield {"ratios": make_variable(ratios), "advantages": advantages, "delta": delta}


def check_surrogate(answer: Callable) -> None:
    oracle = compute_surrogate
    mistakes = {
        "nothing is clipped.": lambda r, a, d: r * a,
        "the min is missing: a move in the wrong direction is never clipped.": lambda r, a, d: (
            r.clamp(1 - d, 1 + d) * a
        ),
        "when A < 0 the bound is (1 - delta) * A.": lambda r, a, d: (r * a).minimum((1 + d) * a),
        "multiply by A before the min.": lambda r, a, d: r.clamp(max=1 + d) * a,
        "the sign is flipped: Eq. 3 is maximized.": lambda r, a, d: -oracle(r, a, d),
        "do not take the mean: return one value per step.": lambda *x: oracle(*x).mean(),
        "delta is fixed at 0.2: use the argument.": lambda r, a, d: oracle(r, a, 0.2),
        "the lower bound is fixed at 0.8: it is 1 - delta.": lambda r, a, d: torch.where(
            a > 0, oracle(r, a, d), oracle(r, a, 0.2)
        ),
    }
    hint = "take the minimum of ratio * A and its bound, which depends on the sign of A."
    compare_with_oracle(answer, oracle, generate_surrogate_cases(), hint, mistakes)


# ---- Exercise 2: GAE -----------------------------------------------------------------------------


def compute_advantages(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """The forward sum of the definition, without the backward recursion."""
    td_errors = rewards + gamma * next_values * ~terminated - values
    ends = np.append(np.flatnonzero(terminated | truncated), len(rewards) - 1)
    tails = [td_errors[t : ends[ends >= t][0] + 1] for t in range(len(rewards))]
    return np.array([tail @ (gamma * lam) ** np.arange(len(tail)) for tail in tails])


# Three common mistakes, with the same parameters. `term` is terminated, and `trunc` is truncated.


def add_next_td_error(
    r: Array, v: Array, n: Array, term: Array, trunc: Array, gamma: float, lam: float
) -> Array:
    td_errors = compute_advantages(r, v, n, term, trunc, gamma, 0)
    return td_errors + gamma * lam * ~(term | trunc) * np.append(td_errors[1:], 0)


def omit_gamma_from_sum(
    r: Array, v: Array, n: Array, term: Array, trunc: Array, gamma: float, lam: float
) -> Array:
    return compute_advantages(r, v, gamma * n, term, trunc, 1, lam)


def add_next_return(
    r: Array, v: Array, n: Array, term: Array, trunc: Array, gamma: float, lam: float
) -> Array:
    extra_rewards = gamma * lam * ~(term | trunc) * np.append(v[1:], 0)
    return compute_advantages(r + extra_rewards, v, n, term, trunc, gamma, lam)


def generate_gae_cases() -> Iterator[Case]:
    for sampler in make_samplers():
        scale, end_probability = sampler.sample_scale(), sampler.rng.choice([0.02, 0.15, 0.4])
        rewards, values, next_values = (sampler.sample_array(scale) for _ in range(3))
        terminated, truncated = sampler.rng.random((2, sampler.size)) < end_probability
        continues = np.flatnonzero(~(terminated | truncated)[:-1])
        next_values[continues] = values[continues + 1]  # as in a real rollout
        case: Case = {"rewards": rewards, "values": values, "next_values": next_values}
        case |= {"terminated": terminated, "truncated": truncated}
        yield case | {"gamma": sampler.sample_fraction(), "lam": sampler.sample_fraction()}


def check_gae(answer: Callable) -> None:
    oracle: Callable = compute_advantages
    mistakes: dict[str, Callable] = {
        "that is the return: subtract V(s).": lambda *x: oracle(*x) + x[1],
        "the result is in reverse order.": lambda *x: oracle(*x)[::-1],
        "lambda is missing.": lambda *x: oracle(*x[:-1], 1),
        "that is only the TD error: add the later ones.": lambda *x: oracle(*x[:-1], 0),
        "gamma is missing from the sum.": omit_gamma_from_sum,
        "do not bootstrap from a terminal state.": lambda r, v, n, term, trunc, *x: oracle(
            r, v, n, term & False, term | trunc, *x
        ),
        "a time limit is not a terminal state: bootstrap there.": lambda r, v, n, term, trunc, *x: (
            oracle(r, v, n, term | trunc, trunc, *x)
        ),
        "the sum must stop at a time limit too.": lambda r, v, n, term, trunc, *x: oracle(
            r, v, n, term, trunc & False, *x
        ),
        "after a truncation values[t + 1] is from a new episode: use next_values[t].": (
            lambda r, v, n, *x: oracle(r, v, np.append(v[1:], n[-1]), *x)
        ),
        "the loop carries the TD error: it must carry the advantage.": add_next_td_error,
        "the loop carries A + V: it must carry the advantage alone.": add_next_return,
    }
    hint = "A_t = delta_t + gamma * lam * A_(t+1), and A_(t+1) counts as 0 after an episode's end."
    compare_with_oracle(answer, oracle, generate_gae_cases(), hint, mistakes)


# ---- Exercise 3: Eq. 5 ---------------------------------------------------------------------------


def compute_vex(returns: Array, values: Array) -> float:
    squared_error = math.dist(returns.tolist(), values.tolist()) ** 2
    return 1 - squared_error / len(returns) / statistics.pvariance(returns.tolist())


def generate_vex_cases() -> Iterator[Case]:
    for sampler in make_samplers():
        scale = sampler.sample_scale(0.1)
        returns = sampler.sample_array(scale) + 3 * sampler.sample_array(scale, (1,))
        values = returns + sampler.sample_array(scale * sampler.sample_scale(0.1, 100))
        if returns.std() > 0.3 * scale:
            yield {"returns": returns, "values": values}


def check_vex(answer: Callable) -> None:
    def replace_denominator(denominator: Callable) -> Callable:
        return lambda r, v: 1 - np.sum((r - v) ** 2) / np.sum(denominator(r, v))

    mistakes = {
        "the variance of the errors ignores a constant offset: use their squares.": lambda r, v: (
            1 - np.var(r - v) / np.var(r)
        ),
        "that is the unexplained fraction: subtract it from 1.": lambda *x: 1 - compute_vex(*x),
        "Vex can be negative: do not clip it.": lambda *x: max(compute_vex(*x), 0),
        "divide by the variance of the returns, not of the values.": replace_denominator(
            lambda r, v: (v - v.mean()) ** 2
        ),
        "square the deviations in the denominator.": replace_denominator(
            lambda r, v: abs(r - r.mean())
        ),
        "the denominator uses the mean return, not the median.": replace_denominator(
            lambda r, v: (r - np.median(r)) ** 2
        ),
        "one sum is divided by n and the other by n - 1.": replace_denominator(
            lambda r, v: len(r) * r.var(ddof=1)
        ),
    }
    hint = "divide the sum of squared errors by the returns' sum of squared deviations."
    compare_with_oracle(answer, compute_vex, generate_vex_cases(), hint, mistakes)


# ---- Exercise 9: the log-probability -------------------------------------------------------------


def compute_log_prob(actions: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    return Normal(mean, log_std.exp()).log_prob(actions).sum(1)


def generate_log_prob_cases() -> Iterator[Case]:
    for sampler in make_samplers():
        shape = sampler.size, int(sampler.rng.integers(1, min(sampler.size + 2, 18)))
        log_std = sampler.sample_array(0.5 if sampler.is_simple else 2, shape[1:])
        mean = sampler.sample_array(sampler.sample_scale(0.1, 10), shape)
        deviations = sampler.sample_array(sampler.sample_scale(0.1, 30), shape)
        actions = mean + deviations * (1 if sampler.is_simple else np.exp(log_std))
        variables = {"mean": make_variable(mean), "log_std": make_variable(log_std)}
        yield {"actions": torch.tensor(actions), **variables}


def check_log_prob(answer: Callable) -> None:
    oracle: Callable = compute_log_prob
    mistakes: Mistakes = {
        "the sign is flipped.": lambda a, m, s: -oracle(a, m, s),
        "that is the density: return its logarithm.": lambda a, m, s: oracle(a, m, s).exp(),
        "sum over the action's dimensions.": lambda a, m, s: Normal(m, s.exp()).log_prob(a),
        "sum over the dimensions: do not average.": lambda a, m, s: oracle(a, m, s) / len(s),
        "the term -log_std is missing.": lambda a, m, s: oracle(a, m, s) + s.sum(),
        "the constant -log(2 pi) / 2 is missing.": lambda a, m, s: (
            oracle(a, m, s) + len(s) * math.log(2 * math.pi) / 2
        ),
        "divide the squared deviation by the variance, exp(2 * log_std).": lambda a, m, s: (
            oracle(a, m, s / 2) - s.sum() / 2
        ),
        "the density underflows to 0: stay in log space.": lambda a, m, s: (
            oracle(a, m, s).exp().log()
        ),
    }
    hint = "each dimension adds -z^2 / 2 - log_std - log(2 pi) / 2, with z = (action - mean) / std."
    compare_with_oracle(answer, oracle, generate_log_prob_cases(), hint, mistakes)


# ---- Exercise 11: Eqs. 6–8 -----------------------------------------------------------------------

BATCH_FIELDS = "log_probs", "advantages", "returns", "vex"


def call_loss(loss: Callable, *arguments: Tensor) -> Tensor:
    """Group the flat arguments of a case into `batch` and `config`."""
    batch = SimpleNamespace(**dict(zip(BATCH_FIELDS, arguments[3:7])))
    clip, c1, c2 = map(float, arguments[7:])
    return loss(*arguments[:3], batch, Config(clip=clip, c1=c1, c2=c2), compute_surrogate)


def compute_loss(
    log_probs: Tensor,
    values: Tensor,
    vexes: Tensor,
    batch: SimpleNamespace,
    config: Config,
    surrogate: Callable,
    weights: tuple[float, float, float] = (1, 1, 1),
) -> Tensor:
    """The loss, with each of its three terms multiplied by a weight."""
    ratios = log_probs.exp() / batch.log_probs.exp()
    value_errors, vex_errors = values - batch.returns, vexes - batch.vex
    total = -weights[0] * surrogate(ratios, batch.advantages, config.clip).sum()
    total += weights[1] * config.c1 * value_errors.dot(value_errors)
    return (total + weights[2] * config.c2 * vex_errors.dot(vex_errors)) / len(values)


def generate_loss_cases() -> Iterator[Case]:
    for sampler in make_samplers():
        ratios, clip = sample_ratios(sampler)
        old_log_probs = sampler.sample_array(sampler.sample_scale(0.1, 5))
        scale = sampler.sample_scale(0.01, 100)
        values, vexes, advantages, returns = (sampler.sample_array(scale) for _ in range(4))
        variables = old_log_probs + np.log(ratios), values, vexes
        vex = np.repeat(sampler.sample_array(scale, (1,)), sampler.size)
        case: Case = dict(zip(["log_probs", "values", "vexes"], map(make_variable, variables)))
        for name, column in zip(BATCH_FIELDS, [old_log_probs, advantages, returns, vex]):
            case[f"batch.{name}"] = torch.tensor(column)
        c1, c2 = (2 * sampler.sample_fraction() for _ in range(2))
        yield case | {"config.clip": clip, "config.c1": c1, "config.c2": c2}


def check_loss(answer: Callable) -> None:
    wrong_weights = {
        "that is the objective: an optimizer minimizes, so negate it.": (-1, -1, -1),
        "the surrogate is maximized, so its sign in the loss is negative.": (-1, 1, 1),
        "both squared errors are minimized, so their sign in the loss is positive.": (1, -1, -1),
        "the value loss, Eq. 7, is missing.": (1, 0, 1),
        "the Vex loss, Eq. 8, is missing.": (1, 1, 0),
        "Eq. 7 has no factor of 1/2 besides c1.": (1, 0.5, 1),
    }
    mistakes: dict[str, Callable] = {
        text: partial(call_loss, partial(compute_loss, weights=weights))
        for text, weights in wrong_weights.items()
    }
    oracle: Callable = partial(call_loss, compute_loss)
    mistakes["average over the minibatch: do not sum."] = lambda *x: oracle(*x) * len(x[0])
    mistakes["the ratio is inverted: it is new over old."] = lambda new, v, e, old, *x: oracle(
        old, v, e, new, *x
    )
    hint = "the ratio is exp(new - old log-probability), and each term is a mean over the steps."
    compare_with_oracle(partial(call_loss, answer), oracle, generate_loss_cases(), hint, mistakes)
