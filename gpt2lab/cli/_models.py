"""The flags that choose a model, its device and its kernels."""

import argparse
from collections.abc import Sequence
from typing import Any

from gpt2lab._errors import LabError
from gpt2lab.cli._arguments import Parser
from gpt2lab.model._load import load
from gpt2lab.model._model import Model
from gpt2lab.model._settings import Settings
from gpt2lab.ops._precision import FLOAT32
from gpt2lab.runtime._devices import DEVICES

_WORDS = {"true": True, "false": False, "none": None}


def add_model(parser: Parser) -> None:
    parser.add_argument("--model", default="gpt2", help="a hub name, a folder or a checkpoint file (default: gpt2)")
    parser.add_argument("--device", default="auto", choices=DEVICES, help="default: auto, which is cuda or else cpu")
    add_use(parser)


def add_use(parser: Parser) -> None:
    parser.add_argument(
        "--use",
        metavar="CHOICE",
        action="append",
        default=[],
        help="a kernel (matmul=naive), a setting (decoder=cached) or a preset (baseline); may be repeated",
    )


def load_model(arguments: argparse.Namespace, **flags: int | None) -> Model:
    """The model that the arguments ask for. `flags` are settings that have a flag of their own in this command."""
    given = [f"{name}={value}" for name, value in flags.items() if value is not None]
    preset, settings = parse_use([*arguments.use, *given])
    return load(arguments.model, arguments.device).using(preset, **settings)


def parse_use(choices: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """The arguments of `Model.using`: a preset or None, and the settings by name."""
    presets = [choice for choice in choices if "=" not in choice]
    if len(presets) > 1:
        raise LabError(f"--use takes one preset, not {' and '.join(presets)}. A kernel is named as OP=VARIANT.")
    preset = presets[0] if presets else None
    settings: dict[str, Any] = {}
    for name, text in (choice.split("=", 1) for choice in choices if "=" in choice):
        if name in settings:
            raise LabError(f"{name} is given twice. Keep one.")
        settings[name] = _value(text)
    Settings(FLOAT32.name).changed(preset, settings)  # a misspelling shows now, before any model is downloaded
    return preset, settings


def _value(text: str) -> Any:
    try:
        return int(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)
