import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One cache for the whole test run, and no W&B unless a test asks for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPVQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "disabled")
        yield


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPVQA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("COMPVQA_SAMPLES"):
        pytest.skip("set COMPVQA_SAMPLES to the folder of real GQA and VQA samples")
    return Path(os.environ["COMPVQA_SAMPLES"]).absolute()


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; gives its status, stdout and stderr."""
    from compvqa.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def toy_copy(tmp_path):
    """A small toy world in GQA's layout that a test may edit."""
    from compvqa.sources.datasets.toy.scenes import ToySettings
    from compvqa.sources.datasets.toy.writer import write_toy_world

    write_toy_world(tmp_path / "root", ToySettings(train_images=20, evaluation_images=5), "gqa")
    return tmp_path / "root"
