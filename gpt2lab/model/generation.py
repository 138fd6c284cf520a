"""`generate` and `stream`: find slots for a request, and serve it to the end whatever the device refuses."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial

from gpt2lab.errors import LabError, LaunchRefusedError, OutOfMemoryError
from gpt2lab.model.ahead import compile_ahead
from gpt2lab.model.batches import bucket, buckets, frees_memory, row_bytes, rows_that_fit
from gpt2lab.model.continuation import Continuation, Generation
from gpt2lab.model.decoders import at_position
from gpt2lab.model.inputs import Request, Sampling
from gpt2lab.model.planner import Planner
from gpt2lab.model.prompts import prepare_prompts
from gpt2lab.model.scheduler import Batch, Clock, Scheduler
from gpt2lab.model.slots import Slots
from gpt2lab.model.speculation.draft import DraftModel
from gpt2lab.model.speculation.rounds import DraftRefusedError
from gpt2lab.model.speculation.scheduler import DraftedBatch, DraftingScheduler
from gpt2lab.model.weights import Weights
from gpt2lab.model.workspace import Workspace
from gpt2lab.runtime.kept import Kept

_MOST_SLOTS = 1024  # more would be no faster
_LONE_CAPACITY, _LEAST_CAPACITY = 1024, 256  # a single row is small, so one size serves it whatever its length


def generate(workspace: Workspace, request: Request, draft: DraftModel | None) -> list[Generation]:
    """A batch takes no draft: its rows share each reading of the weights already."""
    rows = [Continuation(workspace.weights.checkpoint, request, index) for index in range(len(request.prompts))]
    for _ in _serve(workspace, request, rows, draft if len(rows) == 1 else None, streaming=False):
        pass
    return [row.result() for row in rows]


class Stream(Iterator[str]):
    """The text of a generation, a piece for each token. The pieces join to `result.text`.

    A piece is empty while a character is unfinished, or while the text may be running into a stop string.
    """

    def __init__(self, workspace: Workspace, request: Request, draft: DraftModel | None) -> None:
        self._row = Continuation(workspace.weights.checkpoint, request, 0)
        self._tokens = _serve(workspace, request, [self._row], draft, streaming=True)
        self._characters_given = 0

    @frees_memory
    def __next__(self) -> str:
        next(self._tokens)
        piece = self._row.certain_text()[self._characters_given :]
        self._characters_given += len(piece)
        if self._row.finish_reason:
            self.close()
            if self._row.finish_reason == "eos" and not piece:
                raise StopIteration
        return piece

    @property
    def result(self) -> Generation:
        """The generation so far."""
        return self._row.result()

    def close(self) -> None:
        """End the stream, and give its KV cache back. Dropping the stream does the same."""
        self._tokens.close()


def _serve(
    workspace: Workspace, request: Request, rows: Sequence[Continuation], draft: DraftModel | None, streaming: bool
) -> Generator[None, None, None]:
    """Each new attempt goes on from the text so far. Random numbers depend on the position, so a seed still holds."""
    clock, most = Clock(), _MOST_SLOTS
    refused: set[str] = set()
    draft_refused: set[str] = set()
    while unfinished := [row for row in rows if row.remaining]:
        count, capacity = _size(workspace, request, min(len(unfinished), most))
        try:
            yield from _attempt(workspace, request, unfinished, draft, (count, capacity), clock, streaming)
        except DraftRefusedError as refusal:
            assert draft is not None
            draft.workspace.planner.give_up(refusal, draft_refused)
        except LaunchRefusedError as refusal:
            workspace.planner.give_up(refusal, refused)
        except OutOfMemoryError:
            if count == 1:
                raise
            most = count // 2


def _attempt(
    workspace: Workspace,
    request: Request,
    rows: Sequence[Continuation],
    draft: DraftModel | None,
    size: tuple[int, int],
    clock: Clock,
    streaming: bool,
) -> Iterator[None]:
    kept = workspace.kept

    def new_batch() -> Batch:
        slots = _new_slots(workspace, request.sampling, bool(request.stop or request.end_tokens), *size, kept)
        if draft is None:
            return Batch(slots)
        capacity = min(slots.capacity, draft.workspace.config.context)
        return DraftedBatch(slots, partial(_new_slots, draft.workspace, request.sampling, False, 1, capacity))

    with kept.borrowed(("drafted slots" if draft else "slots", size), new_batch) as batch:
        given = workspace, kept, batch, request, rows
        yield from (DraftingScheduler(*given, draft) if draft else Scheduler(*given)).serve(clock, streaming)


def _size(workspace: Workspace, request: Request, rows: int) -> tuple[int, int]:
    """How many slots to use, and how many tokens each holds."""
    config, device, planner = workspace.config, workspace.device, workspace.planner
    least = _LONE_CAPACITY if len(request.prompts) == 1 else _LEAST_CAPACITY
    capacity = min(bucket(request.longest + request.max_new_tokens, device, least), config.context)
    tokens, cached = (1, capacity) if planner.decoder(rows).keeps_cache else (capacity, 0)
    most = rows_that_fit(device, tokens, row_bytes(config, planner.precision, tokens=tokens, logits=2, cached=cached))
    count = bucket(rows, device)
    return (count if count <= most else max(each for each in buckets(most, device) if each <= most)), capacity


def _new_slots(
    workspace: Workspace, sampling: Sampling, may_shrink: bool, count: int, capacity: int, kept: Kept
) -> Slots:
    weights, planner = workspace.weights, workspace.planner
    slots = Slots(weights, planner, count, capacity)
    if workspace.device.has_graphs and slots.keeps_cache and workspace.is_first_use(("slots", count)):
        _prepare(workspace, kept, sampling, may_shrink, count, capacity)
    return slots


def _prepare(workspace: Workspace, kept: Kept, sampling: Sampling, may_shrink: bool, count: int, capacity: int) -> None:
    """Compile side by side what a prompt of any length can need, and a batch as it shrinks, so that neither stalls."""

    def step(rows: int, weights: Weights, planner: Planner) -> None:
        at_position(weights, planner, rows, capacity - 1, **vars(sampling)).step_program()

    def prompts(weights: Weights, planner: Planner) -> None:
        prepare_prompts(weights, planner, Kept(weights.device))

    weights, planner, device = workspace.weights, workspace.planner, workspace.device
    sizes = buckets(count, device) if may_shrink else [count]
    shallow: list[Callable[[Weights, Planner], None]] = [prompts] if count == 1 else []
    deep: list[Callable[[Weights, Planner], None]] = []  # a persistent kernel is compiled for its number of layers
    for rows in sizes:
        (deep if planner.decoder(rows).persistent else shallow).append(partial(step, rows))
    with suppress(LabError):  # an error in what this call does not need must not stop it
        for kernel in compile_ahead(weights, planner, shallow, deep):
            device.load(kernel)
        if count == 1:
            prepare_prompts(weights, planner, kept)
