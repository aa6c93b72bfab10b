"""The plan's decision rule, against exact tests and on synthetic results."""

import re

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.stats import fisher_exact, mannwhitneyu

from experiments import report, study
from experiments.analysis import plan, plan_report, records, statistics, tables
from sauna import Error
from test_sauna import ROOT


def make_runs(shifts):
    """Every planned run. Its score is its seed's index plus its method's shift."""
    rows = {
        (method, env, plan.FIRST_SEED + index): index + shifts.get(method, 0)
        for question in [*plan.QUESTIONS, plan.CONTROL]
        for method in question.methods
        for env in question.envs
        for index in range(question.seed_count)
    }
    runs = pd.Series(rows, name="return").rename_axis(records.KEY).reset_index()
    return runs.assign(return_by_accepted=-runs["return"], upright=runs.seed % 2)


def list_verdicts(runs):
    return [plan.classify_outcome(x).strip("*") for x in plan.evaluate_plan(runs)]


@pytest.mark.parametrize("shift", [0, 1, 2.5])
def test_on_one_task_the_p_value_is_that_of_the_exact_mann_whitney_test(shift):
    rng = np.random.default_rng(0)
    a, b = rng.normal(shift, size=8), rng.normal(size=5)
    expected = mannwhitneyu(a, b, method="exact").pvalue
    assert statistics.compute_difference_p_value([a], [b]) == approx(expected, rel=0.03, abs=5e-4)


def test_on_binary_scores_the_p_value_is_that_of_fishers_exact_test():
    a, b = np.arange(20) < 13, np.arange(20) < 6
    expected = fisher_exact([[13, 7], [6, 14]]).pvalue
    assert statistics.compute_difference_p_value([a * 1.0], [b * 1.0]) == approx(expected, rel=0.05)


def test_runs_are_permuted_only_within_a_task():
    # Each task has 6 equally likely splits, and 2 of the 36 combinations are this extreme.
    a, b = [np.array([3, 4]), np.array([30, 40])], [np.array([1, 2]), np.array([10, 20])]
    assert statistics.compute_difference_p_value(a, b) == approx(2 / 36, rel=0.05)


def test_the_bound_p_value_by_hand_and_at_the_end_of_the_interval():
    assert statistics.compute_bound_p_value(statistics.compute_interval(0, 4)) == approx(
        2 * 0.35**4
    )
    assert statistics.compute_bound_p_value(statistics.compute_interval(1, 4)) == 1
    for pair_count in range(5, 200, 7):
        estimate = statistics.compute_interval(0.5, pair_count)
        assert (statistics.compute_bound_p_value(estimate) < 0.05) == (estimate.high < 0.65)


def test_holms_correction_by_hand():
    corrected = statistics.apply_holm_correction([0.04, 0.01, 0.9, 0.03, 0.6])
    assert corrected == approx([0.12, 0.05, 1, 0.12, 1])


def test_verdicts_on_synthetic_results():
    verdicts = list_verdicts(make_runs({"sauna": 100, "authors": 100, "sauna+actors": 100}))
    holds, refuted, undecided = "holds", "does not hold", "cannot tell"
    assert verdicts[:6] == [holds, holds, holds, holds, refuted, undecided]
    assert verdicts[6:10] == [holds, refuted, undecided, holds]
    assert verdicts[10:] == [holds, undecided]  # 2/252 is below 0.05 / 4
    # With equal scores, only the comparisons on six tasks have enough runs to exclude 0.65.
    verdicts = list_verdicts(make_runs({"random": 5, "sauna+actors": 100}))
    assert verdicts[:4] == [refuted, refuted, undecided, undecided]
    assert verdicts[10] == undecided  # 2/252 is above 0.05 / 12


def test_a_comparison_waits_for_its_own_seeds():
    runs = make_runs({"sauna": 100})
    runs.loc[(runs.method == "sauna") & (runs.env == "Reacher-v4") & (runs.seed == 220), "seed"] = 1
    assert list_verdicts(runs)[:4] == ["239 of 240 runs"] * 2 + ["39 of 40 runs", "holds"]


