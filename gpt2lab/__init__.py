"""A lab for making GPT-2 fast on a GPU, one CUDA kernel at a time."""

from typing import Any

from gpt2lab._errors import KernelError, LabError
from gpt2lab.measure._check import Check, check
from gpt2lab.measure._compare import Comparison, compare
from gpt2lab.measure._exercise import Exercise, Grade, exercise
from gpt2lab.measure._instruments import benchmark, traffic
from gpt2lab.measure._results import Benchmark, Traffic
from gpt2lab.model._config import Config
from gpt2lab.model._continuation import Generation
from gpt2lab.model._generation import Stream
from gpt2lab.model._load import load, random_model
from gpt2lab.model._model import Model
from gpt2lab.model._plan import Plan
from gpt2lab.model._prefill import DeviceLogits
from gpt2lab.model._tokenizer import Tokenizer
from gpt2lab.ops._catalogue import variant, variants
from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._emulated import emulate

__all__ = [
    "Benchmark",
    "Check",
    "Comparison",
    "Config",
    "DeviceLogits",
    "Exercise",
    "Generation",
    "Grade",
    "KernelError",
    "LabError",
    "Model",
    "Plan",
    "Stream",
    "Tokenizer",
    "Traffic",
    "Variant",
    "benchmark",
    "check",
    "compare",
    "emulate",
    "exercise",
    "load",
    "random_model",
    "traffic",
    "variant",
    "variants",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext gpt2lab` adds the magic `%%kernel`."""
    from gpt2lab.views._magic import KernelMagics

    shell.register_magics(KernelMagics)
