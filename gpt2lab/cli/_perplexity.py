"""gpt2lab perplexity: score a text file."""

import argparse

from gpt2lab._errors import LabError
from gpt2lab._files import read_text
from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.cli._models import add_model, load_model


def register(commands: Commands) -> None:
    parser = add_command(commands, "perplexity", run, "print the model's perplexity on a text file")
    parser.add_argument("file", metavar="FILE", help="text in UTF-8, or in UTF-16 with a byte order mark")
    parser.add_argument("--stride", metavar="N", type=int, help="start a context every N tokens (default: no overlap)")
    parser.add_argument("--window", metavar="W", type=int, help="a token attends to itself and W tokens before it")
    parser.add_argument("--sinks", metavar="S", type=int, help="with a window, it attends to the first S tokens too")
    add_model(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    text = read_text(arguments.file)
    model = load_model(arguments, window=arguments.window, sinks=arguments.sinks)
    if model.tokenizer is None:
        raise LabError(f"{model.name} has no tokenizer to read text with. Put its tokenizer.json beside its weights.")
    ids = model.tokenizer._encode_array(text)
    note(f"Scoring {len(ids):,} tokens on {model.device}.")
    perplexity = model.perplexity(ids, stride=arguments.stride)
    if arguments.json:
        show_json({"perplexity": perplexity, "tokens": len(ids)})
    else:
        show(f"{perplexity:.3f}")
    return 0
