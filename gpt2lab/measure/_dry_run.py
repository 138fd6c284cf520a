"""A case's launches, compiled and checked on a device that has only shapes."""

from gpt2lab._errors import LabError
from gpt2lab.measure._case import Case
from gpt2lab.ops._call import lay_out
from gpt2lab.runtime._device import Device, Launch
from gpt2lab.runtime._devices import gpu, why_no_gpu
from gpt2lab.runtime._shape_device import ShapeDevice


def target_for(architecture: str | None) -> ShapeDevice:
    """A card to compile for: by default this GPU, or an H100 where there is none."""
    if architecture is None and not why_no_gpu():
        return ShapeDevice.like(gpu(), compiles=True)
    return ShapeDevice("sm_90a" if architecture is None else architecture, compiles=True)


def dry_run(case: Case, device: Device) -> list[Launch]:
    """A real device lends only its limits and its architecture."""
    if case.variant.source is None:
        raise LabError(f"{case.op.name}/{case.variant.name} is a library's kernel, with no source to compile.")
    twin = ShapeDevice.like(device, compiles=True) if device.has_values else device
    return lay_out(case.op, case.variant, case.shape, case.precision, twin).launches
