"""Turns a photo's patches into a vision transformer's input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def embed_patches(patches: Tensor, convolution: nn.Conv2d, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Bytes [B, R, 3 * p * p] to [B, R, d]: what the patch convolution gives on the normalised photo."""
    channels = patches.unflatten(2, (3, -1)).to(convolution.weight.dtype)
    scaled = [(channels[:, :, index] / 255 - mean[index]) / std[index] for index in range(3)]
    return F.linear(torch.cat(scaled, dim=2), convolution.weight.flatten(1), convolution.bias)
