"""Tests of sauna.py, in its order, against hand-worked values and independent implementations.

tests/ holds the longer ones: the run directory, format 1, edits to the file, and the manual.
"""

import copy
import csv
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from imageio.v3 import imread
from pytest import approx
from torch import nn

import sauna
from sauna import Config, Error

ROOT = Path(__file__).parent
SCRIPT = [sys.executable, str(ROOT / "sauna.py")]
SMALL = {"steps": 256, "batch_size": 64, "epochs": 2}
SMALL_FLAGS = ["--env", "CartPole-v1", "--steps", "256", "--batch-size", "64", "--epochs", "2"]
REAL_LINE = spaces.Box(-np.inf, np.inf, (1,))
BINARY = spaces.Discrete(2)


class ToyEnv(gym.Env):
    """Episodes of `length` steps. Observation and reward are functions of the step index."""

    def __init__(
        self,
        observations=REAL_LINE,
        actions=BINARY,
        length=5,
        truncate=False,
        observe=lambda t: np.float32([t]),
        reward=lambda t, action: 1.0,
        received=None,
    ):
        self.observation_space, self.action_space = observations, actions
        self.length, self.truncate, self.observe, self.reward = length, truncate, observe, reward
        self.received = [] if received is None else received

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        self.received.append(action)
        self.t += 1
        done, reward = self.t == self.length, self.reward(self.t - 1, action)
        return self.observe(self.t), reward, done and not self.truncate, done and self.truncate, {}


def define_env(**kwargs):
    return partial(ToyEnv, **kwargs)


def make_learner(overrides=None, **settings):
    config = Config(**settings)
    with sauna.isolate_process():
        envs = [sauna.Environment(config) for _ in range(config.actors)]
    return sauna.Sauna(config, envs, **overrides or {})


def run_training(**settings):
    return list(sauna.train(Config(**{"out": "run", **SMALL, **settings})))


def run_script(*arguments, script=SCRIPT, **options):
    return subprocess.run([*script, *arguments], capture_output=True, text=True, **options)


def read_csv(path):
    with open(path, encoding="utf-8") as file:
        return [{name: float(x) for name, x in row.items()} for row in csv.DictReader(file)]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir() if path.is_file()}


