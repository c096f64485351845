"""How a loader worker hands tensors to the trainer."""

from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

_MOST_BYTES_BY_VALUE = 1 << 19


def send_small_tensors_by_value() -> None:
    """Call it in the worker.

    torch gives each tensor shared memory of its own, which the trainer's process fetches through a new connection.
    A SUPS batch has about twenty small ones, and those connections would take time from launching kernels.
    """
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    with suppress(TypeError, RuntimeError):  # NumPy has no form of it, as for bfloat16
        if (array := tensor.numpy()).nbytes <= _MOST_BYTES_BY_VALUE:
            return torch.tensor, (array,)
    return reduce_tensor(tensor)
