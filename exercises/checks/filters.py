"""The checks of line 8, its running statistics, the random control and a student's own filter."""

import statistics
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from itertools import product

import numpy as np

from sauna import Array, Config

from .comparison import (
    Case,
    Mistakes,
    WrongAnswer,
    compare_with_oracle,
    convert_to_array,
    make_samplers,
)

# ---- Exercises 4 and 7: the running median and mean ----------------------------------------------


def track_statistic(statistic: Callable, numbers: Array) -> list[float]:
    """`statistic` of each prefix of `numbers`."""
    return [statistic(numbers[: count + 1].tolist()) for count in range(len(numbers))]


def track_instance(make_tracker: Callable, numbers: Array) -> list[float]:
    """`value()` after each `add`. Its result must not depend on other instances or calls."""
    tracker, other, unread, results = make_tracker(), make_tracker(), make_tracker(), []
    for number in numbers.tolist():
        tracker.add(number)
        results.append(convert_to_array(tracker.value()).item())
        other.add(1e6 + number)
        if tracker.value() != results[-1] and np.isfinite(results[-1]):
            raise WrongAnswer("two instances share their data, or value() changes it.")
        unread.add(number)
    if not np.allclose(unread.value(), results[-1], equal_nan=True):
        raise WrongAnswer("value() changes the data: its result must depend only on `add`.")
    return results


def check_tracker(answer: Callable, statistic: Callable, hint: str, mistakes: Mistakes) -> None:
    samplers = make_samplers()
    cases: Iterator[Case] = ({"numbers added": x.sample_array(x.sample_scale())} for x in samplers)
    trackers = {text: partial(track_statistic, mistake) for text, mistake in mistakes.items()}
    oracle = partial(track_statistic, statistic)
    compare_with_oracle(partial(track_instance, answer), oracle, cases, hint, trackers)


