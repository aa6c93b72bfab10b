"""From a label such as `sauna+shared+rho=0.6` to the arguments and the identity of its runs."""

import ast
import hashlib
import importlib
import inspect
import json
import re
import sys
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import sauna
from sauna import Config, Error, Record

from .catalog import METHODS, OPTIONS
from .context import Run, WithRun
from .filters import RandomFilter

SETTINGS = [field.name for field in fields(Config) if field.name not in ("env", "seed", "out")]
COMPONENTS = [
    name for name in inspect.signature(sauna.Sauna).parameters if name not in ("config", "envs")
]
REVISED_OPTIONS = "revision", "counts_accepted"


class Method(NamedTuple):
    config: Config
    components: Record
    options: Record
    identity: Record  # everything but the seed that determines a result; equal after JSON

    def bind_run(self, run: Run) -> tuple[Config, Record]:
        """The Config and the keywords for `sauna.train`."""
        config = run.config
        if self.options.get("optimizer_clips"):
            config = replace(config, max_grad_norm=1e30)
        if self.options.get("counts_accepted"):  # an upper bound: the worker stops the run
            config = replace(config, steps=min(max(100 * config.steps, 10**7), 10**12))
        return config, {
            key: partial(value.function, run) if isinstance(value, WithRun) else value
            for key, value in self.components.items()
        }


def parse_part(part: str) -> Record:
    """A built-in name, `name=value`, or `module:NAME`."""
    if match := re.fullmatch(r"([\w-]+)=(.+)", part):
        name, text = match[1].replace("-", "_"), match[2]
        if name in COMPONENTS or name in OPTIONS.keys() - {"rate", "match"}:
            raise Error(f"{name} can only be set in a module:NAME dictionary")
        if isinstance(getattr(Config, name, None), tuple):
            return {name: text.split(",")}
        return {name: {"true": True, "false": False}.get(text.lower(), text)}
    if match := re.fullmatch(r"(\w[\w.-]*):(\w+)", part):
        with sauna.wrap_errors(f"cannot load {part}"):
            definition = getattr(importlib.import_module(match[1]), match[2])
        if not isinstance(definition, dict):
            raise Error(f"{part} must be a dictionary, not {type(definition).__name__}")
        return definition
    if part not in METHODS:
        raise Error(
            f"unknown method {part!r}: use module:NAME, name=value, or one of {', '.join(METHODS)}"
        )
    return METHODS[part]


def split_label(label: str) -> list[str]:
    """Split at each +, except in a number such as 1e+3, or in the label after `match=`."""
    head, separator, tail = label.partition("+match=")
    parts = re.split(r"(?<![=\d]e)\+|\+(?!\d)", head)
    return [*parts, f"match={tail}"] if separator else parts


def merge_parts(label: str) -> Record:
    """A later setting replaces an earlier one. A component can be replaced only once."""
    merged: Record = {}
    owners: dict[str, str] = {}
    for part in split_label(label):
        for name, value in parse_part(part).items():
            if name not in (*SETTINGS, *COMPONENTS, *OPTIONS):
                valid = ", ".join([*SETTINGS, *COMPONENTS, "rate", "match"])
                raise Error(f"{part} sets {name}, which is not one of {valid}")
            if name in COMPONENTS and name in owners:
                raise Error(f"{owners[name]} and {part} both replace {name}")
            merged[name], owners[name] = value, part
    return merged


