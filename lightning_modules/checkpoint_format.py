"""What compvqa keeps in a checkpoint, and how one is written and read."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import CheckpointIO

from compvqa.sources.atomic import atomic_file
from compvqa.sources.cache import check_format
from compvqa.sources.errors import UserError, first_line

FORMAT_VERSION = 1
SECTION = "compvqa"


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load without unpickling code. Tensors are mapped, so reading only the description is cheap."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot read the checkpoint {path}: {first_line(error)}") from error
    check_format(checkpoint.get(SECTION, {}).get("format_version"), FORMAT_VERSION, path)
    return checkpoint


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own save moves a file from TMPDIR, which across file systems overwrites in place."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        try:
            with atomic_file(Path(path)) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            raise UserError(
                f"Cannot write {path} ({first_line(error.__context__ or error)}). Is the disk full? "
                "The previous checkpoint is intact: make room and run the same command."
            ) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        checkpoint = read_checkpoint(Path(path))
        # The optimiser would adopt mapped tensors, and keep a replaced file alive for the whole run.
        checkpoint["optimizer_states"] = copy.deepcopy(checkpoint.get("optimizer_states", []))
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)