def test_posture_is_scored_only_where_it_was_measured(tmp_path):
    runs = make_runs({}).drop(columns="upright").assign(env_steps=1, rejected=0)[:3]
    records.replace_rows(tmp_path, "runs", runs)
    records.replace_rows(tmp_path, "posture", runs[records.KEY][:2].assign(upside_down=[0.5, 0.9]))
    assert plan.read_scores(tmp_path).upright.tolist() == approx([1, 0, np.nan], nan_ok=True)


def test_the_comparisons_are_those_of_the_committed_plan():
    page = (ROOT / "docs" / "plan.md").read_text("utf-8")
    names = {"Six": records.TASKS, "Three": records.TASKS[:3]}
    rows = re.findall(r"^\| \d+ \| `(\S+)` \| `(\S+)` \| (\w+) ", page, re.M)
    expected = [(a, b, names.get(tasks, [f"{tasks}-v4"])) for a, b, tasks in rows]
    assert [(x.a, x.b, x.envs) for x in plan.COMPARISONS] == expected


def test_the_questions_are_the_commands_of_the_committed_plan():
    page = (ROOT / "docs" / "plan.md").read_text("utf-8")
    commands = re.findall(r"`([^`]*--seeds[^`]*)` \| (\d+) \|", page)
    for question, (flags, run_count) in zip(plan.QUESTIONS, commands, strict=True):
        flags = flags.replace("THREE", "--envs HalfCheetah-v4 Hopper-v4 Walker2d-v4")
        args = study.make_parser().parse_args(flags.split())
        assert (question.methods, question.envs) == (args.methods, args.envs)
        assert args.seeds == [range(plan.FIRST_SEED, plan.FIRST_SEED + question.seed_count)]
        assert plan.count_planned_runs(question.methods, question.envs) == int(run_count)


@pytest.mark.parametrize(
    "early, late, expected",
    [
        (0.05, 0.02, "**holds**: 5.00%, then 2.00%"),
        (0.1, 0.06, "**holds**: 10.00%, then 6.00%"),
        (0.049, 0.04, "**does not hold**: 4.90%, then 4.00%"),
        (0.101, 0.04, "**does not hold**: 10.10%, then 4.00%"),
        (0.07, 0.019, "**does not hold**: 7.00%, then 1.90%"),
        (0.07, 0.061, "**does not hold**: 7.00%, then 6.10%"),
    ],
)
def test_both_rejection_rates_must_be_in_the_papers_ranges(early, late, expected):
    assert plan.classify_rejection_rates(early, late) == expected


def test_the_threshold_rules_use_the_mean_of_all_planned_runs():
    runs = make_runs({})
    runs["rejected_first_tenth"] = np.where(runs.env == "Hopper-v4", 0.18, 0)
    runs["rejected_last_tenth"] = 0.04
    assert [row[2] for row in plan_report.tabulate_other_rules(runs)] == [
        "**does not hold**: 3.00%, then 4.00%",
        "**holds**: 6.00%, then 4.00%",
        "no verdict",
    ]
    statuses = [row[2] for row in plan_report.tabulate_other_rules(runs[runs.seed != 202])]
    assert statuses == ["114 of 120 runs", "27 of 30 runs", "2 of 4 runs"]


def test_each_row_has_a_limit_and_either_a_verdict_or_its_progress(monkeypatch):
    runs = make_runs({"sauna+shared": 100})
    runs[plan.RATE_COLUMNS] = 0.0
    runs = runs[(runs.method != "random") | (runs.seed != 210)]
    monkeypatch.setattr(plan, "read_scores", lambda results: runs)
    rows = [line.strip("| ").split(" | ") for line in plan_report.tabulate_plan(ROOT).splitlines()]
    shared_row, random_row = rows[10:12]
    assert shared_row[1].startswith("1.00 [") and shared_row[2] == "**holds**"
    assert random_row[:3] == ["Random rejection hurts (§6.3)", "-", "87 of 90 runs"]
    assert [rows[index][3] for index in (2, 4, 11, 12, 16)] == [
        "6 tasks, 20 seeds",
        "1 task, 20 seeds",
        "3 tasks, 10 seeds",  # `ppo` has 20 seeds, and `random` has 10
        "[substitute task](#fig-2-humanoid), 5 seeds",
        "1 task, 2 seeds",
    ]


