"""Compare an answer with an oracle on seeded random inputs, and explain the first difference."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, tee

import numpy as np
import torch
from torch import Tensor

from sauna import override_global

Case = dict[str, object]  # the arguments of one call, by name
Mistakes = Mapping[str, Callable]  # an explanation, and a function that makes that mistake
SIZES = [1] * 30 + [2] * 30 + [3] * 20 + [4, 5, 6, 8, 13, 32, 64] * 4 + [300, 2048]


class WrongAnswer(Exception):
    """Its message is shown to the student."""


class Sampler:
    """Random inputs of length `size`. If `is_simple`, they are round numbers of order 1."""

    def __init__(self, rng: np.random.Generator, size: int, is_simple: bool) -> None:
        self.rng, self.size, self.is_simple = rng, size, is_simple

    def sample_scale(self, low: float = 1e-3, high: float = 1e3) -> float:
        return 1.0 if self.is_simple else 10 ** self.rng.uniform(np.log10(low), np.log10(high))

    def sample_array(self, scale: float = 1.0, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Values of both signs. Simple ones include zeros and repeats."""
        size = shape or (self.size,)
        values = self.rng.integers(-4, 5, size) if self.is_simple else self.rng.normal(size=size)
        return values * float(scale)

    def sample_fraction(self) -> float:
        """A hyperparameter in [0, 1]."""
        if self.is_simple:
            return float(self.rng.choice([0, 0.25, 0.5, 0.9, 1], p=[0.1, 0.2, 0.3, 0.3, 0.1]))
        return self.rng.random()


def make_samplers() -> Iterator[Sampler]:
    """In order of size, with the simple inputs of each size first."""
    rng = np.random.default_rng(0)
    for size, is_random in sorted((size, index % 2) for index, size in enumerate(SIZES)):
        yield Sampler(rng, size, not is_random)


def format_value(value: object) -> str:
    array = np.asarray(value.detach() if isinstance(value, Tensor) else value)
    return np.array2string(
        array, 200, separator=", ", threshold=20, formatter={"float_kind": "{:.6g}".format}
    )


def format_failure(explanation: str, case: Case, **outputs: object) -> str:
    lines = [f"    {name} = {format_value(value)}" for name, value in case.items()]
    lines += [f"  {name}: {format_value(value)}" for name, value in outputs.items()]
    return "\n".join([explanation, "  Smallest failing input:", *lines])


def convert_to_array(value: object) -> np.ndarray:
    if value is None:
        raise WrongAnswer("the result is None: is a `return` missing?")
    try:
        return np.asarray(value.detach() if isinstance(value, Tensor) else value, float)
    except (TypeError, ValueError, RuntimeError):
        raise WrongAnswer(f"expected numbers, got {type(value).__name__} {value!s:.80}") from None


def is_close(actual: object, expected: object) -> bool:
    """Equal shapes, and equal values up to the rounding of float32."""
    a, b = convert_to_array(actual), convert_to_array(expected)
    if a.shape != b.shape or (a == b).all():
        return a.shape == b.shape
    tolerance = 2e-6 * np.abs(b).max(initial=1, where=np.isfinite(b))
    return np.allclose(a, b, rtol=1e-5, atol=tolerance, equal_nan=True)


def call_function(function: Callable, case: Case) -> tuple[object, Case]:
    """The result on a copy of `case`, and that copy."""
    arguments = copy.deepcopy(case)
    # The inputs are float64, so a tensor that the answer creates must be float64 too.
    float64 = override_global(torch.get_default_dtype, torch.set_default_dtype, torch.float64)
    with float64, np.errstate(all="ignore"):
        return function(*arguments.values()), arguments


def identify_mistake(
    answer: Callable, failing_case: Case, cases: Iterable[Case], mistakes: Mistakes
) -> str | None:
    """The explanation of the first mistake that gives the answer's result on every case."""

    def is_reproduced(mistake: Callable, case: Case) -> bool:
        actual, wrong = (convert_to_array(call_function(f, case)[0]) for f in (answer, mistake))
        return is_close(actual, wrong)

    for (explanation, mistake), copies in zip(mistakes.items(), tee(cases, len(mistakes))):
        with suppress(Exception):  # an answer that raises is not this mistake
            if all(is_reproduced(mistake, case) for case in chain([failing_case], copies)):
                return explanation
    return None


def compute_gradients(output: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The gradient of a sum with unequal weights, so that each element of `output` matters."""
    weights = torch.arange(1, output.numel() + 1).view_as(output)
    return torch.autograd.grad(
        (output * weights).sum(), inputs, retain_graph=True, materialize_grads=True
    )


def compare_gradients(actual: object, expected: Tensor, inputs: Case, oracle_inputs: Case) -> None:
    if not (isinstance(actual, Tensor) and actual.requires_grad):
        raise WrongAnswer("the values are right, but no gradient flows: use only torch operations.")
    leaves, oracle_leaves = (
        {name: x for name, x in case.items() if isinstance(x, Tensor) and x.requires_grad}
        for case in (inputs, oracle_inputs)
    )
    gradients = compute_gradients(actual, list(leaves.values()))
    oracle_gradients = compute_gradients(expected, list(oracle_leaves.values()))
    for name, gradient, oracle_gradient in zip(leaves, gradients, oracle_gradients):
        if not is_close(gradient, oracle_gradient):
            text = f"the values are right, but the gradient with respect to `{name}` is not."
            text += " Is a tensor detached, or converted to a Python number?"
            outputs = {"expected gradient": oracle_gradient, "actual gradient": gradient}
            raise WrongAnswer(format_failure(text, inputs, **outputs))


def compare_with_oracle(
    answer: Callable, oracle: Callable, cases: Iterable[Case], hint: str, mistakes: Mistakes
) -> None:
    """Raise WrongAnswer at the first case that differs. `hint` explains an unknown mistake."""
    cases, all_cases = tee(cases)  # generated on demand, since most wrong answers fail at once
    for case in cases:
        expected, oracle_arguments = call_function(oracle, case)
        try:
            actual, arguments = call_function(answer, case)
        except (NotImplementedError, WrongAnswer):
            raise
        except Exception as error:
            text = f"your code raised {type(error).__name__}: {error}"
            raise WrongAnswer(format_failure(text, case, expected=expected)) from error
        if not is_close(actual, expected):
            shape, expected_shape = (convert_to_array(x).shape for x in (actual, expected))
            if shape != expected_shape:
                hint = f"expected shape {expected_shape}, got {shape}."
            text = identify_mistake(answer, case, all_cases, mistakes) or hint
            raise WrongAnswer(format_failure(text, case, expected=expected, actual=actual))
        for name, value in arguments.items():
            if not np.array_equal(convert_to_array(value), convert_to_array(case[name])):
                raise WrongAnswer(f"your code modifies its argument `{name}`: work on a copy.")
        if isinstance(expected, Tensor):
            compare_gradients(actual, expected, arguments, oracle_arguments)
        elif isinstance(expected, np.ndarray) and not isinstance(actual, np.ndarray):
            raise WrongAnswer("the values are right, but training needs a NumPy array.")
