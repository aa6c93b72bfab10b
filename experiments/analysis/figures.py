"""The study's figures. One whose runs are not in the results is not drawn."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from . import records
from .records import TASKS, THREE_TASKS

# Okabe and Ito's colors, which color-blind readers can tell apart, each with its own dashes.
STYLES = [
    ("#0072B2", "-"),
    ("#D55E00", "--"),
    ("#009E73", ":"),
    ("#CC79A7", "-."),
    ("#E69F00", "-"),
    ("#56B4E9", "--"),
    ("#000000", ":"),
]
RETURN = "return (last 100 episodes)"


def make_panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = -(-count // columns)
    figure, axes = plt.subplots(
        rows,
        columns,
        figsize=(max(6, 3.8 * columns), 3 * rows),
        layout="constrained",
        squeeze=False,
    )
    for ax in axes.flat[count:]:
        ax.remove()
    return figure, list(axes.flat[:count])


def plot_band(
    ax: Axes, runs: pd.DataFrame, y: str, label: str, style: int, x: str = "env_steps"
) -> None:
    """The mean over seeds, with one standard deviation to either side, as in the paper."""
    end = runs.groupby("seed")[x].max().min()
    runs = runs.dropna(subset=y)  # before the first episode ends, there is no return
    start = runs.groupby("seed")[x].min().max()
    grid = np.linspace(max(start, end / records.POINT_COUNT), end, records.POINT_COUNT)
    curves = np.array([np.interp(grid, run[x], run[y]) for _, run in runs.groupby("seed")])
    mean, deviation = curves.mean(0), curves.std(0, ddof=int(len(curves) > 1))
    color, dashes = STYLES[style % len(STYLES)]
    label = label.replace("$", r"\$")  # not mathematics
    ax.plot(grid, mean, dashes, color=color, label=f"{label} (n={len(curves)})")
    ax.fill_between(grid, mean - deviation, mean + deviation, color=color, alpha=0.15, linewidth=0)
    ax.set_xlabel("environment steps" if x == "env_steps" else "gradient updates")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot_learning_curves(
    curves: pd.DataFrame, methods: Sequence[str], envs: Sequence[str]
) -> Figure:
    figure, axes = make_panels(len(envs))
    for ax, env in zip(axes, envs):
        for style, method in enumerate(methods):
            if len(runs := curves[(curves.env == env) & (curves.method == method)]):
                plot_band(ax, runs, "return", method, style)
        ax.set(title=env.split(":")[-1], ylabel=RETURN)
        ax.legend(fontsize=8)
    return figure


def plot_rejection_rates(curves: pd.DataFrame) -> Figure:
    figure, axes = make_panels(len(TASKS))
    for ax, env in zip(axes, TASKS):
        runs = curves[(curves.env == env) & (curves.method == "sauna")]
        for _, run in runs.groupby("seed"):
            ax.plot(run.env_steps, run.rejected, color=STYLES[1][0], alpha=0.25, linewidth=0.7)
        plot_band(ax, runs, "rejected", "sauna", 1)
        ax.collections[0].remove()  # the seeds are drawn one by one: their distribution is skewed
        end = runs.env_steps.max()
        ax.fill_between([0, 0.1 * end], 0.05, 0.1, color="0.75", label="the paper")
        ax.fill_between([0.9 * end, end], 0.02, 0.06, color="0.75")
        ax.set(title=env, ylabel="steps rejected", ylim=(-0.003, 0.125))
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        ax.set_yticks([0, 0.02, 0.04, 0.06, 0.08, 0.1, 0.12])
        ax.legend(fontsize=8)
    return figure


def plot_gradient_norms(norms: pd.DataFrame) -> Figure:
    columns = ["first_layer", "last_layer", "first_layer_clipped", "last_layer_clipped"]
    figure, axes = make_panels(4, 2)
    for ax, column in zip(axes, columns):
        for style, method in enumerate(["ppo", "sauna", "no-filter"]):
            if len(runs := norms[norms.method == method + "+shared+gradients"]):
                plot_band(ax, runs, column, method, style, x="updates")
        ax.set(title=column.replace("_clipped", ", clipped").replace("_", " "), ylabel="L1 norm")
        ax.legend(fontsize=8)
    return figure


def plot_posture(results: Path) -> Figure:
    curves = records.read_table(results, "curves").merge(records.read_posture(results))
    figure, axes = plt.subplot_mosaic(
        [["frames", "frames"], ["return", "vex_batch"]], figsize=(9, 6), layout="constrained"
    )
    axes["frames"].imshow(plt.imread(results / "frames.png"))
    axes["frames"].set(xticks=[], yticks=[], title="An agent on its back, and an upright one")
    for column, label in ("return", RETURN), ("vex_batch", "Vex of the batch"):
        for style, (flipped, runs) in enumerate(curves.groupby(~curves.upright), 2):
            runs = runs.assign(seed=runs.method + runs.seed.astype(str))
            plot_band(axes[column], runs, column, "on its back" if flipped else "upright", style)
        axes[column].set(ylabel=label)
        axes[column].legend(fontsize=8)
    return figure


def plot_rejected_quintiles(counts: pd.DataFrame) -> Figure:
    """The fraction of steps that `quantile` rejects, by quintile of each feature."""
    counts = counts[counts.method == "quantile"]
    figure, axes = make_panels(counts.env.nunique())
    for ax, (env, runs) in zip(axes, counts.groupby("env")):
        totals = runs.groupby(["fifth", "feature"])[["dropped", "visited"]].sum()
        rates = (totals.dropped / totals.visited).unstack()
        for (color, dashes), feature in zip(STYLES, rates):
            ax.plot(rates[feature], dashes, marker=".", color=color, label=feature)
        ax.set(title=env, ylabel="steps rejected", ylim=(0, None), xlabel="fifth of the feature")
        ax.set_xticks(rates.index, ["lowest", "2", "3", "4", "highest"])
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(fontsize=8, ncols=2)
    return figure


def plot_available_curves(
    curves: pd.DataFrame, methods: Sequence[str], envs: Sequence[str]
) -> Figure | None:
    """Plot the entries of `envs` that have runs of all `methods`, or return None if none has."""
    envs = [env for env in envs if set(methods) <= set(curves.method[curves.env == env])]
    return plot_learning_curves(curves, methods, envs) if envs else None


def plot_main_figures(results: Path) -> Iterator[tuple[str, Figure]]:
    """The figures of `ppo` and `sauna` with the default settings."""
    curves = records.read_table(results, "curves")
    if figure := plot_available_curves(curves, ["ppo", "sauna"], TASKS):
        yield "fig1", figure
    if set(TASKS) <= set(curves.env[curves.method == "sauna"]):
        yield "rejected", plot_rejection_rates(curves)
    if (results / "frames.png").exists():  # written by experiments.posture, and not by a study
        yield "fig5", plot_posture(results)


def plot_variant_figures(results: Path) -> Iterator[tuple[str, Figure]]:
    """The figures of the paper's variants and of our extensions."""
    curves = records.read_table(results, "curves")
    for name, methods, envs in [
        ("fig3", ["ppo", "sauna", "no-filter"], THREE_TASKS),
        ("a2c", ["a2c", "a2c-sauna"], THREE_TASKS),
        ("quantile", ["ppo", "quantile", "quantile-random"], THREE_TASKS),
        ("recipe", ["ppo", "sauna", "tuned-ppo", "tuned"], TASKS),
    ]:
        if figure := plot_available_curves(curves, methods, envs):
            yield name, figure
    if len(norms := records.read_table(results, "gradients")):
        yield "fig4", plot_gradient_norms(norms)
    if "quantile" in set((counts := records.read_table(results, "dropped")).method):
        yield "dropped", plot_rejected_quintiles(counts)
