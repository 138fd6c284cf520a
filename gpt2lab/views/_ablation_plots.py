"""What each optimization is worth to the finished model, and which pairs help or hinder each other."""

import math
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._ablation import Ablation
from gpt2lab.views import _theme
from gpt2lab.views._bars import times
from gpt2lab.views._bench import origin

_PHASES = {"prefill": "#0072b2", "decode": "#e69f00"}
_INDEPENDENT = 1.05  # a synergy nearer to 1 than this is noise
_MARK = " †"
_TICKS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000

_Ratios = dict[str, tuple[float, float]]  # prefill's and decode's, by label


def plot_ablation(result: Ablation) -> go.Figure:
    """How many times as long `fastest` takes with each optimization undone. `result` is from `measure.ablation`."""
    _check(result)
    ratios = {
        _words(each.changes) + (_MARK if each.decode_against else ""): (each.prefill_speedup, each.decode_speedup)
        for each in result.removed
        if each.prefill_speedup and each.decode_speedup
    }
    ratios = dict(sorted(ratios.items(), key=lambda item: -max(item[1])))
    axis = "Time with this setting, over the time of fastest (log scale)"
    if any(each.decode_against for each in result.removed):
        axis += f".{_MARK} Decode is over fastest with decoder=graph"
    figure = _ratio_bars(ratios, axis)
    prefill, decode = (max(ratios, key=lambda label: ratios[label][phase]).removesuffix(_MARK) for phase in (0, 1))
    finding = f"Prefill suffers most from {prefill}, and decode from {decode}"
    return figure.update_layout(title=_theme.title(finding, _where(result, len(result.removed) - len(ratios))))


def plot_interactions(result: Ablation) -> go.Figure:
    """Each pair's speedup over the product of its members' own. Above 1 they help each other; below, they compete."""
    _check(result)
    ratios = {
        f"{_words(each.first)} + {_words(each.second)}": (each.prefill_synergy, each.decode_synergy)
        for each in result.pairs
        if each.prefill_synergy and each.decode_synergy
    }
    figure = _ratio_bars(ratios, "← compete · Speedup of both, over the product of each one's (log scale) · help →")
    helping = sum(max(pair) > _INDEPENDENT for pair in ratios.values())
    hinder = sum(min(pair) < 1 / _INDEPENDENT for pair in ratios.values())
    finding = f"Of {len(ratios)} pairs, {helping} help each other in prefill or decode, and {hinder} compete"
    return figure.update_layout(title=_theme.title(finding, _where(result, len(result.pairs) - len(ratios))))


def _check(result: object) -> None:
    if not isinstance(result, Ablation):
        raise LabError(f"Expected the result of measure.ablation, or a recording's .ablation, not {result!r}.")


def _words(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in changes.items())


def _where(result: Ablation, failed: int) -> str:
    missing = f" {failed} could not be run there." if failed else ""
    return f"Prefill of 1 x {result.tokens} tokens, and the decode steps after it; {origin([result])}.{missing}"


def _ratio_bars(ratios: _Ratios, axis: str) -> go.Figure:
    """Bars that start at 1, so the axis holds logarithms."""
    if not ratios:
        raise LabError("Nothing in this part of the ablation has a time. Each row's `failure` says why.")
    figure = _theme.empty_figure(x=axis, y="")
    for index, (phase, colour) in enumerate(_PHASES.items()):
        values = [pair[index] for pair in ratios.values()]
        figure.add_bar(
            name=phase,
            orientation="h",
            y=list(map(_theme.plain, ratios)),
            x=[0 if round(value, 2) == 1 else math.log10(value) for value in values],  # so that 1.00 stands on one side
            text=list(map(times, values)),
            textposition="outside",
            textfont_size=11,
            constraintext="none",
            marker_color=colour,
            hoverinfo="text+name",
        )
    logs = [0, *(math.log10(value) for pair in ratios.values() for value in pair)]
    margin = 0.12 * max(max(logs) - min(logs), 0.5)
    return figure.update_layout(
        title={"y": 1, "pad": {"t": 22}},
        height=170 + 38 * len(ratios),
        margin_t=112,
        xaxis={
            "range": [min(logs) - margin, max(logs) + margin],
            "tickvals": list(map(math.log10, _TICKS)),
            "ticktext": list(map(str, _TICKS)),
            "zeroline": True,
            "zerolinecolor": "black",
        },
        yaxis={"autorange": "reversed", "showgrid": False},
    )
