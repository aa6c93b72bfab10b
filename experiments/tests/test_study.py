"""The study, from its command line to its report."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import sauna
from experiments import posture, report, runners, study, worker
from experiments.analysis import figures, records, summary, tables
from experiments.methods.context import read_metadata
from experiments.methods.resolution import resolve_method
from test_sauna import ROOT, capture_error, read_files

SMALL = "--envs CartPole-v1 --steps 200 --batch-size 64 --epochs 1 --seeds 1-2"
COMMAND = [sys.executable, "-m", "experiments.study"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
OUT = Path("runs/study")
USER_METHODS = """
import os, warnings
import sauna

PERIOD = 4

class PeriodicFilter:
    def __init__(self, config):
        self.seed, self.count = config.seed, 0

    def accepts(self, vex):
        self.count += 1
        return self.count % PERIOD != 0

class FailingFilter(PeriodicFilter):
    def accepts(self, vex):
        if self.seed == 2:
            os._exit(9)
        return 1 / (self.seed - 3)

METHOD = {"make_filter": PeriodicFilter}
FAILING = {"make_filter": FailingFilter}
WRONG_SIGNATURE = {"make_filter": lambda: None}
TYPO = {"make_filtre": PeriodicFilter}
"""


@pytest.fixture(autouse=True)
def write_user_module(isolate_test, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(USER_METHODS)
    yield
    sys.modules.pop("mine", None)


def run_study(flags=""):
    sys.modules.pop("mine", None)  # as in a new process
    study.main(shlex.split(f"{SMALL} {flags}"))


def capture_study_error(capsys, flags):
    return capture_error(capsys, main=lambda _: run_study(flags))


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


# ---- Methods and their identity ------------------------------------------------------------------


def test_a_label_sets_settings_over_the_studys_flags():
    label = "ppo+shared+lr=1e+0+hidden=8,4+lr-decay=false+gamma=0.5"
    config = resolve_method(label, "CartPole-v1", {"rho": 0.9, "gamma": 0.1, "lam": 0.2}).config
    expected = {"lr": 1, "hidden": (8, 4), "lr_decay": False, "gamma": 0.5, "lam": 0.2}
    assert config == sauna.Config(env="CartPole-v1", rho=0, c2=0, shared=True, **expected)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--methods ppo suana", "unknown method 'suana'"),
        ("--methods sauna+rho=-1", "--rho must be"),
        ("--methods sauna+seed=3", "sets seed"),
        ("--methods sauna+rate=0.1", "only to random"),
        ("--methods random+match=quantile-random", "itself a control"),
        ("--methods mine:TYPO", "sets make_filtre"),
        ("--methods mine:ABSENT", "no attribute 'ABSENT'"),
        ("--methods absent:METHOD", "No module named 'absent'"),
        ("--methods mine:PERIOD", "must be a dictionary"),
        ("--methods sauna+atari+gradients", "atari and gradients both replace make_agent"),
        ("--methods mean+mine:METHOD", "both replace make_filter"),
        ("--methods quantile --recompute", "cannot be combined with recompute"),
        ("--methods ppo --rho 0.5", "--rho has no effect"),
        ("--gamma 2", "--gamma must be"),
        ("--envs CartPole-v1 Wrong-v0", "Wrong"),
        ("--env-kwargs '{\"typo\": 1}'", "typo"),
        ("--seeds 5-1", "--seeds"),
        ("--jobs 0", "--jobs"),
        ("--sbatch account=a", "requires --slurm"),
    ],
)
def test_bad_input_is_reported_before_any_run(flags, message, capsys):
    assert message in capture_study_error(capsys, flags)
    assert os.listdir() == ["mine.py"]


def test_a_bug_in_a_method_is_reported_before_any_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        run_study("--methods ppo mine:WRONG_SIGNATURE")
    assert "Traceback" in capsys.readouterr().err and os.listdir() == ["mine.py"]


def test_results_with_other_settings_are_never_pooled(capsys):
    run_study("--methods mine:METHOD")
    before = read_files(OUT)
    for flags, message in (
        ("--steps 300", "steps was 200 and is now 300"),
        ("--gamma 0.5", "gamma was the default"),
    ):
        assert message in capture_study_error(capsys, f"--methods mine:METHOD --seeds 3 {flags}")
    Path("mine.py").write_text(USER_METHODS.replace("PERIOD = 4", "PERIOD = 5"))
    for flags in "", "--results other":  # the run directories identify it too
        message = capture_study_error(capsys, f"--methods mine:METHOD --seeds 3 {flags}")
        assert "source of mine:METHOD was" in message
    assert read_files(OUT) == before
    Path("mine.py").write_text(
        USER_METHODS + "# A comment\nOTHER = {'make_filter': PeriodicFilter}"
    )
    run_study("--methods mine:METHOD --seeds 3")
    assert records.read_table(OUT, "runs").seed.tolist() == [1, 2, 3]


def test_an_edit_to_the_users_environment_is_refused(capsys):
    run_study("--envs mine:CartPole-v1 --methods ppo")
    Path("mine.py").write_text(USER_METHODS + "GRAVITY = 1")
    assert "source of mine was" in capture_study_error(
        capsys, "--envs mine:CartPole-v1 --methods ppo"
    )


def test_tables_without_methods_json_have_the_built_in_settings(capsys):
    shutil.copytree(records.VERSION_1_DIRECTORY, "copy")
    assert "steps was 1000000" in capture_study_error(capsys, "--envs Hopper-v4 --results copy")
    study.main(["--envs", "Hopper-v4", "--results", "copy"])
    assert re.search(r"ppo +\| 2632 ± 334 +\| 10 ", capsys.readouterr().out)


# ---- Running -------------------------------------------------------------------------------------


def test_a_study_resumes_skips_and_is_reported_again(capsys):
    published = read_files(records.PUBLISHED_DIRECTORY), read_files(ROOT / "docs")
    stopped = OUT / "sauna" / "CartPole-v1" / "1"
    settings = {"env": "CartPole-v1", "steps": 200, "batch_size": 64, "epochs": 1}
    first_row = next(sauna.train(sauna.Config(**settings, out=stopped)))
    run_study("--methods sauna ppo --seeds 1-3")
    output, text = capsys.readouterr().out, (OUT / "summary.md").read_text("utf-8")
    progress, runs = pd.read_csv(stopped / "progress.csv"), records.read_table(OUT, "runs")
    assert progress.env_steps.iloc[[0, -1]].tolist() == [first_row["env_steps"], 200]
    assert runs["return"][3] == approx(progress.return_mean.iloc[-1])
    assert f"{runs['return'][:3].mean():.1f}" in output and "P(beats sauna)" in output
    assert "cannot tell: needs about" in text and (OUT / "curves.png").exists()

    run_study("--methods sauna ppo --seeds 1-3")
    assert "already" in capsys.readouterr().out
    (OUT / "summary.md").unlink()
    report.main([])
    assert (OUT / "summary.md").read_text("utf-8") == text
    assert (read_files(records.PUBLISHED_DIRECTORY), read_files(ROOT / "docs")) == published


def test_a_study_run_equals_the_same_run_of_sauna():
    run_study("--methods sauna+rho=0.6 --seeds 2 --gamma 0.9")
    sauna.main(
        shlex.split(
            SMALL.replace("--envs", "--env").replace(
                "--seeds 1-2", "--seed 2 --rho 0.6 --gamma 0.9 --out run"
            )
        )
    )
    assert read_files("run").items() < read_files(OUT / "sauna+rho=0.6/CartPole-v1/2").items()


def test_a_crash_or_an_exception_loses_no_other_run(capsys):
    with pytest.raises(SystemExit, match="2 of 4 runs failed"):
        run_study("--methods mine:FAILING --seeds 1-4")
    errors = capsys.readouterr().err
    assert "exit status 9" in errors and "ZeroDivisionError" in errors
    assert records.read_table(OUT, "runs").seed.tolist() == [1, 4]


def test_a_run_without_a_score_is_a_failure(capsys):
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        run_study("--methods ppo --envs Pendulum-v1 --steps 100 --seeds 1")
    assert "no episode ended" in capsys.readouterr().err and not (OUT / "runs.csv").exists()


def test_a_control_matches_a_measured_rate_or_a_given_one():
    run_study("--methods random+match=mine:METHOD random+rate=0.5 --steps 2000")
    rates = records.read_table(OUT, "runs").groupby("method").rejected.mean()
    expected = {"mine:METHOD": 0.25, "random+match=mine:METHOD": 0.25, "random+rate=0.5": 0.5}
    assert rates.to_dict() == approx(expected, abs=0.02)


def test_the_authors_runs_are_scored_by_both_step_counts_and_record_their_posture():
    settings = {"steps": 500, "batch_size": 100, "env_kwargs": {"max_episode_steps": 20}}
    labels = "authors+epochs=1+rho=0.9", "authors+ppo+epochs=1"
    job = worker.Job(labels[0], "HalfCheetah-v4", 1, settings, OUT)
    next(worker.train_job(job))  # the study resumes this run
    flags = "--steps 500 --batch-size 100 --seeds 1 --env-kwargs '{\"max_episode_steps\": 20}'"
    study.main(shlex.split(f"--envs HalfCheetah-v4 --methods {' '.join(labels)} {flags}"))
    filtered, unfiltered = records.read_table(OUT, "runs").to_dict("records")
    episodes = pd.read_csv(job.directory / "episodes.csv")
    assert len(pd.read_csv(job.directory / "progress.csv")) == 5 and episodes.env_steps.max() > 520
    assert filtered["env_steps"] == records.read_table(OUT, "curves").env_steps.max() == 500
    assert filtered["return"] == approx(episodes["return"][episodes.env_steps <= 500].mean())
    assert filtered["return_by_accepted"] == approx(episodes["return"].tail(100).mean())
    assert unfiltered["return_by_accepted"] == unfiltered["return"]
    stored = records.read_table(OUT, "posture").upside_down[0]
    assert stored == approx(posture.measure_posture(sauna.Policy(job.directory)))
    report.main([str(job.directory), "--to", "a.png"])
    assert "stopped" not in Path("a.summary.md").read_text("utf-8")


def test_both_step_counts_by_hand():
    # 10 steps are accepted in each iteration, so the 15th is at step 10 + 20 / 2.
    progress = pd.DataFrame({"env_steps": [10, 30], "rejected": [0, 0.5], "return_mean": [1.0, 9]})
    episodes = pd.DataFrame({"env_steps": [5, 15, 20, 21], "return": [1, 3, 8, 100]})
    truncated, score = records.truncate_progress(progress, episodes, 15)
    assert truncated[["env_steps", "return_mean"]].to_numpy().tolist() == [[10, 1], [15, 2]]
    assert score == 4 and np.isnan(records.truncate_progress(progress, episodes, 25)[1])


def test_a_run_of_a_method_before_its_revision_is_not_pooled_but_resumes(capsys):
    run_study("--methods sauna")
    job = worker.Job("random", "CartPole-v1", 1, {"steps": 200, "batch_size": 64, "epochs": 1}, OUT)
    next(worker.train_job(job))
    (job.directory / "study.json").unlink()  # version 1.0.0 wrote none
    assert "revision was" in capture_study_error(capsys, "--methods random")
    first_row = pd.read_csv(job.directory / "progress.csv")
    (OUT / "random").rename(OUT / "random+match=sauna")
    run_study("--methods random+match=sauna --seeds 1")
    progress = pd.read_csv(OUT / "random+match=sauna/CartPole-v1/1/progress.csv")
    assert progress.iloc[0].equals(first_row.iloc[0]) and progress.env_steps.iloc[-1] == 200


def test_the_quantile_log_counts_each_step_once_after_a_resume():
    settings = {"steps": 1000, "batch_size": 200, "epochs": 1}
    job = worker.Job("quantile", "Hopper-v4", 1, settings, OUT)
    iterations = worker.train_job(job)
    next(iterations)
    checkpoint = (job.directory / "checkpoint.pt").read_bytes()
    list(iterations)
    (job.directory / "checkpoint.pt").write_bytes(checkpoint)  # as if killed before the next save
    run_study("--methods quantile --envs Hopper-v4 --seeds 1 --steps 1000 --batch-size 200")
    (rate,) = records.read_table(OUT, "runs").rejected
    totals = records.read_table(OUT, "dropped").groupby("feature")[["visited", "dropped"]].sum()
    assert rate > 0.04 and totals.to_numpy().tolist() == [[1000, round(1000 * rate)]] * 5
    lines = dict(figures.plot_variant_figures(OUT))["dropped"].axes[0].lines
    assert [line.get_ydata().mean() for line in lines] == approx([rate] * 5, abs=2e-3)


UNSTABLE_ENV = """
import gymnasium as gym
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv

