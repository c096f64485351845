import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

from compvqa.run.provenance import SUBPACKAGES
from helpers import SMALL, dump

PROJECT = Path(__file__).parents[1]
MAY_IMPORT = {
    "sources": set(),
    "evaluation": {"sources"},
    "mining": {"sources", "evaluation", "gpus"},
    "datamodules": {"sources", "evaluation", "gpus"},
    "lightning_modules": {"sources", "evaluation", "datamodules"},
    "callbacks": {"sources", "evaluation", "datamodules", "lightning_modules", "losses"},
}
# A script's ways in. Like the command line they assemble the parts, and nothing that they assemble imports them.
ENTRY_POINTS = {
    "datamodules/data_sets.py": "configuration",
    "datamodules/from_files.py": "library",
    "lightning_modules/vqa_module.py": "library",
}


def imports(folder):
    for path in (PROJECT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                if not f"{node.module}.".startswith(f"compvqa.{ENTRY_POINTS.get(str(path.relative_to(PROJECT)))}."):
                    yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    found = list(imports(folder))
    assert {name[1] for name in found if name[0] == "compvqa"} <= MAY_IMPORT[folder] | {folder}
    if folder in ("sources", "evaluation"):
        assert not {name[0] for name in found} & {"torch", "lightning", "transformers", "timm"}


def test_light_commands_do_not_import_torch(tmp_path):
    truth = dump(tmp_path / "t.json", {"1": {"imageId": "i", "question": "?", "answer": "a"}})
    score = ["score", "gqa", "--truth", str(truth), "--predictions", str(dump(tmp_path / "p.json", {"1": "a"}))]
    script = f"import sys; from compvqa.cli import main; main(['list']); main({score}); print('torch' in sys.modules)"
    lines = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert "gqa_lxmert_sups" in [line.split()[0] for line in lines if line]
    assert lines[-1] == "False"


@pytest.mark.slow
def test_a_wheel_claims_one_name_and_runs_beside_a_users_callbacks(tmp_path):
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    for folder in ("compvqa", *SUBPACKAGES):
        shutil.copytree(PROJECT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()} == {"compvqa"}
        wheel.extractall(site)
    work.mkdir()
    (work / "callbacks.py").write_text("raise SystemExit('the wrong callbacks')")
    script = "import sys, compvqa.cli as c, compvqa.callbacks as k; print(k.__file__); sys.exit(c.main())"
    command = [sys.executable, "-c", script, "train", "gqa_lxmert_sups", *SMALL, "trainer.max_steps=2"]
    done = subprocess.run(
        command, cwd=work, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(site))
    assert json.loads(next(work.glob("runs/*/metrics.json")).read_text())["testdev"]["count"] > 0


def test_the_demo_compares_the_methods_and_says_what_they_are_worth(cli, tmp_path):
    sizes = ["data.toy.train_images=20", "data.toy.evaluation_images=5", "data.batch_size=16", "trainer.max_steps=1"]
    status, output, _ = cli("demo", *sizes, f"run_dir={tmp_path}")
    assert status == 0
    for expected in (
        "\nbaseline ",
        "\nSUPS ",
        "\nDA control ",
        "\nNCE losses ",
        "synthetic",
        "paraphraser knows the test synonyms",
    ):
        assert expected in output
    assert "NCE losses" in next(tmp_path.glob("*/report.html")).read_text()


@pytest.mark.parametrize("package", ["callbacks", "datamodules", "lightning_modules"])
def test_a_package_offers_every_name_that_it_lists(package):
    module = import_module(f"compvqa.{package}")
    assert [getattr(module, name).__name__ for name in module.__all__] == module.__all__
    with pytest.raises(AttributeError, match="Misspelt"):
        _ = module.Misspelt
