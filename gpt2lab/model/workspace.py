"""What a model's calls work with: its weights, its planner, and the passes that earlier calls have laid out."""

from collections.abc import Callable
from typing import TypeVar

from gpt2lab.errors import LaunchRefusedError
from gpt2lab.model.planner import Planner
from gpt2lab.model.weights import Weights
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.runtime.compiler import headers_of
from gpt2lab.runtime.headers import Watched
from gpt2lab.runtime.kept import Kept

_Result = TypeVar("_Result")


class Workspace:
    """Nothing that it keeps refers back to it, so a model that is dropped frees its memory at once."""

    def __init__(self, weights: Weights, planner: Planner) -> None:
        self.weights, self.planner = weights, planner
        self.device, self.config = weights.device, weights.checkpoint.config
        self._kept: Kept | None = None
        self._headers: list[Watched] = []  # of its kernels, as they were before anything was kept
        self._notes = 0  # how much the planner had given up by then
        self._used: set[object] = set()

    @property
    def kept(self) -> Kept:
        if (kept := self._kept) is None or self._notes != len(self.planner.notes):
            found = [variant_headers(each) for each in self.planner.variants]
            for decoder in (each for each in self.planner.decoders if each.source):
                others = "".join(f'\n#include "{file}"' for file in decoder.files[1:])
                found.append(headers_of(f"{decoder.source}{others}", decoder.files[0], ()))
            self._headers = list({path: file for each in found for path, file in each.files.items()}.values())
            kept = Kept(self.device)
            self._kept, self._notes = kept, len(self.planner.notes)
        return kept

    def run(self, work: Callable[[Kept], _Result]) -> _Result:
        """Do work with the kept passes. It is done again if they were outdated, or if the driver refused a launch."""
        refused: set[str] = set()
        while True:
            kept = self.kept
            try:
                result = work(kept)
                if not self.is_outdated(kept):
                    return result
            except LaunchRefusedError as refusal:
                self.planner.give_up(refusal, refused)

    def is_first_use(self, key: object) -> bool:
        is_first = key not in self._used
        self._used.add(key)
        return is_first

    def is_outdated(self, kept: Kept) -> bool:
        """Whether a header has been edited since `kept` was made. Work that was started with it must then be redone.

        Ask while the GPU is busy, and the question delays nothing.
        """
        if kept is self._kept and any(map(Watched.changed, self._headers)):
            self._kept = None
        return kept is not self._kept