def test_a_score_is_shown_only_when_its_planned_seeds_are_finished(tmp_path):
    runs = make_runs({"authors": 100}).drop(columns="upright").assign(env_steps=1, rejected=0)
    is_unfinished = (runs.env == "Hopper-v4") | (runs.env == "Walker2d-v4") & (runs["return"] < 100)
    runs.loc[is_unfinished & (runs.seed == 210), "seed"] = 1
    records.replace_rows(tmp_path, "runs", runs)
    # The integers 0 to 9 have mean 4.5 and standard deviation 3.03.
    assert plan_report.tabulate_scores(plan.QUESTIONS[1], tmp_path).splitlines() == [
        "| Task | `authors+ppo` | `authors` | `authors`, by accepted steps |",
        "| --- | --- | --- | --- |",
        "| HalfCheetah-v4 | 4.5 ± 3.0 (10) | 104.5 ± 3.0 (10) | -104.5 ± 3.0 (10) |",
        "| Hopper-v4 | - | - | - |",
        "| Walker2d-v4 | - | 104.5 ± 3.0 (10) | -104.5 ± 3.0 (10) |",
    ]


def test_the_first_question_has_a_probability_for_each_finished_task(tmp_path):
    runs = make_runs({"no-filter": 100}).drop(columns="upright").assign(env_steps=1, rejected=0)
    runs.loc[(runs.method == "sauna") & (runs.env == "Hopper-v4"), "return"] -= 10
    runs = runs[(runs.method != "ppo") | (runs.env != "Swimmer-v4") | (runs.seed != 220)]
    records.replace_rows(tmp_path, "runs", runs)
    rows = [line.split(" [")[0] for line in tables.tabulate_returns(tmp_path).splitlines()]
    # The integers 0 to 19 have mean 9.5 and standard deviation 5.9. A shift of -10 gives P = 0.125.
    assert [rows[index] for index in (2, 3, 5)] == [
        "| HalfCheetah-v4 | 1443 | 9.5 ± 5.9 (20) | 109.5 ± 5.9 (20) | 9.5 ± 5.9 (20) | 0.50",
        "| Hopper-v4 | 2383 | 9.5 ± 5.9 (20) | 109.5 ± 5.9 (20) | -0.5 ± 5.9 (20) | 0.12",
        "| Swimmer-v4 | - | - | 109.5 ± 5.9 (20) | 9.5 ± 5.9 (20) | - |",
    ]


def test_the_control_covers_the_tasks_on_which_a_published_gain_holds():
    verdicts = list_verdicts(plan.read_scores(records.PUBLISHED_DIRECTORY))
    gains = [plan.COMPARISONS[index] for index in (0, 2, 3) if verdicts[index] == "holds"]
    assert set(plan.CONTROL.envs) == {env for comparison in gains for env in comparison.envs}


def test_each_control_row_compares_its_own_pair_once_both_are_finished(tmp_path):
    runs = make_runs({"no-filter": 100, "sauna": 100, "ppo+separate-clip": -10})
    runs = runs[(runs.method != "sauna+separate-clip") | (runs.seed != 220)]
    records.replace_rows(
        tmp_path, "runs", runs.drop(columns="upright").assign(env_steps=1, rejected=0)
    )
    rows = [
        line.split(" | ")[1:] for line in plan_report.tabulate_control(tmp_path).splitlines()[2:]
    ]
    # The integers -10 to 9 beat 0 to 19 in 45 of 400 pairs and tie in 10, so P is 0.125.
    assert [(pair, status.split(" [")[0]) for pair, status in rows] == [
        ("`no-filter`, `ppo`", "1.00"),
        ("`sauna`, `no-filter`", "0.50"),
        ("`ppo+separate-clip`, `ppo`", "0.12"),
        ("`sauna+separate-clip`, `ppo+separate-clip`", "39 of 40 runs |"),
    ]


