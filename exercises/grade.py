"""Grade a directory of submitted notebooks, and write a CSV with a row for each.

    python -m exercises.grade submissions --out grades.csv

It runs the students' code with your permissions, so use a container or a separate account.
"""

import csv
import logging
import re
from argparse import RawDescriptionHelpFormatter
from ast import literal_eval
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from joblib import Parallel, cpu_count, delayed
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook
from nbgrader.preprocessors import Execute
from nbgrader.utils import determine_grade

import sauna

from . import ROOT
from .checks import CHECKS
from .solutions import read_cell, read_solution

COLUMNS = ["file", "student_id", *(f"exercise_{number}" for number in CHECKS), "total", "note"]
SKIP_MARKER = "# Not graded"  # a comment, since some editors discard a cell's metadata
# The students' own calls of `check` are disabled, and what their code prints is discarded.
PREAMBLE = f"""
import os, sys
sys.path.insert(0, {str(ROOT)!r})
sys.stdout = sys.stderr = open(os.devnull, "w")
import exercises.checks
exercises.checks.check = lambda *args, **kwargs: False
STUDENT_ID = ""
"""


def make_test_cell(number: int) -> NotebookNode:
    source = f"import exercises.checks\nexercises.checks.compute_mark({read_solution(number)[1]})"
    metadata = {"grade": True, "grade_id": f"exercise_{number}", "points": 1}
    return new_code_cell(source, metadata={"nbgrader": metadata})


def read_student_cells(path: Path) -> list[NotebookNode]:
    cells = nbformat.reads(path.read_text("utf-8-sig"), 4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    return [new_code_cell(source) for source in sources if SKIP_MARKER not in source]


def get_result(cell: NotebookNode) -> str:
    """The text of the cell's value, or "" if it did not run to its end."""
    return "".join(x.data["text/plain"] for x in cell.outputs if x.output_type == "execute_result")


def grade_submission(path: Path, timeout: int) -> list[object]:
    """The student's id, a mark for each exercise, the total and a note."""
    tests, id_cell = list(map(make_test_cell, CHECKS)), new_code_cell("str(STUDENT_ID)")
    preamble, note = new_code_cell(PREAMBLE + read_cell("imports")), ""
    logger = logging.Logger("grade", logging.CRITICAL)
    executor = Execute(kernel_name="python3", log=logger, extra_arguments=["--log-level=ERROR"])
    executor.iopub_timeout = timeout  # how long an interrupted cell may take to stop
    executor.timeout_func = lambda cell: 300 if cell.source == preamble.source else timeout
    try:
        student_cells = read_student_cells(path)
        notebook = new_notebook(cells=[preamble, *student_cells, id_cell, *tests])
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            executor.preprocess(notebook, {"metadata": {"path": directory}})
        errors = {x.get("ename") for cell in notebook.cells for x in cell.outputs} - {None}
        note = ", ".join(sorted(errors - {"KeyboardInterrupt"})) if student_cells else "no code"
    except Exception as error:  # an unreadable file, or a kernel that died or ignores interrupts
        note = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    # nbgrader gives full marks to any cell without an error, even if the kernel died in it.
    marks = [int(determine_grade(cell)[0] or 0) if get_result(cell) else 0 for cell in tests]
    return [literal_eval(get_result(id_cell) or "''"), *marks, sum(marks), note]


def escape_formula(value: object) -> object:
    """Make a spreadsheet read `value` as text, if it would otherwise read a formula."""
    return f"'{value}" if re.match(r"\s*[=+\-@]|[\t\r]", str(value)) else value


def grade_directory(directory: Path, output_path: Path, timeout: int) -> None:
    files = [x for x in sorted(directory.rglob("*")) if x.is_file()]
    files = [x for x in files if not re.search(r"(^|/)\.", x.relative_to(directory).as_posix())]
    paths = [x for x in files if x.suffix.lower() == ".ipynb"]
    if not paths:
        raise sauna.Error(f"{directory} is not a directory that holds .ipynb files")
    with (
        sauna.wrap_errors("cannot create --out, which must be a new file", OSError),
        open(output_path, "x", newline="", encoding="utf-8-sig", errors="replace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(COLUMNS)
        parallel = Parallel(min(cpu_count(), 8), prefer="threads", return_as="generator")
        rows = parallel(delayed(grade_submission)(path, timeout) for path in paths)
        for path, row in zip(paths, rows):
            name = path.relative_to(directory).as_posix()
            writer.writerow(map(escape_formula, [name, *row]))
            file.flush()
            print(f"{name!r}: {row[-2]} of {len(CHECKS)}", flush=True)
    for path in sorted({*files} - {*paths}):
        print(f"{str(path)!r} is not a notebook, and was not graded")
    print(f"wrote {output_path}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = sauna.Parser("grade", None, __doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="holds the notebooks, at any depth")
    parser.add_argument("--out", type=Path, default="grades.csv", help="default: %(default)s")
    parser.add_argument("--timeout", default=30, help="seconds for each cell (default: 30)")
    args = parser.parse_args(argv)
    try:
        timeout = sauna.parse_number("timeout", args.timeout, int, 1, 3600)
        grade_directory(args.directory, args.out, timeout)
    except sauna.Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
