import gc
import os
import sys
from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """Workers take whole files in order. Tests of a deeper folder's parts are shorter, so they even out the end."""
    items.sort(key=lambda item: len(item.path.parts))


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """One cache for the whole test run, which its workers share, and no W&B unless a test asks for it."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    gc.freeze()  # or each full collection walks all that torch and lightning have imported
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPVQA_CACHE", str(shared / "cache"))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_DATA_DIR", str(own / "wandb-data"))  # where artifacts wait to be synced
        patch.setenv("WANDB_CACHE_DIR", str(own / "wandb-cache"))
        # `make test ARGS=...` hands its variables down, and they would reach any make that a test starts.
        for inherited in ("MAKEFLAGS", "ARGS", "NAME"):
            patch.delenv(inherited, raising=False)
        yield


@pytest.fixture(autouse=True)
def fresh_wandb():
    """wandb reads its environment once in a process, so one test's mode would hold for all that follow."""
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()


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


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Works in a folder with the tables, photos and features of `cards.py`."""
    from cards import write_cards

    write_cards(tmp_path / "cards")
    monkeypatch.chdir(tmp_path / "cards")
    return tmp_path / "cards"


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Installs commands that note their arguments in `calls`."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "calls").touch()

    def install(name, body):
        (tmp_path / "bin" / name).write_text(f'#!/bin/bash\necho "{name} $*" >> {tmp_path}/calls\n{body}\n')
        (tmp_path / "bin" / name).chmod(0o755)

    install("sbatch", "echo 77")
    install("scontrol", 'echo "NodeAddr=127.0.0.1 Reason=$REASON"')
    return install