def capture_error(capsys, *argv, main=sauna.main):
    """Run the command line, expect one line and exit status 2, and return the line."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    message = capsys.readouterr().err
    assert exit_info.value.code == 2 and message.count("\n") == 1
    return message


def randomize_parameters(agent):
    generator = torch.Generator().manual_seed(0)
    for parameter in agent.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return agent


# ---- Normalization -------------------------------------------------------------------------------


@pytest.mark.parametrize("offset, scale", [(0, 1), (1e9, 1), (0, 1e-9)])
def test_running_moments_match_numpy(offset, scale):
    samples = offset + scale * np.random.default_rng(0).normal(size=(3000, 500))
    moments = sauna.RunningMoments(500)
    for rows in np.split(samples, [49, 50]):  # the last part is longer than one chunk
        moments.update(rows)
    assert moments.mean.numpy() == approx(samples.mean(0), abs=1e-4 * scale, rel=0)
    assert moments.std.numpy() == approx(samples.std(0), rel=1e-4, abs=0)


def test_the_running_return_resets_at_a_time_limit():
    learner = make_learner(env=define_env(length=2, truncate=True), batch_size=3, steps=6, rho=0)
    returns, update = [], learner.reward_normalizer.update
    learner.reward_normalizer.update = lambda x: (returns.extend(x), update(x))
    list(learner.run())
    assert returns == approx([1, 1.99] * 3)
    assert learner.reward_normalizer.std.item() == approx(0.495)


@pytest.mark.parametrize("low, high", [(10, 11), (-1001, -1000), (1e-9, 2e-9)])
def test_a_bandit_is_learned_at_any_reward_offset_and_scale(low, high):
    env = define_env(length=1, observe=lambda t: [1.0], reward=lambda t, a: [low, high][a])
    *_, last = sauna.train(Config(env=env, steps=4e4, out="run"))
    assert (last["return_mean"] - low) / (high - low) > 0.9


@pytest.mark.parametrize("offset, scale", [(1e9, 1), (0, 1e-8)])
def test_observations_are_distinguished_at_any_offset_and_scale(offset, scale):
    env = define_env(
        observations=spaces.Box(-np.inf, np.inf, (1,), np.float64),
        length=2,
        observe=lambda t: [offset + scale * t],
        reward=lambda t, action: float(action == t),
    )
    assert run_training(env=env, steps=3000, lr=1e-2, gamma=0)[-1]["return_mean"] > 1.8


# ---- The networks --------------------------------------------------------------------------------


def test_the_gaussian_policy_matches_torch_distributions():
    rng, mean, log_std = np.random.default_rng(0), torch.tensor([1.0, -2]), torch.tensor([0.3, -1])
    oracle = torch.distributions.Independent(torch.distributions.Normal(mean, log_std.exp()), 1)
    sampler = sauna.Gaussian(mean.numpy(), log_std.numpy())
    actions = torch.tensor(np.array([sampler.sample(rng) for _ in range(4000)]))
    assert actions.mean(0).tolist() == approx(mean.tolist(), abs=0.06)
    assert actions.std(0).tolist() == approx(log_std.exp().tolist(), rel=0.05)
    assert sampler.sample(None).tolist() == [1, -2]
    policy = sauna.Gaussian(mean.expand(4000, 2), log_std)
    torch.testing.assert_close(policy.log_prob(actions), oracle.log_prob(actions))
    torch.testing.assert_close(policy.entropy(), oracle.entropy())


@pytest.mark.parametrize("counts", [4, np.array([3, 1, 2]), np.array([[2, 3], [4, 2]])])
def test_the_categorical_policy_matches_torch_distributions(counts):
    agent, rng = (
        randomize_parameters(sauna.Agent(3, counts, True, Config())),
        np.random.default_rng(0),
    )
    state = rng.normal(size=3)
    sampler, _, _ = sauna.make_predictor(agent, state)(state)
    actions = torch.tensor(np.array([sampler.sample(rng) for _ in range(4000)]))
    states = torch.tensor(state).float().expand(4000, 3)
    logits = agent.actor[:5](states[0]).split(np.ravel(counts).tolist())
    oracles = [torch.distributions.Categorical(logits=x) for x in logits]
    components = actions.reshape(4000, -1).T
    for oracle, samples in zip(oracles, components):
        assert (samples.bincount() / 4000).tolist() == approx(oracle.probs.tolist(), abs=0.03)
    policy, _, _ = agent(states)
    expected = sum(oracle.log_prob(samples) for oracle, samples in zip(oracles, components))
    torch.testing.assert_close(policy.log_prob(actions), expected)
    torch.testing.assert_close(policy.entropy(), sum(oracle.entropy() for oracle in oracles))


@pytest.mark.parametrize("shared, parameter_count", [(False, 9028), (True, 4612)])
def test_the_agent_is_an_ordinary_module(shared, parameter_count):
    run_training(env="Pendulum-v1", shared=shared)
    agent, states = sauna.Policy("run").agent, torch.ones(2, 3)
    assert type(agent.actor) is type(agent.critic) is nn.Sequential and "Tanh()" in str(agent)
    assert sum(parameter.numel() for parameter in agent.parameters()) == parameter_count
    clone, loaded = copy.deepcopy(agent), sauna.Agent(3, 1, False, Config(shared=shared))
    loaded.load_state_dict(agent.state_dict())
    expected = agent(agent.normalizer(states).float())[1]
    randomize_parameters(agent).normalizer.mean += 1
    for other in clone, loaded:
        assert torch.equal(other(other.normalizer(states).float())[1], expected)


def test_sigma_is_the_standard_deviation_of_the_first_actions():
    rollout, _ = next(make_learner(env="Pendulum-v1", sigma=0.25, epochs=1).run())
    assert rollout.action.std() == approx(0.25, rel=0.05)


@pytest.mark.parametrize("shared", [False, True])
def test_the_vex_loss_reaches_the_policy_only_through_a_shared_trunk(shared):
    overrides = {"objective": lambda log_probs, values, vexes, *_: -(vexes - 1).square().mean()}
    learner = make_learner(overrides, env="CartPole-v1", shared=shared, **SMALL)
    before = learner.agent(torch.ones(1, 4))[0].logits
    next(learner.run())
    assert torch.equal(learner.agent(torch.ones(1, 4))[0].logits, before) != shared


# ---- The equations -------------------------------------------------------------------------------


def test_surrogate_by_hand():
    ratios = torch.tensor([1.5, 0.5, 0.5, 1.5, 1.1, 1.1], requires_grad=True)
    surrogate = sauna.clipped_surrogate(ratios, torch.tensor([1.0, -1, 1, -1, 1, -1]), 0.2)
    assert surrogate.tolist() == approx([1.2, -0.8, 0.5, -1.5, 1.1, -1.1])
    assert surrogate[:2].mean().item() == approx(0.2)
    assert torch.autograd.grad(surrogate.sum(), ratios)[0].tolist() == [0, 0, 1, -1, 1, -1]


@pytest.mark.parametrize(
    "values, expected", [([1, 2, 3], 1), ([2, 2, 2], 0), ([3, 2, 1], -3), ([2, 3, 4], -0.5)]
)
def test_vex_by_hand(values, expected):
    assert sauna.variance_explained(np.array([1, 2, 3]), np.array(values)) == approx(expected)


def test_constant_returns_and_all_zero_states_train():
    env = define_env(length=1, observe=lambda t: np.zeros(1))
    rows = run_training(env=env, steps=2000, epochs=10)
    assert rows[-1]["env_steps"] == 2000 and {row["vex_batch"] for row in rows} == {1}
    assert all(x.isfinite().all() for x in torch.load("run/checkpoint.pt")["weights"].values())


def test_gae_by_hand():
    rewards, values, next_values = np.array([[1, 1, 1], [2, 2, 2], [2, 2, 4]])
    terminated, truncated = np.array([[False, True, False], [False, False, False]])
    advantages = sauna.gae(rewards, values, next_values, terminated, truncated, 0.5, 0.5)
    assert advantages == approx([-0.25, -1, 1])


@pytest.mark.parametrize("seed", range(10))
def test_gae_equals_its_defining_sum(seed):
    rng = np.random.default_rng(seed)
    (r, v, v_next), (gamma, lam) = rng.normal(size=(3, 50)), rng.random(2)
    terminated, truncated = rng.random((2, 50)) < 0.1
    expected = np.zeros(50)
    for t in range(50):
        for k in range(t, 50):
            bootstrap = 0 if terminated[k] else v_next[k]
            expected[t] += (gamma * lam) ** (k - t) * (r[k] + gamma * bootstrap - v[k])
            if terminated[k] or truncated[k]:
                break
    assert sauna.gae(r, v, v_next, terminated, truncated, gamma, lam) == approx(expected)


def test_objective_by_hand():
    t = torch.tensor
    batch = sauna.Batch(None, None, t([0.0, 0]), None, t([1.0, -1]), t([1.0, 1]), t([0.5, 0.5]))
    result = sauna.objective(t([1.5, 0.5]).log(), t([1.0, 3]), t([0.5, 1.5]), batch, Config(c2=0.1))
    assert result.item() == approx(0.2 - 0.5 * 2 - 0.1 * 0.5)


@pytest.mark.parametrize("max_norm, expected", [(1, [0.6, -0.8]), (6, [3, -4])])
def test_gradient_clipping_by_hand(max_norm, expected):
    sauna.clip_gradient_norm(gradient := torch.tensor([3.0, -4]), max_norm)
    assert gradient.tolist() == approx(expected)


# ---- The filter ----------------------------------------------------------------------------------


@pytest.mark.parametrize("seed", range(5))
def test_running_median_matches_numpy(seed):
    median, xs = sauna.RunningMedian(), np.random.default_rng(seed).normal(size=200).round(seed)
    for t, x in enumerate(xs):
        median.add(x)
        assert median.value() == approx(np.median(xs[: t + 1]), abs=1e-12)


@pytest.mark.parametrize(
    "predictions, expected",
    [
        ([1, 1, 0.2, -0.5, 0.1, 0.07], [1, 1, 0, 1, 0, 1]),
        ([1, 0.25], [1, 0]),  # s_t is not in its own median
        ([-1, 0.2, -0.2], [1, 0, 1]),  # |median|, not the median of |Vex|
    ],
)
def test_filter_by_hand(predictions, expected):
    vex_filter = sauna.Filter(Config(rho=0.3))
    assert [vex_filter.accepts(vex) for vex in predictions] == expected


def test_a_batch_that_cannot_fill_names_rho(capsys):
    assert "rho=5; decrease --rho" in capture_error(capsys, "--env", "CartPole-v1", "--rho", "5")
    learner = make_learner(env="CartPole-v1", batch_size=64)
    learner.parameters.data.zero_()
    with pytest.raises(Error, match="accepted 1 of 2021 transitions at rho=0.3"):
        next(learner.run())


# ---- From a rollout to the batch -----------------------------------------------------------------


@pytest.mark.parametrize(
    "terminated, truncated, expected", [(False, True, 8), (True, False, -1), (True, True, -1)]
)
def test_time_limits_bootstrap_from_the_final_observation(terminated, truncated, expected):
    agent = sauna.Agent(1, 2, True, Config())
    agent.critic = nn.Linear(1, 2)  # V(s) = s
    agent.critic.load_state_dict({"weight": torch.ones(2, 1), "bias": torch.zeros(2)})
    agent.normalizer = nn.Identity()
    steps = [
        sauna.Step([2], 0, 1.0, 2.0, [10], 1, terminated, truncated, 0),
        sauna.Step([100], 0, 1.0, 100.0, [3], 1, False, False, 0),
    ]
    batch = sauna.make_batch(
        agent, *sauna.concatenate_rollouts([(steps, [0, 1])]), Config(gamma=0.9)
    )
    assert (batch.returns - batch.values)[0] == approx(expected)


class IndexFilter:
    """Rejects the transitions at the given indices of each iteration."""

    def __init__(self, config, indices):
        self.indices, self.t = indices, -1

    def accepts(self, vex):
        self.t += 1
        return self.t not in self.indices


def test_a_rejected_transition_keeps_its_reward_and_ends_its_episode():
    # The only reward comes with the last of three steps, and that step is always rejected.
    env = define_env(length=3, reward=lambda t, action: 7.0 * (t == 2))
    settings = {"env": env, "batch_size": 5, "steps": 7, "gamma": 0.5, "lam": 1}
    overrides = {"make_filter": partial(IndexFilter, indices={2, 5})}
    learner = make_learner(overrides, **settings)
    _, batch = next(learner.run())
    returns = batch.returns[:4] * learner.reward_normalizer.std
    assert returns.tolist() == approx([1.75, 3.5] * 2, rel=1e-5)
    (row,) = sauna.train(Config(**settings, out="run"), **overrides)
    assert row["rejected"] == approx(2 / 7)
    assert Path("run/episodes.csv").read_text() == "env_steps,return,length\n3,7.0,3\n6,7.0,3\n"


def test_a_batch_of_65_uses_every_row_in_full_minibatches():
    learner = make_learner(env="CartPole-v1", batch_size=65, epochs=1)
    _, batch = next(learner.run())
    assert learner.parameters.isfinite().all()
    first, second = sauna.sample_minibatches(batch, learner.config, learner.rng)
    assert len(first.states) == len(second.states) == 64
    assert {*first.values.tolist(), *second.values.tolist()} == set(batch.values.tolist())


# ---- Algorithm 1 ---------------------------------------------------------------------------------


def test_part_1_has_the_lines_of_algorithm_1_in_order_and_the_gradient_step():
    part_1, _ = (ROOT / "sauna.py").read_text(encoding="utf-8").split("# PART 2")
    assert re.findall(r"# Line (\d+):", part_1) == [str(n) for n in range(1, 15)]
    assert re.search(r"loss.backward\(\)\s+clip_gradient_norm.*\s+self.optimizer.step\(\)", part_1)


def test_the_loop_stores_the_final_observation_and_then_resets():
    learner = make_learner(env=define_env(length=2, truncate=True), batch_size=4, rho=0)
    rollout, _ = next(learner.run())
    assert rollout.state.ravel().tolist() == [0, 1, 0, 1]
    assert rollout.next_state.ravel().tolist() == [1, 2, 1, 2]


def test_the_loop_collects_t_transitions_that_line_8_accepts():
    rollout, batch = next(make_learner(env="CartPole-v1", batch_size=200, rho=0.8).run())
    vex = rollout.vex
    ratios = [abs(vex[t]) / (abs(np.median(vex[:t])) + 1e-8) for t in range(1, len(vex))]
    accepted = np.array([1, *ratios]) >= 0.8
    assert sum(accepted) == 200 < len(accepted)
    assert batch.values.tolist() == approx(rollout.value[accepted])
    errors, returns = (batch.returns - batch.values).numpy(), batch.returns.numpy()
    assert batch.vex.tolist() == approx([1 - np.mean(errors**2) / returns.var()] * 200, rel=1e-4)


@pytest.mark.parametrize("steps, actors", [(1, 1), (100, 1), (100, 32), (2049, 3)])
def test_steps_counts_every_env_step_call(steps, actors):
    received = []
    env = define_env(received=received)
    rows = run_training(env=env, steps=steps, actors=actors, batch_size=2048)
    assert rows[-1]["env_steps"] == len(received) == steps
    assert torch.load("run/checkpoint.pt")["optimizer"]["state"][0]["step"] > 0


def test_episodes_longer_than_a_batch():
    rows = run_training(env="Pendulum-v1", steps=450)
    assert math.isnan(rows[0]["return_mean"])
    episodes = read_csv("run/episodes.csv")
    assert [(row["env_steps"], row["length"]) for row in episodes] == [(200, 200), (400, 200)]
    assert rows[-1]["return_mean"] == approx(np.mean([row["return"] for row in episodes]))


def test_ratios_start_at_1_even_when_actions_are_clipped():
    ratios = []

    def record_ratios(log_probs, values, vexes, batch, config):
        ratios.append((log_probs - batch.log_probs).exp().detach())
        return sauna.objective(log_probs, values, vexes, batch, config)

    learner = make_learner({"objective": record_ratios}, env="Pendulum-v1", sigma=3, **SMALL)
    for _, batch in learner.run():
        assert batch.actions.abs().max() > 2
        assert ratios[0].tolist() == approx([1] * 64, abs=1e-4)
        ratios.clear()


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_an_update_matches_stable_baselines3(env):
    from stable_baselines3 import PPO
    from stable_baselines3.common.logger import Logger

    settings = {"entropy": 0.01, "batch_size": 128, "minibatch_size": 128, "lr": 3e-3}
    learner = make_learner(env=env, rho=0, c2=0, **settings)
    options = {"ent_coef": 0.01, "n_steps": 128, "batch_size": 128, "learning_rate": 3e-3}
    oracle = PPO("MlpPolicy", env, normalize_advantage=False, device="cpu", **options)
    oracle.set_logger(Logger(None, []))
    net, agent = oracle.policy, learner.agent
    layers = (
        net.mlp_extractor.policy_net,
        net.action_net,
        net.mlp_extractor.value_net,
        net.value_net,
    )
    oracle_parameters = [*net.parameters(recurse=False), *nn.Sequential(*layers).parameters()]
    # Their critic has no Vex row.
    pairs = [(a.data, b.data[: len(a)]) for a, b in zip(oracle_parameters, agent.parameters())]
    for expected, actual in pairs:
        expected.copy_(actual)

    before = learner.parameters.clone()
    _, batch = next(learner.run())
    buffer = oracle.rollout_buffer
    for name, values in zip(["observations", *batch._fields[1:-1]], batch):
        getattr(buffer, name)[:] = values.numpy().reshape(getattr(buffer, name).shape)
    buffer.full = True
    oracle.train()

    assert oracle.logger.name_to_value["train/clip_fraction"] > 0  # the clip was exercised
    assert (learner.parameters - before).abs().max() > 0.01
    for expected, actual in pairs:
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("truncate, expected", [(False, [1.5, 1]), (True, [2, 2])])
def test_the_critic_learns_known_values(truncate, expected):
    # Reward 1 and γ = ½. Two steps are worth 1½, but past a time limit the rewards sum to 2.
    env = define_env(length=2, truncate=truncate, observe=lambda t: np.float32([t % 2]))
    learner = make_learner(env=env, gamma=0.5, batch_size=64, steps=2500, lr=3e-3, c2=0, rho=0)
    list(learner.run())
    _, values, _ = learner.agent(sauna.normalize_states(learner.agent, np.array([[0], [1]])))
    assert (values * learner.reward_normalizer.std).tolist() == approx(expected, rel=0.03)


@pytest.mark.parametrize(
    "actions, targets",
    [
        (BINARY, [0, 1]),
        (spaces.Box(-1, 2, (1,)), [[0], [1]]),
        (spaces.Box(-1e10, 1e10, (1,)), [[-2], [1]]),
        (spaces.MultiDiscrete([3] * 12), [[0, 1, 2] * 4, [2, 0, 1] * 4]),
        (spaces.MultiDiscrete([3, 2], start=[-1, 5]), [[-1, 6], [1, 5]]),
        (spaces.MultiBinary(4), [[0, 1, 1, 0], [1, 1, 0, 0]]),
    ],
)
def test_the_policy_learns_the_best_action_of_each_state(actions, targets):
    targets = np.array(targets)
    env = define_env(actions=actions, length=2, reward=lambda t, a: -np.sum((a - targets[t]) ** 2))
    run_training(env=env, steps=8000, batch_size=128, epochs=5, lr=1e-2, gamma=0)
    policy = sauna.Policy("run", env=env, deterministic=True)
    assert np.array([policy([0]), policy([1])]) == approx(targets, abs=0.2)


@pytest.mark.parametrize("name", ["", "MultiDiscrete", "MultiBinary", "Box"])
def test_the_identity_environments_of_stable_baselines3(name):
    from stable_baselines3.common import envs

    # The settings of its tests/test_identity.py. It rounds steps up to whole batches.
    settings, env = (
        {"gamma": 0.4, "seed": 3, "steps": 4096},
        partial(getattr(envs, f"IdentityEnv{name}"), 4),
    )
    if name == "Box":
        settings = {"batch_size": 512, "epochs": 5, "lr": 1e-3, "steps": 2048}
        env = partial(envs.IdentityEnvBox, eps=0.5)
    list(sauna.train(Config(env=env, lr_decay=False, out="run", **settings)))
    policy = sauna.Policy("run", env=env, deterministic=True)
    assert np.mean(list(sauna.play_episodes(policy, 20))) >= 90


@pytest.mark.parametrize("env, minimum", [("CartPole-v1", 300), ("InvertedPendulum-v4", 400)])
def test_it_learns_and_replays_in_a_new_process(env, minimum):
    list(sauna.train(Config(env=env, steps=50_000, out="run")))
    final_return = np.mean([row["return"] for row in read_csv("run/episodes.csv")[-10:]])
    assert final_return > minimum
    *episode_lines, last_line = run_script("--play", "run", check=True).stdout.splitlines()
    returns = [float(line.split()[-1]) for line in episode_lines]
    match = re.fullmatch(r".*sampled.*standard deviation (.+), mean return (.+)", last_line)
    assert [*map(float, match.groups())] == approx([np.std(returns), np.mean(returns)], abs=0.01)
    assert np.mean(returns) == approx(final_return, rel=0.35)


# ---- Input validation ----------------------------------------------------------------------------


@pytest.mark.parametrize(
    "arguments",
    [
        *("--steps 0", "--steps 1.5", "--steps nan", "--steps 1e99", "--gamma 2", "--rho -1"),
        *("--minibatch-size 0", "--hidden 0", "--hidden 64 x", "--sigma 0", "--lr inf"),
        *("--seed -1", "--actors 9 --batch-size 8", "--batch_size 8", "--env a:b:c", "--env :a"),
        *("--env-kwargs {broken", "--env-kwargs [1]", '--env-kwargs {"typo":1}'),
        '--env-kwargs {"map_name":"9x9"} --env FrozenLake-v1',
        *("--episodes 3", "--video a.gif", "--render", "--out a --resume b"),
        *("--steps 5 --play run", "--episodes 0 --play run", "--video a.mp4 --play run"),
        "--render --video a.gif --play run",
    ],
)
def test_bad_input_names_its_flag_and_writes_nothing(arguments, capsys):
    assert arguments.split()[0] in capture_error(capsys, *arguments.split())
    assert os.listdir() == []


def test_the_same_seed_gives_the_same_run_in_any_number_format():
    for out, steps, seed in ("a", "1e3", 1), ("b", "1_000", 1), ("c", "1000", 1), ("d", "1000", 2):
        sauna.main([*SMALL_FLAGS, "--steps", steps, "--seed", str(seed), "--out", out])
    assert read_files("a") == read_files("b") == read_files("c")
    assert read_files("a")["episodes.csv"] != read_files("d")["episodes.csv"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's address-space limit")
@pytest.mark.parametrize(
    "feature_count, settings, flag",
    [(10**5, {"batch_size": 8192}, "--batch-size"), (10**5, {"hidden": [4096]}, "--hidden")],
)
def test_a_size_that_cannot_fit_is_refused_before_the_first_step(feature_count, settings, flag):
    import resource

    received, limits = [], resource.getrlimit(resource.RLIMIT_AS)
    space = spaces.Box(0, 1, (feature_count,))
    env = define_env(observations=space, observe=lambda t: space.low, received=received)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 6 * 10**9, limits[1]))
    try:
        with pytest.raises(Error, match=rf"needs \d+\.\d GB; decrease {flag}"):
            next(sauna.train(Config(env=env, **settings)))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert received == os.listdir() == []


def test_image_observations_stay_uint8_in_the_rollout():
    space = spaces.Box(0, 255, (96, 96, 3), np.uint8)
    env = define_env(observations=space, observe=lambda t: space.low + t)
    rollout, batch = next(make_learner(env=env, batch_size=100, epochs=1, rho=0).run())
    assert rollout.state.dtype == np.uint8 and len(sauna.split_into_chunks(rollout.state)) == 3
    assert torch.equal(batch.states, torch.tensor(rollout.state).float())


# ---- Several actors, and `recompute` -------------------------------------------------------------


def test_actors_divide_the_batch_and_keep_their_own_episodes():
    settings = {"env": define_env(), "actors": 3, "batch_size": 10, "steps": 20, "rho": 0, "lam": 1}
    learner = make_learner(**settings, gamma=0.5, lr=0)
    learner.parameters.data.zero_()  # V = 0, so a return holds only the actor's own rewards
    rollout, batch = next(learner.run())
    assert rollout.actor.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 2]
    returns = batch.returns[:6] * learner.reward_normalizer.std
    assert returns.tolist() == approx([1.75, 1.5, 1] * 2, rel=1e-5)
    run_training(**settings)
    assert Path("run/episodes.csv").read_text().split()[1:] == ["12,5.0,5", "15,5.0,5", "17,5.0,5"]


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_actors_cannot_share_one_environment_instance(wrap):
    instance = ToyEnv()
    with pytest.raises(Error, match="--actors 4 .* new instance"):
        run_training(env=lambda: wrap(instance), actors=4)


@pytest.mark.parametrize("recompute", [False, True])
def test_recompute_uses_the_current_critic_and_the_old_policy(recompute):
    calls = []

    def record_call(log_probs, values, vexes, batch, config):
        calls.append((values.detach(), batch))
        return sauna.objective(log_probs, values, vexes, batch, config)

    settings = {"batch_size": 4, "epochs": 3, "lr": 0.1, "rho": 0, "gamma": 0.5, "lam": 0}
    env = define_env(length=4)
    next(make_learner({"objective": record_call}, env=env, recompute=recompute, **settings).run())
    (_, first), _, (current_values, last) = calls
    assert (current_values - last.values).abs().max() > 0.01
    order = last.states[:, 0].argsort()
    values, returns = (current_values if recompute else last.values)[order], last.returns[order]
    # With λ = 0, R_t = r + γ·V(s_{t+1}). The last step is terminal, so its R is r.
    assert returns[:3].tolist() == approx((returns[3] + 0.5 * values[1:]).tolist(), abs=1e-5)
    errors = returns - values
    expected = (errors - errors.mean()) / errors.std(correction=0)
    assert last.advantages[order].tolist() == approx(expected.tolist(), abs=1e-4)
    for name in "log_probs", "values", "vex":
        assert sorted(getattr(last, name).tolist()) == sorted(getattr(first, name).tolist())


# ---- Speed helpers -------------------------------------------------------------------------------


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("action_size, discrete", [(2, False), (3, True), (np.array([2, 3]), True)])
def test_the_default_agent_acts_without_calling_torch(action_size, discrete, shared, monkeypatch):
    agent = randomize_parameters(sauna.Agent(3, action_size, discrete, Config(shared=shared)))
    states = np.random.default_rng(0).normal(5, 2, size=(9, 3))
    agent.normalizer.update(states)
    predict = sauna.make_predictor(agent, states[0])
    policy, values, vexes = agent(sauna.normalize_states(agent, states))
    monkeypatch.delattr(torch, "from_numpy")
    actual_policy, value, vex = predict(states[1])
    assert actual_policy[0] == approx(policy[0][1].detach().numpy(), abs=1e-5)
    assert [value, vex] == approx([values[1].item(), vexes[1].item()], abs=1e-5)


def test_an_operation_that_differs_in_numpy_runs_in_torch():
    class StandardizingAgent(sauna.Agent):
        def forward(self, states):  # `std` divides by n − 1 in torch, and by n in NumPy
            outputs = (self.critic(states).T / states.std(-1)).T
            return sauna.Categorical(self.actor(states)), outputs[..., 0], outputs[..., 1]

    agent, state = StandardizingAgent(2, 2, True, Config()), np.array([1.0, 2.0])
    expected = agent(torch.tensor([[1.0, 2.0]]))[1].item()
    assert sauna.make_predictor(agent, state)(state)[1] == approx(expected)


def test_train_matches_part_1_alone():
    learner = make_learner(env="Pendulum-v1", **SMALL)
    list(learner.run())
    run_training(env="Pendulum-v1")
    actual = sauna.Policy("run").agent.state_dict()
    torch.testing.assert_close(actual, learner.agent.state_dict(), atol=0, rtol=0)


@pytest.mark.compiler
def test_compiled_updates_match_eager_ones_and_compile_once():
    settings = {"env": "Pendulum-v1", "steps": 300, "batch_size": 100, "epochs": 3}
    run_training(**settings, out="eager")
    rows = sauna.train(Config(**settings, compile=True, out="compiled"))
    next(rows)
    with torch.compiler.set_stance("fail_on_recompile"):  # the rate decays, the last batch is short
        assert len(list(rows)) >= 2
    actual, expected = (sauna.Policy(out).agent.state_dict() for out in ("compiled", "eager"))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_compile_without_a_compiler_is_one_line():
    result = run_script(*SMALL_FLAGS, "--compile", env={**os.environ, "CXX": "no-such-compiler"})
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "C++ compiler" in result.stderr and os.listdir() == []


# ---- Process-wide state --------------------------------------------------------------------------

GET_STATE = """lambda: (
    torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled(),
    torch.get_default_dtype(), np.random.get_state()[1].tolist(), np.geterr(), random.getstate(),
    dict(os.environ), warnings.filters[:], sys.path[:], mujoco.get_mju_user_warning(),
    vars(importlib.machinery.PathFinder)["find_spec"],
)"""


def test_importing_training_and_replay_change_no_process_state():
    script = f"""if True:
        import importlib, os, random, sys, warnings, gymnasium, mujoco, numpy as np, torch._dynamo
        torch.set_num_threads(2)
        get_state = {GET_STATE}
        before, sys.argv = get_state(), None
        import sauna
        assert get_state() == before and os.listdir() == []
        configs = [sauna.Config(steps=200, batch_size=64, out=out) for out in "ab"]
        for _ in zip(*map(sauna.train, configs)):
            assert get_state() == before
        sauna.Policy("a")
        assert get_state() == before
    """
    result = run_script(
        "-c", script, script=[sys.executable], env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@contextmanager
def handle_exception():
    try:
        raise KeyError
    except KeyError:
        yield


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        partial(np.errstate, all="raise"),
        partial(
            sauna.override_global, torch.get_default_dtype, torch.set_default_dtype, torch.double
        ),
        partial(sauna.override_global, lambda: True, torch.serialization.set_crc32_options, False),
        partial(sauna.override_global, torch.get_num_threads, torch.set_num_threads, 2),
        handle_exception,
    ],
)
def test_the_callers_process_state_does_not_change_a_run(context):
    run_training(env="Pendulum-v1", out="expected")
    with context():
        run_training(env="Pendulum-v1")
        action = sauna.Policy("run")([1, 0, 0])
        with pytest.raises(Error, match="Unknown"):
            run_training(env="Unknown-v0")
    assert read_files("run") == read_files("expected")
    assert action == sauna.Policy("expected")([1, 0, 0])


def test_the_environments_process_state_does_not_change_a_run(tmp_path):
    def change_state(t, action):
        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.double)
        torch.manual_seed(t)
        os.chdir(tmp_path / "expected")
        return 1.0

    run_training(env=define_env(), out="expected")
    with torch.enable_grad(), sauna.seed_initialization(0):  # these restore the state afterwards
        run_training(env=define_env(reward=change_state))
    assert read_files(tmp_path / "run") == read_files(tmp_path / "expected")


def test_simulator_warnings_are_shown_and_write_no_log_file():
    def make_unstable_env():
        env = sauna.make_env(Config(env="Hopper-v4"))
        env.unwrapped.init_qvel[:] = 1e30
        return env

    with pytest.warns(match="unstable"):
        run_training(env=make_unstable_env, steps=1)
    assert os.listdir() == ["run"]


# ---- Environments --------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "env, expected",
    [
        ("Walker2d-v2", "-v4 or -v5"),
        ("walker2d-v4", "Did you mean: `Walker2d`"),
        ("Pusher-v4", "Pusher-v4"),
        ("absent:Env-v0", "No module named 'absent'"),
    ],
)
def test_a_wrong_id_gets_gymnasiums_reason(env, expected, capsys):
    assert expected in capture_error(capsys, "--env", env)
    assert os.listdir() == []


USER_MODULE = """
import random
import gymnasium as gym, numpy as np, torch
from gymnasium.envs.classic_control import CartPoleEnv

