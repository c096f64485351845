"""Lists what a release offers to programs. Run it with that release to write the list that the tests hold.

Usage: interface.py FILE.json
"""

import argparse
import ast
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

from compvqa.arguments import build_parser
from compvqa.config import load_experiment
from compvqa.experiment_files import shipped
from compvqa.provenance import source_files


def parameters(function):
    """As in a signature, with `=` after an optional one, and `*` where the keyword-only ones begin."""
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        words.append(stars + each.name + "=" * (each.default is not each.empty))
    return " ".join(words)


def defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                names = (each for each in ast.walk(target) if isinstance(each, ast.Name))
                yield from ((name.id, node) for name in names if isinstance(name.ctx, ast.Store))


def names_of(module, path):
    """Each public name, with its parameters if it can be called, or else None."""
    names = dict.fromkeys(getattr(module, "__all__", ()))
    for name, node in defined(ast.parse(path.read_text()).body):
        if name.startswith("_"):
            continue
        value = getattr(module, name)
        names[name] = parameters(value) if isinstance(node, ast.FunctionDef) else None
        if isinstance(node, ast.ClassDef):
            if not issubclass(value, BaseModel | BaseException) and {"__init__", "_fields"} & vars(value).keys():
                names[name] = parameters(value)
            for member, inner in defined(node.body):
                if not member.startswith("_") and (issubclass(value, BaseModel) or hasattr(value, member)):
                    found = getattr(value, member, None)
                    is_method = isinstance(inner, ast.FunctionDef) and callable(found)
                    names[f"{name}.{member}"] = parameters(found) if is_method else None
    return names


def modules():
    for name, path in source_files([]).items():
        dotted = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        yield dotted, names_of(import_module(dotted), path)


def commands(parser, command="compvqa"):
    """Each command's positional arguments and flags, with how many values they take and their choices."""
    arguments = {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from commands(inner, f"{command} {name}")
        else:
            for flag in action.option_strings or [action.dest]:
                arguments[flag] = [action.nargs, action.required, list(action.choices or ())]
    yield command, arguments


def interface():
    experiments = {
        f"{name} preset={preset}": load_experiment(name, [f"preset={preset}"])
        for name in shipped()
        for preset in ("null", *shipped("presets"))
    }
    everything = [*experiments.values(), load_experiment("gqa_lxmert", ["cluster=slurm", "regularisers.mlm={}"])]
    return {
        "modules": dict(modules()),
        "commands": dict(commands(build_parser())),
        "yaml": {folder: list(shipped(folder)) for folder in ("", "parts", "presets", "sweeps", "clusters")},
        "run_folders": {command: str(experiment.run_dir()) for command, experiment in experiments.items()},
        "settings": sorted({key for experiment in everything for key in experiment.flat()}),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(interface(), indent=1) + "\n")
