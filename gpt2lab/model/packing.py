"""Texts of any lengths are dealt into passes of a few sizes, so that a pass can be laid out once and kept."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from gpt2lab.errors import OutOfMemoryError
from gpt2lab.model.batches import bucket, row_bytes
from gpt2lab.model.planner import Planner
from gpt2lab.ops.call import blocks_for

# A pass of under 256 tokens is bound by its launches, so its buckets can lie far apart.
_LENGTHS = (16, 32, 64, 128, 256, 384, 512, 768, 1024)
_PACKED_LENGTHS = (256, 512, 1024, 2048, 3072, 4096)  # up to the last, an H100 fuses LayerNorm into the products
_HOST_TOKENS = 1024  # of a pass on the host, which a larger one would not speed up
_SHARE = 8  # a pass takes at most one part in so many of the device's memory
_FREE_PADDING = 512  # tokens that any batch may be padded by. A large one may grow by a 32nd


class Layout(NamedTuple):
    """The shape of a pass. A packed one has a single row, in which the texts lie end to end."""

    rows: int
    tokens: int
    kind: Literal["full", "padded", "packed"] = "full"

    @property
    def size(self) -> int:
        return self.rows * self.tokens


def length_bucket(planner: Planner, length: int) -> int:
    if not planner.device.has_graphs:
        return length
    rounded = next((each for each in _LENGTHS if each >= length), 256 * blocks_for(length, 256))
    return min(rounded, planner.config.context)


def single_layouts(planner: Planner) -> list[Layout]:
    """Those that one text of up to 1,024 tokens can get."""
    return sorted({_side_by_side(planner, [min(length, planner.config.context)]) for length in _LENGTHS})


def batch_layout(planner: Planner, B: int, T: int) -> Layout:
    """For B rows of T tokens in one pass: the coarsest bucket that adds little work."""
    if planner.device.has_graphs:
        coarse, fine = length_bucket(planner, T), min(16 * blocks_for(T, 16), planner.config.context)
        for rows, tokens in (bucket(B, planner.device), coarse), (B, coarse), (B, fine):
            if (rows - B) * tokens + B * (tokens - T) <= max(_FREE_PADDING, B * T // 32):
                return Layout(rows, tokens, "full" if tokens == T else "padded")
    return Layout(B, T)


def can_pack(planner: Planner) -> bool:
    """A packed pass has an embedding and an attention of its own, so it must not stand in for the user's."""
    if planner.is_baseline or not planner.chosen.keys().isdisjoint(("embed", "attention")):
        return False
    device = planner.device
    takes_flash = planner.precision.name == "float16" and planner.config.head_size in (16, 32, 64)
    return not device.runs_kernels or (takes_flash and device.has_tensor_cores and (planner.alignment or 16) >= 16)


def in_passes(planner: Planner, lengths: Sequence[int], work: Callable[[Layout, list[int]], object]) -> None:
    """Call `work` with each pass's layout and the indices of its texts. Out of memory makes the passes smaller."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    most = _most_tokens(planner) if len(lengths) > 1 else 0
    while waiting:
        layout, taken = _take_pass(planner, lengths, waiting, most)
        try:
            work(layout, taken)
            continue
        except OutOfMemoryError:
            if len(taken) == 1 and layout.size == lengths[taken[0]]:
                raise
        if len(taken) == 1:
            work(Layout(1, lengths[taken[0]]), taken)
        else:
            most, waiting = min(most, layout.size) // 2, sorted(waiting + taken, key=lengths.__getitem__)


def _most_tokens(planner: Planner) -> int:
    device = planner.device
    fitting = (
        device.memory_bytes // _SHARE // row_bytes(planner.config, planner.precision, tokens=1, logits=0, cached=1)
    )
    most = min(fitting, _PACKED_LENGTHS[-1] if device.has_graphs else _HOST_TOKENS)
    return max((each for each in _PACKED_LENGTHS if each <= most), default=most)


def _take_pass(planner: Planner, lengths: Sequence[int], waiting: list[int], most: int) -> tuple[Layout, list[int]]:
    """Take texts out of `waiting`, which has the longest last. That one is taken even if it has over `most` tokens."""
    taken = [waiting.pop()]
    if not waiting or not can_pack(planner):
        rows = most // length_bucket(planner, lengths[taken[0]])
        while waiting and bucket(len(taken) + 1, planner.device) <= rows:
            taken.append(waiting.pop())
        return _side_by_side(planner, [lengths[index] for index in taken]), taken

    room = most - lengths[taken[0]]
    while fitting := bisect_right(waiting, room, key=lengths.__getitem__):
        taken.append(waiting.pop(fitting - 1))
        room -= lengths[taken[-1]]
    total = most - room
    if planner.device.has_graphs:
        total = next((each for each in _PACKED_LENGTHS if each >= total), total)
    ordinary = _side_by_side(planner, [lengths[index] for index in taken])  # whose attention may be faster
    return ordinary if len(taken) == 1 or ordinary.size <= total else Layout(1, total, "packed"), taken


def _side_by_side(planner: Planner, lengths: list[int]) -> Layout:
    """A row for each text, the longest first."""
    is_full = not planner.device.has_graphs and lengths[0] == lengths[-1]
    rows, tokens = bucket(len(lengths), planner.device), length_bucket(planner, lengths[0])
    return Layout(rows, tokens, "full" if is_full else "padded")
