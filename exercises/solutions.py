"""The reference solutions, which are the cells of solutions.ipynb."""

import json
import re
from collections.abc import Callable
from functools import cache

from IPython.display import Markdown

from . import SOURCE_PATH
from .checks import find_fault


@cache
def read_cell(cell_id: str) -> str:
    cells = json.loads(SOURCE_PATH.read_bytes())["cells"]
    sources = {cell["id"]: "".join(cell["source"]) for cell in cells}
    if cell_id not in sources:
        raise ValueError(f"{SOURCE_PATH.name} has no cell {cell_id!r}")
    return sources[cell_id]


def read_solution(number: int) -> tuple[str, str]:
    """The solution's code, and the arguments of the call of `check` that follows it."""
    code, _, call = read_cell(f"exercise-{number}").rpartition("\ncheck(")
    return re.sub(r" *### (BEGIN|END) .*\n", "", code).strip(), call.removesuffix(");")


def load_reference(number: int, code: str | None = None) -> Callable:
    """The function or class that exercise `number` asks for, from its solution or from `code`."""
    solution, arguments = read_solution(number)
    namespace = {"__name__": __name__}
    exec(f"{read_cell('imports')}\n{code or solution}", namespace)
    return eval(arguments.split(", ")[1], namespace)


def show_reference(number: int) -> Markdown:
    return Markdown(f"```python\n{read_solution(number)[0]}\n```")


def select_answer(number: int, answer: Callable) -> Callable:
    """`answer` if it is correct, and otherwise the reference solution."""
    is_correct = find_fault(number, answer) is None
    print(f"Exercise {number}: using {'your code' if is_correct else 'the reference solution'}.")
    return answer if is_correct else load_reference(number)
