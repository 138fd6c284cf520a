"""What is each optimization worth to the whole model: alone, when removed, and beside another?"""

import dataclasses
import statistics
from typing import Any

from gpt2lab.errors import LabError
from gpt2lab.measure.model_results import Ablation, Effect, Interaction
from gpt2lab.measure.progress import with_progress
from gpt2lab.measure.whole_model.phases import compile_models, time_decode, time_prefill
from gpt2lab.model.model import Model
from gpt2lab.model.planner import MODEL_OPS
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import FLOAT16, FLOAT32
from gpt2lab.runtime.detection import gpu

Changes = dict[str, Any]  # keywords of Model.using

_TOKENS = 256  # the baseline takes seconds for 4 x 1024, and there are dozens like it to time
_LEAST_ROOM, _MOST_STEPS = 16, 32  # for decode steps after the prompt
_SLOW_MICROSECONDS = 20_000  # what takes longer is long enough to time once

# The classifier serves only perplexity, and quantized weights make another model.
OPS_TIMED = tuple(name for name in MODEL_OPS if name not in ("classifier", "quantized_matvec"))
_WINDOW: Changes = {"window": 128, "sinks": 4}
_GRAPH: Changes = {"decoder": "graph"}
_SETTINGS_ALONE: list[Changes] = [
    {"precision": FLOAT16.name},
    {"decoder": "cached"},
    {"decoder": "graph"},
    {"decoder": "megakernel"},
    _WINDOW,
]
_SETTINGS_REMOVED: list[Changes] = [
    {"precision": FLOAT32.name},
    {"fuse": False},
    {"overlap": False},
    _GRAPH,
    {"decoder": "cached"},
    {"decoder": "recompute"},
]
# Two optimizations, and what both are added to besides `baseline`. A naive matmul would drown most of them.
_FAST_MATMUL: Changes = {"matmul": "mma"}
_FAST_STEP: Changes = {"matmul": "mma", "matvec": "warp", "layernorm": "warp"}
_PAIRS: list[tuple[Changes, Changes, Changes]] = [
    ({"matmul": "mma"}, {"attention": "flash"}, {}),
    ({"matmul": "mma"}, {"decoder": "cached"}, {}),
    ({"matmul": "register"}, {"precision": FLOAT16.name}, {}),
    ({"matmul": "mma"}, {"fuse": True}, {}),
    ({"attention": "flash"}, {"layernorm": "warp"}, _FAST_MATMUL),
    ({"attention": "flash"}, _WINDOW, _FAST_MATMUL),
    ({"decoder": "graph"}, {"fuse": True}, _FAST_STEP),
    ({"decoder": "graph"}, {"decode_attention": "split"}, _FAST_STEP),
]


def ablate(model: Model, *, progress: bool) -> Ablation:
    tokens = min(_TOKENS, model.config.context - _LEAST_ROOM - 1)
    if tokens < 1:
        raise LabError(f"An ablation needs a context of more than {_LEAST_ROOM + 1} tokens.")
    plain = _plain(model)
    alone, removed = _alone(), _removed(plain)
    times = _Times(plain, tokens, progress)

    baseline, fastest = times.of("baseline", {}), times.of("fastest", {})
    if failure := baseline.failure or fastest.failure:
        raise LabError(f"An ablation needs the times of both presets. {failure}")
    return Ablation(
        config=model.config,
        tokens=tokens,
        baseline=_worth(baseline, baseline, baseline),
        fastest=_worth(fastest, baseline, fastest),
        alone=tuple(_worth(each, baseline, each) for each in (times.of("baseline", changes) for changes in alone)),
        removed=tuple(_loss(times.of("fastest", changes), fastest, times.of("fastest", _GRAPH)) for changes in removed),
        pairs=tuple(_interaction(times, *pair) for pair in _PAIRS),
        gpu=gpu().description,
    )


def ablation_models(model: Model) -> list[Model]:
    """Those that `ablate` times."""
    return [each for _, each in _models(_plain(model)).values() if isinstance(each, Model)]


def _plain(model: Model) -> Model:
    return model.using("fastest", precision=FLOAT16.name, window=None, sinks=None, alignment=None)


def _models(plain: Model) -> dict[str, tuple[Changes, Model | LabError]]:
    """Each distinct model with its changes, or why it cannot be made."""
    corners = [corner for pair in _PAIRS for corner in _corners(*pair)]
    wanted = {"baseline": [{}, *_alone(), *corners], "fastest": [{}, *_removed(plain)]}
    models: dict[str, tuple[Changes, Model | LabError]] = {}
    for preset, each in ((preset, each) for preset, changes in wanted.items() for each in changes):
        try:
            models[_key(preset, each)] = each, plain.using(preset, **each)
        except LabError as error:
            models[_key(preset, each)] = each, error
    return models


