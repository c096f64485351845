"""What an export keeps of its settings, what it leaves out, and where it can be written."""

import resource
import shutil
import signal
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import compvqa
import small_models
from cards import FEATURES, QUESTION, fit
from compvqa.datamodules import TableDataModule
from compvqa.lightning_modules import VqaModule
from scripts import stock


def card_of(folder):
    return MarkdownIt("commonmark").render(Path(folder, "README.md").read_text().split("---\n", 2)[2])


@pytest.mark.parametrize(
    "prompt", ["/no_think <q>{question}</q> Say 'red'/'green'/'blue' or ../a/ /tmp/b/ `[x](y)`", "~/{question}/a/b"]
)
def test_a_prompt_is_no_path_and_no_path_is_kept(cards, prompt):
    folder = small_models.saved(cards / "my models/llava", small_models.llava)
    shutil.copy("train.csv", "my models/train.csv")
    files = {"train": cards / "my models/train.csv", "val": cards / "val.csv"}
    shutil.copytree("images", "my models/images")
    data = TableDataModule(cards, files=files, preset="tiny", batch_size=6)
    trainer = stock(max_epochs=1)
    trainer.fit(VqaModule.from_data(data, {"type": "vlm", "model": folder, "prompt": prompt}), data)
    trainer.save_checkpoint("model.ckpt")
    Path("my models/train.csv").unlink()
    model = compvqa.load("model.ckpt")
    exported = compvqa.load(model.export("export"))
    assert exported.backbone.settings.prompt == prompt
    assert exported.predict("images/13.bmp", QUESTION) == model.predict("images/13.bmp", QUESTION)
    for path in Path("export").rglob("*.*"):
        assert str(cards.parent).encode() not in path.read_bytes() and b"my models" not in path.read_bytes()
    assert "<a " not in card_of("export")


def test_names_stay_text_in_the_card(cards):
    name = "a [link](https://example.org)\n\n# Heading\n![image](x.png) <img src=x> `it's`"
    model = compvqa.load(fit(FEATURES, "trainer.max_steps=1").path)
    model._saved.config["name"] = name
    model._saved.section["features"]["extractor"] = "`" + name
    page = card_of(model.export("export"))
    assert page.count("<h1>") == 1 and "<a " not in page and "<img" not in page
    assert "<h1>a [link](https://example.org) # Heading ![image](x.png) &lt;img src=x&gt; `it's`</h1>" in page


def test_an_export_fills_an_empty_working_folder_and_survives_a_full_disk(cards, cli, monkeypatch):
    fit(FEATURES, "trainer.max_steps=1")
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status, _, message = cli("export", "../run", ".")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert status == 2 and "File too large" in message and not list(Path().iterdir())
    assert cli("export", "../run", ".")[0] == 0
    assert compvqa.load(".").answers == compvqa.load("../run").answers
    assert not list(Path().glob(".*"))
