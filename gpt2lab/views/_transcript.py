"""Prompts, generated text and messages as HTML, in which they stay text."""

from collections.abc import Sequence
from html import escape

from gpt2lab.views import _style
from gpt2lab.views._decoder_runs import DecoderRun
from gpt2lab.views._style import figures

_MUTED = "color: var(--jp-ui-font-color2, #5f6b78)"
_ERROR = "color: var(--jp-error-color1, #c62828)"
_ENDINGS = {"eos": "ended by the model", "context": "the context is full"}


def message(text: str, *, error: bool = False) -> str:
    return _block(escape(text), _ERROR if error else _MUTED, role="alert" if error else "status")


def transcript(prompt: str, decoders: Sequence[str], runs: Sequence[DecoderRun]) -> str:
    """A card for each decoder, side by side. One that has not started shows the prompt alone."""
    started = {run.decoder: run for run in runs}
    cards = "".join(_card(prompt, decoder, started.get(decoder)) for decoder in decoders)
    return f'<div style="display: flex; gap: 16px">{cards}</div>'


def agreement(first: DecoderRun, second: DecoderRun) -> str:
    """Whether two finished runs wrote the same tokens, in words."""
    ours, theirs = first.result.tokens, second.result.tokens
    if ours == theirs:
        return "Both decoders wrote the same tokens."
    shared = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    fork = 1 + (min(len(ours), len(theirs)) if shared is None else shared)
    return f"The texts part at new token {fork}. Decoders round differently, which can tip a near tie."


def _card(prompt: str, decoder: str, run: DecoderRun | None) -> str:
    heading = _block(f'<b>{escape(decoder)}</b> <span style="{_MUTED}">{_summary(run)}</span>', "margin-bottom: 8px")
    continuation = escape(run.result.text) if run else ""
    text = _block(f'<span style="{_MUTED}">{escape(prompt)}</span>{continuation}', "margin-bottom: auto")
    # A reversed column keeps its end in view as the text grows, with no script.
    window = (
        f'<div style="display: flex; flex-direction: column-reverse; height: 10.5em; overflow-y: auto">{text}</div>'
    )
    style = f"flex: 1; min-width: 0; padding: 4px 10px; border-left: 4px solid {_style.colour(decoder)}"
    return f'<div style="{style}">{heading}{window}</div>'


def _summary(run: DecoderRun | None) -> str:
    if run is None:
        return ""
    result = run.result
    parts = [f"{len(result.tokens):,} new", f"first after {figures(1e3 * result.seconds_to_first_token)} ms"]
    if run.step_seconds:
        parts.append(f"then {figures(result.tokens_per_second)} tokens/s")
    if result.finish_reason in _ENDINGS:
        parts.append(_ENDINGS[result.finish_reason])
    return ", ".join(parts)


def _block(markup: str, style: str, role: str = "none") -> str:
    """The two classes keep MathJax 2 and 3 from reading dollars and backslashes as TeX."""
    style = f"white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.5; {style}"
    return f'<div class="tex2jax_ignore mathjax_ignore" role="{role}" style="{style}">{markup}</div>'
