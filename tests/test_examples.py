"""The code of the docs and examples runs as it stands: on real rows and photos, against an installed wheel."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cards import write_table
from helpers import PROJECT, copy_of_the_checkout

pytestmark = pytest.mark.slow


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (PROJECT / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment in which `python` and `compvqa` use a wheel that pip has installed outside the checkout."""
    source, site = copy_of_the_checkout(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("site")
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    path = os.pathsep.join([str(site / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"PYTHONPATH": str(site), "PATH": path}


@pytest.fixture
def run(installed, tmp_path):
    def run(*command, **environment):
        env = {**os.environ, **installed, "COMPVQA_CACHE": str(tmp_path / "cache"), **environment}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("python", "-c", "import compvqa; print(compvqa.__file__)").startswith(installed["PYTHONPATH"])
    return run


def some_questions(samples, split, photos):
    rows = json.loads((samples / f"gqa-mini/{split}_balanced_questions.json").read_text())
    kept = sorted({row["imageId"] for row in rows.values()})[:photos]
    return {key: row for key, row in list(rows.items())[::3] if row["imageId"] in kept}


@pytest.fixture
def tables(samples, tmp_path):
    (tmp_path / "images").mkdir()
    for split, photos in (("train", 24), ("val", 6)):
        rows = some_questions(samples, split, photos).values()
        names = [f"images/{row['imageId']}.jpg" for row in rows]
        write_table(
            tmp_path / f"{split}.csv", [(n, r["question"], r["answer"]) for n, r in zip(names, rows, strict=True)]
        )
        for name in set(names):
            shutil.copyfile(samples / "gqa-mini" / name, tmp_path / name)
    shutil.copyfile(
        samples / "gqa-mini/images" / f"{next(iter(some_questions(samples, 'testdev', 5).values()))['imageId']}.jpg",
        tmp_path / "photo.jpg",
    )


def test_the_tutorial(run, tables, tmp_path):
    printed = ""
    for language, code in blocks("docs/start/tutorial.md"):
        if language == "yaml":
            (tmp_path / code.split()[1]).write_text(code)
        elif language != "csv":
            printed += run(*(("bash", "-ec") if language == "sh" else ("python", "-c")), code)
    assert "negation" in json.loads((tmp_path / "probed/probe.json").read_text())["probes"]
    notes = json.loads((tmp_path / "runs/second/metrics.json").read_text())["probes"]["notes"]
    assert set(re.findall(r"trained on the variants of (\w+)", " ".join(notes))) == {"negation", "synonym_taught"}
    cells = {
        (row["variant"], row["column"]) for row in csv.DictReader((tmp_path / "runs/comparison/report.csv").open())
    }
    assert {("agreement", "negation inconsistent"), ("SUPS", "synonym_untaught inconsistent")} <= cells
    answers = [row["prediction"] for row in csv.DictReader((tmp_path / "answers.csv").open(encoding="utf-8-sig"))]
    assert answers == [row["answer"] for row in json.loads((tmp_path / "runs/first/predictions/val.json").read_text())]
    for folder in ("runs", "cache", "images"):
        shutil.rmtree(tmp_path / folder)
    assert run("python", PROJECT / "examples/predict.py", "my-model", "Is it red?", "photo.jpg").startswith(
        "photo.jpg [("
    )


def test_the_probing_pages_function(run, tables):
    printed = run("python", "-c", dict(blocks("docs/start/probing.md"))["python"])
    assert re.search(r"^synonym +\d+ +0\.0 ", printed, re.MULTILINE)
    assert printed.splitlines()[-1] == "100.0"


def test_a_probe_of_ones_own(run, tables, tmp_path):
    (_, module), (_, script), (_, commands), (_, training) = blocks("docs/guides/own-probe.md")
    (tmp_path / "my_probe.py").write_text(module)
    (tmp_path / "try_it.py").write_text(script)
    experiment = next(code for _, code in blocks("docs/start/tutorial.md") if code.startswith("# mine.yaml"))
    (tmp_path / "mine.yaml").write_text(experiment)

    def probes_in(name):
        return json.loads((tmp_path / name).read_text())["probes"]

    run("python", "try_it.py")
    assert probes_in("probed/probe.json")["british"]["inconsistent"] > 50
    assert probes_in("probed/probe.json")["synonym"]["inconsistent"] == 0
    run("bash", "-ec", commands)
    assert probes_in("runs/probed/metrics.json")["british"] == probes_in("probed-run/probe.json")["british"]
    run("bash", "-ec", training)
    assert "loss/agreement/kl" in (tmp_path / "runs/mended/log.jsonl").read_text()


def test_the_examples_and_the_readme(run, tables, tmp_path):
    assert "val/accuracy" in run("python", PROJECT / "examples/stock_trainer.py")
    assert "loss/sups/image" in next(tmp_path.glob("logs/**/metrics.csv")).read_text()
    losses = [float(line.split()[-1]) for line in run("python", PROJECT / "examples/plain_loop.py").splitlines()]
    assert losses[-1] < losses[0] / 2
    assert re.search(r"\['.+'\]$", run("python", "-c", dict(blocks("README.md"))["python"]).strip())


def test_the_librarys_first_example_on_gqa(run, samples, tmp_path):
    (root := tmp_path / "data/gqa").mkdir(parents=True)
    for path in (samples / "gqa-mini").iterdir():
        if path.name.endswith("_questions.json"):
            (root / path.name).write_text(json.dumps(some_questions(samples, path.name.partition("_")[0], 24)))
        else:
            (root / path.name).symlink_to(path)
    code = blocks("docs/start/library.md")[0][1] + "print(*trainer.callback_metrics, model.task_steps_done > 0)"
    printed = run("python", "-c", code, COMPVQA_PRESET="tiny").splitlines()[-1].split()
    assert {"loss/task", "loss/sups/question", "loss/sups/image", "val/accuracy", "True"} <= set(printed)
