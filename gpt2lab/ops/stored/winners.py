"""The settings that won the user's sweeps, in one file a GPU. The preset `fastest` uses them."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gpt2lab.errors import LabError
from gpt2lab.files import file_name, update_whole, user_folder
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.stored.fingerprint import (
    Fingerprint,
    Listing,
    fingerprints,
    listing_device,
    still_hold,
    variant_program,
)
from gpt2lab.ops.stored.migration import VERSION, WINNERS, damaged, read_stored
from gpt2lab.ops.variant import Variant


@dataclass(frozen=True, kw_only=True)
class _Winner:
    settings: dict[str, Any]
    shape: dict[str, Any]  # that was swept
    fingerprint: Fingerprint
    fingerprint_settings: dict[str, Any] | None = None  # if the fingerprint was taken with other settings


def tuned(variant: Variant, gpu_name: str, precision: str) -> Variant:
    """The variant with its saved settings; itself if it has none, or if its kernel has changed since the sweep."""
    try:
        saved = _read(_path(gpu_name)).get(_key(variant, precision))
    except LabError as error:
        warnings.warn(f"The saved sweep winners are not used. {error}", stacklevel=1)
        return variant
    if saved is None or saved.settings.keys() != variant.settings.keys():
        return variant
    try:
        winner = variant.replace(**saved.settings)
        listing = winner_listing(winner.replace(**saved.fingerprint_settings or {}), precision)
    except LabError as error:
        warnings.warn(f"A winner in {_path(gpu_name)} is not used. {error}", stacklevel=1)
        return variant
    return winner if all(still_hold([(saved.fingerprint, listing)])) else variant


def save_winner(winner: Variant, gpu_name: str, precision: str, shape: dict[str, Any]) -> Path:
    """Keep the variant's settings, beside the winners of other variants."""
    path, (fingerprint,) = _path(gpu_name), fingerprints([winner_listing(winner, precision)])
    entry = _Winner(settings=winner.settings, shape=shape, fingerprint=fingerprint)

    def updated() -> str:
        winners = msgspec.to_builtins({**_read(path), _key(winner, precision): entry})
        return json.dumps({"format": WINNERS, "version": VERSION, "gpu": gpu_name, "winners": winners}, indent=2) + "\n"

    update_whole(path, updated)
    return path


def winner_listing(variant: Variant, precision: str) -> Listing:
    """A winner is known by its launches at its op's first real shape on an H100, which can run every variant."""
    op, device = op_of(variant), listing_device("sm_90a")
    shape = op.shape(next(iter(op.real_shapes)))
    return Listing.of([variant_program(variant, shape, precision, device)], device.architecture)


def _path(gpu_name: str) -> Path:
    return user_folder() / "winners" / file_name(gpu_name)


def _key(variant: Variant, precision: str) -> str:
    return f"{variant.op}/{variant.name} {precision}"


def _read(path: Path) -> dict[str, _Winner]:
    if not path.exists():
        return {}
    try:
        return msgspec.convert(read_stored(path, WINNERS).get("winners"), dict[str, _Winner])
    except msgspec.ValidationError as error:
        raise damaged(path, error) from None