def average_middle(numbers: list[float]) -> float:
    return (numbers[len(numbers) // 2] + numbers[(len(numbers) - 1) // 2]) / 2


def check_median(answer: Callable) -> None:
    median = statistics.median
    mistakes: Mistakes = {
        "that is the mean.": statistics.fmean,
        "with an even count, average the two middle numbers.": statistics.median_high,
        "with an even count, average both middle numbers.": statistics.median_low,
        "the numbers are not sorted.": average_middle,
        "repeated numbers count too: a set drops them.": lambda x: median(set(x)),
        "// rounds down: use /.": lambda x: median(x) if len(x) % 2 else median(x) // 1,
        "// rounds the result down: use /.": lambda x: median(x) // 1,
        "keep the signs: line 8 takes |.| afterward.": lambda x: median(map(abs, x)),
    }
    check_tracker(answer, median, "the median is the middle of the sorted numbers.", mistakes)


def check_mean(answer: Callable) -> None:
    mean = statistics.fmean
    mistakes: Mistakes = {
        "that is still the median.": statistics.median,
        "that is the total: divide by the count.": sum,
        "repeated numbers count too: a set drops them.": lambda x: mean(set(x)),
        "// rounds down: use /.": lambda x: sum(x) // len(x),
        "keep the signs: line 8 takes |.| afterward.": lambda x: mean(map(abs, x)),
    }
    check_tracker(answer, mean, "divide the total of all numbers by their count.", mistakes)


# ---- Exercise 5: line 8 --------------------------------------------------------------------------


def is_informative(vex: float, median: float, rho: float, epsilon: float = 1e-8) -> bool:
    """In exact arithmetic, and without a division."""
    return abs(Fraction(vex)) >= Fraction(rho) * (abs(Fraction(median)) + Fraction(epsilon))


def generate_informative_cases() -> Iterator[Case]:
    simple = [1.0, 0.2, -0.5, -2.0, 0.0]
    for median, rho, vex in product(simple, [0.3, 0, 1.7], simple):
        yield {"vex": vex, "median": median, "rho": rho}
    rng = np.random.default_rng(0)
    for exponent in np.linspace(3, -11, 300).tolist():
        median, rho = rng.normal() * 10**exponent, rng.uniform(0.01, 2)
        # Between 0.1% and 30% above or below the threshold.
        factor = 1 + rng.choice([-1, 1]) * 10 ** rng.uniform(-3, -0.5)
        vex = float(rng.choice([-1, 1]) * factor * rho * (abs(median) + 1e-8))
        yield {"vex": vex, "median": median, "rho": rho}


def check_informative(answer: Callable) -> None:
    oracle = is_informative
    mistakes: dict[str, Callable] = {
        "the test is inverted: True means accept.": lambda *x: not oracle(*x),
        "take the absolute value of the prediction.": lambda v, *x: v >= 0 and oracle(v, *x),
        "take the absolute value of the median.": lambda v, m, r: abs(v) / (m + 1e-8) >= r,
        "use >=, so that rho = 0 accepts every step.": lambda v, *x: v != 0 and oracle(v, *x),
        "rho is fixed at 0.3: use the argument.": lambda v, m, r: oracle(v, m, 0.3),
        "epsilon is missing: add 1e-8 to |median|.": partial(oracle, epsilon=0),
    }
    for exponent in set(range(1, 13)) - {8}:
        mistakes[f"epsilon is 1e-8, not 1e-{exponent}."] = partial(oracle, epsilon=0.1**exponent)
    hint = "accept if |vex| / (|median| + 1e-8) >= rho."
    compare_with_oracle(answer, oracle, generate_informative_cases(), hint, mistakes)


# ---- Exercises 8 and 13: many answers are right, so these checks test properties -----------------


def convert_to_decisions(results: list[object]) -> Array:
    for result in results:
        if not (isinstance(result, int | np.bool_) and result in (0, 1)):
            raise WrongAnswer(f"expected True or False, got {result!r}.")
    return np.array(results, bool)


def check_control(answer: Callable) -> None:
    def sample_rejections(vexes: Array, rate: float, seed: int = 1) -> Array:
        rng = np.random.default_rng(seed)
        return ~convert_to_decisions([answer(vex, rate, rng) for vex in vexes.tolist()])

    def is_consistent(rejections: Array, rate: float) -> bool:
        """Whether the count is within 4.5 standard deviations of the binomial mean."""
        expected = rate * len(rejections)
        return abs(rejections.sum() - expected) <= 4.5 * (expected * (1 - rate)) ** 0.5

    ones, rng = np.ones(20_000), np.random.default_rng(0)
    vexes = rng.integers(-3, 4, len(ones)) * 10 ** rng.uniform(-4, 4, len(ones))
    for rate in 0.2, 0.05, 0.5, 0.9, 0.004, 0.0:
        rejected = sample_rejections(ones, rate)
        if (rejected[:500] != sample_rejections(ones[:500], rate)).any():
            raise WrongAnswer("draw only from `rng`, so that a seed repeats the run.")
        for index in np.flatnonzero(rejected != sample_rejections(vexes, rate))[:1]:
            example = f"At rate = {rate}, one draw gives two results for 1 and {vexes[index]:.3g}."
            raise WrongAnswer(f"the decision depends on `vex`, so it is no control. {example}")
        if not is_consistent(rejected, rate):
            is_inverted = is_consistent(~rejected, rate)
            text = "`rate` is the fraction to reject" if is_inverted else "the rate is wrong"
            raise WrongAnswer(f"{text}: at rate = {rate}, {rejected.mean():.1%} are rejected.")
        repeats = rate > 0.1 and (rejected[:500] == sample_rejections(ones[:500], rate, 2)).all()
        if repeats or not is_consistent(rejected[1:][rejected[:-1]], rate):
            raise WrongAnswer("the decisions follow a pattern: draw each one independently.")


def check_filter(answer: Callable) -> None:
    def compute_rejections(vexes: Array) -> Array:
        vex_filter = answer(Config())
        return ~convert_to_decisions([vex_filter.accepts(vex) for vex in vexes.tolist()])

    rng = np.random.default_rng(0)
    # From an untrained Vex head to one whose predictions are nearly constant.
    for mean, std in (0, 0.5), (-2, 0.5), (0.3, 0.1), (0.9, 0.02), (0.99, 0.001):
        vexes = rng.normal(mean, std, 1000)
        rejected, inputs = compute_rejections(vexes), f"predictions of {mean} ± {std}"
        if not 0.01 <= rejected.mean() <= 0.5:
            raise WrongAnswer(f"reject 1% to 50%: on {inputs}, it rejects {rejected.mean():.1%}.")
        if (rejected == compute_rejections(rng.permutation(vexes))).all():
            raise WrongAnswer(f"on {inputs}, the decisions do not depend on `vex`.")
        if (rejected != compute_rejections(vexes)).any():
            raise WrongAnswer("the same predictions give other decisions in a new instance.")
