"""Summarize and plot results or run directories, without training.

sauna-report                                     the results in runs/study
sauna-report my-results other-results            any results
sauna-report runs/first runs/second --to a.png   any run directories
"""

import json
import re
from argparse import Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pandas as pd

import sauna
from sauna import Error

from .analysis import figures, plan_report, records, summary, tables
from .analysis.records import Results
from .methods.context import read_metadata
from .methods.resolution import describe_settings


def refresh_tables(page: str, results: Path) -> str:
    """Regenerate the text between `<!-- table NAME [1.0.0] -->` and `<!-- end -->`."""
    directories = {
        "": results,
        records.VERSION_1_DIRECTORY.name: records.find_version_1_results(results),
    }

    def render_table(match: re.Match) -> str:
        marker, name, version = match.groups()
        if name not in tables.TABLES or version not in directories:
            raise Error(f"{marker} has an unknown table name or version")
        return f"{marker}\n{tables.TABLES[name](directories[version])}\n<!-- end -->"

    pattern = r"(<!-- table (\S+) ?(\S*) -->).*?<!-- end -->"
    return re.sub(pattern, render_table, page, flags=re.DOTALL)


def write_docs(results: Path, templates: Path, docs: Path) -> None:
    """Write results.md, the other pages that have generated tables, and the figures to `docs`."""
    with sauna.wrap_errors("cannot report", OSError):
        (docs / "figures").mkdir(parents=True, exist_ok=True)
        other_pages = [*templates.glob("scores.md"), *templates.glob("extensions.md")]
        for path in [templates / "results.md", *other_pages]:
            (docs / path.name).write_text(refresh_tables(path.read_text("utf-8"), results), "utf-8")
        for name, figure in chain(
            figures.plot_main_figures(results),
            figures.plot_variant_figures(records.find_version_1_results(results)),
            plan_report.plot_plan_figures(results),
        ):
            figure.savefig(docs / "figures" / f"{name}.png", dpi=90)
            plt.close(figure)
    print(f"wrote {docs / 'results.md'} and its figures")


def read_run(directory: Path) -> Results:
    """One run, labeled by its method in a study, or else by its own settings."""
    (config, saved), metadata = sauna.read_config(directory), read_metadata(directory)
    identity = metadata.get("identity") or describe_settings(config)
    label = metadata.get("method") or " ".join(f"{name}={x}" for name, x in identity.items())
    env = str(metadata.get("env", config.env))
    if not metadata and (saved["pieces"] or env == sauna.FUNCTION_PLACEHOLDER):
        label += f" {directory.parent}"  # config.json does not identify a function
        identity["pieces"] = saved["pieces"]
    result = records.read_result(directory, label, env, config.seed, identity, require_score=False)
    runs, curves = result.tables["runs"], result.tables["curves"]
    if (env_steps := runs.env_steps[0]) < identity["steps"]:  # never pooled with finished runs
        label, identity = (
            f"{label} (stopped at {env_steps})",
            identity | {"stopped": int(env_steps)},
        )
    return Results(runs.assign(method=label), curves.assign(method=label), {(label, env): identity})


def find_results(path: Path) -> Iterator[Results]:
    if (path / "runs.csv").exists():
        yield records.read_results(path)
    elif configs := sorted(path.rglob("config.json")):
        yield from (read_run(config.parent) for config in configs)
    else:
        raise Error(f"{path} holds neither runs.csv nor a run's config.json")


def merge_results(parts: list[Results]) -> Results:
    """Pool the runs that share a label and settings. A label with other settings gets a number."""
    variants: dict[tuple[str, str], list[str]] = {}
    identities, all_runs, all_curves = {}, [], []
    for index, part in enumerate(parts):
        labels = {}
        for (method, env), identity in part.identities.items():
            seen, text = (
                variants.setdefault((method, env), []),
                json.dumps(identity, sort_keys=True),
            )
            seen += [] if text in seen else [text]
            labels[method, env] = method + (f" #{seen.index(text) + 1}" if text != seen[0] else "")
            identities[labels[method, env], env] = identity
        runs, curves = (
            x.assign(method=[labels.get(key) for key in zip(x.method, x.env)], source=index)
            for x in (part.runs, part.curves)
        )
        all_runs.append(runs)
        all_curves.append(curves)
    runs = pd.concat(all_runs).drop_duplicates(records.KEY)  # a repeated seed is not a new sample
    curves = pd.concat(all_curves).merge(runs[[*records.KEY, "source"]])
    return Results(runs, curves, identities)


def run_report(args: Namespace) -> None:
    paths = [*args.paths, *filter(None, [args.results])]
    published = records.PUBLISHED_DIRECTORY
    if args.docs:
        results = paths[0] if paths else published
        if len(paths) > 1 or not (results / "runs.csv").exists():
            raise Error("--docs needs one directory that holds runs.csv")
        return write_docs(results, args.docs, args.docs)
    if not paths and not records.DEFAULT_DIRECTORY.exists() and published.exists():
        return write_docs(published, published.parents[1] / "docs", Path("runs/report"))
    paths = paths or [records.DEFAULT_DIRECTORY]
    results = merge_results([part for path in paths for part in find_results(path)])
    methods = list(dict.fromkeys(method for method, _ in results.identities))
    if unknown := set(args.methods or []) - set(methods):
        raise Error(f"no results for {min(unknown)}, only for {', '.join(methods)}")
    methods = args.methods or methods
    results = results.select_runs(methods, list(results.runs.env))
    if results.runs.empty:
        raise Error(f"{paths[0]} holds no finished run")
    if not args.to and len(paths) == 1 and (paths[0] / "runs.csv").exists():
        summary.write_summary(results, methods, paths[0] / "summary.md", paths[0] / "curves.png")
    else:
        figure_path = args.to or Path("curves.png")
        summary.write_summary(results, methods, figure_path.with_suffix(".summary.md"), figure_path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = sauna.Parser(
        "sauna-report", None, __doc__, formatter_class=RawDescriptionHelpFormatter
    )
    add_flag = parser.add_argument
    add_flag("paths", nargs="*", type=Path, help="results, run directories, or their parents")
    add_flag("--results", type=Path, help="a directory of results, as for sauna-study")
    add_flag("--methods", nargs="+", help="the methods to show; the first is the baseline")
    add_flag(
        "--to", type=Path, metavar="FILE.png", help="default: beside the results, or curves.png"
    )
    add_flag("--docs", type=Path, help="regenerate results.md and figures/ in this directory")
    args = parser.parse_args(argv)
    matplotlib.use("agg")
    try:
        run_report(args)
    except Error as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
