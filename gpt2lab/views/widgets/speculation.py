"""Speculative decoding: a text coloured by what the draft got right, and the gain that such a draft can bring."""

import codecs
import math
from collections.abc import Mapping
from html import escape
from numbers import Real

import ipywidgets as widgets
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.model.continuation import Generation
from gpt2lab.model.model import Model
from gpt2lab.model.speculation.draft import draft_share
from gpt2lab.model.speculation.tuner import MOST_DRAFTED, tokens_a_round
from gpt2lab.views import style
from gpt2lab.views.still import Html
from gpt2lab.views.widgets.controls import Measuring, dropdown

_PROMPT, _NEW_TOKENS = "The best way to learn a language is to", 32
# Each has its own text colour, for either theme, and a mark that needs no colour vision.
_ACCEPTED = "background: #c8ecdf; color: #0b3d2e"
_CORRECTED = "background: #fbdcc4; color: #5c2600; text-decoration: underline"
_REJECTED = "opacity: 0.6; font-size: 85%"
_CSS = "white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.9; margin: 4px 0"


def drafted_text(model: Model, result: Generation) -> Html:
    """A generation of a model with a draft. Accepted tokens are green, and a rejected one stands struck out."""
    if not isinstance(model, Model) or not isinstance(result, Generation) or result.proposals is None:
        raise LabError("drafted_text takes a model with a draft, and what it generated from a single prompt.")

    tokenizer, utf8 = model.tokenizer, codecs.getincrementaldecoder("utf-8")("replace")  # a character can span tokens

    def span(text: str, css: str, tag: str = "span") -> str:
        shown = escape(text).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}")
        return f'<{tag} style="{css}; margin-right: 1px">{shown}</{tag}>'

    markup, text = "", ""
    for token, proposal in zip(result.tokens, result.proposals, strict=True):
        if proposal not in (None, token):
            rejected = tokenizer.bytes_of([proposal]).decode(errors="backslashreplace") if tokenizer else f" {proposal}"
            markup, text = markup + span(rejected, _REJECTED, "s"), f"{text}[{rejected}]"
        piece = utf8.decode(tokenizer.bytes_of([token])) if tokenizer else f" {token}"
        markup += span(piece, "" if proposal is None else _ACCEPTED if proposal == token else _CORRECTED)
        text += piece
    counts = f"{result.accepted} of {style.counted(result.proposed, 'proposal')} accepted"
    key = span("accepted", _ACCEPTED), span("rejected", _REJECTED, "s"), span("put in its place", _CORRECTED)
    below = f"<small>{counts}. Key: {', '.join(key)}, and plain where nothing was proposed.</small>"
    block = f'<div class="tex2jax_ignore mathjax_ignore" style="{_CSS}">{markup}\n{below}</div>'
    return Html(block, f"{text}\n{counts}. The rejected ones are in brackets.")


def plot_draft_gain(
    acceptance: float, draft_cost: float, lap_cost: float = 1.0, measured: Mapping[int, float] | None = None
) -> go.Figure:
    """The predicted speedup by the number of proposals. The costs are in plain steps of the model.

    `measured` has speedups by that number, to draw beside the prediction.
    """
    given = acceptance, draft_cost, lap_cost
    if not all(isinstance(each, Real) and 0 <= each < math.inf for each in given) or acceptance > 1 or not lap_cost:
        raise LabError(
            f"Give an acceptance from 0 to 1, a draft_cost of 0 or more and a lap_cost above 0, not {given}."
        )
    counts = range(1, MOST_DRAFTED + 1)
    gains = {count: tokens_a_round(acceptance, count) / (lap_cost + count * draft_cost) for count in counts}
    figure = style.empty_figure(x="Proposals in a round", y="Speedup over plain steps")
    figure.add_scatter(x=list(gains), y=list(gains.values()), name="predicted", line_color=style.BLUE, showlegend=True)
    if measured:
        marker = {"size": 11, "color": style.RED}
        figure.add_scatter(x=list(measured), y=list(measured.values()), name="measured", mode="markers", marker=marker)
    figure.add_hline(1, line={"color": style.DARK, "dash": "dash"}, annotation_text="no draft")
    best = max(gains, key=gains.__getitem__)
    verdict = "The draft should pay" if gains[best] > 1 else "The draft should lose"
    finding = f"{verdict}: at best {style.times(gains[best])}, with {style.counted(best, 'proposal')} a round"
    if measured:
        finding = (
            f"At best {style.times(gains[best])} was predicted, and {style.times(max(measured.values()))} measured"
        )
    costs = f"A draft's step costs {draft_cost:.2f} plain steps, and a lap {lap_cost:.2f}."
    origin = f"Modelled, for an acceptance of {acceptance:.2f}. {costs}"
    top = 1.15 * max(1, *gains.values(), *(measured or {}).values())
    figure.update_layout(title=style.title(finding, origin), xaxis_dtick=1, yaxis_range=[0, top])
    return figure


def speculation(model: Model, draft: Model, prompt: str = _PROMPT) -> "Speculation":
    """A widget that generates with the draft, colours the text, and predicts the gain from the acceptance seen."""
    if not isinstance(model, Model) or not isinstance(draft, Model) or not isinstance(prompt, str):
        raise LabError("speculation takes a model and its draft, both from gpt2lab.load, and a prompt as a str.")
    return Speculation(model.using(draft=draft), draft, prompt)


class Speculation(Measuring):
    """`result` is the generation on show, and `figure` the figure."""

    def __init__(self, model: Model, draft: Model, prompt: str) -> None:
        super().__init__()
        share = draft_share(model.workspace, draft.workspace)
        self._models = {count: model.using(draft_tokens=count) for count in range(1, MOST_DRAFTED + 1)}
        self._asked: tuple[str, float, int, int] | None = None
        self._prompt = widgets.Text(prompt, description="Prompt", continuous_update=False, layout={"width": "98%"})
        self._temperature = dropdown("Temperature", [0.0, 0.5, 0.8, 1.0, 1.5], "190px", "90px")
        self._count = dropdown("Proposals", list(self._models), "170px", "80px")
        self._seed = dropdown("Seed", list(range(10)), "130px")
        self._temperature.value, self._count.value = 0.8, 3
        look = {"step": 0.01, "continuous_update": False, "style": {"description_width": "90px"}}
        self._draft_cost = widgets.FloatSlider(round(share, 2), max=1, description="Draft's step", **look)
        self._lap_cost = widgets.FloatSlider(1, min=1, max=3, description="Model's lap", **look)
        self._text = widgets.HTML()
        rows = [self._prompt], [self._temperature, self._count, self._seed], [self._draft_cost, self._lap_cost]
        self._start(rows, self._text)

    def _redraw(self) -> None:
        asked = prompt, temperature, count, seed = (
            self._prompt.value,
            self._temperature.value,
            self._count.value,
            self._seed.value,
        )
        if asked != self._asked:  # the costs change only the prediction
            self._asked, self._text.value = None, ""
            self._say("Generating...")
            self.result = self._models[count].generate(prompt, _NEW_TOKENS, temperature, seed=seed, ignore_eos=True)
            self._asked, self._text.value = asked, drafted_text(self._models[count], self.result).markup
        if not self.result.proposed:
            raise LabError("The context has no room for a proposal. Shorten the prompt.")
        acceptance = self.result.accepted / self.result.proposed
        self._canvas.draw(plot_draft_gain(acceptance, self._draft_cost.value, self._lap_cost.value))
