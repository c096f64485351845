"""Limits on users' files, far above real data, so that a broken file fails quickly and does not fill memory."""

import io
from pathlib import Path
from typing import IO, Any

import numpy as np

from compvqa.sources.errors import UserError

MAX_LINE_BYTES = 16 << 20  # of JSON Lines and CSV
MAX_IMAGE_BYTES = 256 << 20  # of one image's features, as a TSV line or an .npz
MAX_NESTING = 200
MAX_PIXELS = 80_000_000
MAX_EXPANSION = 200  # VQA's annotations, the most repetitive real files, expand about 20 times
EXPANSION_GRACE_BYTES = 256 << 20

_DEPTH_CHANGE = np.zeros(256, np.int32)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1


def check_expansion(path: Path, unpacked: int, packed: int) -> None:
    if unpacked > max(EXPANSION_GRACE_BYTES, MAX_EXPANSION * packed):
        raise UserError(f"{path} expands more than {MAX_EXPANSION} times. If that is right, unpack it yourself.")


class ExpansionGuard(io.RawIOBase):
    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path, self._packed, self._unpacked = stream, path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._stream.read(len(buffer))
        self._unpacked += len(block)
        check_expansion(self._path, self._unpacked, self._packed)
        buffer[: len(block)] = block
        return len(block)


def check_nesting(block: bytes, path: Path) -> None:
    """Brackets inside strings count too, so only the rise within one block is judged, never a running total."""
    if block.count(b"[") + block.count(b"{") > MAX_NESTING:
        depth = _DEPTH_CHANGE[np.frombuffer(block, np.uint8)].cumsum()
        if (depth - np.minimum.accumulate(depth)).max() > MAX_NESTING:
            raise UserError(f"{path} nests more than {MAX_NESTING} levels deep.")


class NestingGuard:
    def __init__(self, stream: IO[bytes], path: Path) -> None:
        self._stream, self._path = stream, path

    def read(self, size: int) -> bytes:
        block = self._stream.read(size)
        check_nesting(block, self._path)
        return block
