"""To be deleted: use ShapeDevice."""

import dataclasses

from gpt2lab.runtime._cards import CARDS as TARGETS
from gpt2lab.runtime._cards import Card, card_for
from gpt2lab.runtime._device import Device
from gpt2lab.runtime._shape_device import ShapeDevice

__all__ = ["TARGETS", "Card", "Target"]


class Target(ShapeDevice):
    has_graphs = has_libraries = False
    empty, write, download, copy = Device.empty, Device.write, Device.download, Device.copy

    def __init__(self, architecture: str, card: Card | None = None) -> None:
        super().__init__(dataclasses.replace(card or card_for(architecture), architecture=architecture), compiles=True)
