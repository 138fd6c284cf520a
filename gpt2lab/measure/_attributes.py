"""What the driver says of this GPU."""

from gpt2lab.runtime._devices import gpu
from gpt2lab.runtime._target import Card


def attribute(name: str) -> int:
    """CU_DEVICE_ATTRIBUTE_`name`."""
    return gpu().attribute(name)


def this_card() -> Card:
    device = gpu()
    return Card(
        name=device.description,
        capability=device.capability,
        multiprocessors=device.multiprocessors,
        shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        warps=attribute("MAX_THREADS_PER_MULTIPROCESSOR") // 32,
        blocks=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
    )
