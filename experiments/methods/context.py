"""What a study knows about a run, beyond what `sauna.train` passes to a component."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import sauna
from sauna import Config, Record


class Run(NamedTuple):
    config: Config
    directory: Path
    progress: list[Record]  # the rows of progress.csv so far, including those before a resume
    rejection_rate: float | None = None  # of a random control


class WithRun(NamedTuple):
    """Marks a component whose first parameter is the Run."""

    function: Callable


def read_metadata(directory: Path) -> Record:
    """study.json: the run's method, identity, rejection rate and warnings, or {} without one."""
    with sauna.wrap_errors(f"cannot read {directory / 'study.json'}"):
        path = directory / "study.json"
        return json.loads(path.read_bytes()) if path.exists() else {}
