"""Short runs of sauna.py for the notebook's experiments. They leave no files behind."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TypeVar
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
from IPython.display import Pretty, display
from joblib import Parallel, cpu_count, delayed
from torch import Tensor

import sauna
from experiments.analysis import records, statistics
from experiments.methods.resolution import COMPONENTS
from sauna import Array, Config, Record

Value = TypeVar("Value")


class RawObservations(sauna.ObservationNormalizer):
    def forward(self, states: Tensor) -> Tensor:
        return states


class RawRewards(sauna.RewardNormalizer):
    def forward(self, rollout: sauna.Step) -> Array:
        return rollout.reward


NO_NORMALIZATION: Record = {
    "ObservationNormalizer": RawObservations,
    "RewardNormalizer": RawRewards,
}


def make_rescaled_env(name: str, factor: float) -> gym.Env:
    """The same task in other units: each observation is multiplied by `factor`."""
    env = sauna.make_env(Config(env=name))
    return gym.wrappers.TransformObservation(env, lambda state: factor * state, None)


def make_control(control: Callable, rate: float) -> Callable:
    """A `make_filter` that applies `control(vex, rate, rng)`, with one generator for each run."""
    generators: dict[int, np.random.Generator] = {}

    def make_filter(config: Config) -> SimpleNamespace:
        rng = generators.setdefault(config.seed, np.random.default_rng([config.seed, 1]))
        return SimpleNamespace(accepts=lambda vex: control(vex, rate, rng))

    return make_filter


def train_agent(settings: Record) -> pd.DataFrame:
    """The rows of `sauna.train`.

    A key of `settings` is a field of `sauna.Config`, a keyword of `sauna.train`, or the name of a
    function or class of sauna.py, which is replaced for this run.
    """
    settings = dict(settings)
    components = {name: settings.pop(name) for name in COMPONENTS if name in settings}
    with ExitStack() as stack:
        for name in [name for name in settings if callable(getattr(sauna, name, None))]:
            stack.enter_context(patch.object(sauna, name, settings.pop(name)))
        config = Config(**settings, out=stack.enter_context(TemporaryDirectory()))
        return pd.DataFrame(sauna.train(config, **components)).drop(columns="folder")


def map_in_parallel(function: Callable[..., Value], items: Sequence[object]) -> list[Value]:
    """`function` of each item, in a process for each of up to 4 cores, with a count of results."""
    status = display(Pretty(f"0 of {len(items)} runs finished"), display_id=True)
    parallel = Parallel(min(4, cpu_count(), len(items)), return_as="generator", batch_size=1)
    results = []
    for result in parallel(map(delayed(function), items)):
        results.append(result)
        if status:  # None outside a notebook
            status.update(Pretty(f"{len(results)} of {len(items)} runs finished"))
    return results


def compare_methods(
    methods: dict[str, Record], seeds: Iterable[int], **settings: object
) -> pd.DataFrame:
    """Train each method on each seed. The result has a row for each iteration of each run."""
    keys = [(name, seed) for seed in seeds for name in methods]
    runs = [settings | methods[name] | {"seed": seed} for name, seed in keys]
    tables = map_in_parallel(train_agent, runs)
    return pd.concat(x.assign(method=name, seed=seed) for (name, seed), x in zip(keys, tables))


def check_prediction(prediction: str) -> bool:
    if not prediction.strip():
        print("Write your prediction between the quotes, and run this cell again.")
    return bool(prediction.strip())


def print_comparison(progress: pd.DataFrame, method: str, baseline: str) -> None:
    """The final returns, and what one pair of runs would suggest beside what all pairs show."""
    returns = progress.pivot_table("return_mean", "method", "seed", "last", sort=False)
    scores, baseline_scores = (returns.loc[name].to_numpy() for name in (method, baseline))
    gaps = np.subtract.outer(scores, baseline_scores)
    estimate = statistics.estimate_improvement([scores], [baseline_scores])
    print(f"{returns.round().to_string()}\n\nFinal return of {method} minus that of {baseline}:")
    print(f"  the mean is {gaps.mean():+.0f}")
    print(f"  one run of each gives from {gaps.min():+.0f} to {gaps.max():+.0f}")
    print(f"Fraction of the pairs that {method} wins, with its 95% interval: {estimate}")


def compute_rejection_rate(progress: pd.DataFrame) -> float:
    """The fraction of all steps that were rejected."""
    runs = [run for _, run in progress.groupby(["method", "seed"])]
    rates = [records.compute_rejection_rate(run, 0, 1) for run in runs]
    return float(np.average(rates, weights=[run.env_steps.max() for run in runs]))