def test_only_a_finished_question_is_plotted_and_only_with_its_planned_seeds(tmp_path):
    runs = make_runs({"sauna+atari": 10}).assign(env_steps=1, rejected=0)
    runs.loc[runs.seed == 203, "seed"] = 1  # every question but the last now lacks a seed
    extra_run = runs[runs.method == "ppo+atari"][:1].assign(seed=1, **{"return": 1000})
    for name in "runs", "curves":
        records.replace_rows(tmp_path, name, pd.concat([runs, extra_run]))
    ((name, figure),) = plan_report.plot_plan_figures(tmp_path)
    final_returns = {line.get_label(): line.get_ydata()[-1] for line in figure.axes[0].lines}
    assert name == "question-5"
    assert final_returns == {"ppo+atari (n=2)": 0.5, "sauna+atari (n=2)": 10.5}


def test_random_rejection_is_plotted_against_every_planned_seed_of_ppo(tmp_path):
    runs = make_runs({}).query("method in ['ppo', 'random']").assign(env_steps=1, rejected=0)
    for name in "runs", "curves":
        records.replace_rows(tmp_path, name, runs)
    ((name, figure),) = plan_report.plot_plan_figures(tmp_path)
    final_returns = {line.get_label(): line.get_ydata()[-1] for line in figure.axes[0].lines}
    assert (name, len(figure.axes)) == ("question-3-random", 3)
    assert final_returns == {"ppo (n=20)": 9.5, "random (n=10)": 4.5}


def read_prose(path):
    return " ".join((ROOT / path).read_text("utf-8").split())


def test_the_numbers_in_the_prose_are_those_of_the_published_runs():
    runs = records.read_table(records.PUBLISHED_DIRECTORY, "runs")
    table = runs.set_index(["env", "method", "seed"]).sort_index()
    reacher, pendulum = (table.loc[env] for env in records.TASKS[4:])
    outcome = plan.evaluate_plan(plan.read_scores(records.PUBLISHED_DIRECTORY))[3]
    means = pendulum["return"].groupby("method").mean()
    gains = means / means["ppo"] - 1
    page = read_prose("docs/results.md")
    assert f"is significant (corrected p = {outcome.difference_p:.3f}" in page
    assert f"`no-filter` has {gains['no-filter'] / gains['sauna']:.0%} of that gain" in page
    assert f"rejects {pendulum.rejected['sauna'].mean():.2%} of the steps" in page
    assert f"correlation of {reacher['return']['sauna'].corr(reacher['return']['ppo']):.2f}" in page
    assert str(outcome.estimate) in read_prose("README.md")


def test_the_prose_on_fig_1_matches_the_published_runs():
    runs = plan.read_scores(records.PUBLISHED_DIRECTORY)
    means = runs.pivot_table("return", "env", "method").loc[records.TASKS]
    gains = (means.sauna - means.ppo) / means.ppo.abs()
    cheetah, hopper, walker, swimmer, reacher, pendulum = gains
    page = read_prose("docs/results.md")
    assert f"{pendulum:.0%} higher on InvertedDoublePendulum" in page
    assert all(f"{x:.0%} higher on HalfCheetah and Walker2d" in page for x in (cheetah, walker))
    assert f"{-swimmer:.0%} lower on Swimmer" in page
    assert max(abs(hopper), abs(reacher)) < 0.02
    uncorrected_outcome = plan.evaluate_comparison(plan.COMPARISONS[0], runs)
    assert f"before the correction (p = {uncorrected_outcome.difference_p:.3f})" in page
    assert f"significant either (p = {plan.evaluate_plan(runs)[0].bound_p:.2f})" in page


def test_the_prose_on_rejection_rates_matches_the_published_runs():
    curves = records.read_table(records.PUBLISHED_DIRECTORY, "curves").query("method == 'sauna'")
    initial_rates = curves.groupby(["env", "seed"]).rejected.first().groupby("env").mean()
    expected = f"rejects {initial_rates.min():.1%} to {initial_rates.max():.1%} of a task's steps"
    assert expected in read_prose("docs/results.md")
    runs = plan.read_scores(records.PUBLISHED_DIRECTORY).query("method == 'sauna'")
    expected = f"rejects {runs.rejected_first_tenth.mean():.1%} of steps in the first tenth"
    assert expected in read_prose("README.md")


