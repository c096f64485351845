"""All that a release offered to programs keeps working. `interface.py` wrote the list, at that release."""

import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import BaseModel

from compvqa.arguments import build_parser
from compvqa.config import load_experiment
from compvqa.experiment_files import shipped
from released.interface import commands, parameters

RELEASED = json.loads(Path(__file__).with_name("5677dc0.json").read_text())


def accepts(now, before):
    """Whether every call that fitted the parameters `before` fits those of `now`."""
    now, before = now.split(), before.split()

    def positional(words):
        return [word.rstrip("=") for word in words[: next((i for i, w in enumerate(words) if w[0] == "*"), None)]]

    kept = all(word in now or f"{word}=" in now or word == "*" for word in before)
    optional = all(word in before or word.endswith("=") or word[0] == "*" for word in now)
    return kept and optional and positional(now)[: len(positional(before))] == positional(before)


@pytest.mark.parametrize(
    ("now", "fits"),
    [
        ("a b= * c", True),
        ("a= b= d= * c e=", True),
        ("a b * c", False),
        ("a d= b= * c", False),
        ("a * b= c", False),
        ("a b= * c d", False),
        ("z b= * c", False),
    ],
)
def test_the_rule_for_parameters(now, fits):
    assert accepts(now, "a b= * c") == fits


@pytest.mark.parametrize("path", RELEASED["modules"])
def test_a_module_offers_its_names_with_their_parameters(path):
    module = import_module(path)
    for name, before in RELEASED["modules"][path].items():
        *owners, last = name.split(".")
        owner = reduce(getattr, owners, module)
        if owners and issubclass(owner, BaseModel) and not hasattr(owner, last):
            assert last in owner.model_fields or hasattr(owner(name="gqa"), last), name
        else:
            found = getattr(owner, last)
            assert before is None or accepts(parameters(found), before), name


def test_every_command_takes_its_arguments_and_needs_no_new_one():
    offered = dict(commands(build_parser()))
    for command, arguments in RELEASED["commands"].items():
        for flag, (count, required, choices) in arguments.items():
            assert offered[command][flag][:2] in ([count, required], [count, False]), (command, flag)
            assert set(choices) <= set(offered[command][flag][2] or choices), (command, flag)
        assert {flag for flag, (_, required, _) in offered[command].items() if required} <= arguments.keys()


def test_every_shipped_yaml_is_still_there():
    for folder, names in RELEASED["yaml"].items():
        assert set(names) <= shipped(folder).keys()


def test_every_experiment_has_its_settings_and_finds_its_run_folder():
    """The folder's name holds a hash of the settings, so a new or changed one would orphan every stopped run."""
    keys = set(load_experiment("gqa_lxmert", ["cluster=slurm", "regularisers.mlm={}"]).flat())
    for command, folder in RELEASED["run_folders"].items():
        experiment = load_experiment(command.split()[0], command.split()[1:])
        assert str(experiment.run_dir()) == folder
        keys |= experiment.flat().keys()
    assert set(RELEASED["settings"]) <= keys
