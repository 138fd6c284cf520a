"""Run decoders on one prompt, and plot the time of each token against the length of the sequence."""

import secrets
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.model.continuation import Generation
from gpt2lab.model.inputs import Prompt, is_batch, token_array
from gpt2lab.model.model import Model
from gpt2lab.model.settings import DECODERS
from gpt2lab.runtime.detection import open_device
from gpt2lab.views import style
from gpt2lab.views.style import figures

_LEGENDS = {name: f"{name}: {'' if decoder.keeps_cache else 'no '}KV cache" for name, decoder in DECODERS.items()}
_LAST_STEPS = 7  # the finding is a median over this many lengths, so that one slow token cannot change it
_LEAST_RATIO = 1.2  # closer than this, two decoders are called alike


@dataclass(frozen=True)
class DecoderRun:
    """One decoder's generation, timed live."""

    decoder: str
    machine: str  # the GPU's name, or "the CPU"
    precision: str
    prompt_tokens: int
    result: Generation

    @property
    def step_seconds(self) -> dict[int, float]:
        """Each step's time, by the number of tokens that it followed.

        The first new token is left out: its time includes the prompt's pass, which every decoder has to make.
        """
        return dict(enumerate(self.result.token_seconds[1:], start=self.prompt_tokens + 1))


def time_decoders(
    model: Model, prompt: Prompt, *, decoders: Sequence[str] = ("cached", "recompute"), **options: Any
) -> list[DecoderRun]:
    """Continue a str or a list of ids with each decoder. `options` are `Model.generate`'s, with one seed for all."""
    return list({run.decoder: run for run in stream_decoders(model, prompt, decoders, **options)}.values())


def stream_decoders(
    model: Model, prompt: Prompt, decoders: Sequence[str], **options: Any
) -> Generator[DecoderRun, None, None]:
    """The run in progress, after each of its tokens and once more when it has finished."""
    prompt_tokens = count_prompt(model, prompt)
    if isinstance(decoders, str) or not decoders:
        raise LabError(f'decoders must be a list of names, such as ["cached", "recompute"], not {decoders!r}.')
    if options.get("seed") is None:
        options["seed"] = secrets.randbits(32)
    machine = open_device(model.device).description

    contenders = {decoder: model.using(decoder=decoder) for decoder in decoders}  # a wrong name fails before any work
    for decoder, contender in contenders.items():
        stream = contender.stream(prompt, **options)
        for _ in stream:
            yield DecoderRun(decoder, machine, contender.precision, prompt_tokens, stream.result)
        yield DecoderRun(decoder, machine, contender.precision, prompt_tokens, stream.result)


def count_prompt(model: Model, prompt: Prompt) -> int:
    """The number of tokens that a run starts from. Refuses a model or a prompt that cannot be timed."""
    if not isinstance(model, Model):
        raise LabError(f"model must come from gpt2lab.load(), and this is a {type(model).__name__}.")
    if model.device == "emulator":
        raise LabError('The emulator cannot time anything. Load the model with device="cuda" or device="cpu".')
    if is_batch(prompt):
        raise LabError("The prompt must be one str or one list of token ids, not a batch.")
    if not isinstance(prompt, str):
        length = len(token_array(prompt, model.config.vocabulary))
    elif model.tokenizer is None:
        raise LabError("This model has no tokenizer, so it cannot continue a text. Use one from gpt2lab.load().")
    else:
        length = len(model.tokenizer.encode(prompt))
    return max(length, 1)  # an empty prompt starts from the end-of-text token


class _Line(NamedTuple):
    decoder: str
    where: str  # the machine and the precision, if they differ between lines
    milliseconds: dict[int, float]  # by length


def plot_decoders(runs: Sequence[DecoderRun]) -> go.Figure:
    """Plot what `time_decoders` returned. Runs of one decoder from prompts of several lengths join into one line."""
    if not isinstance(runs, Sequence) or not all(isinstance(run, DecoderRun) for run in runs):
        raise LabError("plot_decoders takes the list of runs that time_decoders returns.")
    lines = _lines(runs)
    figure = style.empty_figure(x="Length of the sequence so far (tokens)", y="Time for the next token (ms)")
    for line in lines:
        figure.add_scatter(
            x=list(line.milliseconds),
            y=list(line.milliseconds.values()),
            name=style.plain(_LEGENDS.get(line.decoder, line.decoder) + line.where),
            mode="lines+markers",
            line_color=style.colour(line.decoder + line.where),
            marker_size=5,
            yhoverformat=".3~r",
        )
    title = style.title(_finding(lines), _origin(runs))
    return figure.update_layout(title=title, showlegend=True, hovermode="x unified", yaxis_rangemode="tozero")


def _lines(runs: Sequence[DecoderRun]) -> list[_Line]:
    """A length that was timed more than once gets the median."""
    mixed = len({(run.machine, run.precision) for run in runs}) > 1
    groups: dict[tuple[str, str], dict[int, list[float]]] = {}
    for run in runs:
        times = groups.setdefault((run.decoder, f" ({run.machine}, {run.precision})" if mixed else ""), {})
        for length, seconds in run.step_seconds.items():
            times.setdefault(length, []).append(1e3 * seconds)
    return [_Line(*key, {length: median(times[length]) for length in sorted(times)}) for key, times in groups.items()]


def _finding(lines: Sequence[_Line]) -> str:
    """The slowest line against the quickest, at the greatest length that all have reached."""
    timed = {line.decoder + line.where: line.milliseconds for line in lines if line.milliseconds}
    if not timed:
        return "No decode step has been timed yet"
    common = set.intersection(*map(set, timed.values()))
    if not common:
        return "These runs have no length in common"
    longest = max(common)
    last = common.intersection(range(longest, longest - _LAST_STEPS, -1))
    times = {name: median(steps[length] for length in last) for name, steps in timed.items()}
    quick, *others = sorted(times, key=times.__getitem__)
    where = f"Near {longest:,} tokens"
    if not others:
        return f"{where}, {quick} takes {figures(times[quick])} ms a token"
    slow = others[-1]
    ratio = times[slow] / times[quick]
    both = f"{figures(times[slow])} against {figures(times[quick])} ms"
    if ratio < _LEAST_RATIO:
        return f"{where}, {slow} takes about as long as {quick}: {both}"
    return f"{where}, {slow} takes {ratio:.1f} times as long as {quick}: {both}"


def _origin(runs: Sequence[DecoderRun]) -> str:
    if not runs:
        return "Times will be live, from this machine."
    machines = " and ".join(dict.fromkeys(f"{run.machine} in {run.precision}" for run in runs))
    return f"Live, on {machines}. The first new token, which includes the prompt's pass, is left out."
