"""Writes a trained model as a folder that opens anywhere: safetensors weights, a config and a model card."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from compvqa import __version__
from compvqa.library.images import ImageReader
from compvqa.library.saved import CONFIG, EXPORT_FORMAT_VERSION, EXTRACTOR, HISTORY, WEIGHTS, Saved
from compvqa.mining.encoders.feature_extraction import FROM_PHOTOS
from compvqa.run.restoring import restored_backbone
from compvqa.sources.atomic import write_json, write_text
from compvqa.sources.cache import digest
from compvqa.sources.cache.checksums import checksums_of
from compvqa.sources.errors import UserError
from compvqa.sources.io.templates import render

_KEPT_SETTINGS = ("name", "preset", "seed", "data", "optimiser", "regularisers", "auxiliary")
_LOCAL = ("/", "~", "../", "local-dir:")
_FOLDERS = re.compile(r"(?<![\w:/.])(?:~|\.\.)?/(?:[^\s/]+/)+")


def write_export(saved: Saved, folder: Path, images: ImageReader, root: Path) -> Path:
    """`root` is where the files that the backbone's settings name are looked for."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Name a new folder for the export.")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".export") as scratch:
        work = Path(scratch, "model")
        work.mkdir()
        _fill(work, saved, images, root)
        work.replace(folder)
    return folder


def _fill(folder: Path, saved: Saved, images: ImageReader, root: Path) -> None:
    backbone, history, config = restored_backbone(saved.checkpoint), saved.history().saved(), saved.config
    # Tied weights share their memory, which safetensors refuses.
    save_file({name: tensor.contiguous().clone() for name, tensor in backbone.state_dict().items()}, folder / WEIGHTS)
    save_file({name: value for name, value in history.items() if isinstance(value, Tensor)}, folder / HISTORY)
    bundled = backbone.export_files(folder, root, _evaluated_questions(saved))
    extractor = Path(images.features.from_photos.model.removeprefix("local-dir:")).expanduser()
    if images.extractor.startswith(FROM_PHOTOS) and extractor.is_dir():
        (folder / EXTRACTOR).mkdir()
        for file in filter(Path.is_file, extractor.iterdir()):
            shutil.copyfile(file, folder / EXTRACTOR / file.name)
    settings = {key: config[key] for key in _KEPT_SETTINGS if key in config}
    settings |= {"trainer": {"precision": config.get("trainer", {}).get("precision", "32-true")}}
    if "data" in settings:
        settings["data"] = {
            **settings["data"],
            "root": None,
            "features": {**settings["data"]["features"], "stage_to": None},
        }
    paths = sorted({text for text in _texts([config, saved.section["backbone"]]) if text.startswith(_LOCAL)}, key=len)
    model = {
        key: saved.section[key] for key in ("format_version", "task_step", "blueprint", "answers_digest", "features")
    }
    model["backbone"] = _portable(saved.section["backbone"], paths) | bundled
    model["history"] = {name: value for name, value in history.items() if not isinstance(value, Tensor)}
    model["history"] |= {name: _portable(history[name], paths) for name in ("notes", "seen")}
    content = {
        "compvqa_format_version": EXPORT_FORMAT_VERSION,
        "settings": _portable(settings, paths),
        "metrics": _portable(saved.metrics, paths),
        "model": model,
        "files": checksums_of(folder),
    }
    content = json.loads(json.dumps(content))
    write_json(folder / CONFIG, {**content, "checksum": digest(content)})
    write_text(
        folder / "README.md", _card(content, images.reads_photos, len(history.get("trained", ())), backbone.card())
    )
    for file in folder.rglob("*.safetensors"):  # safetensors may make its files private
        shutil.copymode(folder / CONFIG, file)


def _evaluated_questions(saved: Saved) -> Iterator[str]:
    import pyarrow.parquet as pq

    for path in sorted(saved.run.path.glob("records/*.parquet")) if saved.run else ():
        yield from pq.read_table(path, columns=["text"])["text"].to_pylist()


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each)


def _portable(value: Any, paths: list[str]) -> Any:
    """With every path of this machine cut to its last name. The `paths` that the settings hold may have spaces."""
    if isinstance(value, Mapping):
        return {name: _portable(each, paths) for name, each in value.items()}
    if isinstance(value, list):
        return [_portable(each, paths) for each in value]
    if isinstance(value, str):
        for path in reversed(paths):
            value = value.replace(path, Path(path).name) if Path(path).name else value
        return _FOLDERS.sub("", value)
    return value


def _card(content: Mapping[str, Any], reads_photos: bool, questions: int, remarks: list[str]) -> str:
    model, metrics = content["model"], content["metrics"]
    notes = [*model["history"]["notes"], *(note for scores in metrics.values() for note in scores["notes"])]

    def figure(value: Any) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value or "")

    return render(
        Path(__file__).with_name("card.md"),
        version=__version__,
        settings=content["settings"],
        model=model,
        reads_photos=reads_photos,
        questions=questions,
        remarks=remarks,
        scores=[
            [name, *(figure(scores.get(key)) for key in ("accuracy", "blind", "count"))]
            for name, scores in metrics.items()
        ],
        notes=list(dict.fromkeys(notes)),
    )
