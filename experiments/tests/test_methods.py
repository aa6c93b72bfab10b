"""Each variant against a hand-worked case."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sauna
from experiments import posture
from experiments.methods import atari, authors, gradients, quantile
from experiments.methods.context import Run
from experiments.methods.resolution import resolve_method
from sauna import Config


def build_method(label, env="CartPole-v1", progress=(), rate=0, **settings):
    method = resolve_method(label, env, settings)
    return method.bind_run(Run(method.config, Path(), list(progress), rate))


def filter_predictions(label, predictions, **settings):
    config, components = build_method(label, **settings)
    vex_filter = components.get("make_filter", sauna.Filter)(config)
    return [vex_filter.accepts(vex) for vex in predictions]


def make_toy_batch(label, rewards, accepted, terminated=(), truncated=()):
    """V is 0 everywhere, γ = ½ and λ = 1, so that returns can be summed by hand."""
    config, components = build_method(label, gamma=0.5, lam=1)
    agent = sauna.Agent(1, 2, True, config)
    agent.critic[-1].weight.data.zero_()
    steps = [
        sauna.Step([t], 0, float(r), 0.0, [t + 1], 1.0, t in terminated, t in truncated, 0)
        for t, r in enumerate(rewards)
    ]
    make_batch = components.get("make_batch", sauna.make_batch)
    return make_batch(agent, *sauna.concatenate_rollouts([(steps, accepted)]), config)


@pytest.mark.parametrize(
    "method, expected",
    [
        ("sauna", [1, 1, 1, 1, 0]),  # the median of 1, 1, 10 is 1
        ("mean", [1, 1, 1, 0, 0]),  # their mean is 4
        ("ppo", [1, 1, 1, 1, 1]),
        ("no-filter", [1, 1, 1, 1, 1]),
    ],
)
def test_what_line_8_divides_by(method, expected):
    assert filter_predictions(method, [1, 1, 10, 1, 0]) == expected


def test_only_ppo_leaves_the_vex_head_untrained():
    assert [build_method(m)[0].c2 for m in ("ppo", "no-filter", "a2c", "a2c-sauna")] == [
        0,
        0.5,
        0,
        0.5,
    ]


def test_empirical_divides_by_the_last_batchs_vex():
    assert filter_predictions("empirical", [1, 0.01]) == [1, 1]
    progress = [{"vex_batch": 0.1}, {"vex_batch": -2}]
    assert filter_predictions("empirical", [0.1, 0.5, 0.7, 0.5], progress=progress) == [1, 0, 1, 0]


@pytest.mark.parametrize("method, rate", [("random", 0.25), ("quantile-random", 0.5)])
def test_a_control_rejects_at_its_rate_whatever_the_prediction(method, rate):
    accepted = filter_predictions(method, [0, 1] * 5000, rate=rate)
    assert [np.mean(accepted[::2]), np.mean(accepted[1::2])] == approx([1 - rate] * 2, abs=0.02)
    assert (
        filter_predictions(method, [0, 1] * 5000, rate=rate, progress=[{"env_steps": 1}])
        != accepted
    )


def test_state_count_weighs_advantages_by_visited_over_used():
    assert make_toy_batch("state-count", [0, 0, 4], [0, 2]).advantages.tolist() == approx(
        [-1.5, 1.5]
    )


def test_adjusted_vex():
    # Returns 1, 2, 3 against values of 0: Vex = 1 − 14/2, and n = 3, p = 1 double the 7.
    assert make_toy_batch("sauna", [1, 2, 3], [0, 1, 2], {0, 1, 2}).vex[0] == approx(-6)
    assert make_toy_batch("adjusted", [1, 2, 3], [0, 1, 2], {0, 1, 2}).vex[0] == approx(-13)


def test_a2c_takes_one_rmsprop_step_along_the_plain_policy_gradient():
    assert make_toy_batch("a2c", [0, 0, 4], [0, 1, 2]).advantages.tolist() == [1, 2, 4]
    config, components = build_method("a2c", env="CartPole-v1")
    envs = [sauna.Environment(config) for _ in range(16)]
    learner = sauna.Sauna(config, envs, **components)
    _, batch = next(learner.run())
    with sauna.seed_initialization(config.seed):
        initial = sauna.Agent(4, 2, True, config)
    policy, values, _ = initial(batch.states)
    log_probs = torch.distributions.Categorical(logits=policy.logits).log_prob(batch.actions)
    loss = -(log_probs * batch.advantages).mean() + 0.5 * ((values - batch.returns) ** 2).mean()
    flatten = torch.nn.utils.parameters_to_vector
    g = flatten(x.contiguous() for x in torch.autograd.grad(loss, list(initial.parameters())))
    g *= min(1, 0.5 / g.norm())
    expected = flatten(initial.parameters()) - 7e-4 * g / (0.1 * g.abs() + 1e-5)
    torch.testing.assert_close(learner.parameters, expected, atol=1e-5, rtol=0)


def test_authors_median_forgets_rejected_predictions():
    assert filter_predictions("sauna", [1, 0.1, 0.1, 0.1]) == [1, 0, 0, 1]
    assert filter_predictions("authors", [1, 0.1, 0.1, 0.1]) == [1, 0, 0, 0]


def test_authors_filter_has_no_rejection_limit():
    assert filter_predictions("authors", [1, *[0.1] * 5000, 0.4]) == [1, *[0] * 5000, 1]


def test_authors_splice_loses_rewards_and_ends():
    assert make_toy_batch("sauna", [0, 8, 4], [0, 2]).returns.tolist() == [5, 4]
    assert make_toy_batch("authors", [0, 8, 4], [0, 2]).returns.tolist() == [2, 4]
    assert make_toy_batch("authors", [1, 0, 4], [0, 2], terminated={0}).returns.tolist() == [3, 4]
    assert make_toy_batch("authors", [1, 0, 4], [0, 2], truncated={1}).returns.tolist() == [1, 4]


def test_authors_objective():
    t = torch.tensor
    b = sauna.Batch(None, None, t([0.0, 0]), t([1.0, 2]), None, t([4.0, 2]), None)
    # R − V = 3, 0: advantages ±1, and Vex = 1 − 2.25/1. The first value is clipped from 3 to 1.2.
    gain = authors.objective(t([1.5, 0.5]).log(), t([3.0, 2]), t([0.75, 0.75]), b, Config())
    assert gain.item() == approx(0.2 - 0.5 * 0.5 * 2.8**2 / 2 - 0.5 * 2**2)


def test_quantile_rejects_the_smallest_sizes_however_flat_the_predictions():
    # The seventh step is the first whose mid-rank, ½ in 7, can be under 7.5%.
    assert filter_predictions("quantile", [9, 8, 7, 6, 5, 4, 3, -10, 3.5, -1]) == [1] * 6 + [
        0,
        1,
        1,
        0,
    ]
    noise = np.random.default_rng(0).random(5000)
    dropped = noise[~np.array(filter_predictions("quantile", 0.9 + 1e-6 * noise))]
    assert len(dropped) / 5000 == approx(0.075, abs=0.01)
    assert np.quantile(dropped, 0.95) < 0.09


@pytest.mark.parametrize("method", ["quantile", "quantile-random"])
def test_quantile_targets_are_eq_5_of_each_trajectory(method):
    # Against values of 0, the accepted returns are −1, 3; then 5, 6, where Vex is 1 − 61/0.5; then
    # −2, 2. The first trajectory's last step is rejected, and still ends it.
    rewards, accepted = [-2.5, 3, 0, 2, 6, -3, 2], [0, 1, 3, 4, 5, 6]
    batch = make_toy_batch(method, rewards, accepted, terminated={2}, truncated={4})
    assert batch.vex.tolist() == approx([1 - 10 / 8] * 2 + [-1, -1, 0, 0])


def test_quantile_logs_the_quintile_of_a_rejected_step(tmp_path):
    make_toy_batch("quantile", [5, 9, 1, 2, 3], [0, 2, 3, 4])
    log = pd.read_csv(tmp_path / "dropped.csv", names=quantile.COLUMNS).query("dropped == 1")
    assert log.set_index("feature").fifth[["height", "reward"]].tolist() == [2, 5]


def test_logging_gradients_leaves_the_run_unchanged():
    for label in "sauna+shared", "sauna+shared+gradients":
        config, components = build_method(label, steps=2048, max_grad_norm=0.1, out=label)
        list(sauna.train(config, **components))
    a, b = (torch.load(path)["weights"] for path in Path().glob("*/checkpoint.pt"))
    torch.testing.assert_close(a, b, atol=0, rtol=0)
    masks = gradients.make_layer_masks(sauna.Agent(4, 2, True, config))
    assert masks.sum(1).tolist() == [4 * 64, 64 * 2 + 64 * 2]
    (row,) = pd.read_csv("gradients.csv", names=gradients.COLUMNS).itertuples()
    assert row.first_layer_clipped < min(row.first_layer, 0.1 * (4 * 64) ** 0.5)


def test_the_atari_agent_trains_and_acts_on_the_policy_that_it_learns():
    label = "sauna+atari+actors=1+batch_size=16"
    config, components = build_method(label, "ALE/Breakout-v5", steps=32, out="run")
    list(sauna.train(config, **components))
    assert pd.read_csv("run/progress.csv").kl.between(1e-9, 0.1).all()
    policy = sauna.Policy("run", env=config.env, make_agent=atari.ConvAgent)
    parameter_count = sum(parameter.numel() for parameter in policy.agent.parameters())
    assert parameter_count == 8224 + 32832 + 36928 + 1606144 + 513 * 4 + 513 * 2
    states = np.random.default_rng(0).integers(256, size=(2, 4 * 84 * 84), dtype=np.uint8)
    _, values, vexes = policy.agent(torch.from_numpy(states / np.float32(255)))
    assert policy.predict(states[1])[1:] == approx([values[1].item(), vexes[1].item()], abs=1e-4)


class Patch(gym.Env):
    """One step: say on which side of the newest frame a bright patch lies."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.side, self.frames = self.np_random.integers(2), np.zeros((4, 84, 84), np.uint8)
        self.frames[3, 40:48, 10 + 50 * self.side :][:, :8] = 200
        return self.frames, {}

    def step(self, action):
        return self.frames, float(action == self.side), True, False, {}


