"""The commands that run a model, `generate` and `perplexity`, and the flags that choose it."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpt2lab.cli.common import (
    Commands,
    Parser,
    add_command,
    add_json,
    is_kernel_file,
    note,
    show,
    show_json,
    word_or_number,
)
from gpt2lab.course.kernel_files import load_variant
from gpt2lab.errors import KernelError, LabError
from gpt2lab.files import read_text
from gpt2lab.measure.kernel.check import check
from gpt2lab.model.model import Model, load
from gpt2lab.model.settings import Settings
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.variant import FLOAT32, Variant
from gpt2lab.runtime.detection import DEVICES


def add_model(parser: Parser) -> None:
    parser.add_argument("--model", default="gpt2", help="a hub name, a folder or a checkpoint file (default: gpt2)")
    devices = f"{', '.join(DEVICES)}, or emulator:CARD as in emulator:H100 (default: auto, which is cuda or else cpu)"
    parser.add_argument("--device", default="auto", help=devices)
    add_use(parser)


def add_use(parser: Parser) -> None:
    parser.add_argument(
        "--use",
        metavar="CHOICE",
        action="append",
        default=[],
        help="a kernel (matmul=naive, or FILE.cu), a setting (decoder=cached) or a preset (baseline); may be repeated",
    )


def load_model(arguments: argparse.Namespace, draft: str | None = None, **flags: int | None) -> Model:
    """The model that the arguments ask for. `flags` are settings that have a flag of their own in this command."""
    given = [f"{name}={value}" for name, value in flags.items() if value is not None]
    preset, settings = parse_use([*arguments.use, *given], has_draft=draft is not None)
    model = load(arguments.model, arguments.device)
    return model.using(preset, **settings, draft=None if draft is None else load(draft, model.device))


def parse_use(choices: Sequence[str], has_draft: bool = False) -> tuple[str | None, dict[str, Any]]:
    """The arguments of `Model.using`: a preset or None, and the settings by name. A file's kernel is checked."""
    presets = [choice for choice in choices if "=" not in choice and not is_kernel_file(choice)]
    if len(presets) > 1:
        raise LabError(f"--use takes one preset, not {' and '.join(presets)}. A kernel is named as OP=VARIANT.")
    preset = presets[0] if presets else None
    settings: dict[str, Any] = {}
    for name, value in (_setting(choice) for choice in choices if choice not in presets):
        if name in settings:
            raise LabError(f"{name} is given twice. Keep one.")
        settings[name] = value
    if "draft" in settings or ("draft_tokens" in settings and not has_draft):
        raise LabError("Name the draft with a flag of its own, as in `gpt2lab generate --draft distilgpt2`.")
    Settings(FLOAT32.name).changed(preset, settings)  # a misspelling shows now, before any model is downloaded
    for own in (value for value in settings.values() if isinstance(value, Variant)):
        if not (verdict := check(own)):
            raise KernelError(verdict.message)
    return preset, settings


def _setting(choice: str) -> tuple[str, Any]:
    name, _, text = choice.partition("=")
    if not is_kernel_file(choice):
        return name, word_or_number(text)
    own = load_variant(text if name in OPS else choice)
    return name if name in OPS else own.op, own


DEFAULT_PROMPT = "The fastest way to learn something new is"
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "repetition_penalty", "logprobs")
_JSON_FIELDS = ("text", "tokens", "finish_reason", "seconds_to_first_token", "tokens_per_second")


def _register_generate(commands: Commands) -> None:
    parser = add_command(commands, "generate", _run_generate, "continue a prompt, and print the text as it comes")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("prompt", metavar="PROMPT", nargs="?", help=f'default: "{DEFAULT_PROMPT}"')
    prompt.add_argument("--file", help="read the prompt from this text file")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="default: 50")
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top-k", metavar="K", type=int, help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, help="the same seed gives the same text on the same device")
    penalty = "divide the logits of tokens that are in the text already by R (default: 1, no penalty)"
    parser.add_argument("--repetition-penalty", metavar="R", type=float, help=penalty)
    parser.add_argument("--logprobs", action="store_true", help="list each new token's log-probability after the text")
    add_model(parser)
    parser.add_argument("--draft", metavar="MODEL", help="a smaller model that proposes tokens: the same text, sooner")
    add_json(parser)


def _run_generate(arguments: argparse.Namespace) -> int:
    prompt = _prompt(arguments)
    sampling = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    model = load_model(arguments, draft=arguments.draft)
    if arguments.json:
        result = model.generate(prompt, **sampling)
        fields = [
            *_JSON_FIELDS,
            *["logprobs"] * arguments.logprobs,
            *["proposed", "accepted"] * bool(model.settings.draft),
        ]
        show_json({field: getattr(result, field) for field in fields})
        return 0

    stream = model.stream(prompt, **sampling)
    show(prompt, end="")
    for piece in stream:
        show(piece, end="")
    show("")
    result = stream.result
    for token, logprob in zip(result.tokens, result.logprobs or (), strict=False):
        show(f"{logprob:9.4f} {token:6}" + (f"  {model.tokenizer.decode([token])!r}" if model.tokenizer else ""))
    speed = f", {result.tokens_per_second:,.1f} a second" if len(result.tokens) > 1 else ""
    note(f"Tokens: {len(result.tokens)}{speed}, on {model.device}. Finish reason: {result.finish_reason}.")
    if model.settings.draft:
        note(f"The draft proposed {result.proposed} of them, and {result.accepted} were accepted.")
    return 0


def _prompt(arguments: argparse.Namespace) -> str:
    if arguments.file is not None:
        return read_text(arguments.file)
    if arguments.prompt is None:
        return DEFAULT_PROMPT
    # In an ASCII locale, the bytes of a UTF-8 argument arrive as surrogates. This joins them into characters again.
    return arguments.prompt.encode(errors="surrogateescape").decode(errors="surrogateescape")


def _register_perplexity(commands: Commands) -> None:
    parser = add_command(commands, "perplexity", _run_perplexity, "print the model's perplexity on a text file")
    parser.add_argument("file", metavar="FILE", help="text in UTF-8, or in UTF-16 with a byte order mark")
    parser.add_argument("--stride", metavar="N", type=int, help="start a context every N tokens (default: no overlap)")
    parser.add_argument("--window", metavar="W", type=int, help="a token attends to itself and W tokens before it")
    parser.add_argument("--sinks", metavar="S", type=int, help="with a window, it attends to the first S tokens too")
    add_model(parser)
    add_json(parser)


def _run_perplexity(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.file)
    model = load_model(arguments, window=arguments.window, sinks=arguments.sinks)
    if model.tokenizer is None:
        raise LabError(f"{model.name} has no tokenizer to read text with. Put its tokenizer.json beside its weights.")
    ids = model.tokenizer.encode_array(text)
    note(f"Scoring {len(ids):,} tokens on {model.device}.")
    perplexity = model.perplexity(ids, stride=arguments.stride)
    if arguments.json:
        show_json({"perplexity": perplexity, "tokens": len(ids)})
    else:
        show(f"{perplexity:.3f}")
    return 0


def register(commands: Commands) -> None:
    _register_generate(commands)
    _register_perplexity(commands)
