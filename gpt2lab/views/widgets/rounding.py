"""The head, rounded with and without care: which columns spoil the logits, and by how much."""

from functools import cache

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.measure.head_rounding import HeadRounding, HeadStudy
from gpt2lab.model.model import Model
from gpt2lab.views import style
from gpt2lab.views.still import toggles
from gpt2lab.views.widgets.controls import Measuring

_PLACES = "top center", "bottom center", "top center"  # of the worst columns' numbers, which may be neighbours


def head_rounding(model: Model) -> "HeadRoundingView":
    """A widget that rounds the model's head alone, and sets each column's error against the size of its input."""
    if not isinstance(model, Model):
        raise LabError(f"head_rounding takes a model from gpt2lab.load, not {model!r}.")
    return HeadRoundingView(model)


class HeadRoundingView(Measuring):
    """`rounding` is the data on show, and `figure` the figure."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._rounded, self._device = cache(HeadStudy(model).rounded), model.device
        self._bits = toggles("Weights", [("int8", 8), ("int4", 4)], layout={"width": "310px"})
        self._scaled = widgets.Checkbox(description="Scale the columns first", indent=False)
        self._start([[self._bits, self._scaled]])

    def _redraw(self) -> None:
        self._say("Rounding the head...")
        self.rounding = self._rounded(self._bits.value, self._scaled.value)
        self._canvas.draw(_figure(self.rounding, self._device))


def _figure(rounding: HeadRounding, device: str) -> go.Figure:
    sizes, errors = rounding.input_sizes, rounding.logit_errors
    worst = np.argsort(-errors)[: len(_PLACES)]
    share = np.square(errors[worst]).sum() / max(np.square(errors).sum(), np.finfo(np.float32).tiny)
    figure = style.empty_figure(x="Size of the column's input (root mean square)", y="Error that it adds to a logit")
    for name, columns, colour, mode in [
        ("a column of the head", np.setdiff1d(np.arange(len(sizes)), worst), style.BLUE, "markers"),
        (f"the worst {len(worst)}", worst, style.RED, "markers+text"),
    ]:
        points = {"x": sizes[columns].tolist(), "y": errors[columns].tolist(), "text": list(map(str, columns))}
        figure.add_scatter(**points, name=name, mode=mode, marker_color=colour, textposition=_PLACES)
    finding = (
        f"{'Scaled' if rounding.scaled else 'Plain'} int{rounding.bits}: a KL of {rounding.mean_kl:.1e}, "
        f"and {len(worst)} of {len(sizes):,} columns make {share:.0%} of the squared error"
    )
    figure.update_layout(
        title=style.title(finding, f"Live, on {device}, with {rounding.scored}. The layers are not rounded.")
    )
    figure.update_xaxes(type="log", dtick=1)
    figure.update_yaxes(type="log", range=[-5.5, 1], dtick=1, exponentformat="power")  # one range for every choice
    return figure
