"""Fig. 5: which of a study's HalfCheetah agents run on their backs.

    python -m experiments.posture runs/study [--results DIR]

A study measures each agent as its run finishes. This command measures the runs of `ppo` and `sauna`
that posture.csv lacks, and writes frames.png: the most and the least upside-down of them.
"""

import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
from imageio.v3 import imread, imwrite

import sauna

from .analysis import records

ENV = "HalfCheetah-v4"


def compute_upside_down_fraction(pitches: np.ndarray) -> float:
    """The fraction of steps on which the torso is rotated by more than a right angle."""
    return float(np.mean(np.cos(pitches) < 0))


def measure_posture(policy: sauna.Policy) -> float:
    """The upside-down fraction of five replayed episodes."""
    pitches = []
    with sauna.isolate_process(), closing(sauna.Environment(policy.config)) as env:
        joint = env.env.get_wrapper_attr("data").joint("rooty")
        for seed in range(5):
            state = env.reset(seed)
            for _ in range(1000):
                pitches.append(joint.qpos.item())
                state, _, *dones = env.step(policy.predict(state)[0].sample(policy.rng))
                if any(dones):
                    break
    return compute_upside_down_fraction(np.array(pitches))


def render_strip(directory: Path) -> np.ndarray:
    """Five frames of a replay, side by side."""
    with sauna.isolate_process(directory):
        list(sauna.play_episodes(sauna.Policy(directory), 1, video=directory / "replay.gif"))
    frames = imread(directory / "replay.gif", index=None)[200:215:3]
    return np.hstack(list(frames[:, 170:450:2, 60:420:2]))


def main() -> None:
    parser = sauna.Parser("posture", description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path, default=records.DEFAULT_DIRECTORY)
    parser.add_argument("--results", type=Path, help="directory of the tables (default: RUNS)")
    args = parser.parse_args()
    results = args.results or args.runs
    agents = records.read_table(results, "runs")
    agents = agents[agents.method.isin(records.MAIN_METHODS) & (agents.env == ENV)][records.KEY]
    paths = [args.runs / method / ENV / str(seed) for method, _, seed in agents.to_numpy()]
    agents, paths = agents.loc[[x.exists() for x in paths]], [x for x in paths if x.exists()]
    if not paths:
        parser.error(f"{args.runs} holds no run of ppo or sauna on {ENV} that {results} lists")
    if sys.platform == "linux" and not os.getenv("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    stored = records.read_table(results, "posture").set_index(records.KEY).get("upside_down", {})
    fractions = [
        stored[key] if key in stored else measure_posture(sauna.Policy(path))
        for key, path in zip(agents.itertuples(index=False, name=None), paths)
    ]
    with records.lock_results(results):
        records.replace_rows(results, "posture", agents.assign(upside_down=fractions))
    strips = [render_strip(paths[select(fractions)]) for select in (np.argmax, np.argmin)]
    imwrite(results / "frames.png", np.vstack(strips))


if __name__ == "__main__":
    main()
