"""A bank of recent image encodings, which stand in for supports that would otherwise be encoded again."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch

from compvqa.datamodules import Regions
from compvqa.lightning_modules import Encoding


class Bank:
    """It belongs to one process and is not saved, so it is exempt from exact resume and from rank equality."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[int, Encoding] = OrderedDict()

    def put(self, images: Sequence[int], encoding: Encoding) -> None:
        """Keep each row, and forget those that were encoded longest ago."""
        for row, image in enumerate(images):
            part = encoding[row : row + 1].detach()
            extras = {name: extra.to(torch.bfloat16, copy=True) for name, extra in part.extras.items()}
            self._entries[image] = Encoding(part.states.to(torch.bfloat16, copy=True), part.mask.clone(), extras)
            self._entries.move_to_end(image)
        while len(self._entries) > self._size:
            self._entries.popitem(last=False)

    def encodings(self, images: Sequence[int], regions: Regions, encode: Callable[[Regions], Encoding]) -> Encoding:
        """[len(images), R, d] in bfloat16. Only the images that the bank lacks are encoded."""
        found = [self._entries.get(image) for image in images]
        if rows := [row for row, entry in enumerate(found) if entry is None]:
            fresh = encode(Regions(*(torch.stack([part[row] for row in rows]) for part in regions))).to(torch.bfloat16)
            self.put([images[row] for row in rows], fresh)
            for place, row in enumerate(rows):
                found[row] = fresh[place : place + 1]
        return Encoding.concatenate([entry for entry in found if entry is not None])