def test_the_atari_agent_learns_from_pixels(tmp_path):
    config = Config(
        env=Patch, steps=768, batch_size=64, minibatch_size=32, epochs=3, lr=1e-3, out=tmp_path
    )
    *_, last = sauna.train(config, make_agent=atari.ConvAgent)
    assert last["return_mean"] > 0.9  # a blind agent gets 0.5


def test_a_full_somersault_is_upright():
    assert posture.compute_upside_down_fraction(np.array([0, 1.5, 2 * np.pi, np.pi, -2])) == approx(
        0.4
    )


@pytest.mark.parametrize("env_steps, expected", [(0, 0.075), (500, 0.0575), (1000, 0.04)])
def test_the_default_random_rate_falls_between_the_papers_ranges(env_steps, expected):
    progress = [{"env_steps": env_steps}]
    accepted = filter_predictions("random", [1] * 100_000, rate=None, progress=progress, steps=1000)
    assert 1 - np.mean(accepted) == approx(expected, abs=0.002)


@pytest.mark.parametrize("label, expected_cost", [("sauna", 0.1 * 6), ("authors", 0.1 * 6 * 9)])
def test_only_the_authors_pay_the_control_cost_of_an_unclipped_action(label, expected_cost):
    env = sauna.Environment(build_method(label, "HalfCheetah-v4")[0])
    env.reset(0)
    info = env.env.step(env.convert_action(np.full(6, 3.0)))[-1]
    assert info["reward_ctrl"] == approx(-expected_cost)


