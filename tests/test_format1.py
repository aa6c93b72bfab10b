"""Format 1 opens, and gives the results of the commit that wrote it.

Commit 9148923 wrote each run in format1/, and the JSON file beside it: its actions, its loss and
gradient on a batch, and its row and weights after one more iteration.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import sauna
from test_sauna import ROOT, make_learner, read_csv, read_files


@pytest.fixture(params=["continuous", "discrete", "shared"])
def expected(request):
    source = Path(__file__).parent / "format1" / request.param
    shutil.copytree(source, "run")
    return json.loads(source.with_suffix(".json").read_text())


def check_by_format1_name(agent, get_tensor, expected, tolerance):
    trunk = agent.trunk if len(agent.trunk) else agent.actor
    layers = {
        "actor0": trunk[0],
        "actor1": trunk[2],
        "policy": agent.actor[-1],
        "critic": agent.critic[-1],
    }
    if trunk is agent.actor:
        layers |= {"critic0": agent.critic[0], "critic1": agent.critic[2]}
    actual = {name: get_tensor(layer.weight).T for name, layer in layers.items()}
    actual |= {f"{name}_bias": get_tensor(layer.bias) for name, layer in layers.items()}
    actual |= {name: get_tensor(x) for name, x in agent.named_parameters(recurse=False)}
    expected = {name: torch.tensor(x) for name, x in expected.items()}
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("key", ["mode", "sampled"])
def test_replay_gives_the_same_actions_and_writes_nothing(expected, key):
    before = read_files("run")
    policy = sauna.Policy("run", deterministic=key == "mode")
    actions = np.array([policy(observation) for observation in expected["observations"]])
    assert actions == approx(np.array(expected[key]), abs=1e-5)
    assert read_files("run") == before


def test_the_loss_and_gradient_are_the_same(expected):
    learner = make_learner(**vars(sauna.read_config("run")[0]))
    learner.agent.load_state_dict(sauna.Policy("run").agent.state_dict())
    loss = learner.compute_loss(sauna.Batch(*map(torch.tensor, expected["batch"])))
    loss.backward()
    assert loss.item() == approx(expected["loss"], rel=1e-5)
    check_by_format1_name(learner.agent, lambda x: x.grad, expected["gradient"], 1e-5)


def test_resuming_gives_the_same_next_update(expected):
    config, metadata = sauna.read_config("run")
    before = read_files("run")
    row = next(sauna.train(config, resume=True))
    del row["folder"]
    assert row == approx(expected["next_row"], rel=1e-3, abs=1e-6, nan_ok=True)
    check_by_format1_name(sauna.Policy("run").agent, torch.detach, expected["next_weights"], 1e-5)
    assert all(read_files("run")[name].startswith(before[name]) for name in sauna.LOG_FILES)
    assert torch.load("run/checkpoint.pt")["format"] == 2
    assert sauna.read_config("run") == (config, metadata)


def test_another_activation_is_refused(expected, monkeypatch):
    monkeypatch.setattr(torch.nn, "Tanh", torch.nn.ReLU)
    with pytest.raises(sauna.Error, match="is ReLU, but the checkpoint has Tanh"):
        sauna.Policy("run")


def test_the_example_run_replays_and_resumes():
    shutil.copytree(ROOT / "docs" / "example-run", "run")
    before = read_csv("run/progress.csv")
    returns = list(sauna.play_episodes(sauna.Policy("run"), 10))
    assert np.mean(returns) > before[-1]["return_mean"] > 100
    assert (
        next(sauna.train(sauna.read_config("run")[0], resume=True))["iteration"] == len(before) + 1
    )
    assert read_csv("run/progress.csv")[:-1] == before
