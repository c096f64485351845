"""All that a release offered to programs keeps working. `interface.py` wrote the list, at that release."""

import json
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from pydantic import BaseModel

from compvqa.arguments import build_parser
from compvqa.config import load_experiment
from compvqa.experiment_files import shipped
from compvqa.released.moved import MOVED
from compvqa.run.provenance import package_files
from released.interface import commands, parameters

RELEASED = json.loads(Path(__file__).with_name("5677dc0.json").read_text())
MPLUG = ["data.batch_size=128", "optimiser.warmup=0.007", "optimiser.warmup_lr=0"]
CORRECTED = {
    "gqa_mplug preset=null": MPLUG,
    "gqa_mplug_sups preset=null": MPLUG,
    "gqa_vlt5 preset=null": ["data.batch_size=80"],
}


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
        if corrected := CORRECTED.get(command):  # docs/backbones.md gives these overrides for going on with such a run
            assert str(experiment.run_dir()) != folder
            experiment = load_experiment(command.split()[0], corrected)
        assert str(experiment.run_dir()) == folder
        keys |= experiment.flat().keys()
    assert set(RELEASED["settings"]) <= keys


def test_a_moved_module_is_not_loaded_twice_and_a_split_one_offers_all_its_names():
    from compvqa.run_folder import RunFolder
    from compvqa.sources.toy import scenes

    assert RunFolder is import_module("compvqa.run.folder").RunFolder
    assert scenes is import_module("compvqa.sources.toy.scenes") is import_module("compvqa.sources.datasets.toy.scenes")
    assert {"Outputs", "write_results"} <= set(import_module("compvqa.results").__all__)
    with pytest.raises(ImportError, match="Misspelt"):
        from compvqa.results import Misspelt  # noqa: F401


def test_the_project_itself_uses_no_old_path():
    gone = [f"compvqa.{old}" for old, homes in MOVED.items() if not homes.startswith(f"{old}.") and old != "evaluating"]
    pattern = re.compile(rf"^\s*from ({'|'.join(gone)}) import", re.MULTILINE)
    assert [name for name, path in package_files(".py").items() if pattern.search(path.read_text())] == []
