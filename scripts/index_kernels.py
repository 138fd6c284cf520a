"""Write data/ptx_hashes.json, and renew the fingerprints of the shipped recordings' fresh entries.

After this, no machine compiles anything to tell which figures are stale, whichever NVRTC it has, if any.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from gpt2lab import variants
from gpt2lab.files import write_files
from gpt2lab.measure.recorded import store
from gpt2lab.measure.recorded.entries import read_file, update_file
from gpt2lab.measure.recorded.jobs import gpu_jobs, stale_among
from gpt2lab.ops.stored import fingerprint as fingerprint_module
from gpt2lab.ops.stored.fingerprint import KernelSource, fingerprints, index, local_nvrtc, ptx_hashes
from gpt2lab.ops.stored.winners import winner_listing
from gpt2lab.runtime.toolkit import why_no_compiler


def shipped_recordings() -> list[Path]:
    return sorted(store.SHIPPED.glob("*.json"))


def wanted_kernels() -> dict[str, KernelSource]:
    """Those of a whole recording on each shipped card, and those by which winners are known."""
    architectures = {read_file(path)[0].architecture for path in shipped_recordings()}
    listings = [job.listing(architecture) for architecture in architectures for job in gpu_jobs()]
    listings += [winner_listing(each, precision) for each in variants() for precision in each.precisions]
    return {kernel.hash: kernel for listing in listings for kernel in listing.kernels}


def write_index() -> None:
    wanted = wanted_kernels()
    earlier = index()["kernels"] if index()["nvrtc"] == local_nvrtc() else {}
    hashes = earlier | ptx_hashes(kernel for key, kernel in wanted.items() if key not in earlier)
    if failed := sorted({kernel.file for key, kernel in wanted.items() if hashes[key] is None}):
        sys.exit(f"These do not compile here: {', '.join(failed)}. `gpt2lab check` says why.")
    content = {"nvrtc": local_nvrtc(), "kernels": {key: hashes[key] for key in sorted(wanted)}}
    write_files({fingerprint_module.INDEX: (json.dumps(content, indent=0) + "\n").encode()})
    index.cache_clear()


def renew(path: Path) -> None:
    """A fresh entry gains the hashes of today's source and of this NVRTC, and keeps those of other versions."""
    header, entries = read_file(path)
    stale, jobs = stale_among(list(entries.values())), {job.address: job for job in gpu_jobs()}
    fresh = {at: entry.fingerprint for at, entry in entries.items() if entry.fingerprint and at not in stale}
    latest = fingerprints([jobs[address].listing(header.architecture) for address in fresh])
    renewed = {
        address: replace(entries[address], fingerprint=replace(new, ptx=dict(sorted((old.ptx | new.ptx).items()))))
        for (address, old), new in zip(fresh.items(), latest, strict=True)
    }
    update_file(path, header, lambda entries: entries.update(renewed), on_gpu=False)
    print(f"{path.name}: {len(stale)} of {len(entries)} entries are stale")


if __name__ == "__main__":
    if reason := why_no_compiler():
        sys.exit(reason)
    for recording in shipped_recordings():  # first, while the index may be of the NVRTC that they were compared by
        renew(recording)
    write_index()
