"""`+atari`: the convolutional agent of Mnih et al. 2015 and the authors' preprocessing, for §6.3.

One step is four frames, without sticky actions, and FIRE is pressed at the start of each life. The
agent learns from the sign of each reward, in episodes of one life. Those two apply only in
`make_atari_batch`, so the logs hold the raw scores of whole games.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

import sauna
from sauna import Agent, Array, Batch, Config, Step

FRAME_STACK_SHAPE = 4, 84, 84


class LifeWrapper(gym.Wrapper):
    """Starts each life with FIRE and an empty frame stack. Observes (frames, number of lives)."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = spaces.Tuple(
            spaces.Box(0, 255, shape, np.uint8) for shape in (FRAME_STACK_SHAPE, ())
        )
        # Breakout, for one, waits for FIRE. The authors' code follows it with action 2.
        has_fire = "FIRE" in env.get_wrapper_attr("get_action_meanings")()
        self.start_actions = [1, 2] if has_fire else []

    def reset(self, **kwargs: Any) -> tuple:
        frame, info = self.env.reset(**kwargs)
        for action in self.start_actions:
            frame, _, _, _, info = self.env.step(action)
        self.frames = np.zeros(FRAME_STACK_SHAPE, np.uint8)
        return self.make_observation(frame, info), info

    def step(self, action: int) -> tuple:
        frame, reward, terminated, truncated, info = self.env.step(action)
        if 0 < info["lives"] < self.life_count:
            self.frames = np.zeros_like(self.frames)
            for start_action in 0, *self.start_actions:
                if not (terminated or truncated):
                    frame, extra_reward, terminated, truncated, info = self.env.step(start_action)
                    reward = float(reward) + float(extra_reward)
        return self.make_observation(frame, info), reward, terminated, truncated, info

    def make_observation(self, frame: Array, info: sauna.Record) -> tuple[Array, int]:
        self.frames, self.life_count = np.concatenate([self.frames[1:], [frame]]), info["lives"]
        return self.frames, min(self.life_count, 255)


def make_env(name: str, **kwargs: Any) -> gym.Env:
    """A game such as ALE/Pong-v5, seen as the last four frames, in grayscale, 84 pixels square."""
    env = gym.make(f"ale_py:{name}", frameskip=1, repeat_action_probability=0.0, **kwargs)
    return LifeWrapper(gym.wrappers.AtariPreprocessing(env))


def make_atari_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """Clip each reward to its sign, and treat a lost life as a terminal state."""
    lives, next_lives = rollout.state[:, -1], rollout.next_state[:, -1]
    terminated = rollout.terminated | ((next_lives > 0) & (next_lives < lives))
    rollout = rollout._replace(reward=np.sign(rollout.reward), terminated=terminated)
    return sauna.make_batch(agent, rollout, accepted, config)


class PixelNormalizer(nn.Module):
    """Pixels have a known range, so there are no statistics to estimate."""

    def forward(self, states: Tensor) -> Tensor:
        return states / 255

    def update(self, states: Array) -> None:
        """Keep the fixed scale."""


class ConvAgent(nn.Module):
    """Three convolutions and a layer of 512, shared by the policy, value and Vex heads."""

    def __init__(self, state_size: int, action_size: int, discrete: bool, config: Config) -> None:
        super().__init__()
        self.normalizer, self.trunk = PixelNormalizer(), nn.Sequential()
        for sizes in (4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):  # channels, kernel, stride
            convolution = nn.Conv2d(*sizes)
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            nn.init.zeros_(convolution.get_parameter("bias"))
            self.trunk.extend([convolution, nn.ReLU()])
        self.trunk.extend(
            [nn.Flatten(), sauna.make_linear(64 * 7 * 7, 512, math.sqrt(2)), nn.ReLU()]
        )
        self.actor = nn.Sequential(sauna.make_linear(512, action_size, gain=0.01))
        self.critic = nn.Sequential(sauna.make_linear(512, 2, gain=1.0))

    def forward(self, states: Tensor) -> tuple[sauna.Categorical, Tensor, Tensor]:
        frames = states[:, : math.prod(FRAME_STACK_SHAPE)].unflatten(1, FRAME_STACK_SHAPE)
        features = self.trunk(frames.contiguous(memory_format=torch.channels_last))
        values, vexes = self.critic(features).unbind(-1)
        return sauna.Categorical(self.actor(features)), values, vexes


METHOD: sauna.Record = {  # PPO's Atari settings, from Schulman et al. 2017
    "actors": 8,
    "batch_size": 8 * 128,
    "minibatch_size": 256,
    "epochs": 3,
    "lr": 2.5e-4,
    "clip": 0.1,
    "entropy": 0.01,
    "make_agent": ConvAgent,
    "make_batch": make_atari_batch,
    "make_env": make_env,
    "revision": 2,
}
