"""How a kernel speaks up: printf, assert and trap."""

import re

import numpy as np

from gpt2lab.emulator.faults import FaultError
from gpt2lab.emulator.instructions.batch import Action, Batch, Decoders, reader
from gpt2lab.emulator.lanes import spread
from gpt2lab.emulator.ptx.syntax import TYPES, Instruction

decoders = Decoders()
_CONVERSION = re.compile(r"%([-+ #0-9.*]*)([hlz]*)([diuxXocpsfFeEgG%])")


@decoders.register("trap brkpt call", "__assertfail vprintf")
def _trap_or_call(instruction: Instruction) -> Action:
    if instruction.has("vprintf"):
        return _printf(instruction)

    def trap(batch: Batch) -> None:
        detail = "an assertion failed." if instruction.name == "call" else "the kernel stopped itself."
        raise FaultError("trap", detail, batch.mask)

    return trap


def _printf(instruction: Instruction) -> Action:
    """The call's last two arguments hold the addresses of the format and of the values."""
    readers = [reader(operand, TYPES["u64"]) for operand in instruction.operands[-2:]]

    def printf(batch: Batch) -> None:
        if batch.memory.is_quiet:
            return
        for thread in np.argwhere(spread(batch.mask, batch.shape)):
            print(_formatted(batch, tuple(thread), *(read(batch).item() for read in readers)), end="")

    return printf


def _formatted(batch: Batch, thread: tuple[int, ...], format_argument: int, values_argument: int) -> str:
    def bytes_from(address: int) -> np.ndarray:
        region = batch.memory.region_at(address)
        if region is None:
            raise FaultError("out of bounds", f"printf reads address {address:#x}, which is in no array.", batch.mask)
        return spread(region.data, (*batch.shape, region.data.shape[-1]))[thread][address - region.origin :]

    def number_at(address: int, dtype: str = "u8") -> int:
        return np.frombuffer(bytes_from(address), dtype, 1).item()

    def text_at(address: int) -> str:
        return bytes_from(address).tobytes().partition(b"\0")[0].decode(errors="replace")

    position = number_at(values_argument)

    def take(kind: str, size: int) -> int:
        nonlocal position
        position += -position % size + size
        return number_at(position - size, f"{kind}{size}")

    def convert(match: re.Match[str]) -> str:
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        kind = "f" if letter in "fFeEgG" else "i" if letter in "di" else "u"
        flags = re.sub(r"\*", lambda _: str(take("i", 4)), flags)
        value = take(kind, 8 if kind == "f" or letter in "ps" or length.strip("h") else 4)
        return f"{value:#x}" if letter == "p" else f"%{flags}{letter}" % (text_at(value) if letter == "s" else value)

    return _CONVERSION.sub(convert, text_at(number_at(format_argument)))
