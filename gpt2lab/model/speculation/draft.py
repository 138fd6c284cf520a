"""A model's draft, and whether the two fit together."""

from gpt2lab.errors import LabError
from gpt2lab.model.speculation.tuner import Tuner
from gpt2lab.model.weights import step_bytes
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.call import why_not_at
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import FLOAT32


class DraftModel:
    """With a `count`, every round proposes so many tokens. With none, the tuner chooses."""

    def __init__(self, model: Workspace, draft: Workspace, count: int | None) -> None:
        self.workspace, self.count = draft, count
        self.tuner = Tuner(draft_share(model, draft))


def draft_share(model: Workspace, draft: Workspace) -> float:
    """The bytes of the draft's step, over those of the model's. NumPy reads float32, however the weights are stored."""
    own, others = (
        step_bytes(each.config, each.planner.precision if each.device.runs_kernels else FLOAT32)
        for each in (draft, model)
    )
    return own / others


def check_pair(model: Workspace, draft: Workspace) -> None:
    if problem := _vocabulary_problem(model, draft):
        raise LabError(f"{problem}. Choose a draft with the model's vocabulary.")
    if model.device.has_values and draft.device.name != model.device.name:
        raise LabError(
            f"The draft is on {draft.device.name}, and the model on {model.device.name}. "
            f'Load the draft with device="{model.device.name}".'
        )
    for each in model, draft:
        shape = OPS["decode_attention"].shape((1, 2, 2, each.config.heads, each.config.head_size))
        if (chosen := each.planner.chosen.get("decode_attention")) and (reason := why_not_at(chosen, shape)):
            raise LabError(f"With a draft, a step takes several tokens of a row, but {reason} Choose another variant.")


def _vocabulary_problem(model: Workspace, draft: Workspace) -> str | None:
    if (size := draft.config.vocabulary) != model.config.vocabulary:
        return f"The draft has a vocabulary of {size:,} tokens, and the model one of {model.config.vocabulary:,}"
    first, second = (each.weights.checkpoint.tokenizer for each in (model, draft))
    if first is None or second is None or first is second:
        return None
    for token in range(min(size, len(first), len(second))):
        if first.bytes_of([token]) != second.bytes_of([token]):
            return (
                f"Token {token} is {second.decode([token])!r} to the draft, and {first.decode([token])!r} to the model"
            )
    return None
