"""Reads published checkpoints, and loads them so that every tensor is accounted for."""

import pickle
import zipfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from compvqa.sources.cache.checksums import is_intact_zip
from compvqa.sources.errors import UserError, first_line
from compvqa.sources.io.download import cached_download, is_url
from compvqa.sources.io.files import locate
from compvqa.sources.io.hub import check_fit, check_numbers, unmatched


def published_file(name: str, root: Path, key: str) -> Path:
    """The file at a path or a URL, from the setting `key`."""
    return cached_download(name) if is_url(name) else locate(name, root, key)


def read_tensors(name: str, root: Path) -> dict[str, Tensor]:
    """The tensors of a `.pth` or `.safetensors` file, out of a trainer's wrapping. No code is unpickled."""
    path = published_file(name, root, "backbone.pretrained.weights")
    if zipfile.is_zipfile(path) and not is_intact_zip(path):
        raise UserError(f"{path} is damaged: it does not match its own checksums. Fetch it again.")
    try:
        with torch.serialization.safe_globals([Namespace]):  # training scripts save their arguments
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"Cannot read {path} as plain tensors ({first_line(error)[:200]}).") from error
    for wrapper in ("model", "module", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(wrapper), dict):
            content = content[wrapper]
    if not (isinstance(content, dict) and content and all(isinstance(each, Tensor) for each in content.values())):
        raise UserError(f"{path} does not hold a model's tensors by name.")
    return {key.removeprefix("module."): tensor for key, tensor in content.items()}


def load_exactly(
    module: nn.Module, tensors: Mapping[str, Tensor], source: str, unused: Sequence[str] = (), fresh: Sequence[str] = ()
) -> None:
    """Load tensors that already have the module's names. Any that is missing, left over or misshapen is an error.

    Args:
        unused: glob patterns of published tensors that the module has no place for.
        fresh: glob patterns of the module's tensors that may keep their random start.
    """
    own = module.state_dict()
    check_fit(
        source,
        lacking=unmatched(own.keys() - tensors.keys(), fresh),
        unexpected=unmatched(tensors.keys() - own.keys(), unused),
        misshapen=[name for name in own if name in tensors and tensors[name].shape != own[name].shape],
    )
    check_numbers(source, tensors)
    module.load_state_dict({name: tensors.get(name, tensor) for name, tensor in own.items()})


def resized_positions(
    table: Tensor, kept: int, shape: tuple[int, int], mode: str, align_corners: bool = False
) -> Tensor:
    """[kept + a square grid, d] to [kept + rows * columns, d]. The first `kept` rows are no patches, and stay."""
    side = round((len(table) - kept) ** 0.5)
    if side * side != len(table) - kept:
        raise UserError(f"A position table of {len(table)} rows is not {kept} and a square grid.")
    grid = table[kept:].float().T.reshape(1, -1, side, side)
    resized = F.interpolate(grid, shape, mode=mode, align_corners=align_corners)
    return torch.cat([table[:kept].float(), resized[0].flatten(1).T])
