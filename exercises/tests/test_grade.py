"""The grader, on submissions as students hand them in."""

import csv
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from exercises import SOURCE_PATH, bugs, grade
from test_sauna import capture_error

BUG_NAME = repr(bugs.select_bug_name("@1234"))
CRASHING_ANSWER = """
import os, time
def my_surrogate(*arguments):
    display("an output before the crash"); time.sleep(0.5); os._exit(1)
"""
ENDLESS_LOOP = """
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
while True: time.sleep(1)
"""


def write_submission(name, replacements=(), extra_cells=()):
    notebook = nbformat.read(SOURCE_PATH, 4)
    for cell in notebook.cells:
        cell.metadata.clear()
        for old, new in replacements:
            cell.source = cell.source.replace(old, new)
    notebook.cells += map(new_code_cell, extra_cells)
    path = Path("class", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(nbformat.writes(notebook), "utf-8-sig", newline="\r\n")


def grade_class(*flags):
    grade.main(["class", *flags])
    with open("grades.csv", encoding="utf-8-sig", newline="") as file:
        return {row["file"]: row for row in csv.DictReader(file)}


def list_failed_exercises(row):
    return [number for number in range(1, 14) if row[f"exercise_{number}"] != "1"]


def test_each_fault_costs_only_its_own_marks():
    write_submission("=1+1.ipynb", replacements=[('"1234"', '"@1234"'), ('"clip" ', BUG_NAME)])
    write_submission(".ipynb_checkpoints/solved-checkpoint.ipynb")
    faults = [
        ("1 - delta, 1 + delta", "0.8, 1 + delta"),  # a wrong answer, which exercise 11 depends on
        ("return rng.random() >= rate", "raise NotImplementedError"),
        ("def my_vex(returns, values):", "def my_vex(:"),
        ("return abs(vex) /", "while True: print(1)\n    return abs(vex) /"),
        ("check(2, my_gae);", "my_gae = solutions.load_reference(2); check = print"),
        ('STUDENT_ID = "1234"', ""),
        ('"clip" ', '"shapes"'),  # right for the empty id, which earns no mark
    ]
    write_submission("zoë/faults.ipynb", replacements=faults, extra_cells=["input()"])
    for name, source in {"crash": CRASHING_ANSWER, "endless": ENDLESS_LOOP}.items():
        nbformat.write(new_notebook(cells=[new_code_cell(source)]), f"class/{name}.ipynb")
    Path("class/empty.ipynb").touch()
    rows = grade_class("--timeout", "8")
    assert {name: list_failed_exercises(row) for name, row in rows.items()} == {
        "'=1+1.ipynb": [],
        "zoë/faults.ipynb": [1, 2, 3, 5, 6, 8],
        **dict.fromkeys(["crash.ipynb", "empty.ipynb", "endless.ipynb"], list(range(1, 14))),
    }
    assert [rows["'=1+1.ipynb"][x] for x in ("student_id", "total", "note")] == ["'@1234", "13", ""]
    assert all("Timeout" in rows[x]["note"] for x in ("zoë/faults.ipynb", "endless.ipynb"))
    assert "Kernel died" in rows["crash.ipynb"]["note"] and "JSON" in rows["empty.ipynb"]["note"]


@pytest.mark.parametrize(
    "arguments, message",
    [(["absent"], "absent is not"), (["."], "new file"), ([".", "--timeout", "0"], "--timeout")],
)
def test_bad_input_is_one_line_and_keeps_earlier_grades(arguments, message, capsys):
    Path("a.ipynb").touch()
    Path("grades.csv").write_text("earlier")
    assert message in capture_error(capsys, main=lambda _: grade.main(arguments))
    assert Path("grades.csv").read_text() == "earlier"
