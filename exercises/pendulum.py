"""The task that a student's own code learns, and a video of it."""

import io
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from IPython.display import Image as NotebookImage
from PIL import Image, ImageDraw
from torch import nn

from sauna import Array

ANGLE_SCALE = 10
PUSH_PERIOD, PUSH_VELOCITY = 50, 0.8  # in steps, and in radians per second
PANEL_WIDTH, PANEL_HEIGHT, PIXELS_PER_METER = 360, 170, 140


def make_env() -> gym.Env:
    """InvertedPendulum: reward 1 for each step on which the pole is upright, for up to 1000 steps.

    Fixed scales stand in for sauna.py's running normalizers: they bring the state's features and
    the discounted return to about 1. `return_queue` holds the unscaled return of each episode.
    """
    scales = np.array([1, ANGLE_SCALE, 1, 1])  # position, angle, and their velocities
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("InvertedPendulum-v5"), 10**6)
    scaled = gym.wrappers.TransformObservation(env, lambda x: np.float32(scales * x), None)
    return gym.wrappers.ClipAction(gym.wrappers.TransformReward(scaled, lambda r: float(r) / 50))


@torch.no_grad()
def play_episode(agent: nn.Module, env: gym.Env, seed: int) -> Iterator[Array]:
    """The states of one episode, in which each action is the policy's mean."""
    (state, _), dones = env.reset(seed=seed), [False]
    while not any(dones):
        state, _, *dones, _ = env.step(agent(torch.from_numpy(state)[None])[0][0].numpy())
        yield state


def evaluate_agent(agent: nn.Module, episode_count: int = 3) -> float:
    """The mean return of episodes that start from states that training did not use."""
    with make_env() as env:
        for seed in range(episode_count):
            list(play_episode(agent, env, 10**6 + seed))
    return float(np.mean(env.get_wrapper_attr("return_queue")))


def draw_panel(draw: ImageDraw.ImageDraw, left: int, state: Array, caption: str, push: int) -> None:
    center, rail = left + PANEL_WIDTH / 2, PANEL_HEIGHT - 30
    x, angle = center + PIXELS_PER_METER * float(state[0]), float(state[1]) / ANGLE_SCALE
    tip = x + 0.6 * PIXELS_PER_METER * np.sin(angle), rail - 0.6 * PIXELS_PER_METER * np.cos(angle)
    draw.line([center - PIXELS_PER_METER, rail, center + PIXELS_PER_METER, rail], "gray", 3)
    draw.rounded_rectangle([x - 20, rail - 10, x + 20, rail + 10], 5, "#0072B2")
    draw.line([(x, rail), tip], "#D55E00", 7)
    if push:
        draw.regular_polygon((tip[0] - 20 * push, tip[1] + 8, 10), 3, -90 * push, "black")
    draw.text((center, 12), caption, "black", anchor="mt", font_size=15)


def render_video(agents: dict[str, nn.Module], step_count: int = 200) -> NotebookImage:
    """The agents side by side, in real time, under periodic pushes. A fall starts a new episode.

    The frames are drawn from the simulator's state, since a hosted notebook may have no OpenGL.
    """
    size = PANEL_WIDTH * len(agents), PANEL_HEIGHT
    frames = [Image.new("RGB", size, "white") for _ in range(step_count)]
    for index, (name, agent) in enumerate(agents.items()):
        with make_env() as env:
            states = (
                (episode, state)
                for episode in range(step_count)
                for state in play_episode(agent, env, episode)
            )
            for t, (frame, (episode, state)) in enumerate(zip(frames, states)):
                push_count, phase = divmod(t + PUSH_PERIOD // 2, PUSH_PERIOD)
                push = (-1) ** push_count if phase < 8 else 0
                if phase == 0:
                    env.get_wrapper_attr("data").qvel[1] += push * PUSH_VELOCITY
                caption = f"{name}. Falls: {episode}"
                draw_panel(ImageDraw.Draw(frame), index * PANEL_WIDTH, state, caption, push)
    buffer = io.BytesIO()
    frames[0].save(buffer, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return NotebookImage(buffer.getvalue(), format="gif")
