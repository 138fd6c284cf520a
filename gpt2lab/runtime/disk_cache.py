"""The compiler's outputs on disk: one zip file a compilation, so that damage shows as a bad checksum."""

import io
import warnings
import zipfile
from pathlib import Path

from gpt2lab.files import cache_folder, write_files

_MEMBERS = ("entry", "signature", "ptx", "cubin", "log")


def read(key: str) -> dict[str, bytes] | None:
    """None if the entry is missing or damaged. Compiling again mends both."""
    try:
        with zipfile.ZipFile(_path(key)) as archive:
            return {member: archive.read(member) for member in _MEMBERS}
    except Exception:  # a damaged header can send zipfile to any decompressor, and each has errors of its own
        return None


def write(key: str, outputs: dict[str, bytes]) -> None:
    """Another process sees a whole entry or none."""
    path, content = _path(key), io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for member in _MEMBERS:
            archive.writestr(member, outputs[member])
    try:
        write_files({path: content.getvalue()})
    except OSError as error:
        warnings.warn(
            f"Compiled kernels cannot be saved in {path.parent} ({error.strerror}), so each run compiles them again. "
            "Set GPT2LAB_CACHE to a folder that you can write to.",
            stacklevel=1,
        )


def _path(key: str) -> Path:
    return cache_folder() / "kernels" / f"{key}.zip"
