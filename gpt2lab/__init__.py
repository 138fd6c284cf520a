"""A lab for making GPT-2 fast on a GPU, one CUDA kernel at a time."""

from typing import Any

from gpt2lab.checkpoints.config import Config
from gpt2lab.checkpoints.tokenizer import Tokenizer
from gpt2lab.course.exercises import Exercise, Grade, exercise
from gpt2lab.course.kernel_files import load_variant
from gpt2lab.errors import KernelError, LabError
from gpt2lab.measure.comparison import Comparison, compare
from gpt2lab.measure.instruments import benchmark, estimate, traffic
from gpt2lab.measure.kernel.check import Check, check
from gpt2lab.measure.results import Benchmark, Estimate, Traffic
from gpt2lab.model.continuation import Generation
from gpt2lab.model.generation import Stream
from gpt2lab.model.model import Model, load, random_model
from gpt2lab.model.plan import Plan
from gpt2lab.model.prefill import DeviceLogits
from gpt2lab.model.scoring import Score
from gpt2lab.ops.catalogue import variant, variants
from gpt2lab.ops.direct import run
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.emulated import emulate
from gpt2lab.runtime.launch import TensorMap

__all__ = [
    "Benchmark",
    "Check",
    "Comparison",
    "Config",
    "DeviceLogits",
    "Estimate",
    "Exercise",
    "Generation",
    "Grade",
    "KernelError",
    "LabError",
    "Model",
    "Plan",
    "Score",
    "Stream",
    "TensorMap",
    "Tokenizer",
    "Traffic",
    "Variant",
    "benchmark",
    "check",
    "compare",
    "emulate",
    "estimate",
    "exercise",
    "load",
    "load_variant",
    "random_model",
    "run",
    "traffic",
    "variant",
    "variants",
]


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext gpt2lab` adds the magic `%%kernel`."""
    from gpt2lab.course.magic import KernelMagics

    shell.register_magics(KernelMagics)
