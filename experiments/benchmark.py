"""Time SAUNA beside Stable-Baselines3's PPO at like settings, and beside bare `env.step`.

    python -m experiments.benchmark [CASE ...]

All run in one process on one thread, and take turns, an iteration each, so that noise from the
machine affects all alike. The first turn, which includes start-up and compiling, is excluded.
"""

import multiprocessing
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import sauna
from sauna import Config

from .methods.catalog import RECIPE

Turns = Iterator[int]  # does one turn's work, and yields how many environment steps that was

CASES: dict[str, tuple[int, dict[str, Any]]] = {  # turns, settings
    "Walker2d-v4": (20, {"compile": True}),
    "HalfCheetah-v4": (20, {"env": "HalfCheetah-v4", "compile": True}),
    "CartPole-v1": (8, {"env": "CartPole-v1"}),
    "Humanoid-v4": (6, {"env": "Humanoid-v4"}),
    "large": (3, {"hidden": (512, 256, 128)}),
    "actors": (8, {"actors": 32, "compile": True}),
    "shared": (8, {"shared": True}),
    "batch": (1, {"batch_size": 20480}),
}


class SharedTrunk(BaseFeaturesExtractor):
    """Stable-Baselines3 shares only its feature extractor, so the trunk goes there."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 64)
        nn = torch.nn
        self.net = nn.Sequential(
            nn.Linear(space.shape[0], 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x)


def make_peer(config: Config) -> PPO:
    """Its defaults are our settings, once it scales states and rewards as we do."""
    envs = VecNormalize(make_vec_env(lambda: sauna.make_env(config), config.actors, seed=1))
    network: dict[str, Any] = {"net_arch": list(config.hidden)}
    if config.shared:
        network = {"net_arch": [], "features_extractor_class": SharedTrunk}
    return PPO(
        "MlpPolicy",
        envs,
        n_steps=config.batch_size // config.actors,
        seed=1,
        device="cpu",
        policy_kwargs=network,
    )


def iterate_peer_training(config: Config) -> Turns:
    model = make_peer(config)
    while True:
        model.learn(config.batch_size, reset_num_timesteps=False)
        yield config.batch_size


def iterate_training(config: Config) -> Turns:
    with TemporaryDirectory() as out:
        before = 0
        for row in sauna.train(replace(config, out=out)):
            yield row["env_steps"] - before
            before = row["env_steps"]


def iterate_env_steps(config: Config, policy: Callable[[Any], Any] | None = None) -> Turns:
    """Steps with `policy`, or with random actions that were drawn beforehand."""
    with sauna.make_env(config) as env:
        env.action_space.seed(1)
        actions = [env.action_space.sample() for _ in range(2048)]
        observation, _ = env.reset(seed=1)
        while True:
            for action in actions:
                observation, _, *ends, _ = env.step(policy(observation) if policy else action)
                if any(ends):
                    observation, _ = env.reset()
            yield len(actions)


def measure_throughput(name: str, turns: int, runners: dict[str, Turns]) -> None:
    first, seconds, steps = {}, dict.fromkeys(runners, 0.0), dict.fromkeys(runners, 0)
    for turn in range(turns + 1):
        for label, runner in runners.items():
            start = time.perf_counter()
            step_count = next(runner)
            if turn == 0:
                first[label] = time.perf_counter() - start
            else:
                seconds[label] += time.perf_counter() - start
                steps[label] += step_count
    base = next(iter(runners))  # speeds are given as multiples of the first runner's
    for label in runners:
        cost, base_cost = seconds[label] / steps[label], seconds[base] / steps[base]
        print(
            f"{name:15} {label:10} {cost * 1e6:7.1f} us/step {1 / cost:8.0f} steps/s "
            f"{base_cost / cost:6.2f}x   first turn {first[label]:5.1f} s",
            flush=True,
        )


def benchmark_training(name: str) -> None:
    turns, settings = CASES[name]
    config = Config(**settings)
    runners = {
        "SB3": iterate_peer_training(config),
        "SAUNA": iterate_training(replace(config, compile=False)),
    }
    if config.compile:
        runners["--compile"] = iterate_training(config)
    measure_throughput(name, turns, runners | {"env.step": iterate_env_steps(config)})


def benchmark_recipe() -> None:
    """The tuned flags against our own defaults. Rows marked -c have --compile on both sides."""
    for env in "HalfCheetah-v4", "Hopper-v4", "Walker2d-v4":
        for compiled in False, True:
            config = Config(env=env, compile=compiled)
            runners = {
                "defaults": iterate_training(config),
                "recipe": iterate_training(replace(config, **RECIPE)),
            }
            measure_throughput(env.removesuffix("-v4") + " -c" * compiled, 10, runners)


def benchmark_replay() -> None:
    with TemporaryDirectory() as out:
        config = Config(steps=2048, out=out)
        list(sauna.train(config))
        model: Any = make_peer(config)
        measure_throughput(
            "play",
            10,
            {
                "SB3": iterate_env_steps(
                    config, lambda x: model.predict(model.env.normalize_obs(x))[0]
                ),
                "SAUNA": iterate_env_steps(config, sauna.Policy(out)),
                "env.step": iterate_env_steps(config),
            },
        )


def benchmark_saving() -> None:
    """The fraction of a run's time that goes to logs, and to durable checkpoints."""
    seconds: dict[str, float] = defaultdict(float)

    def time_calls(name: str) -> AbstractContextManager:
        function = getattr(sauna.RunWriter, name)

        def call_timed(*args: object) -> object:
            start, result = time.perf_counter(), function(*args)
            seconds[name] += time.perf_counter() - start
            return result

        return patch.object(sauna.RunWriter, name, call_timed)

    for env, batch_size in ("Walker2d-v4", 2048), ("CartPole-v1", 2048), ("CartPole-v1", 80):
        with time_calls("record_iteration"), time_calls("save_checkpoint"):
            turns = iterate_training(Config(env=env, steps=40_000, batch_size=batch_size))
            next(turns)
            seconds.clear()
            start = time.perf_counter()
            list(turns)
            total = time.perf_counter() - start
        both, checkpoints = seconds["record_iteration"] / total, seconds["save_checkpoint"] / total
        print(f"saving {env:12} T={batch_size:<5} {both:.1%}, checkpoints alone {checkpoints:.1%}")