def test_the_prose_on_the_authors_protocol_matches_the_published_runs():
    scores = plan.read_scores(records.PUBLISHED_DIRECTORY)
    comparison = plan.COMPARISONS[6]
    cheetah_estimate = plan.evaluate_comparison(
        comparison._replace(envs=["HalfCheetah-v4"]), scores
    ).estimate
    means = scores.query("env == 'HalfCheetah-v4'").groupby("method")["return"].mean()
    gain = means["authors"] / means["authors+ppo"] - 1
    posture = records.read_table(records.PUBLISHED_DIRECTORY, "posture")
    upright_counts = posture.query("upside_down <= 0.5").method.value_counts()
    runs = records.read_table(records.PUBLISHED_DIRECTORY, "runs").query("method == 'authors'")
    rates = runs.groupby(runs.env == "HalfCheetah-v4").rejected.mean()
    page = read_prose("docs/results.md")
    assert f"{gain:.0%} higher there (P = {cheetah_estimate})" in page
    assert f"{upright_counts['authors']} of its 10 agents are upright" in page
    assert f"against {upright_counts['authors+ppo']} of PPO's" in page
    assert f"rejects {rates[True]:.1%} of that task's steps, and {rates[False]:.1%} else" in page
    estimate = plan.evaluate_comparison(comparison, scores).estimate
    assert str(estimate) in read_prose("README.md")


def test_the_prose_on_posture_matches_the_published_runs():
    agents = records.read_table(records.PUBLISHED_DIRECTORY, "posture")
    counts = agents.query("upside_down > 0.5").method.value_counts()
    for path in "README.md", "docs/results.md":
        assert f"{counts['sauna']} of SAUNA's 20 agents" in read_prose(path)
        assert f"against {counts['ppo']} of PPO's" in read_prose(path)


def test_the_prose_on_the_shared_trunk_matches_the_published_runs():
    outcome = plan.evaluate_plan(plan.read_scores(records.PUBLISHED_DIRECTORY))[8]
    runs = records.read_table(records.PUBLISHED_DIRECTORY, "runs").query("method == 'sauna+shared'")
    page = read_prose("docs/results.md")
    assert f"interval of P ends at {outcome.estimate.high:.2f}" in page
    assert outcome.bound_p >= plan.SIGNIFICANCE_LEVEL
    assert f"is not significant (p = {outcome.bound_p:.3f}" in page
    assert f"it rejects {runs.rejected.mean():.2%} of the steps" in page
    assert str(outcome.estimate) in read_prose("README.md")


def test_both_atari_methods_reach_ten_times_the_score_of_random_play():
    runs = plan.read_scores(records.PUBLISHED_DIRECTORY)
    means = runs.query("env == 'ALE/Breakout-v5'").groupby("method")["return"].mean()
    assert means["ppo+atari"] >= 13 and means["sauna+atari"] >= 13


def compute_mean_scores(method):
    runs = plan.read_scores(records.PUBLISHED_DIRECTORY)
    return np.mean(plan.select_planned_scores(runs, method, records.THREE_TASKS), axis=1)


def test_the_prose_on_random_rejection_matches_the_published_runs():
    runs = plan.read_scores(records.PUBLISHED_DIRECTORY)
    early, late = runs.query("method == 'random'")[plan.RATE_COLUMNS].mean()
    cheetah, hopper, walker = 1 - compute_mean_scores("random") / compute_mean_scores("ppo")
    page = read_prose("docs/results.md")
    assert f"{early:.1%} of the steps in the first tenth of training, and {late:.1%} in" in page
    assert f"{cheetah:.0%} below PPO's on HalfCheetah, {walker:.0%} below on Walker2d" in page
    assert abs(hopper) < 0.01
    assert plan.evaluate_plan(runs)[9].difference_p >= plan.SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("path", ["README.md", "docs/results.md"])
def test_the_prose_on_the_baseline_matches_the_published_runs(path):
    cheetah, hopper, walker = compute_mean_scores("ppo") / list(tables.CLEANRL.values())
    assert cheetah > 1 and walker > 1
    assert f"on HalfCheetah and Walker2d, and {1 - hopper:.0%} below on Hopper" in read_prose(path)


@pytest.mark.parametrize("marker", ["<!-- table plans -->", "<!-- table verdicts 1.0 -->"])
def test_a_mistyped_table_marker_is_an_error(marker):
    with pytest.raises(Error, match=marker):
        report.refresh_tables(f"{marker}\n<!-- end -->", records.PUBLISHED_DIRECTORY)
