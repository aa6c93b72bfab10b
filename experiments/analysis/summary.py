"""The summary of any study: scores, a verdict on each method against the first, and curves."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import sauna

from . import figures, statistics
from .records import Results

EXPLANATION = """\
A score is a run's mean return over its last 100 episodes. P is the probability that a run of the
method ends above a run of the baseline, with its 95% interval; 0.5 means no difference. Intervals
are not corrected for the number of comparisons."""


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], align: bool = False
) -> str:
    """A Markdown table. With `align`, it is readable in a terminal too."""
    lines = [[str(x).replace("|", r"\|") for x in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) if align else 0 for column in zip(*lines)]
    lines.insert(1, ["-" * max(3, width) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def select_scores(runs: pd.DataFrame, method: str, envs: Sequence[str]) -> list[np.ndarray]:
    return [runs["return"][(runs.method == method) & (runs.env == env)].to_numpy() for env in envs]


def format_score(scores: np.ndarray) -> str:
    """Mean ± standard deviation, with at least two significant digits of the latter."""
    deviation = scores.std(ddof=1) if len(scores) > 1 else 0
    digits = int(np.clip(1 - np.floor(np.log10(deviation or abs(scores.mean()) / 100 or 1)), 0, 12))
    return f"{scores.mean():.{digits}f}" + (f" ± {deviation:.{digits}f}" if len(scores) > 1 else "")


def format_sample(scores: np.ndarray) -> str:
    """Mean ± standard deviation (seeds), as in the tables of results.md."""
    return f"{format_score(scores)} ({len(scores)})" if len(scores) else "-"


def format_verdict(
    runs: pd.DataFrame, method: str, baseline: str, envs: Sequence[str]
) -> list[str]:
    """Two cells: P(method beats baseline), and the verdict."""
    a, b = (select_scores(runs, name, envs) for name in (method, baseline))
    seed_count = min(map(len, a + b))
    if seed_count < statistics.MIN_SEED_COUNT:
        return ["-", f"too few seeds: an interval needs {statistics.MIN_SEED_COUNT}"]
    compared = runs[runs.method.isin([method, baseline]) & runs.env.isin(envs)]
    if compared.groupby("env").env_steps.nunique().max() > 1:
        return ["-", "not compared: the numbers of steps differ"]
    estimate = statistics.estimate_improvement(a, b)
    verdict = statistics.classify_difference(estimate)
    if verdict == statistics.UNDECIDED:
        required = statistics.estimate_required_seeds(estimate, seed_count)
        verdict = f"cannot tell: needs about {required} seeds"
    return [str(estimate), verdict]


def format_summary(results: Results, methods: Sequence[str]) -> str:
    runs, score_rows, verdict_rows = results.runs, [], []
    for run in runs[~np.isfinite(runs["return"].astype(float))].head(1).itertuples():
        raise sauna.Error(
            f"{run.method} on {run.env}, seed {run.seed}, has a NaN or infinite score"
        )
    envs = list(runs.env.unique())
    for env in envs:
        for method in methods:
            if len(group := runs[(runs.method == method) & (runs.env == env)]):
                warning_counts = group.get("warnings", pd.Series(dtype=float)).dropna()
                warnings = int(warning_counts.sum()) if len(warning_counts) else "-"
                score = format_score(group["return"].to_numpy())
                score_rows.append(
                    [env, method, score, len(group), f"{group.rejected.mean():.2%}", warnings]
                )
    for method in methods[1:]:
        for subset in [[env] for env in envs] + ([envs] if len(envs) > 1 else []):
            name = subset[0] if len(subset) == 1 else f"all {len(subset)} tasks"
            verdict_rows.append([name, method, *format_verdict(runs, method, methods[0], subset)])
    sections = [
        format_table(
            ["Task", "Method", "Score (mean ± SD)", "Seeds", "Rejected", "Warnings"],
            score_rows,
            align=True,
        )
    ]
    if verdict_rows:
        header = ["Task", "Method", f"P(beats {methods[0]})", "Verdict"]
        sections += [format_table(header, verdict_rows, align=True)]
    return "\n\n".join([*sections, EXPLANATION])


def format_settings(results: Results) -> str:
    keys = results.runs[["method", "env"]].drop_duplicates().itertuples(index=False)
    rows = [
        [env, method, f"`{json.dumps(results.identities[method, env])}`"] for method, env in keys
    ]
    return format_table(["Task", "Method", "Settings other than the defaults"], rows)


def write_summary(
    results: Results, methods: Sequence[str], summary_path: Path, figure_path: Path
) -> None:
    """Print the summary, and write it and the learning curves."""
    text = format_summary(results, methods)
    figure = figures.plot_learning_curves(results.curves, methods, list(results.runs.env.unique()))
    with sauna.wrap_errors(f"cannot write {figure_path}"):
        figure.savefig(figure_path, dpi=120)
        plt.close(figure)
        image = f"![Learning curves](<{figure_path.name}>)"
        summary_path.write_text(f"{text}\n\n{image}\n\n{format_settings(results)}\n", "utf-8")
    print(f"\n{text}\n\nwrote {summary_path} and {figure_path}")
