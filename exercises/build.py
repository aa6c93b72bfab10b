"""Write the students' notebook.ipynb from exercises/solutions.ipynb, with its outputs.

python -m exercises.build
"""

import inspect
import re
from operator import attrgetter

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbgrader.preprocessors import ClearHiddenTests, ClearSolutions

import sauna

from . import ROOT, SOURCE_PATH


def format_source_link(match: re.Match) -> str:
    lines, first = inspect.getsourcelines(attrgetter(match[1])(sauna))
    last = first + len(lines) - 1
    return f"[`{match[1]}`, lines {first}–{last}](sauna.py#L{first}-L{last})"


def make_student_notebook() -> NotebookNode:
    """Replace each SOLUTION region by a stub, remove each ANSWER region, and complete the links."""
    notebook = nbformat.read(SOURCE_PATH, 4)
    delimiters = {"begin_test_delimeter": "BEGIN ANSWER", "end_test_delimeter": "END ANSWER"}
    ClearHiddenTests(enforce_metadata=False, **delimiters).preprocess(notebook, {})
    stub = {"python": "raise NotImplementedError"}
    ClearSolutions(enforce_metadata=False, code_stub=stub).preprocess(notebook, {})
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            text = re.sub(r"\[`([\w.]+)`\]\(\.\./sauna\.py\)", format_source_link, cell.source)
            cell.source = text.replace("](../", "](")
    return notebook


def execute_notebook(notebook: NotebookNode) -> NotebookNode:
    resources = {"metadata": {"path": ROOT}}
    client = NotebookClient(notebook, resources=resources, record_timing=False)
    client.coalesce_streams = True
    return client.execute()


if __name__ == "__main__":
    nbformat.write(execute_notebook(make_student_notebook()), ROOT / "notebook.ipynb")
