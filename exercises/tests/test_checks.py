"""Each check accepts correct answers in any style, and names the mistake in typical wrong ones."""

import math
import random
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal, Normal

import sauna
from exercises import bugs, solutions
from exercises.checks import CHECKS, check, compute_mark
from experiments.methods.filters import RunningMean
from experiments.methods.quantile import QuantileFilter


def edit_solution(number, *replacements):
    """The reference solution, with each (old, new) pair of strings replaced."""
    code = solutions.read_solution(number)[0]
    for old, new in zip(replacements[::2], replacements[1::2]):
        assert old in code
        code = code.replace(old, new)
    return solutions.load_reference(number, code)


def make_tracker(statistic):
    return type("Tracker", (list,), {"add": list.append, "value": lambda self: statistic(self)})


class SharedMedian(sauna.RunningMedian):
    lower, upper = [], []

    def __init__(self):
        pass


class SeparateHeadsAgent(nn.Module):
    def __init__(self, inputs, actions, hidden):
        super().__init__()
        self.vex, self.value, self.mean = (nn.Linear(hidden, size) for size in (1, 1, actions))
        self.second = nn.ModuleList(sauna.make_linear(hidden, hidden, 1.4) for _ in range(2))
        self.first = nn.ModuleList(nn.Linear(inputs, hidden) for _ in range(2))
        self.scale = nn.Parameter(torch.zeros(1, actions))

    def forward(self, x):
        a, c = (second(first(x).tanh()).tanh() for first, second in zip(self.first, self.second))
        return self.mean(a), self.scale[0], self.value(c)[:, 0], self.vex(c).squeeze(1)


def compute_surrogate_with_masks(ratios, advantages, delta):
    result, is_positive = torch.zeros(len(ratios)), advantages >= 0
    result[is_positive] = (ratios.clamp(max=1 + delta) * advantages)[is_positive]
    result[~is_positive] = (ratios.clamp(min=1 - delta) * advantages)[~is_positive]
    return result


def compute_gae_in_float32(rewards, values, next_values, terminated, truncated, gamma, lam):
    advantages = (rewards + gamma * next_values * (1 - terminated) - values).astype(np.float32)
    for t in range(len(rewards) - 2, -1, -1):
        advantages[t] += gamma * lam * (1 - (terminated[t] | truncated[t])) * advantages[t + 1]
    return advantages


def compute_sauna_loss(log_probs, values, vexes, batch, config, surrogate):
    return -sauna.objective(log_probs, values, vexes, batch, config)


