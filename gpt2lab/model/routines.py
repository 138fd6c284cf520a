"""Small kernels that keep a model's books. They are no ops, as there is nothing in them to choose or to tune."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gpt2lab.files import KERNELS
from gpt2lab.runtime.launch import Extent, checked_launch
from gpt2lab.runtime.program import Program


def add_routine(
    program: Program, path: str, on_host: Callable[..., object], grid: Extent, threads: int, *arguments: Any
) -> None:
    """Add kernels/`path`.cu, whose kernel has the file's name. On `cpu`, `on_host` gets the same arguments."""
    folder, name = path.split("/")
    if not program.device.runs_kernels:
        program.add(f"{name}: {folder}/numpy", partial(on_host, *arguments))
        return
    kernel = program.kernel(_source(path), name, f"{path}.cu", {"THREADS": threads})
    program.add_launch(f"{name}: {path}", checked_launch(program.device, kernel, grid, threads, arguments, 0))


@cache
def _source(path: str) -> str:
    return (KERNELS / f"{path}.cu").read_text(encoding="utf-8")