def train_seed(job: tuple[str, int, int]) -> None:
    env, steps, seed = job
    list(iterate_training(Config(env=env, steps=steps, seed=seed)))


def benchmark_study() -> None:
    """The whole study command, against the same training in two processes that are already warm."""
    for env, steps, run_count in ("CartPole-v1", 20_000, 20), ("CartPole-v1", 20_000, 200):
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            pool.map(train_seed, [(env, 5000, 0)] * 2, 1)
            start = time.perf_counter()
            pool.map(train_seed, [(env, steps, seed) for seed in range(1, run_count + 1)], 1)
            baseline = time.perf_counter() - start
        with TemporaryDirectory() as out:
            flags = f"--envs {env} --methods sauna --seeds 1-{run_count} --steps {steps} --jobs 2"
            command = [sys.executable, "-m", f"{__package__}.study", *flags.split(), "--out", out]
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds = time.perf_counter() - start
        times = f"{seconds:6.1f} s, training alone {baseline:6.1f} s, {seconds / baseline:.2f}x"
        print(f"study {run_count:4} runs {times}", flush=True)


def benchmark_command() -> None:
    """The whole command, start-up included, on a small job and a larger one."""
    for steps in "1", "50000":
        with TemporaryDirectory() as out:
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, sauna.__file__, "--steps", steps, "--out", out],
                check=True,
                capture_output=True,
            )
            print(f"{'command':15} --steps {steps:6} {time.perf_counter() - start:5.1f} s")


def main() -> None:
    others = {
        "recipe": benchmark_recipe,
        "play": benchmark_replay,
        "saving": benchmark_saving,
        "command": benchmark_command,
        "study": benchmark_study,
    }
    names = sys.argv[1:] or [*CASES, *others]
    if not set(names) <= {*CASES, *others}:
        sys.exit(f"choose from: {' '.join([*CASES, *others])}")
    with TemporaryDirectory() as cache, sauna.isolate_process():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that compiling starts cold
        for name in names:
            others[name]() if name in others else benchmark_training(name)


if __name__ == "__main__":
    main()
