"""`check(number, answer)`: whether an answer is correct and, if not, the likely mistake."""

import traceback
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import sauna

from .. import bugs
from . import equations, filters, network, rollout
from .comparison import WrongAnswer


def check_bug_diagnosis(answer: object, student_id: object = "") -> None:
    if answer is None:
        raise NotImplementedError
    name = str(answer).strip().lower()
    if name not in bugs.BUGS:
        raise WrongAnswer(f"answer one of {', '.join(map(repr, bugs.BUGS))}.")
    if name != bugs.select_bug_name(student_id):
        raise WrongAnswer(f"with that bug, {bugs.BUGS[name].symptom}. Is that what you see?")


CHECKS: dict[int, Callable] = {
    1: equations.check_surrogate,
    2: equations.check_gae,
    3: equations.check_vex,
    4: filters.check_median,
    5: filters.check_informative,
    6: check_bug_diagnosis,
    7: filters.check_mean,
    8: filters.check_control,
    9: equations.check_log_prob,
    10: network.check_agent,
    11: equations.check_loss,
    12: rollout.check_rollout,
    13: filters.check_filter,
}


def find_fault(number: int, answer: object, student_id: object = "") -> str | None:
    """What to tell the student, or None if `answer` is correct."""
    if number not in CHECKS:
        raise ValueError(f"there is no exercise {number!r}: they are numbered 1 to {len(CHECKS)}")
    run_check = partial(CHECKS[number], student_id=student_id) if number == 6 else CHECKS[number]
    # An answer may draw from the global generators. Seed them, so that a check always repeats.
    numpy_state = np.random.RandomState(0).get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            sauna.override_global(np.random.get_state, np.random.set_state, numpy_state),
            sauna.override_global(torch.get_num_threads, torch.set_num_threads, 1),
            torch.enable_grad(),
        ):
            torch.default_generator.manual_seed(0)
            run_check(answer)
    except NotImplementedError:
        return "not attempted."
    except WrongAnswer as error:
        return f"incorrect: {error}{format_location(error.__cause__)}"
    except Exception as error:
        return (
            f"incorrect: your code raised {type(error).__name__}: {error}{format_location(error)}"
        )
    return None


def format_location(error: BaseException | None) -> str:
    """The last line of the student's own code in the traceback of `error`."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") == "__main__"]
    return "".join(f"\n  In {x.name}: {x.line}" for x in traceback.StackSummary.extract(own[-1:]))


def check(number: int, answer: object, student_id: object = "") -> bool:
    """Print the verdict on exercise `number`. Only exercise 6 depends on `student_id`."""
    fault = find_fault(number, answer, student_id)
    print(f"Exercise {number}: {fault or 'correct.'}")
    return fault is None


def compute_mark(number: int, answer: object, student_id: object = None) -> int:
    """1 for a correct answer of the student's own. Exercise 6 needs a `student_id` too."""
    package = str(getattr(answer, "__module__", "")).partition(".")[0]
    if package in ("sauna", "exercises", "experiments") or str(student_id).strip() == "":
        return 0
    return int(find_fault(number, answer, student_id) is None)
