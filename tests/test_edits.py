"""Typical edits to a copy of sauna.py train, compile, resume and replay, with no other change."""

import importlib.util
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import sauna
from test_sauna import ROOT, capture_error, read_csv, read_files

FLAGS = [
    "--env=Pendulum-v1",
    "--steps=128",
    "--batch-size=64",
    "--lr=0.01",
    "--epochs=3",
    "--rho=0",
]
PAGE = (ROOT / "docs" / "editing.md").read_text("utf-8")
EDITS = dict(
    zip(["relu", "sigma", "kl"], re.findall(r"```diff\n(.*?)```", PAGE, re.S), strict=True)
)
EDITS["layer-norm"] = """\
-        layers += [make_linear(input_size, output_size, gain=math.sqrt(2)), nn.Tanh()]
+        layers += [nn.Linear(input_size, output_size), nn.LayerNorm(output_size), nn.Tanh()]
"""
EDITS["vex-head"] = """\
         self.discrete = discrete
+        self.vex_head = nn.Sequential(nn.Linear(config.hidden[-1], 8), nn.Tanh(), nn.Linear(8, 1))

         values, vexes = self.critic(features).T
+        vexes = self.vex_head(self.critic[:-1](features)).squeeze(-1)
"""
EDITS["value-clip"] = """\
-    value_loss = mse_loss(values, batch.returns)  # Eq. 7
+    clipped = batch.values + (values - batch.values).clamp(-config.clip, config.clip)
+    value_loss = torch.max((values - batch.returns) ** 2, (clipped - batch.returns) ** 2).mean()
"""
EDITS["column"] = """\
         "entropy": policy.entropy().item(),
+        "row_count": len(batch.states),
"""
EDITS["field"] = """\
     clip: float = define_flag(0.2, "delta in Eq. 3: clip range of the probability ratio", 0, 1)
+    l2: float | None = None

         loss = -self.objective(log_probs, values, vexes, minibatch, self.config)
+        if self.config.l2:
+            loss = loss + self.config.l2 * sum(x.square().sum() for x in self.agent.parameters())
"""
EDITS["hook"] = """\
         critic_head = make_linear(config.hidden[-1], 2, gain=1.0)
+        critic_head.register_forward_hook(lambda layer, inputs, output: output / 2)
"""
EDITS["convolution"] = """\
-    layers: list[nn.Module] = []
+    layers = [nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 4, 2), nn.ReLU(), nn.Flatten()]
+    observation_size = 4 * (observation_size - 1)
"""


@pytest.fixture
def import_edited(monkeypatch):
    def apply_and_import(*diffs):
        source = (ROOT / "sauna.py").read_text("utf-8")
        for hunk in "\n".join(diffs).split("\n\n"):
            old, new = (
                "\n".join(x[1:] for x in hunk.splitlines() if x[0] != sign) for sign in "+-"
            )
            assert source.count(old) == 1
            source = source.replace(old, new)
        Path("edited.py").write_text(source, "utf-8")
        spec = importlib.util.spec_from_file_location("edited", Path("edited.py").absolute())
        monkeypatch.setitem(sys.modules, "edited", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["edited"])
        return sys.modules["edited"]

    return apply_and_import


def load_weights(directory):
    return torch.load(f"{directory}/checkpoint.pt")["weights"]


def train_and_resume_both_ways(edited, *flags):
    for out, mode in ("eager", "--no-compile"), ("compiled", "--compile"):
        edited.main([*FLAGS, *flags, mode, "--out", out])
        edited.main(["--resume", out, "--steps", "192"])
    torch.testing.assert_close(load_weights("compiled"), load_weights("eager"), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_trains_compiles_resumes_and_replays(name, import_edited, monkeypatch, request):
    if not request.config.getoption("--compile-edits"):  # trace the gradient, but generate no C++
        trace = partial(torch.compile, backend="aot_eager")
        monkeypatch.setattr(torch, "compile", lambda f, options, **kwargs: trace(f, **kwargs))
    edited = import_edited(EDITS[name])
    train_and_resume_both_ways(edited, *(["--l2", "1e-2"] if name == "field" else []))

    # Every parameter is trained and saved, and acting uses the trained module.
    policy = edited.Policy("eager", deterministic=True)
    with edited.seed_initialization(1):
        initial = edited.Agent(3, 1, False, policy.config).state_dict()
    assert not any(torch.equal(x, initial[key]) for key, x in policy.agent.state_dict().items())
    state = np.array([0.6, 0.8, 0.5])
    distribution, value, vex = policy.agent(edited.normalize_states(policy.agent, state[None]))
    assert policy(state)[0] == approx(np.clip(2 * distribution.mean.item(), -2, 2), abs=1e-5)
    assert policy.predict(state)[1:] == approx((value.item(), vex.item()), abs=1e-5)

    # The edit has an effect.
    sauna.main([*FLAGS, "--out", "original"])
    assert (
        read_csv("original/progress.csv")[1]["kl"] != read_csv("eager/progress.csv")[1]["kl"]
        or name == "column"
    )
    assert ("row_count" in read_csv("eager/progress.csv")[2]) == (name == "column")


@pytest.mark.compiler
def test_the_edits_compile_to_cpp_together(import_edited):
    edited = import_edited(*(diff for name, diff in EDITS.items() if name != "relu"))
    train_and_resume_both_ways(edited, "--l2", "1e-2")


FUNCTIONAL_EDIT = """\
-        outputs = self.actor(features)
+        outputs = self.actor(features) / 2
"""


@pytest.mark.parametrize(
    "diff, command, message",
    [
        (EDITS["relu"], "--play", "actor.1 is ReLU, but the checkpoint has Tanh"),
        (EDITS["relu"], "--resume", "actor.1 is ReLU, but the checkpoint has Tanh"),
        (EDITS["vex-head"], "--play", "vex_head is Sequential, but the checkpoint has None"),
        (FUNCTIONAL_EDIT, "--play", "forward pass"),
        (EDITS["column"], "--resume", "progress.csv: its header is"),
    ],
    ids=range(5),
)
def test_a_run_from_before_an_edit_is_refused(diff, command, message, import_edited, capsys):
    sauna.main([*FLAGS, "--out", "run"])
    before, flags = read_files("run"), ["--steps", "192"] if command == "--resume" else []
    assert message in capture_error(capsys, command, "run", *flags, main=import_edited(diff).main)
    assert read_files("run") == before
