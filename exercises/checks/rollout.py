"""The check of exercise 12. A mock environment logs what happened, and the answer must agree."""

import statistics
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch
from scipy.stats import kstest
from torch import Tensor, nn

from sauna import Array, Config

from .comparison import WrongAnswer, convert_to_array, format_failure, is_close
from .filters import is_informative

FIELD_HINTS = {
    "state": "store s_t, and continue from s_(t+1), or from the state that `reset` returns",
    "action": "store the action that `env.step` receives, with shape (action_size,)",
    "reward": "store the reward that `env.step` returns",
    "value": "store V(s_t) as a float",
    "next_state": "store the observation that `env.step` returns, even at the end of an episode",
    "terminated": "store `terminated` and `truncated` separately, in that order",
    "truncated": "store `terminated` and `truncated` separately, in that order",
}
RESET_HINT = "line 11: call `env.reset` after `terminated` or `truncated`."
BATCH_SIZES = [1] * 6 + [2] * 12 + [3] * 10 + [5, 8, 13, 30] * 2 + [250] * 2


class MockAgent(nn.Module):
    """A state holds the outputs: V, Vex, and then the mean of each action dimension."""

    def __init__(self, log_std: Array) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.tensor(log_std, dtype=torch.float32))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if not torch.is_tensor(states) or states.ndim != 2 or states.dtype != torch.float32:
            raise WrongAnswer("the agent takes a float32 tensor of shape (1, observation_size).")
        return states[:, 2:].clone(), self.log_std, states[:, 0].clone(), states[:, 1].clone()


class MockEnv:
    """Random states, rewards and episode ends. `transitions` is the rollout that is expected."""

    def __init__(self, rng: np.random.Generator, action_size: int, step_limit: int) -> None:
        self.rng, self.action_size, self.step_limit = rng, action_size, step_limit
        self.transitions: list[tuple] = []
        self.state, self.is_done = self.sample_state(), False

    def sample_state(self) -> Array:
        return self.rng.normal(0.5, 2, 2 + self.action_size).round(3).astype(np.float32)

    def reset(self, *, seed: int | None = None) -> tuple[Array, dict]:
        if not self.is_done:
            raise WrongAnswer("call `env.reset` only after an episode ends. Start from `state`.")
        if seed is not None:
            raise WrongAnswer("do not seed `env.reset`: every episode would start the same way.")
        self.state, self.is_done = self.sample_state(), False
        return self.state.copy(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict]:
        if self.is_done:
            raise WrongAnswer(RESET_HINT)
        if not isinstance(action, np.ndarray) or action.shape != (self.action_size,):
            actual = f"{type(action).__name__} of shape {tuple(np.shape(action))}"
            raise WrongAnswer(f"expected an action array of shape (action_size,), got {actual}.")
        if len(self.transitions) >= self.step_limit:
            text = "the loop does not end. Stop at `config.batch_size` accepted steps, and"
            raise WrongAnswer(f"{text} include the rejected predictions in the median.")
        state, self.state, reward = self.state, self.sample_state(), round(self.rng.normal(0, 9), 2)
        terminated, truncated = (self.rng.random(2) < 0.2).tolist()
        outcome = self.state, terminated, truncated
        self.transitions.append((state, action.copy(), reward, state[0], *outcome))
        self.is_done = terminated or truncated
        return self.state.copy(), reward, terminated, truncated, {}


def make_median() -> SimpleNamespace:
    numbers: list[float] = []

    def get_median() -> float:
        if not numbers:
            raise WrongAnswer("there is no median at the first step, which is always accepted.")
        return statistics.median(numbers)

    return SimpleNamespace(add=lambda x: numbers.append(float(x)), value=get_median)


def select_accepted(vexes: list[float], rho: float, history: str = "visited") -> list[int]:
    """The indices that pass line 8. Any `history` other than "visited" is a mistake."""
    accepted = [0]
    for t in range(1, len(vexes)):
        histories = {"visited": vexes[:t], "current": vexes[: t + 1]}
        numbers = histories.get(history) or [vexes[index] for index in accepted]
        if is_informative(vexes[t], statistics.median(numbers), rho):
            accepted.append(t)
    return accepted


