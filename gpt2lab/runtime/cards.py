"""The limits of the cards that the lab knows, and their peak rates."""

import math
import re
from dataclasses import dataclass

from gpt2lab.errors import LabError

_KIB = 1024
_PARTITIONS = 4  # of a multiprocessor, each with its own registers
_PARTITION_REGISTERS = 16 * _KIB
_REGISTER_GRANULE = 256  # a warp's registers are allotted in pieces of this many

# The cards of sm_75 that have no tensor cores. They run `mma`, but slowly, and the driver does not tell them apart.
_NO_TENSOR_CORES = re.compile(r"\b(GTX ?16\d\d|MX ?[45]\d\d|T\d{3,4})\b")

# FLOPs a clock of one multiprocessor, by capability: float32, and tensor cores on float16 with float32 sums.
_FLOPS_A_CLOCK = {
    75: (128, 1024),
    80: (128, 2048),
    86: (256, 1024),
    89: (256, 1024),
    90: (256, 4096),
    100: (256, 8192),
    120: (256, 1024),
}


@dataclass(frozen=True)
class Card:
    """A model of GPU. The last three fields are what one multiprocessor can hold."""

    name: str
    architecture: str  # what NVRTC compiles for
    capability: int  # 80 means sm_80
    multiprocessors: int
    shared_bytes: int
    warps: int
    blocks: int

    @property
    def reserved_shared_bytes(self) -> int:
        """The shared memory that the system takes for each block."""
        return _KIB if self.capability >= 80 else 0

    @property
    def block_shared_bytes(self) -> int:
        """The most shared memory that a block may have."""
        return self.shared_bytes - self.reserved_shared_bytes

    def resident_blocks(self, warps: int, registers: int, shared_bytes: int) -> dict[str, int]:
        """How many such blocks each resource of a multiprocessor has room for. `registers` are a thread's."""
        register_warps = _PARTITIONS * (_PARTITION_REGISTERS // _round_up(32 * max(registers, 1), _REGISTER_GRANULE))
        room = {"warps": self.warps // warps, "blocks": self.blocks, "registers": register_warps // warps}
        if shared := _round_up(shared_bytes + self.reserved_shared_bytes, 128 if self.capability >= 80 else 256):
            room["shared memory"] = self.shared_bytes // shared
        return room


CARDS = {
    card.architecture: card
    for card in (
        Card("a T4", "sm_75", 75, 40, 64 * _KIB, 32, 16),
        Card("an A100", "sm_80", 80, 108, 164 * _KIB, 64, 32),
        Card("an A40", "sm_86", 86, 84, 100 * _KIB, 48, 16),
        Card("an RTX 4090", "sm_89", 89, 128, 100 * _KIB, 48, 24),
        Card("an H100", "sm_90a", 90, 132, 228 * _KIB, 64, 32),
        Card("an RTX 5090", "sm_120", 120, 170, 100 * _KIB, 48, 24),
    )
}


def card_for(architecture: str) -> Card:
    if not isinstance(architecture, str) or architecture not in CARDS:
        raise LabError(f"There is no architecture {architecture!r}. Choose from: {', '.join(CARDS)}.")
    return CARDS[architecture]


def card_named(name: str) -> Card:
    """By a name such as "H100" or "rtx4090", or by its architecture. An H200 has an H100's limits."""
    wanted = re.sub(r"[\W_]", "", str(name)).lower().replace("h200", "h100")
    for card in CARDS.values():
        words = card.name.lower().split()[1:]
        if wanted in ("".join(words), words[-1], card.architecture.replace("_", ""), f"sm{card.capability}"):
            return card
    names = ", ".join(card.name.partition(" ")[2] for card in CARDS.values()).replace("H100", "H100, H200")
    raise LabError(f"The lab knows no card named {name!r}. Choose from: {names}.")


def has_tensor_cores(name: str, capability: int) -> bool:
    return capability > 75 or (capability == 75 and not _NO_TENSOR_CORES.search(name))


def theoretical_teraflops(name: str, capability: int, multiprocessors: int, kilohertz: int) -> dict[str, float]:
    """The peak rate in each precision. It is empty for an architecture whose rates are not known here."""
    if capability not in _FLOPS_A_CLOCK:
        return {}
    plain, tensor = (flops * multiprocessors * kilohertz / 1e9 for flops in _FLOPS_A_CLOCK[capability])
    return {"float32": plain, "float16": tensor / 2 if "GeForce" in name else tensor}  # those sum float32 at half rate


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
