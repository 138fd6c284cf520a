"""Read safetensors files."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from gpt2lab._errors import LabError
from gpt2lab.model._tensors import Stored, bfloat16

_FLOATS = ("F32", "F16", "BF16", "F64")


def read(file: Path) -> Stored:
    """Each tensor keeps the dtype that it was saved in."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            dtypes = {name: tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
            if "BF16" in dtypes.values():
                bfloat16()
            return Stored({name: tensors.get_tensor(name) for name, dtype in dtypes.items() if dtype in _FLOATS})
    except (SafetensorError, ValueError) as error:
        raise LabError(f"{file} is cut off or damaged ({error}). Download or save it again.") from error
