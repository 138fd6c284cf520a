"""Where the time of a forward pass goes: launch by launch, and summed over the layers."""

from collections import defaultdict

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._model_results import Span, Timeline
from gpt2lab.measure._sources import RecordingLike, source_for
from gpt2lab.views import _style
from gpt2lab.views._style import duration, origin, time_unit


def timeline(
    preset: str | Timeline = "fastest",
    phase: str = "prefill",
    *,
    batch: int = 1,
    tokens: int = 256,
    recording: RecordingLike = None,
) -> go.Figure:
    """Each launch of GPT-2 124M with a preset, a row for each step of a layer, with that step's share of the whole.

    The megakernel, which `fastest` decodes with, shows its stages. "graph" is `fastest` with that decoder instead.
    For a model of your own, pass the result of `gpt2lab.measure.timeline` in place of the preset.
    """
    result = preset if isinstance(preset, Timeline) else _timeline(preset, phase, batch, tokens, recording)
    rows: defaultdict[str, list[Span]] = defaultdict(list)
    for span in result.spans:
        rows[span.label].append(span)
    total = sum(span.microseconds for span in result.spans)
    size, unit = time_unit(total)

    figure = _style.empty_figure(x=f"Time since the start ({unit})", y="")
    kernels: defaultdict[str, float] = defaultdict(float)
    for label, spans in rows.items():
        kernel, time = label.rpartition(": ")[2], sum(span.microseconds for span in spans)
        kernels[kernel if result.parts == "launches" else label.partition(": ")[0]] += time
        colour = _style.colour(kernel.rpartition("/")[2])
        figure.add_bar(
            name=_style.plain(label),
            orientation="h",
            y=[_style.plain(label)] * len(spans),
            base=[span.start / size for span in spans],
            x=[span.microseconds / size for span in spans],
            marker={"color": colour, "line": {"color": colour, "width": 0.5}},
            hovertext=[duration(span.microseconds) for span in spans],
            hoverinfo="text+y",
        )
        share = f"<b>{time / total:.1%}</b>  {duration(time)} in {len(spans)}"
        figure.add_annotation(text=share, xref="paper", x=1.01, xanchor="left", y=_style.plain(label), showarrow=False)

    longest = max(kernels, key=kernels.__getitem__)
    work = f"a prefill of {result.batch} x {result.tokens} tokens" if result.phase == "prefill" else "a decode step"
    added = f"{result.overhead:.1f} µs" if result.overhead >= 0.1 else "under 0.1 µs"
    where = (
        f"{len(result.spans)} {result.parts} in {result.precision}, {duration(result.microseconds)} without the timer, "
        f"which adds {added} to each; {origin([result])}."
    )
    figure.update_layout(
        title={**_style.title(f"{longest} takes {kernels[longest] / total:.0%} of {work}", where), "y": 1},
        title_pad_t=22,
        height=146 + 24 * len(rows),
        margin={"t": 86, "r": 190},
        barmode="overlay",
        showlegend=False,
        xaxis_range=[0, total / size],
        yaxis={"autorange": "reversed", "dtick": 1},
    )
    return figure


def _timeline(preset: str, phase: str, batch: int, tokens: int, recording: RecordingLike) -> Timeline:
    if not isinstance(preset, str):
        raise LabError(
            f'timeline takes "baseline", "fastest", "graph" or the result of measure.timeline, not {preset!r}.'
        )
    return source_for(recording).timeline(preset, phase, batch, tokens)
