"""`quantile`: a filter whose rejection rate does not decay. It is our variant, not the paper's.

Two things change. The Vex head learns Eq. 5 of each trajectory, so that its prediction can depend
on the state. And line 8 rejects a fixed fraction of steps: those with the smallest predicted |Vex|.
"""

from bisect import bisect_left

import numpy as np
import torch

import sauna
from sauna import Agent, Array, Batch, Config, Step

from .context import Run

REJECTION_RATE = 0.075  # the middle of the 5-10% that the paper reports
COLUMNS = ["feature", "fifth", "visited", "dropped", "iteration"]


class QuantileFilter:
    """Line 8: reject a step if its |Vex| is among the smallest of this iteration so far."""

    def __init__(self, config: Config) -> None:
        self.magnitudes: list[float] = []  # every |Vex| so far, sorted

    def accepts(self, vex: float) -> bool:
        rank = bisect_left(self.magnitudes, abs(vex))
        self.magnitudes.insert(rank, abs(vex))
        return rank + 0.5 >= REJECTION_RATE * len(self.magnitudes)


def make_trajectory_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """The Vex target of a step is Eq. 5 over the accepted steps of its own trajectory.

    The target is clipped at −1. A segment of a few steps has almost no variance, so its Vex can be
    below −1000, and its loss would then use up the clipped gradient norm.
    """
    batch = sauna.make_batch(agent, rollout, accepted, config)
    ends = rollout.terminated | rollout.truncated | (rollout.actor != np.roll(rollout.actor, -1))
    trajectory = (np.cumsum(ends) - ends)[accepted]
    returns, values = batch.returns.numpy(), batch.values.numpy()
    vex = np.empty_like(returns)
    for rows in np.split(np.arange(len(vex)), np.flatnonzero(np.diff(trajectory)) + 1):
        vex[rows] = max(-1.0, sauna.variance_explained(returns[rows], values[rows]))
    return batch._replace(vex=torch.from_numpy(vex))


def make_logged_batch(
    run: Run, agent: Agent, rollout: Step, accepted: Array, config: Config
) -> Batch:
    """`make_trajectory_batch`, and a log of the rejected steps in the run's dropped.csv.

    The iteration's steps are sorted by a feature, and counted by quintile. On HalfCheetah, Hopper
    and Walker2d, a state starts with the torso's height and pitch. "surprise" is |advantage|.
    """
    indices = np.arange(len(rollout.state))
    advantages = sauna.make_batch(agent, rollout, indices, config).advantages.numpy()
    features = dict(zip(["height", "pitch"], rollout.state.T))
    features |= {"reward": rollout.reward, "value": rollout.value, "surprise": abs(advantages)}
    rejected, iteration = ~np.isin(indices, accepted), len(run.progress) + 1
    with open(run.directory / "dropped.csv", "a") as file:
        for name, x in features.items():
            for quintile, rows in enumerate(np.array_split(np.argsort(x), 5), 1):
                print(
                    name, quintile, len(rows), rejected[rows].sum(), iteration, sep=",", file=file
                )
    return make_trajectory_batch(agent, rollout, accepted, config)
