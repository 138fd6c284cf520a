"""Perplexity by window and sinks."""

from collections.abc import Sequence

import plotly.graph_objects as go

from gpt2lab import LabError
from gpt2lab.measure._recording import Perplexity
from gpt2lab.views import _theme
from gpt2lab.views._bars import figures

_RUINED, _FULL = "#d55e00", "#5f6b78"
_RESCUED = "#56b4e9", "#0072b2", "#009e73", "#cc79a7"


def plot_perplexities(results: Sequence[Perplexity]) -> go.Figure:
    """Bars of a recording's `perplexities`, by window and sinks, over the line of full attention."""
    if not isinstance(results, Sequence) or not all(isinstance(each, Perplexity) for each in results):
        raise LabError("plot_perplexities takes a recording's list: gpt2lab.measure.load_recording().perplexities.")
    windowed = {(each.window, each.sinks): each.perplexity for each in results if each.window is not None}
    if not windowed:
        raise LabError("There is no perplexity with a window. Run `gpt2lab record --part perplexity --text FILE`.")
    if len({(each.model, each.text, each.tokens) for each in results}) > 1:
        raise LabError("These perplexities are of different models or texts. Keep those of one `.model` and `.text`.")

    figure = _theme.empty_figure(x="Window (earlier tokens that a query sees)", y="Perplexity (lower is better)")
    windows = sorted({window for window, _ in windowed})
    for index, sinks in enumerate(sorted({sinks for _, sinks in windowed})):
        values = [windowed.get((window, sinks)) for window in windows]
        figure.add_bar(
            x=[str(window) for window in windows],
            y=values,
            name=_sinks(sinks),
            marker_color=_RESCUED[(index - 1) % len(_RESCUED)] if sinks else _RUINED,
            text=["" if value is None else figures(value) for value in values],
            textposition="outside",
            cliponaxis=False,
        )
    for each in results:
        if each.window is None:
            line = {"color": _FULL, "dash": "dash", "width": 1.5}
            name = f"no window: {figures(each.perplexity)}"
            ends = {"x0": 0, "x1": 1, "xref": "paper", "y0": each.perplexity, "y1": each.perplexity}
            figure.add_shape(type="line", line=line, name=name, showlegend=True, **ends)

    # The window that was tried with the most numbers of sinks.
    shown = max(windows, key=[window for window, _ in windowed].count)
    outcomes = [f"{figures(windowed[key])} with {_sinks(key[1])}" for key in sorted(windowed) if key[0] == shown]
    first = results[0]
    origin = (
        f"{first.origin.capitalize()}: {first.model} on the first {first.tokens:,} tokens of {first.text}, "
        f"in {first.precision} on {first.device}."
    )
    figure.update_layout(
        title=_theme.title(f"At a window of {shown}, perplexity is {', '.join(outcomes)}", origin),
        xaxis_type="category",
        yaxis={"type": "log", "dtick": 1, "tickformat": ",~r"},
    )
    return figure


def _sinks(count: int) -> str:
    return {0: "no sinks", 1: "1 sink"}.get(count, f"{count} sinks")