def check_steps(steps: list[tuple], env: MockEnv) -> None:
    if len(steps) != len(env.transitions):
        counts = f"`steps` has {len(steps)} entries after {len(env.transitions)} calls of env.step"
        raise WrongAnswer(f"{counts}. Store every step: GAE needs the rejected ones too.")
    for t, (step, expected_step) in enumerate(zip(steps, env.transitions)):
        if not isinstance(step, tuple | list) or len(step) != len(FIELD_HINTS):
            raise WrongAnswer(f"each step must be a tuple ({', '.join(FIELD_HINTS)}).")
        for (name, hint), actual, expected in zip(FIELD_HINTS.items(), step, expected_step):
            if isinstance(actual, Tensor) and actual.requires_grad:
                raise WrongAnswer(f"`{name}` has a gradient: keep the @torch.no_grad() decorator.")
            if not is_close(actual, expected):
                text = f"`{name}` is wrong: {hint}."
                raise WrongAnswer(format_failure(text, {"t": t}, expected=expected, actual=actual))


def check_accepted(accepted: list[int], env: MockEnv, config: Config) -> None:
    vexes = [float(state[1]) for state, *_ in env.transitions]
    expected = select_accepted(vexes, config.rho)
    case = {"predicted Vex": vexes, "rho": config.rho, "batch_size": config.batch_size}
    if not is_close(accepted, expected) or np.asarray(accepted).dtype.kind != "i":
        text = "`accepted` must list the indices of the steps that pass line 8."
        if is_close(accepted, select_accepted(vexes, config.rho, "current")):
            text = "the median must exclude the current prediction: test first, then add."
        elif is_close(accepted, select_accepted(vexes, config.rho, "accepted")):
            text = "the median must include the rejected predictions: add every one."
        raise WrongAnswer(format_failure(text, case, expected=expected, actual=accepted))
    if len(expected) != config.batch_size or expected[-1] != len(vexes) - 1:
        text = "line 5: stop exactly when `config.batch_size` steps are accepted."
        raise WrongAnswer(format_failure(text, case, accepted=accepted))


def check_noise(noise: Array) -> None:
    """(action − mean) / std, of shape (N, 2), must be independent standard normal samples."""
    if not noise.any():
        raise WrongAnswer("line 6: sample the action. With the mean alone, nothing is explored.")
    if kstest(noise.ravel(), "norm").pvalue < 1e-5 or abs(noise.std() - 1) > 0.08:
        moments = f"mean {noise.mean():.2f} and standard deviation {noise.std():.2f}"
        text = f"line 6: (action - mean) / exp(log_std) must be standard normal, but has {moments}."
        raise WrongAnswer(f"{text} Do not clip the action.")
    pairs = noise.T, (noise[1:, 0], noise[:-1, 0])
    if len(np.unique(noise[:, 0])) < 0.98 * len(noise) or any(
        abs(np.corrcoef(*pair)[0, 1]) > 0.2 for pair in pairs
    ):
        raise WrongAnswer("line 6: draw new noise for each step and each action dimension.")


def check_rollout(answer: Callable) -> None:
    rng, noise = np.random.default_rng(0), []
    for batch_size in BATCH_SIZES:
        config = Config(batch_size=batch_size, rho=float(rng.choice([0.3, 1, 1.5])))
        log_std = rng.uniform(-2, 2, 2 if batch_size > 5 else rng.integers(1, 4))
        env = MockEnv(rng, len(log_std), 100 + 20 * batch_size)
        agent = MockAgent(log_std)

        def informative(vex: float, median: float, rho: float) -> bool:
            return is_informative(float(vex), float(median), rho)

        result = answer(env, env.state.copy(), agent, make_median(), informative, config)
        if not (isinstance(result, tuple | list) and len(result) == 3 and env.transitions):
            raise WrongAnswer("act in `env`, and return the tuple (steps, accepted, state).")
        steps, accepted, state = result
        check_steps(steps, env)
        check_accepted(accepted, env, config)
        if env.is_done:
            raise WrongAnswer(RESET_HINT)
        if not is_close(state, env.state):
            raise WrongAnswer("update `state` after each step and each reset, and return the last.")
        if len(log_std) == 2:
            states, actions, *_ = map(convert_to_array, zip(*env.transitions))
            noise.append((actions - states[:, 2:]) / np.exp(log_std))
    check_noise(np.concatenate(noise))
