"""The tables of results.md, scores.md and extensions.md, as functions of a results directory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import gmean, trim_mean

from . import plan, plan_report, records, statistics
from .records import MAIN_METHODS, TASKS, THREE_TASKS
from .summary import format_sample, format_table, select_scores

CLEANRL = dict(zip(TASKS, [1443, 2383, 2288]))  # its published returns at 1M steps
TIANSHOU = dict(zip(TASKS, [5784, 2609, 3589]))  # its published best test scores within 1M steps
PAPER_SEED_COUNT = 6  # as in the paper: a comparison with fewer on any task gets no verdict
TRIAL = ["quantile", "quantile-random"]  # these four are ours: they stay out of the paper's tables
TUNED = ["tuned", "tuned-ppo"]

NO_CHANGE = "The adjusted Vex changes nothing"
CLAIMS = [  # where, what the paper says, and the methods that it puts first and second
    ("Fig. 3", "Filtering helps, beyond predicting Vex", "sauna", "no-filter", THREE_TASKS),
    ("§6.3", "The median does better than the mean", "sauna", "mean", THREE_TASKS),
    ("§6.3", "Predicted Vex does better than empirical", "sauna", "empirical", THREE_TASKS),
    ("§6.3", "Adjusting the state count hurts", "sauna", "state-count", THREE_TASKS),
    ("§6.3", NO_CHANGE, "adjusted", "sauna", THREE_TASKS),
    ("§6.3", "SAUNA improves A2C", "a2c-sauna", "a2c", THREE_TASKS),
]


def format_comparison(
    a: list[np.ndarray],
    b: list[np.ndarray],
    classify: Callable[..., str] = statistics.classify_improvement_claim,
    min_seed_count: int = PAPER_SEED_COUNT,
) -> list[str]:
    """Two cells: P(A beats B), and the verdict."""
    if (seeds := min(map(len, a + b))) < min_seed_count:
        return ["-", f"only {seeds} of {min_seed_count} seeds run" if seeds else "not run yet"]
    p = statistics.estimate_improvement(a, b)
    return [str(p), f"**{classify(p)}**"]


def tabulate_verdicts(results: Path) -> str:
    runs, rows = records.read_table(results, "runs"), []
    for where, claim, first, second, envs in CLAIMS:
        verdict = (
            statistics.classify_no_change_claim
            if claim == NO_CHANGE
            else statistics.classify_improvement_claim
        )
        a, b = select_scores(runs, first, envs), select_scores(runs, second, envs)
        limit = f"{len(envs)} tasks, {min(map(len, a + b))} seeds"
        rows.append([f"{claim} ({where})", *format_comparison(a, b, verdict), limit])
    a, b = (select_mean_norms(results, method, "first_layer") for method in MAIN_METHODS)
    limit = f"HalfCheetah, first layer, {len(a[0])} seeds"
    rows.append(["SAUNA's gradients are larger (Fig. 4)", *format_comparison(a, b), limit])
    return format_table(["The paper says", "P", "Verdict", "Limit"], rows)


def tabulate_trial(results: Path) -> str:
    """Our own question: does filtering help when the filter really rejects?"""
    runs, rows = records.read_table(results, "runs"), []
    for claim, other in ("It beats PPO", "ppo"), ("It matters which steps go", "quantile-random"):
        a, b = (select_scores(runs, method, THREE_TASKS) for method in ("quantile", other))
        rows.append([claim, f"`quantile`, `{other}`", *format_comparison(a, b, min_seed_count=10)])
    return format_table(["Claim", "A, B", "P(A beats B)", "Verdict"], rows)


def format_score_ratio(scores: Sequence[float]) -> str:
    """The geometric mean, over CleanRL's three tasks, of the score divided by CleanRL's."""
    return f"{gmean(np.divide(scores, list(CLEANRL.values()))):.2f}"


def tabulate_recipe(results: Path) -> str:
    """Our tuned flags, beside the defaults and the peers' published returns."""
    runs, methods = records.read_table(results, "runs"), ["ppo", "sauna", "tuned-ppo", "tuned"]
    columns: dict[str, list[object]] = {}
    for name, peer in ("CleanRL", CLEANRL), ("Tianshou", TIANSHOU):
        ratio = format_score_ratio([peer[env] for env in CLEANRL])
        columns[name] = [*(peer.get(env, "-") for env in TASKS), ratio]
    for method in methods:
        samples = select_scores(runs, method, list(CLEANRL))
        is_complete = min(map(len, samples)) >= PAPER_SEED_COUNT
        ratio = format_score_ratio([x.mean() for x in samples]) if is_complete else "-"
        columns[f"`{method}`"] = [*map(format_sample, select_scores(runs, method, TASKS)), ratio]
    names = [*TASKS, "First three, times CleanRL's"]
    return format_table(["Task", *columns], zip(names, *columns.values()))


def tabulate_recipe_verdicts(results: Path) -> str:
    runs, rows = records.read_table(results, "runs"), []
    for claim, first, second, envs in [
        ("The recipe helps on the three tasks it was tuned on", "tuned", "sauna", THREE_TASKS),
        ("The same, for plain PPO", "tuned-ppo", "ppo", THREE_TASKS),
        ("The recipe helps on the other three", "tuned", "sauna", TASKS[3:]),
        ("The same, for plain PPO", "tuned-ppo", "ppo", TASKS[3:]),
        ("With the recipe, SAUNA outperforms PPO on all six", "tuned", "tuned-ppo", TASKS),
    ]:
        outcome = format_comparison(
            select_scores(runs, first, envs), select_scores(runs, second, envs)
        )
        rows.append([claim, f"`{first}`, `{second}`", *outcome])
    return format_table(["Claim", "A, B", "P(A beats B)", "Verdict"], rows)


