"""The tables and figures of the study that docs/plan.md specifies."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from . import figures, plan, records
from .summary import format_sample, format_table

# The methods and environments of each figure. Question 3 has two, one for each baseline.
FIGURES = {
    "question-1": (plan.QUESTIONS[0].methods, records.TASKS),
    "question-2": (plan.QUESTIONS[1].methods, records.THREE_TASKS),
    "question-3-shared": (["ppo+shared", "sauna+shared"], records.THREE_TASKS),
    "question-3-random": (["ppo", "random"], records.THREE_TASKS),
    "question-4": (plan.QUESTIONS[3].methods, plan.HUMANOID),
    "question-5": (plan.QUESTIONS[4].methods, plan.ATARI),
}


def describe_limit(methods: Sequence[str], envs: Sequence[str]) -> str:
    """The number of tasks, and the smallest number of planned seeds among `methods`."""
    seed_count = min(plan.QUESTION_BY_METHOD[method].seed_count for method in methods)
    if envs == plan.HUMANOID:
        return f"[substitute task](#fig-2-humanoid), {seed_count} seeds"
    return f"{len(envs)} {'task' if len(envs) == 1 else 'tasks'}, {seed_count} seeds"


def describe_status(runs: pd.DataFrame, methods: Sequence[str], verdict: str) -> list[str]:
    """The last two cells of a row: `verdict` or the progress of `methods`, and the limit."""
    envs = plan.QUESTION_BY_METHOD[methods[0]].envs
    finished_count = plan.count_finished_runs(runs, methods, envs)
    planned_count = plan.count_planned_runs(methods, envs)
    progress = plan.format_progress(finished_count, planned_count)
    return [progress if finished_count < planned_count else verdict, describe_limit(methods, envs)]


def tabulate_other_rules(runs: pd.DataFrame) -> list[list[object]]:
    """The rows of the claims that are not among the 12 comparisons."""
    rows: list[list[object]] = []
    for method in "sauna", "authors":
        planned_runs = plan.select_planned_rows(runs, method, plan.QUESTION_BY_METHOD[method].envs)
        verdict = plan.classify_rejection_rates(*planned_runs[plan.RATE_COLUMNS].mean())
        claim = f"`{method}` rejects 5-10% of steps early, 2-6% late (§5.2)"
        rows.append([claim, "-", *describe_status(runs, [method], verdict)])
    atari_status = describe_status(runs, plan.QUESTIONS[4].methods, "no verdict")
    return [*rows, ["Nothing is gained on Atari (§6.3)", "-", *atari_status]]


def tabulate_plan(results: Path) -> str:
    """The verdict of each comparison and threshold rule, or its progress if it is unfinished."""
    runs, rows = plan.read_scores(results), []
    for comparison, outcome in zip(plan.COMPARISONS, plan.evaluate_plan(runs)):
        status = plan.classify_outcome(outcome)
        limit = describe_limit([comparison.a, comparison.b], comparison.envs)
        rows.append([comparison.claim, outcome.estimate or "-", status, limit])
    header = ["Claim", "P", "Verdict, or progress", "Limit"]
    return format_table(header, [*rows, *tabulate_other_rules(runs)])


def tabulate_control(results: Path) -> str:
    runs, rows = plan.read_scores(results), []
    for comparison in plan.CONTROL_COMPARISONS:
        outcome = plan.evaluate_comparison(comparison, runs)
        status = outcome.estimate or plan.format_progress(
            outcome.finished_count, outcome.planned_count
        )
        rows.append([comparison.claim, f"`{comparison.a}`, `{comparison.b}`", status])
    return format_table(["Effect of", "A, B", "P(A beats B)"], rows)


def format_scores(runs: pd.DataFrame, method: str, column: str = "return") -> list[str]:
    """One cell for each planned environment of `method`: "-" until all its seeds are finished."""
    question = plan.QUESTION_BY_METHOD[method]
    samples = plan.select_planned_scores(runs, method, question.envs, column)
    return [format_sample(x) if len(x) == question.seed_count else "-" for x in samples]


def tabulate_scores(question: plan.Question, results: Path) -> str:
    """The score of each method of `question`, on each of its environments."""
    runs = plan.read_scores(results)
    columns = {f"`{method}`": format_scores(runs, method) for method in question.methods}
    if "authors" in question.methods:
        by_accepted_steps = format_scores(runs, "authors", "return_by_accepted")
        columns["`authors`, by accepted steps"] = by_accepted_steps
    return format_table(["Task", *columns], zip(question.envs, *columns.values()))


def plot_plan_figures(results: Path) -> Iterator[tuple[str, Figure]]:
    """The learning curves of each entry of FIGURES whose planned runs are all finished."""
    runs, curves = records.read_table(results, "runs"), records.read_table(results, "curves")
    for name, (methods, envs) in FIGURES.items():
        if plan.count_finished_runs(runs, methods, envs) == plan.count_planned_runs(methods, envs):
            planned_curves = pd.concat([plan.select_planned_rows(curves, x, envs) for x in methods])
            yield name, figures.plot_learning_curves(planned_curves, methods, envs)