class Custom(CartPoleEnv):
    metadata = {}

    def __init__(self, bug=None):
        super().__init__()
        self.bug = bug
        len(5) if bug == "init" else None

    def step(self, action):
        open("missing") if self.bug == "step" else None
        observation, _, *rest = super().step(action)
        return observation, random.random() + np.random.rand() + torch.rand(1).item(), *rest

gym.register("Custom-v0", Custom)
"""


def test_a_users_module_trains_reproducibly_and_its_bugs_keep_their_traceback(capsys):
    Path("custom.py").write_text(USER_MODULE)
    flags = [*SMALL_FLAGS, "--env", "custom:Custom-v0"]
    for out in "ab":
        random.random(), np.random.rand(), torch.rand(1)
        sauna.main([*flags, "--seed", "7", "--out", out])
    assert read_files("a") == read_files("b")
    assert "mean return" in run_script("--play", "a").stdout
    for bug, kind in ("init", TypeError), ("step", FileNotFoundError):
        with pytest.raises(kind):
            sauna.main([*flags, "--env-kwargs", json.dumps({"bug": bug})])
    assert "--env-kwargs" in capture_error(capsys, *flags, "--env-kwargs", '{"typo": 1}')
    assert "no render mode 'rgb_array'" in run_script("--play", "a", "--video", "a.gif").stderr


def test_env_kwargs_reach_training_and_replay():
    run_training(env="Pendulum-v1", env_kwargs={"max_episode_steps": 7})
    assert read_csv("run/episodes.csv")[0]["length"] == 7
    assert -7 * 17 < next(sauna.play_episodes(sauna.Policy("run"), 1)) < 0  # a step costs under 17


MUJOCO_IDS = [
    name
    for name, spec in gym.registry.items()
    if "mujoco" in str(spec.entry_point) and spec.version >= 4 and name != "Pusher-v4"
]


@pytest.mark.parametrize("env", ["FrozenLake-v1", "Blackjack-v1", *MUJOCO_IDS])
def test_gymnasiums_tasks_train_save_and_replay(env):
    assert run_training(env=env, steps=130)[-1]["env_steps"] == 130
    with sauna.isolate_process(), sauna.make_env(Config(env=env)) as gym_env:
        assert sauna.Policy("run")(gym_env.reset(seed=0)[0]) in gym_env.action_space


def draw_space(rng, depth):
    """A random fixed-size space. At depth 0, it is also a valid action space."""
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    match rng.integers(7 if depth else 5):
        case 0:
            return spaces.Discrete(rng.integers(1, 6), start=rng.integers(-5, 5))
        case 1:
            return spaces.MultiDiscrete(
                rng.integers(1, 6, shape or 1), start=rng.integers(-5, 5, shape or 1)
            )
        case 2:
            return spaces.MultiBinary(shape or 1)
        case 3:
            low, high = (
                rng.choice([-np.inf, -1e10, -3, 0.1], shape),
                rng.choice([0.7, 30, np.inf], shape),
            )
            dtype = [np.float32, np.float64][rng.integers(2)]
            return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)
        case 4:
            return spaces.Box(
                0, int(rng.integers(1, 200)), shape, [np.uint8, np.int64][rng.integers(2)]
            )
        case 5:
            return spaces.Tuple([draw_space(rng, depth - 1) for _ in range(2)])
    return spaces.Dict({key: draw_space(rng, depth - 1) for key in "ab"})


@pytest.mark.parametrize("seed", range(40))
def test_random_spaces_train_save_and_replay(seed):
    rng, received, agents = np.random.default_rng(seed), [], []
    observations, actions = draw_space(rng, 2), draw_space(rng, 0)
    env = define_env(
        observations=observations,
        actions=actions,
        observe=lambda t: observations.sample(),
        received=received,
    )

    def make_agent(*arguments):
        agents.append(sauna.Agent(*arguments))
        return agents[-1]

    list(sauna.train(Config(env=env, out="run", rho=0, **SMALL), make_agent=make_agent))
    assert len(received) == 256 and all(action in actions for action in received)
    policy = sauna.Policy("run", env=env, make_agent=sauna.Agent, seed=seed)
    rng = np.random.default_rng(seed)
    for observation in [observations.sample() for _ in range(10)]:
        state = spaces.flatten(observations, observation)
        expected = sauna.make_predictor(agents[0], state)(state)[0].sample(rng)
        assert np.array_equal(policy(observation), policy.adapter.convert_action(expected))


def test_discrete_actions_with_a_start():
    received = []
    run_training(env=define_env(actions=spaces.Discrete(3, start=-1), received=received))
    assert set(received) == {-1, 0, 1}


@pytest.mark.parametrize(
    "box, low, high",
    [
        (spaces.Box(-1, 1, (2, 3)), -1, 1),
        (spaces.Box(30, 1000, (2,)), 30, 1000),
        (spaces.Box(1e9, 2e10, (2,)), 1e9, 2e10),
        (spaces.Box(0.1, 0.7, (), np.float64), 0.1, 0.7),
        (spaces.Box(0, 9, (2,), np.int32), 0, 9),
        (spaces.Box(-np.inf, np.inf, (2,)), -1, 1),
        (spaces.Box(-1e10, 1e10, (2,)), -1, 1),
        (spaces.Box(-np.finfo(float).max, np.finfo(float).max, (2,), np.float64), -1, 1),
        (spaces.Box(30, np.inf, (2,)), 30, 32),
        (spaces.Box(0, 1e10, (2,)), 0, 2),
        (spaces.Box(-np.inf, -5, (2,)), -7, -5),
    ],
)
def test_the_first_box_actions_cover_the_expected_interval(box, low, high):
    received = []
    run_training(env=define_env(actions=box, received=received))
    assert all(action in box for action in received)
    assert np.histogram(received[:64], 3, (low, high))[0].min() >= 5


def test_an_observation_changed_in_place_gives_the_same_run():
    buffer = np.zeros(1, np.float32)
    run_training(env=define_env(observe=lambda t: (buffer.fill(t), buffer)[1]), out="reused")
    run_training(env=define_env(), out="copied")
    assert read_files("reused") == read_files("copied")


@pytest.mark.parametrize(
    "convert", [np.atleast_1d, np.float32, int, bool, torch.tensor, lambda r: [r]]
)
def test_any_single_number_is_a_reward(convert):
    run_training(env=define_env(reward=lambda t, action: convert(1.0)))
    run_training(env=define_env(), out="expected")
    assert read_files("run") == read_files("expected")


class OldResetEnv(ToyEnv):
    def reset(self, seed=None):
        return super().reset()[0]


class OldStepEnv(ToyEnv):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class MissionSpace(spaces.Space):
    """Like MiniGrid's text space, it does not implement `is_np_flattenable`."""


