"""The lab's source notebook, checks, figures and short training runs, and its grader."""

from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
SOURCE_PATH = ROOT / "exercises" / "solutions.ipynb"
