"""The result tables: runs.csv has a row for each run, and curves.csv has 40."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from filelock import FileLock

import sauna
from sauna import Record

from ..methods import gradients, quantile
from ..methods.context import read_metadata
from ..methods.resolution import check_identity, get_unrevised_identity, resolve_method

PUBLISHED_DIRECTORY = Path(__file__).parent.parent / "results"
VERSION_1_DIRECTORY = PUBLISHED_DIRECTORY / "1.0.0"  # never pooled with the runs above
DEFAULT_DIRECTORY = Path("runs/study")
KEY = ["method", "env", "seed"]
POINT_COUNT = 40
TASK_NAMES = "HalfCheetah", "Hopper", "Walker2d", "Swimmer", "Reacher", "InvertedDoublePendulum"
TASKS = [f"{name}-v4" for name in TASK_NAMES]
THREE_TASKS = TASKS[:3]  # HalfCheetah, Hopper and Walker2d: the variants run on these
MAIN_METHODS = ["sauna", "ppo"]  # Figs. 4 and 5 compare these
RUN_COLUMNS = ["env_steps", "return", "rejected"]

Identities = dict[tuple[str, str], Record]  # by method and environment


class Result(NamedTuple):
    """One run's rows of each table."""

    tables: dict[str, pd.DataFrame]
    identities: Identities


class Results(NamedTuple):
    runs: pd.DataFrame
    curves: pd.DataFrame
    identities: Identities

    def select_runs(self, methods: Sequence[str], envs: Sequence[str]) -> "Results":
        runs, curves = (x[x.method.isin(methods) & x.env.isin(envs)] for x in self[:2])
        return Results(runs, curves, self.identities)


def find_version_1_results(results: Path) -> Path:
    """The subdirectory of version 1.0.0's runs, or `results` itself, as for a user's own study."""
    subdirectory = results / VERSION_1_DIRECTORY.name
    return subdirectory if subdirectory.exists() else results


def read_table(results: Path, name: str) -> pd.DataFrame:
    path, required = results / f"{name}.csv", KEY + (RUN_COLUMNS if name == "runs" else [])
    if not path.exists():
        return pd.DataFrame(columns=required)
    with sauna.wrap_errors(f"cannot read {path}"):
        types = {"method": str, "env": str, "commit": str} | dict.fromkeys(
            ["return", "rejected"], float
        )
        table = pd.read_csv(path, dtype=types).dropna(how="all")
        if missing := [column for column in required if column not in table]:
            raise ValueError(f"its header has no column {missing[0]}")
        table = table.astype({"seed": int})
        if name == "runs" and table.duplicated(KEY).any():
            raise ValueError(
                f"it has two rows for {table[table.duplicated(KEY)][KEY].iloc[0].tolist()}"
            )
        return table


def read_posture(results: Path) -> pd.DataFrame:
    """Fig. 5's rows of posture.csv. `upright` means on at least half of the replayed steps."""
    agents = read_table(results, "posture").reindex(columns=[*KEY, "upside_down"])
    agents = agents[agents.method.isin(MAIN_METHODS)]
    return agents.assign(upright=agents.upside_down <= 0.5)


def replace_rows(results: Path, name: str, rows: pd.DataFrame) -> None:
    """Put `rows` in a table, in place of any earlier rows of the same runs. Hold the lock."""
    old = read_table(results, name)
    old = old[~old.set_index(KEY).index.isin(rows.set_index(KEY).index)]
    table = pd.concat([old, rows] if len(old) else [rows]).sort_values(KEY, kind="stable")
    float_format = "%.12g" if name == "runs" else "%.6g"
    text = table.to_csv(index=False, float_format=float_format, lineterminator="\n")
    sauna.write_durably(results / f"{name}.csv", text.encode())


def lock_results(results: Path) -> FileLock:
    return FileLock(results / ".results.lock")


def read_identities(results: Path) -> Identities:
    """methods.json, for the methods that runs.csv holds.

    A method that it does not list has its built-in settings, at the steps in runs.csv.
    """
    path, identities = results / "methods.json", {}
    steps = read_table(results, "runs").groupby(["method", "env"])["env_steps"].unique()
    with sauna.wrap_errors(f"cannot read {path}"):
        for entry in json.loads(path.read_bytes()) if path.exists() else []:
            if (entry["method"], entry["env"]) in steps:
                identities[entry["method"], entry["env"]] = entry["settings"]
    for (method, env), values in steps.items():
        if len(values) > 1:
            raise sauna.Error(
                f"{results} mixes runs of {method} on {env} with {sorted(map(int, values))} steps"
            )
        if (method, env) not in identities:
            if ":" in method:
                raise sauna.Error(f"{path} lacks the settings of {method} on {env}")
            # The id's module is left out, so that reading results imports nothing.
            resolved = resolve_method(method, env.rpartition(":")[2], {"steps": values[0]})
            identities[method, env] = get_unrevised_identity(resolved.identity)
    return identities


def write_identities(results: Path, identities: Identities) -> None:
    entries = [
        {"method": method, "env": env, "settings": x} for (method, env), x in identities.items()
    ]
    text = "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n"
    sauna.write_durably(results / "methods.json", text.encode())


def check_identities(results: Path, identities: Identities) -> None:
    for (method, env), saved in read_identities(results).items():
        check_identity(
            saved, identities.get((method, env), saved), f"{method} on {env} in {results}"
        )


def reorder_methods(results: Path, methods: list[str]) -> None:
    """List `methods` first, so that a later report has the same baseline."""
    with lock_results(results):
        identities, order = read_identities(results), {x: i for i, x in enumerate(methods)}
        keys = sorted(identities, key=lambda key: order.get(key[0], len(order)))
        write_identities(results, {key: identities[key] for key in keys})


