"""Compare methods over several seeds, and print a verdict on each against the first.

    sauna-study --envs Hopper-v4 --methods ppo sauna sauna+rho=0.6 --seeds 1-10 --steps 1e5

Run it again at any time: finished runs are skipped, and stopped ones are resumed.
"""

import os
import re
import signal
import sys
import time
from argparse import ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

import joblib
from tqdm import tqdm

import sauna
from sauna import Error, Record

from . import runners, worker
from .analysis import records, summary
from .methods.catalog import METHODS
from .methods.resolution import SETTINGS, Method, merge_parts, resolve_method
from .runners import Event
from .worker import Job

MAX_RUN_COUNT = 100_000
Methods = dict[tuple[str, str], Method]  # by label and environment


def parse_seed_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    seeds = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not 0 < len(seeds) <= 10_000:
        raise ArgumentTypeError(f"{text!r} is not a seed, or a range like 1-10 of up to 10,000")
    return seeds


def make_parser() -> sauna.Parser:
    parser = sauna.Parser("sauna-study", None, __doc__, formatter_class=RawDescriptionHelpFormatter)
    add_flag, names = parser.add_argument, ", ".join(METHODS)
    add_flag(
        "--methods",
        nargs="+",
        default=["ppo", "sauna"],
        help=f"module:NAME, or {names}; join with + and name=value (default: ppo sauna)",
    )
    add_flag("--envs", "--env", nargs="+", default=records.TASKS, help="default: six MuJoCo tasks")
    add_flag(
        "--seeds",
        "--seed",
        nargs="+",
        type=parse_seed_range,
        default=[range(1, 11)],
        help="such as 1-6 or 1 5 9 (default: 1-10)",
    )
    add_flag(
        "--out",
        "--runs",
        type=Path,
        default=records.DEFAULT_DIRECTORY,
        help="directory of the runs (default: %(default)s)",
    )
    add_flag(
        "--results", type=Path, help="directory of the tables and the summary (default: --out)"
    )
    add_flag("--jobs", default=joblib.cpu_count(), help="parallel runs (default: the usable cores)")
    add_flag("--slurm", metavar="PARTITION", help="submit the runs to this Slurm partition")
    add_flag("--minutes", default=120, help="Slurm time limit, after which a run is requeued")
    add_flag("--sbatch", nargs="+", default=[], metavar="NAME=VALUE", help="more sbatch options")
    parser.add_config_flags(exclude=["env", "seed", "out"])
    return parser


def resolve_grid(args: Namespace, settings: Record) -> Methods:
    """The requested methods, and each method whose rate a control needs and the tables lack."""
    sauna.Config(**settings)
    methods = {
        (x, env): resolve_method(x, env, settings) for x in args.methods for env in args.envs
    }
    for name in settings:
        if all(name in merge_parts(label) for label in args.methods):
            raise Error(f"{sauna.format_flag(name)} has no effect: every method sets {name} itself")
    runs = records.read_table(args.results, "runs")
    for (label, env), method in list(methods.items()):
        if source := method.options.get("match"):
            matched = resolve_method(source, env, settings)
            if "match" in matched.options:
                raise Error(f"method {label} cannot match {source}, which is itself a control")
            records.check_identities(args.results, {(source, env): matched.identity})
            if runs[(runs.method == source) & (runs.env == env)].empty:
                methods.setdefault((source, env), matched)
    return methods


def plan_jobs(args: Namespace, settings: Record, methods: Methods) -> list[Job]:
    """The runs that the tables lack, seed by seed, so that a partial study is a fair sample."""
    seeds = dict.fromkeys(seed for seed_range in args.seeds for seed in seed_range)
    if len(seeds) * len(methods) > MAX_RUN_COUNT:
        raise Error(f"{len(seeds) * len(methods)} runs exceed the limit of {MAX_RUN_COUNT}")
    records.check_identities(args.results, {key: x.identity for key, x in methods.items()})
    finished = set(records.read_table(args.results, "runs").set_index(records.KEY).index)
    root = args.out.absolute()
    for (label, env), method in methods.items():
        for path in Job(label, env, 0, settings, root).directory.parent.glob("*/config.json"):
            worker.check_run_identity(path.parent, method.identity)
    keys = [(*key, seed) for seed in seeds for key in methods]
    return [Job(*key, settings, root) for key in keys if key not in finished]


def check_jobs(jobs: list[Job], process_count: int) -> None:
    samples = {job.method_and_env: job._replace(seed=0) for job in jobs}
    with closing(
        runners.run_locally(list(samples.values()), process_count, worker.check_job)
    ) as events:
        for job, _, _, failure in events:
            if failure:
                raise Error(f"{job.method} on {job.env}: {summarize_failure(failure)}")


def summarize_failure(failure: str) -> str:
    """Print a traceback in full, and return its last line."""
    if "\n" in failure:
        print(failure, file=sys.stderr)
    return failure.splitlines()[-1]


