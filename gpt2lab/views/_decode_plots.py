"""The parts of `measure.decode_study`, each as a panel of bars."""

from collections.abc import Mapping

import plotly.graph_objects as go

from gpt2lab._errors import LabError
from gpt2lab.measure._decode_study import DecodeStudy
from gpt2lab.views import _theme
from gpt2lab.views._bars import duration, figures, times
from gpt2lab.views._bench import origin

_TOKEN = "Time for a token (µs)"
_OWN, _OTHER = _theme.colour("megakernel"), _theme.colour("cublas")
_UNCHANGED = "nothing changed"


def plot_decode_study(study: DecodeStudy, part: str = "decoders") -> go.Figure:
    """One part of `measure.decode_study()`: "decoders", "handoffs", "forms" or "sampling"."""
    check_study(study)
    parts = {"decoders": _decoders, "handoffs": _handoffs, "forms": _forms, "sampling": _sampling}
    if not isinstance(part, str) or part not in parts:
        raise LabError(f"A study of decode has no part {part!r}. Choose from: {', '.join(parts)}.")
    return parts[part](study)


def check_study(study: object) -> None:
    if not isinstance(study, DecodeStudy):
        raise LabError(f"Expected the result of measure.decode_study, or a recording's .decode_study, not {study!r}.")


def _decoders(study: DecodeStudy) -> go.Figure:
    timed = study.decoders
    notes = {name: f"{1e6 / time:,.0f} tokens/s" for name, time in timed.items()}
    figure = _bars(timed, notes, [_theme.colour(name.partition(",")[0]) for name in timed], _TOKEN)
    best = min(timed, key=timed.__getitem__)
    finding = f"{best} takes {duration(timed[best])} a token, {times(timed[best] / study.floor_microseconds)} the floor"
    return _of_a_token(figure, finding, study)


def _handoffs(study: DecodeStudy) -> go.Figure:
    timed = study.handoffs
    figure = _bars(timed, {}, [_OWN if name == "mail" else _OTHER for name in timed], "Time for one hand-off (µs)")
    finding = f"A hand-off among all SMs takes {duration(timed['mail'])} by mail"
    finding += f", and {duration(timed['a kernel in a graph'])} by a kernel in a graph"
    where = f"A short vector, passed from all blocks to all blocks on an idle GPU; {origin([study])}."
    return figure.update_layout(title=_theme.title(finding, where))


def _forms(study: DecodeStudy) -> go.Figure:
    usual = study.decoders["megakernel"]
    changed = {form.name: form.microseconds for form in study.forms if form.microseconds}
    timed = {_UNCHANGED: usual} | dict(sorted(changed.items(), key=lambda item: item[1]))
    notes = {name: f"{time / usual - 1:+.0%}" for name, time in changed.items()}
    figure = _bars(timed, notes, [_OWN, *[_OTHER] * len(changed)], _TOKEN)
    worst = max(timed, key=timed.__getitem__)
    finding = f"The megakernel is slowest with {worst}: {times(timed[worst] / usual)} its usual time"
    failed = len(study.forms) - len(changed)
    return _of_a_token(figure, finding + (f". {failed} could not be timed" if failed else ""), study)


def _sampling(study: DecodeStudy) -> go.Figure:
    timed = study.sampling
    extra = {name: time - timed["greedy"] for name, time in timed.items()}
    notes = {name: f"{time:+.1f} µs" for name, time in extra.items() if name != "greedy"}
    figure = _bars(timed, notes, [_OWN] * len(timed), _TOKEN)
    return _of_a_token(figure, f"Sampling adds up to {duration(max(extra.values()))} to the megakernel's token", study)


def _of_a_token(figure: go.Figure, finding: str, study: DecodeStudy) -> go.Figure:
    floor = f"floor: {study.least_bytes / 1e6:,.0f} MB in {duration(study.floor_microseconds)}"
    line = {"dash": "dash", "width": 1.5}
    figure.add_vline(study.floor_microseconds, line=line, annotation_text=floor, annotation_position="top")
    where = f"Batch 1, {study.new_tokens} tokens after {study.prompt}, through generate; {origin([study])}."
    return figure.update_layout(title=_theme.title(finding, where))


def _bars(timed: Mapping[str, float], notes: Mapping[str, str], colours: list[str], axis: str) -> go.Figure:
    figure = _theme.empty_figure(x=axis, y="")
    texts = [f"{figures(time)} µs" + (f", {notes[name]}" if name in notes else "") for name, time in timed.items()]
    figure.add_bar(
        x=list(timed.values()),
        y=list(map(_theme.plain, timed)),
        orientation="h",
        marker_color=colours,
        text=texts,
        textposition="outside",
        hoverinfo="text+y",
    )
    return figure.update_layout(
        title={"y": 1, "pad": {"t": 22}},
        height=165 + 30 * len(timed),
        margin_t=104,
        xaxis_range=[0, 1.3 * max(timed.values())],
        yaxis={"autorange": "reversed", "showgrid": False},
    )