def store_results(results: Path, new: list[Result]) -> None:
    if not new:
        return
    with lock_results(results):
        identities = {key: x for result in new for key, x in result.identities.items()}
        check_identities(results, identities)
        write_identities(results, read_identities(results) | identities)
        # A row in runs.csv means finished, so it is written last.
        for name in "curves", "gradients", "dropped", "posture", "runs":
            if tables := [result.tables[name] for result in new if name in result.tables]:
                replace_rows(results, name, pd.concat(tables))


def read_results(results: Path) -> Results:
    return Results(
        read_table(results, "runs"), read_table(results, "curves"), read_identities(results)
    )


def downsample_progress(progress: pd.DataFrame) -> pd.DataFrame:
    """progress.csv in 40 equal intervals of steps: the last return, and means of the rest."""
    steps = np.diff(progress.env_steps, prepend=0)
    progress = progress.assign(steps=steps, rejected_count=progress.rejected * steps)
    intervals = progress.groupby(
        (progress.env_steps - 1) * POINT_COUNT // progress.env_steps.iloc[-1]
    )
    return pd.DataFrame(
        {
            "env_steps": intervals.env_steps.last(),
            "return": intervals.return_mean.last(),
            "rejected": intervals.rejected_count.sum() / intervals.steps.sum(),
            "vex_batch": intervals.vex_batch.mean(),
            "vex_pred_std": intervals.vex_pred_std.mean(),
        }
    )


def compute_rejection_rate(progress: pd.DataFrame, start: float, end: float) -> float:
    """The fraction of steps rejected between two fractions of the run."""
    steps = np.append(0, progress.env_steps)
    rejected_counts = np.append(0, np.cumsum(progress.rejected * np.diff(steps)))
    before, after = np.interp([start * steps[-1], end * steps[-1]], steps, rejected_counts)
    return (after - before) / ((end - start) * steps[-1])


def truncate_progress(
    progress: pd.DataFrame, episodes: pd.DataFrame, steps: int
) -> tuple[pd.DataFrame, float]:
    """progress.csv up to `steps` calls of `env.step`, and the score at `steps` accepted ones."""

    def compute_score(env_steps: float) -> float:
        return episodes["return"][episodes.env_steps <= env_steps].tail(100).mean()

    visited_counts = np.append(0, progress.env_steps)
    accepted_counts = np.append(0, np.cumsum((1 - progress.rejected) * np.diff(visited_counts)))
    end = np.interp(steps, accepted_counts.round(), visited_counts, right=np.nan)
    truncated = progress[visited_counts[:-1] < steps].copy()
    last_step = min(steps, visited_counts[-1])
    columns = ["env_steps", "return_mean"]
    truncated.loc[truncated.index[-1], columns] = last_step, compute_score(last_step)
    return truncated, compute_score(end.round())


def read_result(
    directory: Path, method: str, env: str, seed: int, identity: Record, require_score: bool = True
) -> Result:
    """Summarize a run directory."""
    with sauna.wrap_errors(f"cannot summarize {directory}"):
        progress = pd.read_csv(directory / "progress.csv").dropna(how="all")
        metadata, extra_columns = read_metadata(directory), {}
        if identity.get("counts_accepted"):
            episodes = pd.read_csv(directory / "episodes.csv")
            progress, score = truncate_progress(progress, episodes, identity["steps"])
            extra_columns["return_by_accepted"] = score
        if require_score and not np.isfinite(progress.return_mean.iloc[-1]):
            raise ValueError("it has no score, because no episode ended; increase --steps")
        commit_path = directory / "commit.txt"
        row = {
            "env_steps": int(progress.env_steps.iloc[-1]),
            "return": progress.return_mean.iloc[-1],
            "commit": " ".join(dict.fromkeys(" ".join(sauna.read_lines(commit_path)).split())),
            "rejected": compute_rejection_rate(progress, 0, 1),
            "rejected_first_tenth": compute_rejection_rate(progress, 0, 0.1),
            "rejected_last_tenth": compute_rejection_rate(progress, 0.9, 1),
            "warnings": sum(metadata.get("warnings", {}).values()),
            **extra_columns,
        }
        tables = {"runs": pd.DataFrame([row]), "curves": downsample_progress(progress)}
        if "upside_down" in metadata:
            tables["posture"] = pd.DataFrame({"upside_down": [metadata["upside_down"]]})
        # A resumed run repeats the rows after its checkpoint, so the last of each is kept.
        if (directory / "gradients.csv").exists():
            norms = pd.read_csv(directory / "gradients.csv", names=gradients.COLUMNS)
            norms = norms.drop_duplicates("updates", keep="last")
            intervals = norms.groupby((norms.updates - 1) * POINT_COUNT // norms.updates.max())
            tables["gradients"] = intervals.mean().assign(updates=intervals.updates.last())
        if (directory / "dropped.csv").exists():
            counts = pd.read_csv(directory / "dropped.csv", names=quantile.COLUMNS)
            repeated = counts.duplicated(["feature", "fifth", "iteration"], keep="last")
            counts = counts[~repeated | counts.iteration.isna()].drop(columns="iteration")
            tables["dropped"] = counts.groupby(["feature", "fifth"]).sum().reset_index()
    key = {"method": method, "env": env, "seed": seed}
    keyed = {name: x.assign(**key)[[*KEY, *x.columns]] for name, x in tables.items()}
    return Result(keyed, {(method, env): identity})
