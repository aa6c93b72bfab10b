"""Start or resume one run of a study, in this process."""

import csv
import json
import math
import re
import subprocess
import sys
import warnings
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from filelock import FileLock
from threadpoolctl import threadpool_limits

import sauna
from sauna import Record

from . import posture
from .methods.context import Run, read_metadata
from .methods.resolution import check_identity, get_unrevised_identity, resolve_method


class Job(NamedTuple):
    method: str
    env: str
    seed: int
    settings: Record  # the flags of the whole study
    root: Path
    rejection_rate: float | None = None

    @property
    def method_and_env(self) -> tuple[str, str]:
        return self.method, self.env

    @property
    def directory(self) -> Path:
        method, env = re.sub(r"[^\w+=.,-]", "_", self.method), re.sub(r"[^\w-]", "_", self.env)
        return self.root / method / env / str(self.seed)


def read_committed_progress(directory: Path) -> list[Record]:
    """The rows of progress.csv that the checkpoint covers."""
    if not (directory / "checkpoint.pt").exists():
        return []
    with sauna.wrap_errors(f"cannot resume {directory}"):
        saved = torch.load(directory / "checkpoint.pt", weights_only=True)
        rows = csv.DictReader(sauna.read_lines(directory / "progress.csv"))
        rows_covered = islice(rows, saved["rows"]["progress.csv"])
        return [{name: float(x or "nan") for name, x in row.items()} for row in rows_covered]


def get_code_version() -> str:
    """The commit of a checkout, or the version of an installed package."""
    directory = Path(sauna.__file__).parent
    if not (directory / ".git").exists():
        return version("sauna-rl") if "site-packages" in directory.parts else "unknown"
    commands = ["rev-parse", "--short", "HEAD"], ["status", "--porcelain", "--", "*.py"]
    commit, edits = (
        subprocess.check_output(["git", *x], cwd=directory, text=True) for x in commands
    )
    return commit.strip() + ("+edits" if edits else "")


def check_run_identity(directory: Path, identity: Record) -> None:
    saved = read_metadata(directory).get("identity", get_unrevised_identity(identity))
    check_identity(saved, identity, str(directory))


def train_job(job: Job) -> Generator[int]:
    """Train to the end, and yield `env_steps` after each iteration."""
    if (current_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(current_directory)
    method, directory = resolve_method(job.method, job.env, job.settings), job.directory
    directory.mkdir(parents=True, exist_ok=True)
    # If another study is training this run, wait for it: the run is then finished or resumable.
    with FileLock(directory / ".study.lock"), threadpool_limits(1), warnings.catch_warnings():
        metadata: Record = {
            "method": job.method,
            "env": job.env,
            "identity": method.identity,
            "rate": job.rejection_rate,
        }
        if resume := (directory / "config.json").exists():
            check_run_identity(directory, method.identity)
            metadata |= read_metadata(directory)
        messages = metadata["warnings"] = Counter(metadata.get("warnings", {}))
        warnings.showwarning = lambda message, *_: messages.update(
            [str(message) if len(messages) < 1000 else "others"]
        )
        for category in UserWarning, RuntimeWarning:
            warnings.simplefilter("always", category)

        def write_metadata() -> int:
            sauna.write_durably(directory / "study.json", json.dumps(metadata, indent=2).encode())
            return messages.total()

        # A resumed run must first pass the checks of `sauna.train`.
        saved_warning_count = -1 if resume else write_metadata()
        config = replace(method.config, seed=job.seed, out=directory)
        run = Run(config, directory, read_committed_progress(directory), metadata["rate"])
        config, components = method.bind_run(run)
        sauna.prepare_process(job.env, job.seed)
        iteration_count = None
        if method.options.get("counts_accepted"):  # each iteration accepts `batch_size` steps
            iteration_count = math.ceil(run.config.steps / config.batch_size) - len(run.progress)
        with closing(sauna.train(config, resume=resume, **components)) as rows:
            for index, row in enumerate(islice(rows, iteration_count)):
                if index == 0:  # a resumed run lists every commit that it trained under
                    with open(directory / "commit.txt", "a") as file:
                        print(get_code_version(), file=file)
                if messages.total() > saved_warning_count:
                    saved_warning_count = write_metadata()
                run.progress.append(row)
                yield min(row["env_steps"], run.config.steps)
        if job.env == posture.ENV:
            env = config.env if callable(config.env) else None
            policy = sauna.Policy(directory, env=env, make_agent=components.get("make_agent"))
            metadata["upside_down"] = posture.measure_posture(policy)
            write_metadata()


def check_job(job: Job) -> Generator[int]:
    """Train for a few steps in a temporary directory, to expose a bad environment or component."""
    method = resolve_method(job.method, job.env, job.settings)
    with TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
        config = replace(method.config, seed=job.seed, out=out, steps=64, epochs=1)
        config, components = method.bind_run(Run(config, Path(out), []))
        for row in sauna.train(replace(config, steps=64), **components):
            yield row["env_steps"]
