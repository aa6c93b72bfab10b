"""§6.3's variants of line 8."""

import numpy as np

import sauna
from sauna import Config

from .context import Run


class RunningMean(sauna.RunningMedian):
    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def add(self, x: float) -> None:
        self.total, self.count = self.total + x, self.count + 1

    def value(self) -> float:
        return self.total / self.count


class Constant(sauna.RunningMedian):
    def __init__(self, constant: float) -> None:
        self.constant = constant

    def add(self, x: float) -> None:
        """Ignore a prediction."""

    def value(self) -> float:
        return self.constant


def make_mean_filter(config: Config) -> sauna.Filter:
    """§6.3, "Mean of Vex": line 8 divides by the mean of the predictions, not their median."""
    return sauna.Filter(config, RunningMean())


def make_empirical_filter(run: Run, config: Config) -> sauna.Filter:
    """§6.3, "Non-empirical Vex": line 8 divides by an empirical Vex, not a predicted one.

    The paper does not say which. Returns are not yet known at line 8, so we take the newest
    empirical value: Vex_B of the previous batch. The first batch accepts every transition.
    """
    return sauna.Filter(config, Constant(run.progress[-1]["vex_batch"] if run.progress else 0.0))


class RandomFilter:
    """§6.3, "Random filtering": reject each transition with probability `run.rejection_rate`.

    Without one, the rate falls linearly between the midpoints of the paper's ranges (§5.2).
    As with `sauna.Filter`, the first transition is accepted, and rejected ones are replaced until
    the batch holds T.
    """

    def __init__(self, run: Run, config: Config) -> None:
        env_steps = run.progress[-1]["env_steps"] if run.progress else 0
        paper_rate = float(np.interp(env_steps, [0, config.steps], [0.075, 0.04]))
        self.rate = paper_rate if run.rejection_rate is None else run.rejection_rate
        self.is_first = True
        # A stream for each iteration, independent of the one that samples the actions.
        self.rng = np.random.default_rng([config.seed, 1, len(run.progress)])

    def accepts(self, vex: float) -> bool:
        accepted, self.is_first = self.is_first or self.rng.random() >= self.rate, False
        return accepted