class Unstable(HopperEnv):
    def reset_model(self):
        observation = super().reset_model()
        self.data.qvel[:] = 1e30
        return observation

gym.register("Unstable-v0", Unstable, max_episode_steps=2)
"""


def test_simulator_warnings_are_kept_and_counted(capsys):
    Path("mine.py").write_text(UNSTABLE_ENV)
    run_study("--methods ppo --envs mine:Unstable-v0 --steps 10")
    messages = read_metadata(OUT / "ppo/mine_Unstable-v0/1")["warnings"]
    assert all("unstable" in text for text in messages) and sum(messages.values()) == 5
    assert re.search(r"0.00% +\| 10 ", capsys.readouterr().out)


def test_two_overlapping_studies_lose_nothing_and_train_no_run_twice():
    flags = shlex.split(SMALL)
    commands = [[*COMMAND, *flags, "--seeds", seeds] for seeds in ("1-6", "4-9")]
    processes = [subprocess.Popen(command, env=ENVIRONMENT) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    for name in "runs", "curves":
        assert len(records.read_table(OUT, name).groupby(records.KEY)) == 18
    assert {len(path.read_text().split()) for path in OUT.rglob("commit.txt")} == {1}


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_to_the_runner_stops_its_workers(name):
    command = [*COMMAND, *shlex.split(SMALL), "--methods", "ppo", "--steps", "1e7", "--jobs", "2"]
    options = {
        "env": ENVIRONMENT,
        "preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    }
    with subprocess.Popen(command, **options) as process:
        wait_until(lambda: len(list(OUT.rglob("checkpoint.pt"))) == 2)
        process.send_signal(getattr(signal, name))
    assert process.returncode == (-9 if name == "SIGKILL" else 130)
    for path in OUT.rglob("checkpoint.pt"):
        with filelock.FileLock(path.with_name(".study.lock"), timeout=20 * (name == "SIGKILL")):
            assert sauna.Policy(path.parent)(np.zeros(4)) in (0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity mask")
def test_jobs_defaults_to_the_affinity_mask():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert study.make_parser().parse_args([]).jobs == 1
    finally:
        os.sched_setaffinity(0, cores)


# ---- Slurm, mocked. test_slurm.py uses a real one. -----------------------------------------------


def test_slurm_without_sbatch_is_one_line(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sbatch" in capture_study_error(capsys, "--slurm main")


@pytest.mark.skipif(os.name != "posix", reason="uses shell scripts")
def test_a_large_grid_is_submitted_in_parts_with_the_users_options(monkeypatch):
    Path("bin").mkdir()
    scripts = {
        "sbatch": 'cat "$1" >> submitted; echo "Submitted batch job $$"',
        "srun": "",
        "squeue": "",
        "scancel": 'echo "$@" > cancelled',
    }
    for name, script in scripts.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    monkeypatch.setattr(runners, "POLL_SECONDS", 0)
    executor = runners.make_slurm_executor(Path("slurm"), "main", 5, ["account=lab", "exclusive"])
    events = runners.run_on_slurm(
        [worker.Job("ppo", "CartPole-v1", x, {}, OUT) for x in range(1200)], executor
    )
    assert "without a result" in next(events).failure
    events.close()
    submitted = Path("submitted").read_text()
    assert re.findall(r"--array=(\d+-\d+)", submitted) == ["0-999", "0-199"]
    assert submitted.count("--account=lab") == submitted.count("--exclusive\n") == 2
    assert "wckey" not in submitted and len(Path("cancelled").read_text().split()) == 2


# ---- Tables and reports --------------------------------------------------------------------------


def test_rejection_rates_are_weighted_by_steps():
    columns = {"env_steps": [10, 40, 1600], "rejected": [0.5, 0.1, 0], "return_mean": [1, 2, 3]}
    progress = pd.DataFrame(columns).assign(vex_batch=0, vex_pred_std=0)
    first_point = records.downsample_progress(progress).iloc[0]
    assert first_point[["return", "rejected"]].tolist() == approx([2, 0.2])
    assert records.compute_rejection_rate(progress, 0, 0.1) == approx(8 / 160)


@pytest.mark.parametrize(
    "scores, steps, expected",
    [
        (np.arange(10) + 10, 5, ["1.00 [0.69, 1.00]", "better"]),
        (np.arange(10) - 10, 5, ["0.00 [0.00, 0.31]", "worse"]),
        (np.arange(4) + 10, 5, ["1.00 [0.40, 1.00]", "cannot tell: needs about 6 seeds"]),
        (np.arange(2) + 10, 5, ["-", "too few seeds: an interval needs 3"]),
        (np.arange(10) + 10, 6, ["-", "not compared: the numbers of steps differ"]),
    ],
)
def test_the_verdict_by_hand(scores, steps, expected):
    parts = [("a", scores, steps), ("b", np.arange(10), 5)]
    runs = pd.concat(
        pd.DataFrame({"method": x, "env": "e", "return": y, "env_steps": z}) for x, y, z in parts
    )
    assert summary.format_verdict(runs, "a", "b", ["e"]) == expected


def test_a_report_keeps_different_settings_apart_and_counts_a_seed_once(capsys):
    run_study("--methods ppo --out a")
    run_study("--methods ppo --out b --gamma 0.5")
    run_study("--methods ppo --out c --seeds 2-3")
    capsys.readouterr()
    report.main(["a", "b", "c", "--to", "all.png"])
    rows = re.findall(r"v1 \| (ppo.*?) +\| [^|]*±[^|]*\| (\d)", capsys.readouterr().out)
    assert rows == [("ppo", "3"), ("ppo #2", "2")] and Path("all.png").exists()


def test_a_report_labels_run_directories_by_their_settings():
    config = sauna.Config(env="CartPole-v1", steps=200, batch_size=100, rho=0)
    for seed in 1, 2:
        list(sauna.train(replace(config, seed=seed, out=f"runs/{seed}")))
    next(sauna.train(replace(config, seed=3, out="runs/3")))
    report.main(["runs/1", "runs/2", "runs/3", "--to", "a.png"])
    rows = re.findall(r"v1 \| (steps.*?) +\|[^|]*\| (\d) ", Path("a.summary.md").read_text("utf-8"))
    label = "steps=200 rho=0.0 batch_size=100"
    assert rows == [(label, "2"), (f"{label} (stopped at 100)", "1")]


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda x: x.assign(**{"return": np.nan}).to_csv(index=False), "NaN"),
        (lambda x: x.assign(env_steps=[200, 300]).to_csv(index=False), "mixes runs"),
        (lambda x: x.assign(seed=1).to_csv(index=False), "two rows"),
        (lambda x: x.to_csv(index=False, sep=";"), "no column method"),
    ],
)
def test_an_invalid_table_is_one_line(edit, message, capsys):
    run_study("--methods ppo")
    (OUT / "runs.csv").write_text(edit(records.read_table(OUT, "runs")))
    assert message in capture_error(capsys, main=report.main)


def test_gradients_are_compared_layer_by_layer_against_each_control(tmp_path):
    norms = {"sauna": (2, 1, 6), "ppo": (1, 2, 6), "no-filter": (1, 1, 5)}
    rows = [
        (method + "+shared+gradients", "HalfCheetah-v4", seed, first, last)
        for method, (first, last, seed_count) in norms.items()
        for seed in range(seed_count)
    ]
    columns = [*records.KEY, "first_layer", "last_layer"]
    records.replace_rows(tmp_path, "gradients", pd.DataFrame(rows, columns=columns))
    verdicts = re.findall(r"([^|]*) \|$", tables.tabulate_gradient_verdicts(tmp_path), re.M)[2:]
    assert verdicts == [" **holds**", " **does not hold**", *[" only 5 of 6 seeds run"] * 2]


def test_fig_5_omits_other_methods_and_is_drawn_only_with_its_frames():
    shutil.copytree(records.PUBLISHED_DIRECTORY, OUT)
    expected = tables.tabulate_posture(OUT)
    other_agent = records.read_table(OUT, "posture")[:1].assign(method="no-filter")
    records.replace_rows(OUT, "posture", other_agent)
    assert tables.tabulate_posture(OUT) == expected
    labels = [line.get_label() for line in figures.plot_posture(OUT).axes[1].lines]
    assert labels == ["upright (n=9)", "on its back (n=31)"]
    (OUT / "frames.png").unlink()
    assert "fig5" not in dict(figures.plot_main_figures(OUT))


def test_the_score_ratio_is_a_geometric_mean():
    assert tables.format_score_ratio([8 * 1443, 2383, 2288]) == "2.00"


# ---- The docs ------------------------------------------------------------------------------------


def test_the_manuals_filter_example_runs_as_printed(capsys):
    page = (ROOT / "docs" / "experiments.md").read_text("utf-8").replace("\\\n", "")
    name, source = re.search(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S).groups()
    Path(name).write_text(source, "utf-8")
    study.main(shlex.split(re.search(r"^sauna-study (.*myfilter.*)", page, re.M)[1]))
    rates = records.read_table(OUT, "runs").groupby("method").rejected.mean()
    assert rates["ppo"] == 0 and rates["myfilter:METHOD"] > 0.05
    assert rates["random+match=myfilter:METHOD"] == approx(rates["myfilter:METHOD"], abs=0.01)
    assert "P(beats ppo)" in capsys.readouterr().out


def test_the_docs_give_the_recipe_that_was_measured():
    page = (ROOT / "docs" / "extensions.md").read_text("utf-8").replace("\\\n", "")
    flags = re.search(r"python sauna.py (.*--recompute.*)", page)[1].split()
    config = sauna.Config(**vars(sauna.make_parser().parse_args(flags)))
    assert resolve_method("tuned", config.env, {}).config == config
    assert resolve_method("tuned-ppo", config.env, {}).config == replace(config, rho=0, c2=0)


def test_the_docs_match_the_published_results():
    report.main([])  # without a study of the user's, it writes a copy of the published page
    readme = (ROOT / "README.md").read_text("utf-8")
    headlines = {"extensions.md": r"`quantile`, `ppo` \| (.*?) \|"}
    headlines["results.md"] = r"beats PPO \(Fig. 1\) \| (.*?) \|"
    for name, pattern in headlines.items():
        page = (ROOT / "docs" / name).read_text("utf-8")
        assert (
            page.count("<!-- table") >= 4 and Path("runs/report", name).read_text("utf-8") == page
        )
        assert re.search(pattern, page)[1] in readme
    assert len(page.split()) < 2500
    scores_page = (ROOT / "docs" / "scores.md").read_text("utf-8")
    assert Path("runs/report/scores.md").read_text("utf-8") == scores_page
    assert sum(path.stat().st_size for path in records.PUBLISHED_DIRECTORY.rglob("*")) < 5e6
