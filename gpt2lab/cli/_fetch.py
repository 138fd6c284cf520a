"""gpt2lab fetch: download a model now, for a machine that will have no network."""

import argparse

from gpt2lab.cli._arguments import Commands, add_command, add_json, note, show, show_json
from gpt2lab.model import _hub
from gpt2lab.model._checkpoint import read_checkpoint
from gpt2lab.model._hub import Snapshot


def register(commands: Commands) -> None:
    parser = add_command(commands, "fetch", run, "download a model's latest weights, for use with no network")
    parser.add_argument("model", metavar="MODEL", nargs="?", default="gpt2", help="a hub name (default: gpt2)")
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    """It reads the model as `load` does, so whatever `load` will need is here and is whole."""
    repository = _hub.hub_repository(arguments.model)
    read_checkpoint(arguments.model, refresh=True)
    snapshot = Snapshot.current(repository, None) if repository else None
    path = str(snapshot.folder if snapshot else _hub.local_path(arguments.model))
    note(f"{arguments.model} now loads with no network.")
    if arguments.json:
        show_json({"model": arguments.model, "path": path})
    else:
        show(path)
    return 0
