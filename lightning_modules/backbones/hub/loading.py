"""Finds and loads a model of transformers with its processor."""

from functools import cache
from pathlib import Path
from typing import Any

from compvqa.lightning_modules.backbones.hub.settings import HubSettings
from compvqa.lightning_modules.backbones.hub.stand_ins import WITHOUT_ANSWERS
from compvqa.sources.errors import UserError
from compvqa.sources.fingerprints import model_fingerprint
from compvqa.sources.io.hub import load_pretrained, loading_model

KEY = "backbone.model"


class Unsupported(UserError):
    """A model that this backbone cannot wrap."""

    def __init__(self, name: str | None, reason: str) -> None:
        super().__init__(f"{KEY}: {name} cannot be used here, since {reason}.")


def revision_of(settings: HubSettings) -> str:
    """A hub model's commit, or the fingerprint of a folder's content."""
    if settings.model is None:
        return WITHOUT_ANSWERS if settings.revision == WITHOUT_ANSWERS else "random-2"
    if settings.folder:
        return model_fingerprint(settings.model)
    return _commit(settings.model, settings.revision)


@cache
def _commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    with loading_model(name, KEY):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


def _source(settings: HubSettings, revision: str) -> tuple[str, dict[str, Any]]:
    assert settings.model is not None
    if not (folder := settings.folder):
        return settings.model, {"revision": revision}
    if revision_of(settings) != revision:
        raise UserError(f"The files in {folder} have changed since these weights were trained on top of them.")
    return str(folder), {}


def load_config(settings: HubSettings, revision: str) -> Any:
    from transformers import AutoConfig

    name, options = _source(settings, revision)
    with loading_model(name, KEY):
        return AutoConfig.from_pretrained(name, **options)


def load_with_processor(kind: Any, settings: HubSettings, revision: str, **more: Any) -> tuple[Any, Any]:
    from transformers import AutoProcessor

    name, options = _source(settings, revision)
    with loading_model(name, KEY):
        processor = AutoProcessor.from_pretrained(name, **options, **settings.processor)
    return processor, load_pretrained(kind, name, KEY, dtype=settings.dtype, **options, **more)[0].eval()
