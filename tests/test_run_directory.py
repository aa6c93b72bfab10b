"""The run directory under interruption, corruption, concurrent writers and edits."""

import errno
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from pytest import approx

import sauna
from sauna import Config, Error
from test_sauna import (
    ROOT,
    SCRIPT,
    SMALL,
    SMALL_FLAGS,
    capture_error,
    define_env,
    make_learner,
    read_csv,
    read_files,
    run_script,
    run_training,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or links")


def make_stopped_run(iteration_count=2, **settings):
    config = Config(**{"env": "CartPole-v1", "out": "run", **SMALL, **settings})
    for row in sauna.train(config):
        if row["iteration"] == iteration_count:
            return config


def edit_config(**changes):
    path = Path("run/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check_logs(total_steps, interruption_count):
    """No row is lost or doubled: only an interrupted episode leaves a gap."""
    progress, episodes = read_csv("run/progress.csv"), read_csv("run/episodes.csv")
    assert [row["iteration"] for row in progress] == list(range(1, len(progress) + 1))
    assert progress[-1]["env_steps"] == total_steps
    gaps = np.diff([0] + [row["env_steps"] for row in episodes]) - [x["length"] for x in episodes]
    assert gaps.min() == 0 and np.count_nonzero(gaps) <= interruption_count
    for row in progress[5:]:
        returns = [x["return"] for x in episodes if x["env_steps"] <= row["env_steps"]]
        assert row["return_mean"] == approx(np.mean(returns[-100:]))


# ---- Resuming ------------------------------------------------------------------------------------


def test_resuming_between_episodes_gives_the_uninterrupted_run():
    # Episodes of 4 steps end with each batch of 64, and ignore their seed.
    settings = {"env": define_env(length=4, reward=lambda t, action: float(action)), "rho": 0}
    config = make_stopped_run(**settings)
    for name in sauna.LOG_FILES:  # as if killed while writing rows, and during the next checkpoint
        with open(f"run/{name}", "a") as file:
            file.write("1,2,3\n4,\0\0")
    Path("run/.sauna.tmp").write_bytes(b"PK")
    list(sauna.train(config, resume=True))

    uninterrupted = make_learner(**SMALL, **settings)
    iterations = uninterrupted.run()
    next(iterations), next(iterations)
    uninterrupted.rng.integers(2**31)  # a resumed run draws a new seed for its environment
    list(iterations)
    weights = torch.load("run/checkpoint.pt", weights_only=True)["weights"]
    torch.testing.assert_close(weights, uninterrupted.agent.state_dict(), atol=0, rtol=0)
    assert [row["env_steps"] for row in read_csv("run/episodes.csv")] == list(range(4, 257, 4))
    assert [row["lr"] / 3e-4 for row in read_csv("run/progress.csv")] == approx(
        [1, 0.75, 0.5, 0.25]
    )


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_finished_run_can_be_extended(by_flag, capsys):
    run_training(env="CartPole-v1")
    before = read_files("run")
    sauna.main(["--resume", "run"])
    assert "already finished" in capsys.readouterr().out and read_files("run") == before
    if not by_flag:
        edit_config(steps=512)
    sauna.main(["--resume", "run", *(["--steps", "512"] if by_flag else [])])
    assert sauna.read_config("run")[0].steps == 512
    assert read_files("run")["progress.csv"].startswith(before["progress.csv"])
    check_logs(512, 1)


def test_resuming_never_ignores_a_setting(capsys):
    config = make_stopped_run()
    before = read_files("run")
    assert "--steps can only extend" in capture_error(capsys, "--resume", "run", "--steps", "200")
    assert "shared is True" in capture_error(capsys, "--resume", "run", "--shared")
    with pytest.raises(Error, match="make_filter"):
        next(sauna.train(config, resume=True, make_filter=sauna.Filter))
    assert read_files("run") == before
    sauna.main(["--resume", "run", *SMALL_FLAGS])  # the same settings may be repeated
    check_logs(256, 1)


@posix_only
def test_signals_lose_and_double_no_row():
    flags = [*SMALL_FLAGS, "--steps", "1e4", "--batch-size", "32", "--out", "run"]
    for index, number in enumerate([signal.SIGINT, signal.SIGTERM, signal.SIGKILL]):
        with subprocess.Popen(
            [*SCRIPT, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            process.stdout.readline()
            time.sleep(0.2 * index)
            process.send_signal(number)
            message = process.communicate()[1]
        assert process.returncode != 0 and "Traceback" not in message
        assert number != signal.SIGINT or "--resume run" in message
        flags = ["--resume", "run"]
    sauna.main(flags)
    check_logs(10_000, 3)


def run_until_killed(flags, call_count):
    """Fork, and send SIGKILL just before the child's nth file operation. Return whether it was."""
    if (pid := os.fork()) == 0:
        calls = iter(range(call_count))

        def count_call(frame, event, function):
            names = "open", "write", "flush", "fsync", "replace", "unlink", "mkdir", "writerows"
            if event == "c_call" and function.__name__ in names and next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sauna.tqdm.set_lock(threading.RLock())  # its default lock is shared with the parent
            sys.setprofile(count_call)
            sauna.main(flags)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_kill_9_at_every_file_operation_loses_and_doubles_no_row():
    run_training(env="CartPole-v1", out="warm-up")  # so that the children import nothing
    rng, flags = random.Random(0), [*SMALL_FLAGS, "--steps", "150", "--out", "run"]

    def get_flags():
        return ["--resume", "run"] if Path("run/config.json").exists() else flags

    call_count = 0
    while run_until_killed(flags, call_count):
        run_until_killed(get_flags(), rng.randrange(80))
        sauna.main(get_flags())
        check_logs(150, 2)
        shutil.rmtree("run")
        call_count += 1
    assert call_count > 40


def test_a_power_cut_keeps_a_checkpoint_and_its_rows(monkeypatch):
    """A model of the disk: a file keeps only the bytes that it had at its last fsync."""
    synced_sizes, snapshots, fsync = {}, [], os.fsync

    def record_fsync(descriptor):
        fsync(descriptor)
        synced_sizes[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", record_fsync)
    for _ in sauna.train(Config(env="CartPole-v1", out="live", **SMALL)):
        sizes = {x: synced_sizes.get(x.stat().st_ino, 0) for x in Path("live").iterdir()}
        snapshots.append({path.name: path.read_bytes()[:size] for path, size in sizes.items()})
    for snapshot in snapshots:
        Path("run").mkdir()
        for name, data in snapshot.items():
            Path("run", name).write_bytes(data)
        assert torch.load("run/checkpoint.pt")["env_steps"] >= 64
        sauna.main(["--resume", "run"])
        check_logs(256, 1)
        shutil.rmtree("run")


# ---- A checkpoint is intact or refused -----------------------------------------------------------


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 4 : len(data) // 4 + 16384] = bytes(16384)
    path.write_bytes(data)


@pytest.mark.parametrize("command", ["--play", "--resume"])
@pytest.mark.parametrize(
    "name, corrupt",
    [
        ("checkpoint.pt", zero_the_middle),
        ("checkpoint.pt", lambda path: path.write_bytes(path.read_bytes()[:999])),
        ("checkpoint.pt", lambda path: path.write_bytes(b"")),
        ("checkpoint.pt", lambda path: torch.save({"weights": torch.ones(3)}, path)),
        ("checkpoint.pt", lambda path: torch.save({"format": 2}, path)),
        ("checkpoint.pt", lambda path: torch.save(torch.nn.Linear(2, 2), path)),
        ("checkpoint.pt", Path.unlink),
        ("config.json", lambda path: path.write_text("[]")),
        ("config.json", lambda path: edit_config(format=9)),
        ("config.json", Path.unlink),
    ],
)
def test_a_corrupt_run_gets_one_line_and_is_unchanged(name, corrupt, command, capsys):
    make_stopped_run()
    corrupt(Path("run", name))
    before = read_files("run")
    assert name in capture_error(capsys, command, "run")
    assert read_files("run") == before


def test_a_flipped_bit_is_refused_or_harmless():
    config, rng = make_stopped_run(hidden=[2]), random.Random(0)
    policy, path = sauna.Policy("run"), Path("run/checkpoint.pt")
    data, expected = path.read_bytes(), torch.load(path)
    directory_start = data.index(b"PK\x01\x02")  # the zip's directory, which has no checksum
    positions = [*rng.sample(range(len(data)), 200), *range(directory_start, len(data))]
    for index in positions:
        mask = 0x10 if index >= directory_start else 1 << rng.randrange(8)
        path.write_bytes(data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :])
        try:
            saved = sauna.load_checkpoint(Path("run"), config, policy.agent, policy.adapter)
        except Error:
            continue
        for key in "weights", "reward_scale":
            torch.testing.assert_close(saved[key], expected[key], atol=0, rtol=0)
        torch.testing.assert_close(
            saved["optimizer"]["state"], expected["optimizer"]["state"], atol=0, rtol=0
        )


@pytest.mark.parametrize("command", ["--play", "--resume"])
@pytest.mark.parametrize(
    "changes, message",
    [
        ({"gamma": 0.9}, "gamma is 0.9, but the checkpoint has 0.99"),
        ({"env": "CartPole-v0"}, "env is CartPole-v0, but the checkpoint has CartPole-v1"),
        ({"hidden": [8]}, "hidden is (8,), but the checkpoint has (64, 64)"),
    ],
)
def test_an_edited_setting_is_named(changes, message, command, capsys):
    make_stopped_run()
    edit_config(**changes)
    before = read_files("run")
    assert message in capture_error(capsys, command, "run")
    assert read_files("run") == before


def test_a_run_cannot_resume_with_another_filter():
    def make_mean_filter(config):
        return sauna.Filter(config)

    config = Config(env="CartPole-v1", out="run", **SMALL)
    next(sauna.train(config, make_filter=make_mean_filter))
    with pytest.raises(
        Error, match="make_filter is Filter, but the checkpoint has make_mean_filter"
    ):
        next(sauna.train(config, resume=True, make_filter=partial(sauna.Filter)))


# ---- The logs ------------------------------------------------------------------------------------


def quote_fields(text):
    return re.sub(r"[^,\n]+", r'"\g<0>"', text)


@pytest.mark.parametrize("name", ["config.json", *sauna.LOG_FILES])
@pytest.mark.parametrize(
    "save_again",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n\n").encode(),
        lambda text: text.rstrip().encode(),
    ],
)
def test_a_file_saved_by_an_editor_resumes_as_the_clean_one(name, save_again):
    make_stopped_run()
    shutil.copytree("run", "clean")
    Path("run", name).write_bytes(save_again(Path("run", name).read_text()))
    for directory in "run", "clean":
        sauna.main(["--resume", directory])
    assert read_files("run") == read_files("clean")


@pytest.mark.parametrize("name", sauna.LOG_FILES)
def test_quoted_fields_resume(name):
    make_stopped_run()
    Path("run", name).write_text(quote_fields(Path("run", name).read_text()))
    sauna.main(["--resume", "run"])
    check_logs(256, 1)


@pytest.mark.parametrize("name", sauna.LOG_FILES)
@pytest.mark.parametrize(
    "edit, encoding, message",
    [
        (lambda lines: ["sep=,", *lines], "utf-8", "header is 'sep=,'"),
        (lambda lines: [line.replace(",", ";") for line in lines], "utf-8", "header is"),
        (lambda lines: lines, "utf-16", "header is"),
        (lambda lines: [line + ",1" for line in lines], "utf-8", "header is"),
        (lambda lines: lines[:-1], "utf-8", "rows were removed"),
        (lambda lines: [*lines[:2], *lines[1:]], "utf-8", "rows were removed, added"),
        (lambda lines: [lines[0], *lines[:0:-1]], "utf-8", "reordered"),
        (lambda lines: [], "utf-8", "rows were removed"),
    ],
)
def test_an_ambiguous_log_is_refused_and_nothing_changes(name, edit, encoding, message, capsys):
    make_stopped_run()
    path = Path("run", name)
    path.write_text("\n".join(edit(path.read_text().splitlines())) + "\n", encoding)
    before = read_files("run")
    error = capture_error(capsys, "--resume", "run", "--steps", "999")
    assert name in error and message in error and read_files("run") == before


# ---- One writer, and nothing is overwritten ------------------------------------------------------


def test_a_second_writer_is_refused_and_the_first_is_unaffected(capsys):
    run_training(env="CartPole-v1", out="expected")
    config = Config(env="CartPole-v1", out="run", **SMALL)
    rows = sauna.train(config)
    next(rows)
    assert "another process" in run_script("--resume", "run").stderr
    assert "another process" in capture_error(capsys, "--resume", "run")
    assert "another process" in capture_error(capsys, *SMALL_FLAGS, "--out", "run")
    list(rows)
    assert read_files("run") == read_files("expected")


def test_a_new_run_never_overwrites_another(capsys):
    sauna.main(SMALL_FLAGS)
    sauna.main(SMALL_FLAGS)
    first, _ = Path("runs").iterdir()
    before = read_files(first)
    assert "already holds a run" in capture_error(capsys, *SMALL_FLAGS, "--out", str(first))
    assert read_files(first) == before


@posix_only
@pytest.mark.parametrize("name", ["config.json", "checkpoint.pt", *sauna.LOG_FILES])
def test_a_dangling_link_is_not_written_through(name, capsys):
    Path("run").mkdir()
    Path("run", name).symlink_to("../target")
    assert "already holds a run" in capture_error(capsys, *SMALL_FLAGS, "--out", "run")
    assert os.listdir() == ["run"] and os.listdir("run") == [name]


@posix_only
@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["config.json", "checkpoint.pt", ".sauna.tmp", *sauna.LOG_FILES])
def test_resuming_does_not_write_through_a_link(name, link):
    make_stopped_run()
    Path("run", name).touch()
    target = Path("run", name).rename("target").absolute()
    before = target.read_bytes()
    link(target, Path("run", name))
    sauna.main(["--resume", "run"])
    assert target.read_bytes() == before
    check_logs(256, 1)


def test_episodes_without_a_checkpoint_are_not_overwritten(capsys):
    make_stopped_run()
    Path("run/checkpoint.pt").unlink()
    Path("run/progress.csv").unlink()
    before = read_files("run")
    assert "checkpoint.pt is missing" in capture_error(capsys, "--resume", "run")
    assert read_files("run") == before


def test_a_failed_first_reset_leaves_a_usable_directory():
    with pytest.raises(ZeroDivisionError):
        run_training(env=define_env(observe=lambda t: 1 / t))
    assert run_training(env=define_env())[-1]["env_steps"] == 256


@pytest.mark.parametrize("failing_call", range(12))
def test_a_failed_first_write_leaves_a_usable_directory(failing_call, monkeypatch, capsys):
    calls = iter(range(failing_call))

    def fail_after_count(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", fail_after_count)
        assert "No space left" in capture_error(capsys, *SMALL_FLAGS, "--out", "run")
    sauna.main([*SMALL_FLAGS, "--out", "run"])
    check_logs(256, 0)


# ---- Opening a run executes no file that came with it --------------------------------------------


def plant_modules(directory, names):
    marker = Path("executed").absolute()
    for name in names:
        Path(directory, f"{name}.py").write_text(f"open({str(marker)!r}, 'a').write({name!r})")


@pytest.mark.parametrize(
    "flags, compiled",
    [
        ("--play . --episodes 1 --video a.gif", False),
        ("--resume .", False),
        pytest.param("--resume .", True, marks=pytest.mark.compiler),
    ],
)
def test_modules_in_the_current_run_directory_are_not_imported(flags, compiled):
    make_stopped_run(env="gymnasium:CartPole-v1")
    edit_config(compile=compiled)
    optional = "tabulate", "triton", "colorama", "optree", "dill", "gmpy2", "flint"
    plant_modules(
        "run", {*optional, *sys.stdlib_module_names, *(x for x in sys.modules if x.isidentifier())}
    )
    result = run_script(*flags.split(), cwd="run")
    assert result.returncode == 0 and not Path("executed").exists()


@pytest.mark.parametrize("command", ["--play", "--resume"])
@pytest.mark.parametrize(
    "start, module",
    [("run", "payload"), ("run/sub", "payload"), (".", "run.payload"), (".", "run")],
)
def test_config_json_cannot_name_a_module_in_the_run(start, module, command, capsys, monkeypatch):
    make_stopped_run()
    edit_config(env=f"{module}:CartPole-v1")
    Path("run/sub").mkdir()
    for directory in "run", "run/sub":
        plant_modules(directory, ["payload", "__init__"])
    marker, directory = Path("executed").absolute(), Path("run").absolute()
    monkeypatch.setattr(sys, "prefix", os.getcwd())  # as after `python -m venv .`
    monkeypatch.chdir(start)
    assert "No module named" in capture_error(capsys, command, str(directory))
    sys.path.insert(0, "")  # as in a notebook
    with pytest.raises(Error, match="No module named"):
        sauna.Policy(directory)
    with pytest.raises(Error, match="No module named"):
        next(sauna.train(replace(sauna.read_config(directory)[0], steps=999), resume=True))
    assert not marker.exists()


def test_an_unfinished_generator_exits_quietly():
    script = "import sauna; rows = sauna.train(sauna.Config(batch_size=8, out='run')); next(rows)"
    result = run_script(
        "-c", script, script=[sys.executable], env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert sauna.Policy("run").agent.normalizer.count >= 8
