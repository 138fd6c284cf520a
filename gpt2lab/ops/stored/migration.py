"""Stored files of earlier versions, brought up to date as they are read. No other module knows that they exist.

Version 1 of recordings and of winners knew a kernel by a hash of its source. `data/version_1.json.xz` has those hashes
for the last release that wrote version 1, each with the fingerprint of what that release launched on an H100. A hash
that is not there is of some other code, so its figure is stale, and its winner is not used.
"""

import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from gpt2lab.errors import LabError
from gpt2lab.files import DATA, read_versioned
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.stored.fingerprint import digest

RECORDING, WINNERS, VERSION = "gpt2lab recording", "gpt2lab winners", 2

Json = dict[str, Any]


def read_stored(path: Path, kind: str) -> Json:
    """The content of a recording or of a winners' file, as today's version would hold it."""
    content = read_versioned(path, kind, VERSION)
    try:
        if kind == RECORDING:
            entries = msgspec.convert(content["entries"], list[Json])
            if content["version"] == 1:
                entries = [_entry_from_1(entry) for entry in (*_graph_timelines(entries), *entries)]
            return content | {"entries": [entry | {"data": _with_all_options(entry["data"])} for entry in entries]}
        if content["version"] == 1:
            return content | {"winners": {key: _winner_from_1(key, each) for key, each in content["winners"].items()}}
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise damaged(path, repr(error)) from None
    return content


def damaged(path: Path, reason: object) -> LabError:
    return LabError(f"{path} is damaged ({reason}). Copy it again, or delete it and measure again.")


def _with_all_options(data: Json) -> Json:
    """A shape that was stored before its op gained an option was measured with that option at its default."""
    op, shape = OPS.get(str(data.get("op"))), data.get("shape")
    if op is None or not isinstance(shape, dict):
        return data
    return data | {"shape": shape | {name: shape.get(name, option.default) for name, option in op.options.items()}}


def _graph_timelines(entries: list[Json]) -> list[Json]:
    """Where `fastest` had no megakernel, its decode was the graph's. An entry that has that key itself comes later."""
    return [
        entry | {"key": entry["key"].replace("fastest", "graph")}
        for entry in entries
        if entry["kind"] == "timeline" and entry["key"].startswith("fastest decode")
        if "decoder/megakernel" not in entry["kernels"]
    ]


def _entry_from_1(entry: Json) -> Json:
    kept = {name: value for name, value in entry.items() if name != "kernels"}
    if entry["kind"] == "sweep":  # a formula made its predictions
        kept["data"] = entry["data"] | {"prediction_origin": "modelled"}
    if not entry["kernels"]:
        return kept
    identity = digest(entry["kind"], entry["key"], list(entry["kernels"].items()))
    return kept | {"fingerprint": _released()["entries"].get(identity) or _unknown(identity)}


def _winner_from_1(key: str, winner: Json) -> Json:
    """The release's launches are known only with default settings, so those stand for the winner's."""
    kept = {name: value for name, value in winner.items() if name != "kernel"}
    released = _released()["variants"].get(key)
    if released and winner["kernel"] == digest(released["source"], sorted(winner["settings"].items())):
        return kept | {"fingerprint": released["fingerprint"], "fingerprint_settings": released["settings"]}
    return kept | {"fingerprint": _unknown(winner["kernel"])}


def _unknown(source_hash: str) -> Json:
    return {"architecture": "sm_90a", "source": source_hash}


@cache
def _released() -> Json:
    return json.loads(lzma.decompress((DATA / "version_1.json.xz").read_bytes()))
