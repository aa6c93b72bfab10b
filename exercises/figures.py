"""The notebook's figures. Their curves are computed by the functions of sauna.py."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

import sauna
from experiments.analysis import records, statistics, summary
from experiments.analysis.figures import RETURN, STYLES, make_panels, plot_learning_curves
from experiments.methods.authors import splice_rollout

from .training import train_agent

BLUE, RED, GREEN = (color for color, _ in STYLES[:3])
COLUMN_LABELS = {
    "return_mean": RETURN,
    "vex_batch": "Vex of the batch (Eq. 5)",
    "vex_pred_std": "predicted Vex:\nstandard deviation",
    "rejected": "steps rejected",
    "kl": "KL divergence of an update",
}


def plot_line(
    ax: Axes, x: ArrayLike, y: ArrayLike, style: int, label: str | None, width: float = 1.5
) -> None:
    color, dashes = STYLES[style % len(STYLES)]
    ax.plot(x, y, dashes, color=color, label=label, linewidth=width)


def plot_clipped_surrogate(delta: float) -> None:
    _, axes = make_panels(2)
    ratios = torch.linspace(0.4, 1.6, 241)
    regions = [
        ["1. full gradient", "2. full gradient", "3. no gradient"],
        ["4. no gradient", "5. full gradient", "6. full gradient"],
    ]
    for ax, advantage, names in zip(axes, (1.0, -1.0), regions):
        clipped = sauna.clipped_surrogate(ratios, torch.full_like(ratios, advantage), delta)
        plot_line(ax, ratios, clipped, 0, "Eq. 3", width=3)
        plot_line(ax, ratios, ratios * advantage, 1, "α·A, not clipped")
        ax.axvspan(1 - delta, 1 + delta, color="0.92", zorder=0)
        transform = ax.get_xaxis_transform()
        for x, name in zip((0.6, 1, 1.4), names):
            ax.text(x, 0.97, name, ha="center", va="top", size=8, transform=transform)
        ax.margins(x=0, y=0.2)
        ax.set(xlabel="probability ratio α", ylabel="objective", title=f"A = {advantage:+.0f}")
        ax.legend(fontsize=8, loc="lower right" if advantage > 0 else "lower left")


def plot_variance_explained() -> None:
    returns = np.random.default_rng(0).normal(5, 1, 60)
    critics = {"exact": returns, "the mean": np.full(60, returns.mean()), "off by 2": returns + 2}
    for ax, (name, values) in zip(make_panels(3)[1], critics.items()):
        ax.axline((5, 5), slope=1, color="0.6", linestyle="--", label="R = V")
        ax.scatter(values, returns, color=BLUE, s=12, label="a step")
        ax.set(xlim=(2, 10), ylim=(2, 8), xlabel="value V(s)", ylabel="return R")
        ax.set_title(f"V is {name}: Vex = {sauna.variance_explained(returns, values):.2f}")
        ax.legend(fontsize=8, loc="lower right")


def plot_gae_tradeoff(lambdas: Sequence[float]) -> None:
    _, (left, right) = make_panels(2)
    t, zeros = np.arange(40), np.zeros(40)
    noise = np.random.default_rng(0).normal(0, 1, (2000, 40))

    def compute_advantages(rewards: np.ndarray, lam: float) -> np.ndarray:
        return sauna.gae(rewards, zeros, zeros, t == 39, t < 0, 0.99, lam)

    for style, lam in enumerate(lambdas):
        plot_line(left, t, compute_advantages((t == 39) * 1.0, lam), style, f"λ = {lam}")
        deviations = np.std([compute_advantages(rewards, lam) for rewards in noise], 0)
        plot_line(right, t, deviations, style, f"λ = {lam}")
    left.set(title="One reward, at the end", xlabel="step t", ylabel="advantage")
    right.set(title="Rewards that are pure noise", xlabel="step t")
    right.set_ylabel("advantage: standard deviation")
    left.legend(fontsize=8, loc=(0.03, 0.28))


def plot_first_decisions(env: str, rho: float, step_count: int = 300) -> None:
    """Line 8 on the first steps of a run."""
    rows = []

    class LoggingFilter(sauna.Filter):
        def accepts(self, vex: float) -> bool:
            median = self.median.value() if self.visited_count else np.nan
            rows.append((vex, median, super().accepts(vex)))
            return rows[-1][-1]

    train_agent({"env": env, "rho": rho, "steps": step_count, "make_filter": LoggingFilter})
    vexes, medians, accepted = np.array(rows).T
    t, rejected, threshold = np.arange(step_count), accepted == 0, rho * abs(medians)
    _, ax = plt.subplots(figsize=(10, 3.4), layout="constrained")
    ax.fill_between(t, -threshold, threshold, color="0.8", label="threshold: ±ρ·|median|")
    ax.plot(t, vexes, ".-", color=BLUE, linewidth=0.5, markersize=3, label="predicted Vex")
    ax.plot(t, medians, "k--", label="running median")
    ax.plot(t[rejected], vexes[rejected], "x", color=RED, label=f"rejected ({rejected.mean():.0%})")
    ax.set(xlabel="step t of the iteration", ylabel="Vex")
    ax.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def plot_rejected_step_returns(rejected: Sequence[int]) -> None:
    t = np.arange(12)
    rewards = np.select([t == 3, t == 11], [1.0, 0.5])
    rollout = sauna.Step(t, t, rewards, 0 * t, t + 1, t, np.isin(t, [5, 11]), t < 0, 0 * t)
    accepted = np.setdiff1d(t, rejected)

    def compute_returns(x: sauna.Step) -> np.ndarray:  # with V = 0 and λ = 1, A_t equals R_t
        return sauna.gae(x.reward, x.value, x.value, x.terminated, x.truncated, 0.9, 1)

    exact, spliced = map(compute_returns, [rollout, splice_rollout(rollout, accepted)])
    _, ax = plt.subplots(figsize=(10, 3.2), layout="constrained")
    ax.bar(rejected, 1.1, 1, color="0.9", label="rejected step")
    ax.bar(t, rewards, 0.15, color=GREEN, label="reward")
    ax.axvline(5.5, color="k", linestyle=":", label="the episode ends")
    ax.plot(accepted, exact[accepted], "o", color=BLUE, label="return over every step (sauna.py)")
    ax.plot(accepted, spliced, "x", color=RED, markersize=9, label="return over accepted steps")
    ax.set(xlabel="step t", ylabel="reward, and return at γ = 0.9", xticks=t, ylim=(-0.05, 1.1))
    ax.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))


def plot_progress(progress: pd.DataFrame, columns: Sequence[str]) -> None:
    """A panel for each column, with a color for each method and a curve for each seed."""
    figure, axes = make_panels(len(columns))
    for ax, column in zip(axes, columns):
        for style, (name, runs) in enumerate(progress.groupby("method", sort=False)):
            for index, (_, run) in enumerate(runs.groupby("seed")):
                label = str(name) if index == 0 and ax is axes[0] else None
                plot_line(ax, run.env_steps, run[column], style, label, width=1.2)
        ax.set(xlabel="environment steps", ylabel=COLUMN_LABELS.get(column, column))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        if column == "rejected":
            ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
            ax.set_ylim(-0.005, max(ax.get_ylim()[1], 0.06))
            ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        elif column == "vex_batch":  # it has no lower bound
            ax.set_ylim(max(ax.get_ylim()[0], -8), 1.1)
    figure.legend(loc="outside upper center", ncols=4, fontsize=9)


def plot_episode_returns(runs: dict[str, list[float]]) -> None:
    """On InvertedPendulum, an episode's return is its length to within one step."""
    _, (ax,) = make_panels(1)
    for style, (name, returns) in enumerate(runs.items()):
        plot_line(ax, np.cumsum(np.minimum(np.add(returns, 1), 1000)), returns, style, name)
    ax.set(xlabel="environment steps", ylabel="return of each episode", title="InvertedPendulum")
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    ax.legend(fontsize=8)


def plot_study(results: records.Results) -> None:
    plot_learning_curves(results.curves, ["ppo", "sauna"], records.TASKS)
    scores = (summary.select_scores(results.runs, x, records.TASKS) for x in ("sauna", "ppo"))
    estimate = statistics.estimate_improvement(*scores)
    print(f"Probability that a SAUNA run beats a PPO run, with its 95% interval: {estimate}")
