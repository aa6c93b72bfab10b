"""Run jobs on this machine's cores, or on a Slurm cluster. One failed job affects no other."""

import multiprocessing
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import closing
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import submitit

import sauna
from sauna import Record

from .worker import Job, train_job

MAX_ARRAY_SIZE = 1000  # Slurm's default limit is 1001
POLL_SECONDS = 5


class Event(NamedTuple):
    """A job has reached `env_steps`, or has ended: with success if `failure` is empty."""

    job: Job
    env_steps: int = 0
    ended: bool = False
    failure: str = ""


def format_failure(error: Exception) -> str:
    """One line for bad input, and the traceback for a bug."""
    return str(error) if isinstance(error, sauna.Error) else traceback.format_exc().strip()


def run_child(function: Callable[[Job], Generator[int]], job: Job, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    try:
        with closing(function(job)) as iterations:
            for env_steps in iterations:
                if parent and not parent.is_alive():
                    return
                connection.send(env_steps)
        connection.send("")
    except Exception as error:
        connection.send(format_failure(error))


def run_locally(
    jobs: list[Job], process_count: int, function: Callable = train_job
) -> Generator[Event]:
    """A process for each job. On Linux it is forked, so that it repeats no import."""
    import torch._dynamo  # noqa: F401 (every optimizer imports it, which takes seconds)

    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pending = jobs[::-1]
    running: dict[Connection, tuple[Job, multiprocessing.Process]] = {}

    def start_processes() -> None:
        while pending and len(running) < process_count:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=run_child, args=(function, pending[-1], sender))
            process.start()
            running[receiver] = pending.pop(), process
            sender.close()

    try:
        start_processes()
        while running:
            ready = wait(list(running))
            for receiver in [x for x in running if x in ready]:
                job, process = running[receiver]
                try:
                    message = receiver.recv()
                except EOFError:
                    process.join()
                    message = f"its process ended with exit status {process.exitcode}"
                if isinstance(message, int):
                    yield Event(job, message)
                    continue
                process.join()
                del running[receiver]
                start_processes()
                yield Event(job, ended=True, failure=message)
    finally:
        for _, process in running.values():
            process.kill()  # a run directory survives this at any moment
            process.join()


class SlurmTask(submitit.helpers.Checkpointable):
    """submitit requeues a Checkpointable at its time limit, and `train_job` then resumes."""

    def __call__(self, job: Job) -> str:
        try:
            for _ in train_job(job):
                pass
        except Exception as error:
            return format_failure(error)
        return ""


def make_slurm_executor(
    directory: Path, partition: str, minutes: int, options: list[str]
) -> submitit.SlurmExecutor:
    if not shutil.which("sbatch"):
        raise sauna.Error("--slurm needs the sbatch command, which is not on PATH")
    extra: Record = {}
    for option in options:
        name, _, value = option.lstrip("-").partition("=")
        extra[name] = value or True
    executor = submitit.SlurmExecutor(directory, max_num_timeout=1000)
    executor.update_parameters(
        job_name="sauna",
        partition=partition,
        time=minutes,
        signal_delay_s=10,
        wckey=None,  # some clusters refuse the one that submitit sets
        additional_parameters={"cpus-per-task": 1} | extra,
    )
    return executor


def list_queued_ids() -> set[str] | None:
    """The ids of this user's pending and running Slurm jobs, or None if Slurm did not answer."""
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    result = subprocess.run(command, capture_output=True, text=True)
    return None if result.returncode else set(result.stdout.split())


def run_on_slurm(jobs: list[Job], executor: submitit.SlurmExecutor) -> Generator[Event]:
    """Polls squeue: submitit's own polling needs Slurm's accounting, which a cluster may lack."""
    running: dict[submitit.Job, Job] = {}
    try:
        for start in range(0, len(jobs), MAX_ARRAY_SIZE):
            part = jobs[start : start + MAX_ARRAY_SIZE]
            try:
                running |= zip(executor.map_array(SlurmTask(), part), part)
            except (
                submitit.core.utils.FailedJobError,
                submitit.core.utils.FailedSubmissionError,
            ) as error:
                raise sauna.Error(
                    f"sbatch failed (pass its options with --sbatch): {error}"
                ) from error
        while running:
            queued_ids = list_queued_ids()
            time.sleep(POLL_SECONDS)  # also lets a result reach a network file system
            for slurm_job in list(running):
                if slurm_job.paths.result_pickle.exists():
                    failure = str(slurm_job.exception() or slurm_job.result())
                elif queued_ids is not None and slurm_job.job_id not in queued_ids:
                    failure = f"Slurm ended it without a result; see {slurm_job.paths.stderr}"
                else:
                    continue
                yield Event(running.pop(slurm_job), ended=True, failure=failure)
    finally:
        if running:
            array_ids = {slurm_job.job_id.partition("_")[0] for slurm_job in running}
            subprocess.run(["scancel", *array_ids], capture_output=True)