def _alone() -> list[Changes]:
    """The baseline has each op's first variant, and no matvec. It samples greedily, which leaves no choice."""
    ladders = {name: OPS[name].variants[name != "matvec" :] for name in OPS_TIMED if name != "sample"}
    return [{name: variant.name} for name, ladder in ladders.items() for variant in ladder] + _SETTINGS_ALONE


def _removed(fastest: Model) -> list[Changes]:
    plan = fastest.using(**_GRAPH).plan
    in_use = {**plan.prefill, **plan.decode}
    firsts = {name: OPS[name].variants[0].name for name in OPS_TIMED if name in in_use and name != "sample"}
    return [{name: first} for name, first in firsts.items() if first != in_use[name]] + _SETTINGS_REMOVED


def _corners(first: Changes, second: Changes, base: Changes) -> list[Changes]:
    return [base, base | first, base | second, base | first | second]


class _Times:
    """Times each distinct model once."""

    def __init__(self, plain: Model, tokens: int, progress: bool) -> None:
        self._effects: dict[str, Effect] = {}
        waiting = _models(plain)
        compile_models([each for _, each in waiting.values() if isinstance(each, Model)], tokens, progress=progress)
        for key in with_progress(list(waiting), "ablation", progress):
            self._effects[key] = _time(*waiting.pop(key), tokens)  # once it is timed, its activations can go

    def of(self, preset: str, changes: Changes) -> Effect:
        return self._effects[_key(preset, changes)]


def _key(preset: str, changes: Changes) -> str:
    return f"{preset} {sorted(changes.items())}"


def _time(changes: Changes, model: Model | LabError, tokens: int) -> Effect:
    if isinstance(model, LabError):
        return Effect(changes=changes, failure=str(model))
    try:
        prefill = time_prefill(model, 1, tokens)
        decode = _time_decode(model, tokens, prefill)
    except LabError as error:
        return Effect(changes=changes, failure=str(error))
    return Effect(
        changes=changes,
        precision=model.precision,
        decoder=model.decoder().name,
        prefill_microseconds=prefill,
        decode_microseconds=decode,
    )


def _time_decode(model: Model, tokens: int, prefill: float) -> float:
    """A slow prefill makes a slow step only with no KV cache. It does make each run slow, as each starts with one."""
    if not model.decoder().keeps_cache:
        steps = 3 if prefill > _SLOW_MICROSECONDS else _LEAST_ROOM
    else:
        steps = min(_MOST_STEPS, model.config.context - tokens - 1)
    first = time_decode(model, 1, tokens, steps)
    if min(prefill, first * steps) > _SLOW_MICROSECONDS:
        return first
    return statistics.median([first, *(time_decode(model, 1, tokens, steps) for _ in range(2))])


def _speedups(without: Effect, with_it: Effect) -> tuple[float, float]:
    assert without.prefill_microseconds and without.decode_microseconds
    assert with_it.prefill_microseconds and with_it.decode_microseconds
    return (
        without.prefill_microseconds / with_it.prefill_microseconds,
        without.decode_microseconds / with_it.decode_microseconds,
    )


def _worth(effect: Effect, without: Effect, with_it: Effect) -> Effect:
    if effect.failure:
        return effect
    prefill, decode = _speedups(without, with_it)
    return dataclasses.replace(effect, prefill_speedup=prefill, decode_speedup=decode)


def _loss(effect: Effect, fastest: Effect, graph: Effect) -> Effect:
    """The megakernel runs no other kernel, so most changes bring the graph back. That is not their cost."""
    worth = _worth(effect, effect, fastest)
    if "decoder" in effect.changes or effect.decoder == fastest.decoder or effect.failure:
        return worth
    speedup = None if graph.failure else _speedups(effect, graph)[1]
    return dataclasses.replace(worth, decode_speedup=speedup, decode_against="graph")


def _interaction(times: _Times, first: Changes, second: Changes, base: Changes) -> Interaction:
    neither, *others = corners = [times.of("baseline", corner) for corner in _corners(first, second, base)]
    if failure := next((corner.failure for corner in corners if corner.failure), None):
        return Interaction(first=first, second=second, base=base, failure=failure)
    one, other, both = (_speedups(neither, corner) for corner in others)
    return Interaction(
        first=first,
        second=second,
        base=base,
        prefill_speedup=both[0],
        decode_speedup=both[1],
        prefill_synergy=both[0] / (one[0] * other[0]),
        decode_synergy=both[1] / (one[1] * other[1]),
    )
