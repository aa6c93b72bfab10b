"""The study on a real Slurm. It takes minutes: set SAUNA_SLURM_PARTITION to run it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from experiments import runners
from experiments.analysis import records
from test_sauna import ROOT

PARTITION = os.environ.get("SAUNA_SLURM_PARTITION")
pytestmark = pytest.mark.skipif(not PARTITION, reason="needs SAUNA_SLURM_PARTITION")
SLOW_ENV = """
import time
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Slow(CartPoleEnv):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)

gym.register("Slow-v0", Slow)
"""


def start_study(steps):
    Path("slow.py").write_text(SLOW_ENV)
    flags = f"--envs slow:Slow-v0 --seeds 1 --steps {steps} --batch-size 50"
    flags += f" --slurm {PARTITION} --minutes 2"
    command = [sys.executable, "-m", "experiments.study", *shlex.split(flags)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_a_job_that_reaches_its_time_limit_is_requeued_and_resumes():
    assert start_study(2600).wait() == 0  # 130 s of sleep, against a limit of 120 s
    assert records.read_table(records.DEFAULT_DIRECTORY, "runs").env_steps.tolist() == [2600] * 2
    for path in records.DEFAULT_DIRECTORY.rglob("progress.csv"):
        iterations = pd.read_csv(path).iteration.tolist()
        assert iterations == list(range(1, len(iterations) + 1))
        assert len(path.with_name("commit.txt").read_text().split()) >= 2  # a line for each start


def test_sigterm_cancels_the_array():
    from test_study import wait_until

    before, process = runners.list_queued_ids(), start_study(10**6)
    wait_until(lambda: list(Path().rglob("checkpoint.pt")), timeout=120)
    process.terminate()
    assert process.wait() == 130
    wait_until(lambda: runners.list_queued_ids() <= before, timeout=90)