@pytest.mark.parametrize(
    "env, message",
    [
        (
            define_env(actions=spaces.Tuple([BINARY])),
            "Box, Discrete, MultiDiscrete or MultiBinary, not Tuple",
        ),
        (define_env(observations=spaces.Sequence(BINARY)), "fixed size, unlike Sequence"),
        (define_env(observations=spaces.Dict(mission=MissionSpace())), "fixed size.*MissionSpace"),
        (define_env(observations=spaces.Box(0, 9, (3,))), r"expected shape \(3,\), got \(1,\)"),
        (define_env(observations=BINARY, observe=lambda t: t), r"step 2: .*Discrete\(2\), got 2"),
        (define_env(reward=lambda t, action: np.ones(2)), r"reward \[1. 1.\] at step 1"),
        (define_env(reward=lambda t, action: None), "reward None at step 1"),
        (OldResetEnv, "env.reset must return"),
        (
            partial(OldResetEnv, observations=spaces.Tuple([BINARY] * 2), observe=lambda t: (0, 1)),
            "env.reset must",
        ),
        (OldStepEnv, "env.step must return 5 values, not 4"),
    ],
)
def test_an_invalid_environment_is_named_and_leaves_no_file(env, message):
    with pytest.raises(Error, match=message):
        run_training(env=env)
    assert not any(path.is_file() for path in Path().rglob("*"))