def run_jobs(
    jobs: list[Job], methods: Methods, results: Path, run: Callable[[list[Job]], Generator[Event]]
) -> int:
    """Train, record each run as it finishes, and return the number of failures."""
    totals = {key: method.config.steps for key, method in methods.items()}
    env_steps: dict[Path, int] = {}
    unstored: list[records.Result] = []
    failure_count, next_store_time = 0, 0.0
    controls = [job for job in jobs if "match" in methods[job.method_and_env].options]
    others = [job for job in jobs if "match" not in methods[job.method_and_env].options]
    tqdm.monitor_interval = 0  # no thread in a process that forks

    def store_results() -> None:
        records.store_results(results, unstored)
        unstored.clear()

    with ExitStack() as stack:
        total = sum(totals[job.method_and_env] for job in jobs)
        bar = stack.enter_context(
            tqdm(total=total, unit="step", unit_scale=True, smoothing=0, disable=None)
        )
        stack.callback(store_results)
        for phase in others, controls:  # a control needs the measured rate of another method
            store_results()
            phase, unmatched = assign_rates(phase, methods, results)
            events = stack.enter_context(closing(run(phase)))
            for job, steps, ended, failure in chain(unmatched, events):
                steps = totals[job.method_and_env] if ended else steps
                bar.update(steps - env_steps.get(job.directory, 0))
                env_steps[job.directory] = steps
                if not ended:
                    continue
                if not failure:
                    try:
                        identity = methods[job.method_and_env].identity
                        key = job.method, job.env, job.seed
                        unstored.append(records.read_result(job.directory, *key, identity))
                    except Error as error:
                        failure = str(error)
                failure_count += bool(failure)
                if failure or bar.disable:
                    status = f"failed: {failure}" if failure else "finished"
                    bar.write(f"{job.method} on {job.env}, seed {job.seed}, {status}", sys.stderr)
                if (start := time.monotonic()) >= next_store_time:  # storing rewrites each table
                    store_results()
                    next_store_time = start + 30 * (time.monotonic() - start)
    return failure_count


def assign_rates(jobs: list[Job], methods: Methods, results: Path) -> tuple[list[Job], list[Event]]:
    """The jobs with their rejection rates, and a failure for each whose rate is not available."""
    rates = records.read_table(results, "runs").groupby(["method", "env"])["rejected"].mean()
    ready, failures = [], []
    for job in jobs:
        options = methods[job.method_and_env].options
        source = options.get("match")
        if source and (source, job.env) not in rates:
            failures.append(Event(job, ended=True, failure=f"no run of {source} has finished"))
        else:
            rate = float(rates[source, job.env]) if source else options.get("rate")
            ready.append(job._replace(rejection_rate=rate))
    return ready, failures


def run_study(args: Namespace) -> None:
    settings = {name: value for name, value in vars(args).items() if name in SETTINGS}
    args.results = args.results or args.out
    process_count = sauna.parse_number("jobs", args.jobs, int, 1, 1024)
    minutes = sauna.parse_number("minutes", args.minutes, int, 1, 1e6)
    run: Callable = partial(runners.run_locally, process_count=process_count)
    if args.slurm:
        executor = runners.make_slurm_executor(
            args.out.absolute() / "slurm", args.slurm, minutes, args.sbatch
        )
        run = partial(runners.run_on_slurm, executor=executor)
    elif args.sbatch:
        raise Error("--sbatch requires --slurm")
    methods = resolve_grid(args, settings)
    jobs = plan_jobs(args, settings, methods)
    check_jobs(jobs, process_count)
    with sauna.wrap_errors("cannot write the study", OSError):
        for directory in args.out, args.results:
            directory.mkdir(parents=True, exist_ok=True)
        print(
            f"{len(jobs)} runs to train" if jobs else f"every run is already in {args.results}",
            flush=True,
        )
        failure_count = run_jobs(jobs, methods, args.results, run)
        labels = list(dict.fromkeys(label for label, _ in methods))
        records.reorder_methods(args.results, labels)
        tables = records.read_results(args.results).select_runs(labels, args.envs)
        if len(tables.runs):
            summary.write_summary(
                tables, labels, args.results / "summary.md", args.results / "curves.png"
            )
    if failure_count:
        sys.exit(f"{failure_count} of {len(jobs)} runs failed")


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    sys.path.append(os.getcwd())  # for `module:NAME` and `module:Id-v0`
    try:
        with ExitStack() as stack:
            for name in "SIGTERM", "SIGHUP":  # stop the workers, as after Ctrl-C
                if (number := getattr(signal, name, None)) and signal.getsignal(
                    number
                ) == signal.SIG_DFL:
                    stack.callback(
                        signal.signal, number, signal.signal(number, signal.default_int_handler)
                    )
            run_study(args)
    except Error as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130, "\ninterrupted: run the same command to resume\n")


if __name__ == "__main__":
    main()
