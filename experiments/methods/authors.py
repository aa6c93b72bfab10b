"""`authors`: the protocol of the authors' released code, where it differs from their paper.

Taken from it: the median over accepted steps only; GAE across the gaps; time limits as terminal
states; unclipped actions; scaled rewards clipped at 10; Vex and standardized advantages per
minibatch; a halved and clipped value loss; 15 epochs at a constant learning rate; a budget that
counts only accepted steps. A run is scored twice: after `steps` calls of `env.step`, like every
other method, and after `steps` accepted ones.

Not taken: its episode log, which omits an episode whose last step is rejected. The normalizers are
those of sauna.py, which are updated once an iteration and not once a step.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import sauna
from sauna import Agent, Array, Batch, Config, Step


def make_unclipped_env(name: str, **kwargs: Any) -> gym.Env:
    """Declare a Box action space unbounded, so that the policy's sample arrives as it is.

    MuJoCo limits the torque itself, but the task charges its control cost on the raw sample.
    """
    env: gym.Env = gym.Wrapper(sauna.make_env(Config(env=name), **kwargs))
    if isinstance(space := env.action_space, gym.spaces.Box):
        env.action_space = gym.spaces.Box(-np.inf, np.inf, space.shape)
    return env


# With an id, unlike a function, `--play` can rebuild the environment.
gym.register("Unclipped-v0", f"{__name__}:make_unclipped_env", order_enforce=False)


class AcceptedOnlyFilter:
    """Line 8 with the median of only those predictions that passed it.

    One large first prediction can then reject thousands of steps, as none of them lowers the
    median. Like the authors' code, this continues, where `sauna.Filter` would raise an Error.
    """

    def __init__(self, config: Config) -> None:
        self.median, self.rho, self.is_first = sauna.RunningMedian(), config.rho, True

    def accepts(self, vex: float) -> bool:
        accepted = self.is_first or sauna.informative(vex, self.median.value(), self.rho)
        if accepted:
            self.median.add(vex)
        self.is_first = False
        return accepted


def splice_rollout(rollout: Step, accepted: Array) -> Step:
    """Drop the rejected steps, and treat the accepted ones as consecutive.

    The code flags an episode's end on the *next* step it stores. So an end is seen only if the step
    right after it is accepted, and then it is assigned to the accepted step before.
    """
    before_next = np.append(accepted[1:] - 1, accepted[-1])
    before_next = np.where(
        rollout.actor[before_next] == rollout.actor[accepted], before_next, accepted
    )
    ends = (rollout.terminated | rollout.truncated)[before_next]
    return Step(*(column[accepted] for column in rollout))._replace(
        next_state=rollout.next_state[before_next], terminated=ends, truncated=np.zeros_like(ends)
    )


def make_spliced_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    rollout = splice_rollout(rollout._replace(reward=rollout.reward.clip(-10, 10)), accepted)
    return sauna.make_batch(agent, rollout, np.arange(len(accepted)), config)


def objective(
    log_probs: Tensor, values: Tensor, vexes: Tensor, batch: Batch, config: Config
) -> Tensor:
    returns, errors = batch.returns, batch.returns - batch.values
    vex = 1 - errors.var() / (returns.var() + 1e-12)
    advantages = (errors - errors.mean()) / (errors.std(correction=0) + 1e-8)
    batch = batch._replace(advantages=advantages, vex=vex.expand_as(vexes))
    clipped = batch.values + (values - batch.values).clamp(-config.clip, config.clip)
    value_loss = 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()
    # Given the returns as values, Eq. 7 is 0, which leaves Eqs. 6 and 8.
    return sauna.objective(log_probs, returns, vexes, batch, config) - config.c1 * value_loss


METHOD: sauna.Record = {
    "epochs": 15,
    "lr_decay": False,
    "make_filter": AcceptedOnlyFilter,
    "make_batch": make_spliced_batch,
    "objective": objective,
    "wrapper_id": f"{__name__}:Unclipped-v0",
    "counts_accepted": True,
    "revision": 2,
}