@pytest.mark.parametrize(
    "env, message",
    [
        (
            define_env(length=999, observe=lambda t: [np.nan if t == 150 else 1]),
            "observation at step 150",
        ),
        (
            define_env(length=999, reward=lambda t, a: np.inf if t == 149 else 1),
            "reward inf at step 150",
        ),
        (
            define_env(length=999, reward=lambda t, a: 1e200 if t == 149 else 1),
            "not finite at step 192",
        ),
    ],
)
def test_a_non_finite_value_stops_the_run_and_keeps_the_checkpoint(env, message):
    with pytest.raises(Error, match=message):
        run_training(env=env, rho=0)
    saved = torch.load("run/checkpoint.pt", weights_only=True)
    assert saved["env_steps"] in (64, 128)
    assert all(x.isfinite().all() for x in saved["weights"].values())


# ---- Replay --------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "space, observation, message",
    [
        (spaces.Box(-1, 1, (4,)), [0.1], r"expected shape \(4,\), got \(1,\)"),
        (spaces.Box(-1, 1, (4,)), 0.3, r"expected shape \(4,\), got \(\)"),
        (spaces.Box(-1, 1, (2, 3)), np.zeros((3, 2)), r"expected shape \(2, 3\), got \(3, 2\)"),
        (spaces.Box(0, 255, (2,), np.uint8), [0.5, 1], "uint8 values, got 0.5"),
        (spaces.Box(0, 255, (2,), np.uint8), [300, 1], "uint8 values, got 300"),
        (spaces.Discrete(16), -1, r"Discrete\(16\), got -1"),
        (spaces.Discrete(16), 2.5, "got 2.5"),
        (spaces.Discrete(16), [0, 1, 2, 3], r"expected shape \(\), got \(4,\)"),
        (spaces.MultiDiscrete([2, 3]), [2, 0], r"MultiDiscrete\(\[2 3\]\), got \[2 0\]"),
        (spaces.MultiBinary(2), [2, 0], r"MultiBinary\(2\), got \[2 0\]"),
        (spaces.Tuple([BINARY] * 3), (0, 1), "got 2 entries"),
        (spaces.Dict(a=REAL_LINE, b=BINARY), {"a": [0, 0], "b": 0}, r"expected shape \(1,\)"),
        (spaces.Dict(a=REAL_LINE), {"b": [0]}, "'a'"),
    ],
)
def test_a_policy_refuses_an_observation_outside_its_space(space, observation, message):
    env = define_env(observations=space, observe=lambda t: space.sample())
    run_training(env=env, steps=5)
    with pytest.raises(Error, match=message):
        sauna.Policy("run", env=env)(observation)