def resolve_method(label: str, env: str, settings: Record) -> Method:
    """The method `label` on `env`. Its own settings take precedence over `settings`."""
    with sauna.wrap_errors(f"method {label}", Error):
        merged = settings | merge_parts(label)
        components = {name: merged.pop(name) for name in COMPONENTS if name in merged}
        options = {name: merged.pop(name) for name in OPTIONS if name in merged}
        config = Config(env=env, **merged)
        if {"rate", "match"} & set(options) and components.get("make_filter") != WithRun(
            RandomFilter
        ):
            raise Error("rate and match apply only to random and quantile-random")
        if "rate" in options:
            options.pop("match", None)
            options["rate"] = sauna.parse_number("rate", options["rate"], float, 0, 0.9)
        if {"rate", "match"} & set(options) and "make_env" not in options:
            options.pop("revision", None)  # only the default rate of `random` was revised
        if config.lr_decay:  # its schedule ends at `steps` calls of `env.step`
            options.pop("counts_accepted", None)
        if config.recompute and isinstance(components.get("make_batch"), WithRun):
            raise Error("its make_batch logs each call, so it cannot be combined with recompute")
        identity = describe_settings(config) | {
            name: options[name] for name in ("rate", "match", *REVISED_OPTIONS) if name in options
        }
        identity |= {name: get_component_name(value) for name, value in components.items()}
        for module, _, name in (
            part.partition(":") for part in split_label(label) if "=" not in part
        ):
            if name:
                identity[f"source of {module}:{name}"] = hash_source(module, name)
        if env_module := find_local_module(env.rpartition(":")[0]):
            identity[f"source of {env_module}"] = hash_source(env_module)
        if "make_env" in options:
            config = replace(config, env=partial(options["make_env"], env))
        elif "wrapper_id" in options:
            env_kwargs = {**(config.env_kwargs or {}), "name": env}
            config = replace(config, env=options["wrapper_id"], env_kwargs=env_kwargs)
        return Method(config, components, options, identity)


def get_unrevised_identity(identity: Record) -> Record:
    """The identity of a run of the same label that records none, as in version 1.0.0."""
    return {name: x for name, x in identity.items() if name not in REVISED_OPTIONS}


def describe_settings(config: Config) -> Record:
    """The settings that differ from the defaults. `compile` only changes rounding."""
    defaults, names = Config(), [name for name in SETTINGS if name != "compile"]
    changed = {x: getattr(config, x) for x in names if getattr(config, x) != getattr(defaults, x)}
    return json.loads(json.dumps({"steps": config.steps} | changed))


def get_component_name(component: object) -> str:
    function = getattr(component, "function", getattr(component, "func", component))
    return getattr(function, "__name__", type(function).__name__)


def find_local_module(name: str) -> str | None:
    """`name`, if it is a source file of the user's and not an installed package."""
    if not name:
        return None
    with sauna.wrap_errors(f"cannot import {name}"):
        file = getattr(importlib.import_module(name), "__file__", None) or ""
    return name if file.endswith(".py") and "site-packages" not in Path(file).parts else None


def hash_source(module: str, name: str | None = None) -> str:
    """A hash of the top-level statements of `module` that `name` depends on, or of all of them.

    Comments and unrelated definitions do not affect it, so that one file can hold many methods.
    """
    statements = ast.parse(inspect.getsource(sys.modules[module])).body
    selected, needed = set() if name else set(statements), {name}
    while added := {x for x in statements if x not in selected and find_defined_names(x) & needed}:
        selected |= added
        needed |= {node.id for x in added for node in ast.walk(x) if isinstance(node, ast.Name)}
    text = "\n".join(ast.unparse(x) for x in statements if x in selected)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def find_defined_names(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement binds or may modify."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).split(".")[0] for alias in statement.names}
    roots: list[ast.AST] = (
        [*statement.targets] if isinstance(statement, ast.Assign) else [statement]
    )
    return {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}


def check_identity(saved: Record, current: Record, description: str) -> None:
    """Raise an Error that lists each difference."""
    differences = [
        f"{name} was {saved.get(name, 'the default')} and is now {current.get(name, 'the default')}"
        for name in saved | current
        if json.dumps(saved.get(name), sort_keys=True)
        != json.dumps(current.get(name), sort_keys=True)
    ]
    if differences:
        advice = "use another --out (and --results, if given), or delete those results"
        raise Error(f"{description} has other settings: {'; '.join(differences)}; {advice}")
