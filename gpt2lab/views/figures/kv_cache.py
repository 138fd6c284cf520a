"""The KV cache: how it fills, what it costs, and the logits that come of it."""

import itertools
from dataclasses import dataclass

import ipywidgets as widgets
import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.model import inputs
from gpt2lab.model.decoders import start_decoder
from gpt2lab.model.model import Model
from gpt2lab.ops.op import is_whole
from gpt2lab.ops.variant import FLOAT16, FLOAT32
from gpt2lab.views import style
from gpt2lab.views.still import Canvas, Live

_PROMPTS = 128, 40, 300, 75, 210, 16, 160, 260  # the lengths of a made-up batch, repeated as often as it takes
_STEPS = 512
_PROMPT, _WRITTEN, _EMPTY, _WEIGHTS = "#0072b2", "#56b4e9", "#e6e9ed", "#9aa5b1"


@dataclass(frozen=True, kw_only=True)
class CacheUse:
    """A batch's cache after `step` decode steps, each of which adds one token to every row."""

    prompts: tuple[int, ...]
    step: int
    capacity: int  # tokens a row: the longest prompt and every new token, reserved from the start
    token_bytes: int  # a key and a value in every layer
    weight_bytes: int  # of the matrices that a step reads: the layers' and the head's

    @property
    def reserved_bytes(self) -> int:
        return len(self.prompts) * self.capacity * self.token_bytes

    def filled_bytes(self, step: int) -> int:
        return (sum(self.prompts) + len(self.prompts) * step) * self.token_bytes


def cache_use(config: Config, precision: str, batch: int, step: int) -> CacheUse:
    prompts = tuple(itertools.islice(itertools.cycle(_PROMPTS), batch))
    element, C = np.dtype(precision).itemsize, config.width
    matrices = config.layers * (4 * C * C + 2 * C * config.mlp_width) + config.padded_vocabulary * C
    return CacheUse(
        prompts=prompts,
        step=step,
        capacity=max(prompts) + _STEPS,
        token_bytes=2 * config.layers * C * element,
        weight_bytes=matrices * element,
    )


def cache_filling() -> Live:
    """A widget of a batch's KV cache, step by step, beside the bytes that a step reads. Its `use` is the data."""
    narrow = {"width": "220px"}
    step = widgets.IntSlider(description="Step", value=192, min=0, max=_STEPS, step=16, continuous_update=False)
    batch = widgets.Dropdown(description="Batch", options=[1, 4, 8, 32, 128], value=8, layout=narrow)
    size = widgets.Dropdown(
        description="Model", options=["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"], layout=narrow
    )
    precision = widgets.Dropdown(description="Precision", options=[FLOAT16.name, FLOAT32.name], layout=narrow)
    controls = [step, batch, size, precision]
    canvas = Canvas()
    box = Live([widgets.HBox(controls, layout={"flex_flow": "row wrap"}), canvas])

    def redraw(_change: object = None) -> None:
        box.use = cache_use(Config.named(size.value), precision.value, batch.value, step.value)
        canvas.draw(_figure(box.use))

    for control in controls:
        control.observe(redraw, "value")
    redraw()
    return box


def _figure(use: CacheUse) -> go.Figure:
    figure = make_subplots(cols=2, horizontal_spacing=0.11, column_widths=[0.55, 0.45])
    prompts = np.array(use.prompts)
    for name, tokens, colour in [
        ("prompt", prompts, _PROMPT),
        ("generated", np.full_like(prompts, use.step), _WRITTEN),
        ("reserved, still empty", use.capacity - prompts - use.step, _EMPTY),
    ]:
        figure.add_bar(x=tokens.tolist(), orientation="h", name=name, marker_color=colour, row=1, col=1)

    steps = [0, _STEPS]
    for name, sizes, colour in [
        ("weights read", [use.weight_bytes] * 2, _WEIGHTS),
        ("cache read", [use.filled_bytes(step) for step in steps], style.colour("graph")),
    ]:
        look = {"mode": "lines", "stackgroup": "read", "line": {"width": 0}, "fillcolor": colour}
        figure.add_scatter(x=steps, y=[size / 1e6 for size in sizes], name=name, row=1, col=2, **look)
    figure.add_vline(use.step, line={"color": "#1f2933", "dash": "dash", "width": 1.5}, row=1, col=2)

    filled = use.filled_bytes(use.step)
    finding = (
        f"The cache holds {filled / 1e6:,.0f} of its {use.reserved_bytes / 1e6:,.0f} MB, "
        f"and is {filled / (filled + use.weight_bytes):.0%} of what a step reads"
    )
    origin = f"Modelled, for prompts of made-up lengths. A token takes {use.token_bytes:,} bytes."
    figure.update_layout(
        template=style.TEMPLATE,
        height=420,
        title=style.title(finding, origin),
        barmode="stack",
        legend_traceorder="normal",
        xaxis={"title": "Position (tokens)", "range": [0, use.capacity]},
        yaxis={"title": "Row of the batch", "autorange": "reversed", "dtick": max(1, len(prompts) // 8)},
        xaxis2_title="Decode step",
        yaxis2={"title": "Read by one step (MB)", "tickformat": ","},
    )
    return figure


def decode_logits(model: Model, prompt: inputs.Prompt, *, steps: int = 8) -> np.ndarray:
    """The float32 logits, (steps, V), that the model's decoder chooses from as it continues a prompt greedily.

    Row i's argmax is new token i. Each row comes from one decode step.
    """
    if not isinstance(model, Model):
        raise LabError(f"model must come from gpt2lab.load(), and this is a {type(model).__name__}.")
    if not is_whole(steps, 1):
        raise LabError(f"steps must be a whole number of 1 or more, not {steps!r}.")
    ids, V = inputs.sequence(prompt, model.checkpoint), model.config.vocabulary
    if len(ids) == 0:
        raise LabError("The prompt is empty. Give it one token or more.")
    inputs.check_fits(len(ids) + steps, model.config.context)
    decoder = start_decoder(model.weights, model.planner, [ids], len(ids) + steps)
    rows = np.empty((steps, V), np.float32)
    for row in rows:
        decoder.advance(1)
        row[:] = decoder.slots.download_logits()[0]
    return rows
