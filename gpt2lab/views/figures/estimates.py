"""An estimate as a picture: the time that each limit alone would take, and the source lines that feed the longest."""

import textwrap

import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.results import Estimate
from gpt2lab.ops.catalogue import op_named
from gpt2lab.views import style
from gpt2lab.views.style import duration

_LEAST = 0.01  # of the longest limit. A shorter one is left out
_COLUMNS, _SMALL_COLUMNS, _CODE_COLUMNS = 112, 120, 104  # the characters that fit a line: prose, small print, code
_BAR, _LINE, _TOP, _AXIS = 24, 17, 100, 62  # pixels


def weighty_limits(estimate: Estimate) -> dict[str, float]:
    longest = estimate.limits[estimate.bottleneck]
    return {name: time for name, time in estimate.limits.items() if time >= _LEAST * longest}


def plot_estimate(estimate: Estimate) -> go.Figure:
    """Each limit's own time under the estimate, with the bottleneck in a sentence and the lines that feed it."""
    if not isinstance(estimate, Estimate):
        raise LabError(f"plot_estimate takes the result of gpt2lab.estimate, not a {type(estimate).__name__}.")
    limits, (size, unit) = weighty_limits(estimate), style.time_unit(estimate.microseconds)
    figure = style.empty_figure(x=f"The time that each limit alone would take ({unit})", y="")
    figure.add_bar(
        x=[time / size for time in limits.values()],
        y=list(limits),
        orientation="h",
        marker_color=[style.RED if name == estimate.bottleneck else style.DARK for name in limits],
        hovertemplate=f"%{{x:,.3~r}} {unit}<extra></extra>",
    )
    for name, time in limits.items():
        figure.add_annotation(text=duration(time), xref="paper", x=1.01, xanchor="left", y=name, showarrow=False)
    line = {"dash": "dash", "width": 1.5}
    figure.add_vline(estimate.microseconds / size, line=line, annotation_text="in all", annotation_position="top")

    words, left = _words(estimate), 24 + 7 * max(map(len, limits))
    below = {"xref": "paper", "yref": "paper", "x": 0, "y": 0, "xanchor": "left", "yanchor": "top"}
    look = {"xshift": 10 - left, "yshift": -_AXIS, "align": "left", "showarrow": False, "font_size": 13}
    figure.add_annotation(text="<br>".join(words), **below, **look)
    finding = f"{estimate.op}/{estimate.variant} would take about {duration(estimate.microseconds)}"
    where = f"{op_named(estimate.op).describe(estimate.shape)} in {estimate.precision}, L2 {estimate.l2}"
    bottom = _AXIS + _LINE * len(words) + 16
    return figure.update_layout(
        title={**style.title(finding, f"Estimated, {estimate.gpu}; at {where}."), "y": 1, "pad": {"t": 22}},
        height=_TOP + _BAR * max(2, len(limits)) + bottom,
        margin={"l": left, "r": 90, "t": _TOP, "b": bottom},
        xaxis={"range": [0, 1.04 * max(estimate.microseconds, *limits.values()) / size], "automargin": False},
        yaxis={"autorange": "reversed", "showgrid": False, "automargin": False},
    )


def _words(estimate: Estimate) -> list[str]:
    def styled(css: str, lines: list[str]) -> list[str]:
        return [f'<span style="{css}">{style.plain(line)}</span>' for line in lines]

    code = [f"{each.share:>4.0%}  {each.file}:{each.line}: {each.text}" for each in estimate.lines]
    code = [line if len(line) <= _CODE_COLUMNS else f"{line[: _CODE_COLUMNS - 1]}…" for line in code]
    return [
        *map(style.plain, textwrap.wrap(estimate.explanation, _COLUMNS)),
        *styled("font-family:monospace;font-size:12px", [line.replace(" ", "\N{NO-BREAK SPACE}") for line in code]),
        *styled("font-size:12px;color:#5f6b78", textwrap.wrap(estimate.error, _SMALL_COLUMNS)),
    ]
