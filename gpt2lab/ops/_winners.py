"""The settings that won the user's sweeps, in one file a GPU. The preset `fastest` uses them."""

import json
import warnings
from pathlib import Path
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab._user_files import file_name, read_versioned, update_whole, user_folder
from gpt2lab.ops._fingerprint import fingerprint
from gpt2lab.ops._variant import Variant

_FORMAT, _VERSION = "gpt2lab winners", 1


def tuned(variant: Variant, gpu_name: str, precision: str) -> Variant:
    """The variant with its saved settings; itself if it has none, or if its kernel has changed since the sweep."""
    try:
        saved = _read(_path(gpu_name)).get(_key(variant, precision))
    except LabError as error:
        warnings.warn(f"The saved sweep winners are not used. {error}", stacklevel=1)
        return variant
    if saved is None or saved["settings"].keys() != variant.settings.keys():
        return variant
    try:
        winner = variant.replace(**saved["settings"])
    except LabError as error:
        warnings.warn(f"A winner in {_path(gpu_name)} is not used. {error}", stacklevel=1)
        return variant
    return winner if fingerprint(winner) == saved["kernel"] else variant


def save_winner(winner: Variant, gpu_name: str, precision: str, shape: dict[str, Any]) -> Path:
    """Keep the variant's settings, beside the winners of other variants."""
    path = _path(gpu_name)
    entry = {"settings": winner.settings, "kernel": fingerprint(winner), "shape": shape}

    def updated() -> str:
        winners = {**_read(path), _key(winner, precision): entry}
        return (
            json.dumps({"format": _FORMAT, "version": _VERSION, "gpu": gpu_name, "winners": winners}, indent=2) + "\n"
        )

    update_whole(path, updated)
    return path


def _path(gpu_name: str) -> Path:
    return user_folder() / "winners" / file_name(gpu_name)


def _key(variant: Variant, precision: str) -> str:
    return f"{variant.op}/{variant.name} {precision}"


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    winners = read_versioned(path, _FORMAT, _VERSION).get("winners")
    if not isinstance(winners, dict) or not all(
        isinstance(entry, dict) and isinstance(entry.get("settings"), dict) and "kernel" in entry
        for entry in winners.values()
    ):
        raise LabError(f"{path} is damaged. Delete it, and sweep again.")
    return winners