NOISE = "mean[0] + log_std.exp() * torch.randn_like(log_std)"
CORRECT_ANSWERS = [
    (1, sauna.clipped_surrogate),
    (1, lambda r, a, d: torch.min(r * a, torch.where(a >= 0, (1 + d) * a, (1 - d) * a))),
    (1, lambda r, a, d: -torch.max(-a * r, -a * r.clip(1 - d, 1 + d)).float()),
    (1, compute_surrogate_with_masks),
    (2, sauna.gae),
    (2, compute_gae_in_float32),
    (3, sauna.variance_explained),
    (3, lambda r, v: 1 - np.mean((r - v) ** 2) / (np.var(r) + 1e-8)),
    (4, sauna.RunningMedian),
    (4, make_tracker(np.median)),
    (5, sauna.informative),
    (5, lambda vex, median, rho: np.abs(vex) >= rho * (np.abs(median) + 1e-8)),
    (6, " Shapes "),
    (7, RunningMean),
    (7, make_tracker(statistics.fmean)),
    (8, lambda vex, rate, rng: rng.uniform() < 1 - rate),
    (8, lambda vex, rate, rng: rng.binomial(1, 1 - rate)),
    (9, lambda a, m, s: sauna.Gaussian(m, s).log_prob(a)),
    (9, lambda a, m, s: MultivariateNormal(m, scale_tril=s.exp().diag()).log_prob(a)),
    (10, SeparateHeadsAgent),
    (10, ("self.critic(states)", "self.critic(states.float())")),
    (11, compute_sauna_loss),
    (12, (NOISE, "torch.distributions.Normal(mean, log_std.exp()).sample()[0]")),
    (12, (f"({NOISE}).numpy()", "np.random.normal(mean[0], log_std.exp())")),
    (12, ("return steps, accepted,", "return list(map(list, steps)), np.array(accepted),")),
    (13, QuantileFilter),
]
CARRY = "next_advantage = advantages[t]"
MEDIAN_TEST = "        if not steps or"
# An answer is a function, or the replacements that turn the solution into it.
WRONG_ANSWERS = [
    (1, lambda r, a, d: r.clamp(1 - d, 1 + d) * a, "the min is missing"),
    (1, lambda r, a, d: torch.min(r, r.clamp(1 - d, 1 + d)) * a, "multiply by A before"),
    (1, lambda *x: -sauna.clipped_surrogate(*x), "sign is flipped"),
    (1, lambda *x: sauna.clipped_surrogate(*x).mean(), "do not take the mean"),
    (1, lambda *x: sauna.clipped_surrogate(*x).detach(), "no gradient"),
    (1, lambda r, a, d: sauna.clipped_surrogate(r[:, None], a, d), "expected shape (1,)"),
    (1, ("1 - delta", "0.8"), "fixed at 0.8"),
    (1, ("1 + delta)", "1 + delta).detach() + ratios - ratios.detach()"), "respect to `ratios`"),
    (2, (CARRY, "next_advantage = td_error"), "carries the TD error"),
    (2, (CARRY, CARRY + " + values[t]"), "carries A + V"),
    (2, ("next_values[t]", "np.append(values, next_values[-1])[t + 1]"), "from a new episode"),
    (2, ("0.0 if terminated[t] else ", ""), "from a terminal state"),
    (2, ("if terminated[t] else", "if terminated[t] | truncated[t] else"), "bootstrap there"),
    (2, (" or truncated[t]", ""), "stop at a time limit"),
    (2, ("gamma * lam", "gamma"), "lambda is missing"),
    (2, ("gamma * lam", "lam"), "gamma is missing"),
    (2, ("return advantages", "return list(advantages)"), "needs a NumPy array"),
    (2, ("np.zeros(len(rewards))", "rewards"), "modifies its argument `rewards`"),
    (2, ("next_values[t]", "values[t + 1]"), "IndexError"),
    (3, lambda r, v: 1 - np.var(r - v) / np.var(r), "constant offset"),
    (3, lambda r, v: 1 - np.mean((r - v) ** 2) / np.var(v), "not of the values"),
    (3, lambda r, v: 1 - np.sum((r - v) ** 2) / np.sum(abs(r - r.mean())), "square the dev"),
    (3, ("np.mean", "np.median"), "not the median"),
    (3, lambda r, v: None, "`return` missing"),
    (3, lambda r, v: math.nan, "actual: nan"),
    (4, make_tracker(np.mean), "that is the mean"),
    (4, make_tracker(lambda x: sorted(x)[len(x) // 2]), "even count"),
    (4, make_tracker(lambda x: np.median(list(set(x)))), "a set drops"),
    (4, ("]) / 2", "]) // 2"), "// rounds"),
    (4, make_tracker(lambda x: statistics.median(x[-200:])), "middle of the sorted"),
    (4, SharedMedian, "share their data"),
    (5, ("abs(vex)", "vex"), "value of the prediction"),
    (5, ("abs(median)", "median"), "value of the median"),
    (5, ("1e-8", "0.1"), "not 1e-1"),
    (5, (">=", ">"), "use >="),
    (5, lambda vex, median, rho: abs(vex) >= rho * abs(median), "epsilon is missing"),
    (5, lambda vex, median, rho: abs(vex / median) >= rho, "ZeroDivisionError"),
    (6, "sign", "return falls"),
    (6, "other", "answer one of"),
    (7, sauna.RunningMedian, "still the median"),
    (7, ("total / self", "total // self"), "// rounds"),
    (7, make_tracker(lambda x: np.mean(list(set(x)))), "a set drops"),
    (8, lambda vex, rate, rng: rng.random() < rate, "fraction to reject"),
    (8, lambda vex, rate, rng: vex < 0 or rng.random() >= rate, "depends on `vex`"),
    (8, lambda vex, rate, rng: (rng.random() - (vex < 0) / 2) % 1 >= rate, "depends on `vex`"),
    (8, lambda vex, rate, rng: random.random() >= rate, "only from `rng`"),
    (8, lambda vex, rate, rng: True, "0.0% are rejected"),
    (8, lambda vex, rate, rng: rng.random() - rate, "True or False"),
    (9, (".sum(-1)", ".mean(-1)"), "do not average"),
    (9, (" - log_std -", " -"), "-log_std is missing"),
    (9, ("log_std.exp()", "log_std.exp().detach()"), "respect to `log_std`"),
    (9, lambda a, m, s: Normal(m, s.exp()).log_prob(a).exp().prod(1).log(), "underflows"),
    (10, ("nn.Parameter", "torch.clone"), "nn.Parameter of its own"),
    (10, ("output_size),", "output_size), nn.Tanh(),"), "nothing after the last layer"),
    (10, ("self.actor(states)", "self.actor(states).squeeze()"), "`mean` must have shape"),
    (10, ("hidden_size, hidden_size", "hidden_size, 64"), "RuntimeError"),
    (10, ("self.log_std = ", "self.critic[0] = self.actor[0]; self.log_std = "), "not share"),
    (10, ("self.log_std = ", "self.actor[2].weight.data *= 0; self.log_std = "), "start at 0"),
    (11, lambda *x: -compute_sauna_loss(*x), "negate it"),
    (11, (".mean()", ".sum()"), "do not sum"),
    (11, ("+ config.c2 * vex_loss", ""), "Eq. 8, is missing"),
    (11, ("(vexes -", "(vexes.detach() -"), "respect to `vexes`"),
    (11, ("log_probs - batch.log_probs", "batch.log_probs - log_probs"), "inverted"),
    (12, ("len(accepted) <", "len(steps) <"), "stop exactly"),
    (12, ("len(accepted) <", "len(accepted) <="), "stop exactly"),
    (12, ("len(accepted) < config.batch_size", "True"), "does not end"),
    (12, (" or truncated", ""), "call `env.reset` after"),
    (12, ("        median.add(vex)", "            median.add(vex)"), "include the rejected"),
    (12, ("        steps.append", "        if len(steps) in accepted: steps.append"), "every step"),
    (12, ("median.add(vex)", "", MEDIAN_TEST, "        median.add(vex)\n" + MEDIAN_TEST), "test f"),
    (12, ("state = next_state", ""), "update `state`"),
    (12, (NOISE, "mean[0]"), "sample the action"),
    (12, ("randn_like(log_std)", "randn(1)"), "each action dimension"),
    (12, (".numpy()", ".clamp(-1, 1).numpy()"), "Do not clip"),
    (13, sauna.Filter, "reject 1% to 50%"),
    (13, lambda config: SimpleNamespace(accepts=lambda vex: random.random() > 0.2), "new instance"),
    (13, ("rank >= 0.2 * (len(self.magnitudes) - 1)", "len(self.magnitudes) % 5 > 0"), "depend"),
]


def resolve_answer(number, answer):
    return edit_solution(number, *answer) if isinstance(answer, tuple) else answer


@pytest.mark.parametrize("number", CHECKS.keys() - {6})
def test_the_reference_solution_passes_but_earns_no_mark(number):
    answer = solutions.load_reference(number)
    assert check(number, answer) is True and compute_mark(number, answer) == 0


@pytest.mark.parametrize("number, answer", CORRECT_ANSWERS)
def test_a_correct_answer_in_another_style_passes(number, answer):
    assert check(number, resolve_answer(number, answer)) is True


@pytest.mark.parametrize("number, answer, explanation", WRONG_ANSWERS)
def test_a_wrong_answer_is_explained(number, answer, explanation, capsys):
    assert check(number, resolve_answer(number, answer)) is False
    assert explanation in capsys.readouterr().out


def test_the_failing_input_is_the_smallest_that_shows_the_mistake(capsys):
    check(2, edit_solution(2, CARRY, "next_advantage = td_error"))
    rewards = capsys.readouterr().out.partition("rewards = ")[2].partition("\n")[0]
    assert len(eval(rewards)) == 3  # with two steps, δ and A of the last step are equal


def test_a_check_restores_the_global_generators():
    states = torch.get_rng_state(), np.random.get_state()[1]
    check(12, edit_solution(12, "steps, accepted = ", "np.random.rand(); steps, accepted = "))
    assert torch.get_rng_state().equal(states[0]) and (np.random.get_state()[1] == states[1]).all()


def test_consecutive_ids_get_different_bugs_and_only_their_own_passes():
    names = [bugs.select_bug_name(f"s{number:04}") for number in range(985, 1015)]
    assert set(names) == set(bugs.BUGS) and all(map(str.__ne__, names, names[1:]))
    for student_id in "s0985", " S0985 ":
        assert [x for x in bugs.BUGS if check(6, x, student_id)] == names[:1]
    assert len({bugs.select_bug_name(x) for x in ["ana", "bo", "chen", "dev", "eli", "fay"]}) > 2