def tabulate_returns(results: Path) -> str:
    """The scores of question 1, with CleanRL's, and comparison 1 on each task alone."""
    runs, question = plan.read_scores(results), plan.QUESTIONS[0]
    sample_pairs = zip(*(plan.select_planned_scores(runs, x, TASKS) for x in MAIN_METHODS))
    columns: dict[str, Sequence[object]] = {
        "CleanRL's PPO": [CLEANRL.get(env, "-") for env in TASKS],
        **{f"`{method}`": plan_report.format_scores(runs, method) for method in question.methods},
        "P(`sauna` beats `ppo`)": [
            format_comparison([a], [b], min_seed_count=question.seed_count)[0]
            for a, b in sample_pairs
        ],
    }
    return format_table(["Task", *columns], zip(TASKS, *columns.values()))


def tabulate_methods(results: Path, methods: Sequence[str] = ()) -> str:
    """`methods`, or all that are not ours, once they have their seeds on the three tasks.

    For the interquartile mean, 0 is PPO's first point and 1 is its last.
    """
    runs, curves = records.read_table(results, "runs"), records.read_table(results, "curves")
    envs = THREE_TASKS
    start = curves[curves.method == "ppo"].groupby(["env", "seed"])["return"].first()
    ppo, rows = select_scores(runs, "ppo", envs), []
    for method in methods or runs.method[~runs.method.isin(TRIAL + TUNED)].unique():
        xs = select_scores(runs, method, envs)
        if min(map(len, xs + ppo)) >= PAPER_SEED_COUNT:
            scaled = [
                (x - start[env].mean()) / (base.mean() - start[env].mean())
                for x, base, env in zip(xs, ppo, envs)
            ]
            each = map(format_sample, xs)
            p = statistics.estimate_improvement(xs, ppo) if method != "ppo" else "-"
            rate = runs.rejected[(runs.method == method) & runs.env.isin(envs)].mean()
            rows.append(
                [
                    f"`{method}`",
                    *each,
                    f"{trim_mean(np.concatenate(scaled), 0.25):.2f}",
                    p,
                    f"{rate:.2%}",
                ]
            )
    return format_table(["Method", *envs, "Interquartile mean", "P(beats `ppo`)", "Rejected"], rows)


def tabulate_rejection(results: Path, method: str) -> str:
    runs = records.read_table(results, "runs").query("method == @method")
    columns = plan.RATE_COLUMNS
    rows = [
        [env, *(f"{run[c].mean():.2%} ({run[c].min():.2%} to {run[c].max():.2%})" for c in columns)]
        for env in TASKS
        if len(run := runs[runs.env == env])
    ]
    return format_table(
        ["Task", "First tenth", "Last tenth"], [["the paper", "5-10%", "2-6%"], *rows]
    )


def select_mean_norms(results: Path, method: str, layer: str) -> list[np.ndarray]:
    """Each run's mean norm over training, before clipping."""
    norms = records.read_table(results, "gradients")
    runs = norms[norms.method == method + "+shared+gradients"]
    return [np.array([run[layer].mean() for _, run in runs.groupby("seed")])]


def tabulate_gradient_verdicts(results: Path) -> str:
    rows = []
    for claim, other in ("SAUNA's gradients are larger", "ppo"), ("Filtering is why", "no-filter"):
        for layer in "first_layer", "last_layer":
            a, b = (select_mean_norms(results, method, layer) for method in ("sauna", other))
            outcome = format_comparison(a, b)
            rows.append([claim, layer.split("_")[0], f"`sauna`, `{other}`", *outcome])
    return format_table(["The paper says", "Layer", "A, B", "P(A is larger)", "Verdict"], rows)


def tabulate_posture(results: Path) -> str:
    agents = records.read_posture(results).merge(records.read_table(results, "runs"))
    rows = []
    for method, runs in agents.groupby("method"):
        flipped = ~runs.upright
        rows.append(
            [
                f"`{method}`",
                f"{flipped.sum()} of {len(runs)}",
                *(format_sample(runs["return"][x].to_numpy()) for x in (flipped, ~flipped)),
            ]
        )
    return format_table(["Method", "On its back", "Their return", "The others' return"], rows)


TABLES: dict[str, Callable[[Path], str]] = {
    "verdicts": tabulate_verdicts,
    "plan": plan_report.tabulate_plan,
    "question-1": tabulate_returns,
    **{
        f"question-{number}": partial(plan_report.tabulate_scores, question)
        for number, question in enumerate(plan.QUESTIONS[1:], 2)
    },
    "control": plan_report.tabulate_control,
    "control-scores": partial(plan_report.tabulate_scores, plan.CONTROL),
    "trial": tabulate_trial,
    "trial-returns": lambda results: tabulate_methods(results, ["ppo", *TRIAL]),
    "trial-rejected": lambda results: tabulate_rejection(results, "quantile"),
    "recipe": tabulate_recipe,
    "recipe-verdicts": tabulate_recipe_verdicts,
    "gradient-verdicts": tabulate_gradient_verdicts,
    "posture": tabulate_posture,
    "three-tasks": tabulate_methods,
}
