"""Turns an instruction into an action: a function that applies it to a batch. Each family registers its decoders."""

from collections.abc import Callable, Sequence

import numpy as np

from gpt2lab.emulator._batch import Batch, reader
from gpt2lab.emulator._syntax import TYPES, Instruction, UnsupportedError

Action = Callable[[Batch], None]
Decoder = Callable[[Instruction], Action]


class Decoders:
    """The decoders of one family of instructions."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[Decoder, set[str]]] = {}

    def register(self, names: str, modifiers: str = "") -> Callable[[Decoder], Decoder]:
        """Declare a decoder, and every modifier that it understands besides the types. Any other is refused."""

        def add(decoder: Decoder) -> Decoder:
            self._by_name |= dict.fromkeys(names.split(), (decoder, {*modifiers.split(), *TYPES}))
            return decoder

        return add

    def __contains__(self, instruction: Instruction) -> bool:
        return instruction.name in self._by_name

    def decode(self, instruction: Instruction) -> Action:
        decoder, understood = self._by_name[instruction.name]
        # A modifier such as L2::128B is a hint to a cache, and the emulator has none.
        if any(word not in understood and not word.startswith(("L1::", "L2::")) for word in instruction.modifiers):
            raise UnsupportedError
        return decoder(instruction)


def elementwise(
    instruction: Instruction, function: Callable[..., np.ndarray], dtypes: Sequence[np.dtype] | None = None
) -> Action:
    """The action `first operand = function(other operands)`. They are read as `dtypes`, or as the instruction's."""
    result, *operands = instruction.operands
    dtypes = dtypes or [instruction.dtype] * len(operands)
    if len(dtypes) < len(operands) or isinstance(result, tuple):
        raise UnsupportedError
    readers = list(map(reader, operands, dtypes))
    if len(readers) == 2:  # most are, and a list costs as much as a small sum
        first, second = readers
        return lambda batch: batch.write(result, function(first(batch), second(batch)))
    return lambda batch: batch.write(result, function(*[read(batch) for read in readers]))
