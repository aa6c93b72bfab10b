"""The examples in the manual run as printed, apart from a smaller number of steps."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import sauna
from test_sauna import ROOT


def run_examples(page):
    text, namespace = (ROOT / "docs" / page).read_text("utf-8"), {}
    text = re.sub(r"steps([= ])\d[\d_e]*", r"steps\g<1>300", text).replace("\\\n", "")
    text = text.replace("--env Hopper-v4", "--env Hopper-v4 --steps 200")
    sys.path.insert(0, os.getcwd())
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, namespace)
        else:
            for command in re.findall(r"^python sauna.py (.*)", code, re.MULTILINE):
                if "--video" not in command and "--render" not in command:  # tested separately
                    sauna.main(shlex.split(command, comments=True))
    return namespace


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
def test_the_usage_examples_run_and_every_flag_is_documented():
    run_examples("usage.md")
    assert len(list(Path("runs").glob("*/checkpoint.pt"))) >= 6
    assert list(Path().rglob("events.out.tfevents.*"))
    text = (ROOT / "docs" / "usage.md").read_text("utf-8").replace("--no-", "--")
    assert all(f"`{sauna.format_flag(name)}" in text for name in vars(sauna.Config()))


def test_the_exported_policy_gives_the_policys_actions():
    policy = run_examples("editing.md")["policy"]
    observations = np.random.default_rng(0).normal(0, 3, (50, 3)).astype(np.float32)
    actions = torch.export.load("policy.pt2").module()(torch.from_numpy(observations))
    assert actions.detach().numpy() == approx(np.array([*map(policy, observations)]), abs=1e-5)
