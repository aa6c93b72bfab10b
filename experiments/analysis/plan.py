"""The runs of docs/plan.md, its comparisons, and its decision rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import records, statistics
from .records import TASKS, THREE_TASKS
from .statistics import Estimate

FIRST_SEED = 201
SIGNIFICANCE_LEVEL = 0.05
RATE_COLUMNS = ["rejected_first_tenth", "rejected_last_tenth"]
HUMANOID, ATARI = ["Humanoid-v4"], ["ALE/Breakout-v5"]


class Question(NamedTuple):
    """A grid of runs: each method on each environment, with `seed_count` seeds."""

    methods: Sequence[str]
    envs: Sequence[str]
    seed_count: int


QUESTIONS = [
    Question(["ppo", "no-filter", "sauna"], TASKS, 20),
    Question(["authors+ppo", "authors"], THREE_TASKS, 10),
    Question(["ppo+shared", "sauna+shared", "random"], THREE_TASKS, 10),
    Question(["ppo+actors", "sauna+actors", "ppo+actors+large", "sauna+actors+large"], HUMANOID, 5),
    Question(["ppo+atari", "sauna+atari"], ATARI, 2),
]
# The control runs on the tasks of each of comparisons 1, 3 and 4 that holds.
CONTROL = Question(["ppo+separate-clip", "sauna+separate-clip"], TASKS[5:], 20)
QUESTION_BY_METHOD = {
    method: question for question in [*QUESTIONS, CONTROL] for method in question.methods
}


class Comparison(NamedTuple):
    """The claim that method `a` scores above method `b`."""

    claim: str
    a: str
    b: str
    envs: Sequence[str]
    score: str = "return"


AUTHORS = "authors", "authors+ppo", THREE_TASKS
COMPARISONS = [
    Comparison("SAUNA beats PPO (Fig. 1)", "sauna", "ppo", TASKS),
    Comparison("The filter helps (Fig. 3)", "sauna", "no-filter", TASKS),
    Comparison("SAUNA wins on Reacher", "sauna", "ppo", TASKS[4:5]),
    Comparison("SAUNA wins on InvertedDoublePendulum", "sauna", "ppo", TASKS[5:]),
    Comparison("The filter hurts (our hypothesis)", "no-filter", "sauna", THREE_TASKS),
    Comparison("SAUNA keeps HalfCheetah upright (Fig. 5)", "sauna", "ppo", TASKS[:1], "upright"),
    Comparison("SAUNA wins under the authors' protocol", *AUTHORS),
    Comparison("The same, by accepted steps", *AUTHORS, "return_by_accepted"),
    Comparison("SAUNA wins with a shared trunk (§4.2)", "sauna+shared", "ppo+shared", THREE_TASKS),
    Comparison("Random rejection hurts (§6.3)", "ppo", "random", THREE_TASKS),
    Comparison("SAUNA wins on a humanoid (Fig. 2)", "sauna+actors", "ppo+actors", HUMANOID),
    Comparison(
        "The same, with the large network", "sauna+actors+large", "ppo+actors+large", HUMANOID
    ),
]
# These have an interval and no verdict, and take no part in the correction.
CONTROL_COMPARISONS = [
    Comparison("The Vex loss", "no-filter", "ppo", CONTROL.envs),
    Comparison("The filter", "sauna", "no-filter", CONTROL.envs),
    Comparison("Separate clipping", "ppo+separate-clip", "ppo", CONTROL.envs),
    Comparison(
        "SAUNA, with separate clipping", "sauna+separate-clip", "ppo+separate-clip", CONTROL.envs
    ),
]


class Outcome(NamedTuple):
    finished_count: int
    planned_count: int
    estimate: Estimate | None = None  # None until every planned run is finished
    difference_p: float = 1.0
    bound_p: float = 1.0


def read_scores(results: Path) -> pd.DataFrame:
    """runs.csv, with the column `upright`. A score that a run lacks is NaN."""
    runs = records.read_table(results, "runs").merge(records.read_posture(results), "left")
    score_columns = ["return", "return_by_accepted", "upright", *RATE_COLUMNS]
    return runs.reindex(columns=[*records.KEY, *score_columns]).astype({"upright": float})


def count_planned_runs(methods: Sequence[str], envs: Sequence[str]) -> int:
    return sum(QUESTION_BY_METHOD[method].seed_count for method in methods) * len(envs)


def select_planned_rows(table: pd.DataFrame, method: str, envs: Sequence[str]) -> pd.DataFrame:
    """The rows of `table` for `method` on `envs`, with the seeds that the plan gives `method`."""
    seeds = range(FIRST_SEED, FIRST_SEED + QUESTION_BY_METHOD[method].seed_count)
    return table[(table.method == method) & table.env.isin(envs) & table.seed.isin(seeds)]


def count_finished_runs(runs: pd.DataFrame, methods: Sequence[str], envs: Sequence[str]) -> int:
    return sum(len(select_planned_rows(runs, method, envs)) for method in methods)


def select_planned_scores(
    runs: pd.DataFrame, method: str, envs: Sequence[str], column: str = "return"
) -> list[np.ndarray]:
    """For each environment, the values of `column` in the finished runs with planned seeds."""
    runs = select_planned_rows(runs, method, envs)
    return [runs[column][runs.env == env].dropna().to_numpy(float) for env in envs]


def evaluate_comparison(comparison: Comparison, runs: pd.DataFrame) -> Outcome:
    methods = comparison.a, comparison.b
    a, b = (select_planned_scores(runs, x, comparison.envs, comparison.score) for x in methods)
    finished_count = sum(map(len, a + b))
    planned_count = count_planned_runs(methods, comparison.envs)
    if finished_count < planned_count:
        return Outcome(finished_count, planned_count)
    estimate = statistics.estimate_improvement(a, b)
    p_values = (
        statistics.compute_difference_p_value(a, b),
        statistics.compute_bound_p_value(estimate),
    )
    return Outcome(finished_count, planned_count, estimate, *p_values)


def evaluate_plan(runs: pd.DataFrame) -> list[Outcome]:
    """The outcome of each comparison, with both p-values corrected over all 12."""
    outcomes = [evaluate_comparison(comparison, runs) for comparison in COMPARISONS]
    differences = statistics.apply_holm_correction([x.difference_p for x in outcomes])
    bounds = statistics.apply_holm_correction([x.bound_p for x in outcomes])
    return [
        outcome._replace(difference_p=difference, bound_p=bound)
        for outcome, difference, bound in zip(outcomes, differences, bounds)
    ]


def format_progress(finished_count: int, planned_count: int) -> str:
    return f"{finished_count} of {planned_count} runs"


def classify_outcome(outcome: Outcome) -> str:
    if outcome.estimate is None:
        return format_progress(outcome.finished_count, outcome.planned_count)
    if outcome.difference_p < SIGNIFICANCE_LEVEL and outcome.estimate.value > 0.5:
        return "**holds**"
    is_refuted = min(outcome.difference_p, outcome.bound_p) < SIGNIFICANCE_LEVEL
    return "**does not hold**" if is_refuted else "**cannot tell**"


def classify_rejection_rates(early: float, late: float) -> str:
    """On the claim of §5.2, from the mean rates in the first and the last tenth of training."""
    verdict = "holds" if 0.05 <= early <= 0.1 and 0.02 <= late <= 0.06 else "does not hold"
    return f"**{verdict}**: {early:.2%}, then {late:.2%}"