def test_replay_freezes_the_saved_normalizer():
    run_training(env="Pendulum-v1")
    policy, state = sauna.Policy("run", deterministic=True), np.float32([0.6, 0.8, 3])
    weights = torch.load("run/checkpoint.pt")["weights"]
    normalized = (torch.tensor(state) - weights["normalizer.mean"]) / weights["normalizer.std"]
    expected = 2 * policy.agent.actor(normalized.float()).item()
    assert [policy(state)[0] for _ in range(50)] == approx([expected] * 50, abs=1e-6)


def test_a_run_with_a_custom_env_or_agent_needs_it_again(capsys):
    run_training(env=define_env(), out="function")
    assert "Python function" in capture_error(capsys, "--play", "function")
    list(sauna.train(Config(env="CartPole-v1", out="run", **SMALL), make_agent=sauna.Agent))
    assert "make_agent" in capture_error(capsys, "--play", "run")
    assert sauna.Policy("run", make_agent=sauna.Agent)(np.zeros(4)) in (0, 1)


def get_headless_environment():
    hidden = "DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"
    return {name: value for name, value in os.environ.items() if name not in hidden}


@pytest.mark.parametrize("env", ["CartPole-v1", pytest.param("Hopper-v4", marks=pytest.mark.egl)])
def test_video_without_a_display(env):
    run_training(env=env)
    flags = "--play", "run", "--episodes", "1", "--video", "a.gif"
    run_script(*flags, env=get_headless_environment(), check=True)
    frames = imread("a.gif", index=None)
    assert len(frames) > 1 and all(frame.mean() > 20 for frame in frames)