def test_separate_clip_scales_the_actor_and_the_critic_independently():
    config, components = build_method("sauna+separate-clip", "Pendulum-v1")
    learner = sauna.Sauna(config, [sauna.Environment(config)], **components)
    agent = learner.agent
    agent.log_std.grad[0], agent.actor[-1].bias.grad[0] = 0.1, 0.2
    agent.critic[0].weight.grad[0, 0], agent.critic[-1].bias.grad[1] = 30, 40
    sauna.clip_gradient_norm(learner.gradient, config.max_grad_norm)
    learner.optimizer.step()
    assert learner.gradient[learner.gradient != 0].tolist() == approx([0.1, 0.2, 0.3, 0.4])


def test_atari_learns_from_reward_signs_in_episodes_of_one_life():
    config = Config(gamma=0.5, lam=1)
    agent = sauna.Agent(1, 2, True, config)
    agent.critic[-1].weight.data.zero_()
    lives, rewards = [2, 2, 1, 1, 0], [0.0, 7.0, -0.1, 4.0]
    steps = [
        sauna.Step([lives[t]], 0, reward, 0.0, [lives[t + 1]], 1.0, t == 3, False, 0)
        for t, reward in enumerate(rewards)
    ]
    rollout, accepted = sauna.concatenate_rollouts([(steps, [0, 1, 2, 3])])
    batch = atari.make_atari_batch(agent, rollout, accepted, config)
    assert batch.returns.tolist() == [0.5, 1, -0.5, 1]


def test_breakout_plays_five_lives_without_the_agent_pressing_fire():
    env = atari.make_env("ALE/Breakout-v5")
    (frames, lives), _ = env.reset(seed=0)
    new_lives = [lives]
    for _ in range(1000):  # without FIRE, the game would wait for 27,000 steps
        (frames, lives), _, terminated, _, _ = env.step(0)
        if terminated:
            break
        if lives != new_lives[-1]:
            new_lives.append(lives)
            assert frames[3].any() and not frames[:3].any()
    assert terminated and new_lives == [5, 4, 3, 2, 1]
