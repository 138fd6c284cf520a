"""gpt2lab generate: continue a prompt."""

import argparse

from gpt2lab._files import read_text
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.cli._models import add_model, load_model

DEFAULT_PROMPT = "The fastest way to learn something new is"
_SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
_JSON_FIELDS = ("text", "tokens", "finish_reason", "seconds_to_first_token", "tokens_per_second")


def register(commands: Commands) -> None:
    parser = add_command(commands, "generate", run, "continue a prompt, and print the text as it comes")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("prompt", metavar="PROMPT", nargs="?", help=f'default: "{DEFAULT_PROMPT}"')
    prompt.add_argument("--file", help="read the prompt from this text file")
    parser.add_argument("--max-new-tokens", metavar="N", type=int, help="default: 50")
    parser.add_argument("--temperature", metavar="T", type=float, help="0 is greedy (default: 0.8)")
    parser.add_argument("--top-k", metavar="K", type=int, help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", metavar="P", type=float, help="sample from the likeliest tokens that add up to P")
    parser.add_argument("--seed", type=int, help="the same seed gives the same text on the same device")
    add_model(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    prompt = _prompt(arguments)
    sampling = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    model = load_model(arguments)
    if arguments.json:
        result = model.generate(prompt, **sampling)
        show_json({field: getattr(result, field) for field in _JSON_FIELDS})
        return 0

    stream = model.stream(prompt, **sampling)
    show(prompt, end="")
    for piece in stream:
        show(piece, end="")
    show("")
    result = stream.result
    speed = f", {result.tokens_per_second:,.1f} a second" if len(result.tokens) > 1 else ""
    note(f"Tokens: {len(result.tokens)}{speed}, on {model.device}. Finish reason: {result.finish_reason}.")
    return 0


def _prompt(arguments: argparse.Namespace) -> str:
    if arguments.file is not None:
        return read_text(arguments.file)
    if arguments.prompt is None:
        return DEFAULT_PROMPT
    # In an ASCII locale, the bytes of a UTF-8 argument arrive as surrogates. This joins them into characters again.
    return arguments.prompt.encode(errors="surrogateescape").decode(errors="surrogateescape")