def test_the_camera_follows_the_robot(monkeypatch):
    with sauna.make_env(Config(), render_mode="rgb_array") as env:
        env.reset(seed=0)
        monkeypatch.setattr(env, "render", lambda: 0)
        sauna.render_frame(env)
        robot = env.unwrapped
        robot.set_state(robot.init_qpos + 20 * np.eye(9)[0], robot.init_qvel)  # 20 m ahead
        camera = robot.mujoco_renderer.camera_id
        assert camera >= 0 and robot.data.cam_xpos[camera, 0] == approx(20, abs=0.5)


def test_render_uses_the_human_mode():
    modes = []

    class RenderedEnv(ToyEnv):
        metadata = {"render_modes": ["human"]}

        def __init__(self, render_mode=None):
            super().__init__()
            modes.append(render_mode)

    run_training(env=RenderedEnv)
    assert list(sauna.play_episodes(sauna.Policy("run", env=RenderedEnv), 1, render=True)) == [5]
    assert modes[-1] == "human"


@pytest.mark.xvfb
def test_render_opens_a_window_or_says_that_it_needs_a_display():
    run_training(env="Hopper-v4")
    flags, env = ["--play", "run", "--episodes", "1", "--render"], get_headless_environment()
    assert "needs a display" in run_script(*flags, env=env).stderr
    result = run_script(*flags, script=["xvfb-run", "-a", *SCRIPT], env=env)
    assert result.returncode == 0 and "mean return" in result.stdout


# ---- The command line ----------------------------------------------------------------------------


def test_the_file_works_alone_and_prints_a_line_per_iteration():
    shutil.copy(ROOT / "sauna.py", ".")
    flags = "--env", "HalfCheetah-v4", "--steps", "3e3", "--batch-size", "100", "--rho", "0"
    result = run_script(*flags, script=[sys.executable, "sauna.py"], check=True)
    assert result.stderr == "" and sorted(os.listdir()) == ["runs", "sauna.py"]
    lines = result.stdout.splitlines()[1:-1]
    assert len(lines) == 31 and len(set(map(len, lines))) == 1  # a header and 30 aligned rows


def test_a_terminal_gets_a_progress_bar_and_about_20_rows(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    sauna.main([*SMALL_FLAGS, "--steps", "4900", "--batch-size", "10", "--rho", "0"])
    output = capsys.readouterr().out
    assert len(re.findall(r"[\d,]+ +\d+% .*%.*\n", output)) == 21
    assert re.search(r"\d+%\|.*\| .*/4.90k \[\d\d:\d\d<\d\d:\d\d", output)
