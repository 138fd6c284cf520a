"""What a model's calls work with: its weights, its planner, and the passes that earlier calls have laid out."""

from gpt2lab.model.planner import Planner
from gpt2lab.model.weights import Weights
from gpt2lab.ops.stored.fingerprint import variant_headers
from gpt2lab.runtime.compiler import headers_of
from gpt2lab.runtime.headers import Watched
from gpt2lab.runtime.kept import Kept


class Workspace:
    """Nothing that it keeps refers back to it, so a model that is dropped frees its memory at once."""

    def __init__(self, weights: Weights, planner: Planner) -> None:
        self.weights, self.planner = weights, planner
        self.device, self.config = weights.device, weights.checkpoint.config
        self._kept: Kept | None = None
        self._headers: list[Watched] = []  # of its kernels, as they were before anything was kept
        self._notes = 0  # how much the planner had given up by then

    @property
    def kept(self) -> Kept:
        if (kept := self._kept) is None or self._notes != len(self.planner.notes):
            found = [variant_headers(each) for each in self.planner.variants]
            found += [headers_of(each.source, each.file, ()) for each in self.planner.decoders if each.source]
            self._headers = list({path: file for each in found for path, file in each.files.items()}.values())
            kept = Kept(self.device)
            self._kept, self._notes = kept, len(self.planner.notes)
        return kept

    def is_outdated(self, kept: Kept) -> bool:
        """Whether a header has been edited since `kept` was made. Work that was started with it must then be redone.

        Ask while the GPU is busy, and the question delays nothing.
        """
        if kept is self._kept and any(map(Watched.changed, self._headers)):
            self._kept = None
        return kept is not self._kept
