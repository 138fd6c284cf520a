"""The user's own results: where they are kept, and how they are written and read without loss."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab._paths import home
from gpt2lab._text_files import read_json
from gpt2lab._whole_files import locked, write_files


def user_folder() -> Path:
    """Holds recordings and sweep winners. Unlike the cache, it cannot be made again without the GPU."""
    if chosen := os.environ.get("GPT2LAB_DATA"):
        return Path(chosen)
    return Path(os.environ.get("XDG_DATA_HOME") or home() / ".local" / "share") / "gpt2lab"


def file_name(gpu_name: str) -> str:
    """For "NVIDIA H100 80GB HBM3", nvidia-h100-80gb-hbm3.json."""
    return "-".join(re.findall(r"[a-z0-9]+", gpu_name.lower())) + ".json"


def update_whole(path: Path, updated: Callable[[], str]) -> None:
    """Write the text that `updated` makes of the file as it is now. No other update comes between the two.

    A reader, or a crash, finds the old file or the new one.
    """
    try:
        with locked(path):
            write_files({path: updated().encode()})
    except OSError as error:
        raise LabError(
            f"Cannot write {path}: {error.strerror}. Free some space, or use a file and folder that you can write to "
            "(GPT2LAB_DATA moves the default one)."
        ) from error


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content of a JSON file that names its `format` as `kind`, in a version that this release reads."""
    content = read_json(path)
    if content.get("format") != kind or type(content.get("version")) is not int:
        raise LabError(f"{path} is not a {kind} file. Move it away, or name another file.")
    if content["version"] > version:
        raise LabError(
            f"{path} is in version {content['version']} of its format, and this gpt2lab reads up to {version}. "
            "Upgrade gpt2lab."
        )
    return content
