"""Small kernels that keep a model's books. They are no ops, as there is nothing in them to choose or to tune."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gpt2lab.files import KERNELS
from gpt2lab.runtime.launch import Extent, checked_launch
from gpt2lab.runtime.program import Program


def add_routine(
    program: Program,
    path: str,
    on_host: Callable[..., object],
    grid: Extent,
    block: Extent,
    *arguments: Any,
    **defines: int | str,
) -> None:
    """Add kernels/`path`.cu, whose kernel has the file's name. On `cpu`, `on_host` gets the same arguments."""
    if program.device.runs_kernels:
        add_kernel(program, path, grid, block, *arguments, **defines)
    else:
        folder, name = path.split("/")
        program.add(f"{name}: {folder}/numpy", partial(on_host, *arguments))


def add_kernel(program: Program, path: str, grid: Extent, block: Extent, *arguments: Any, **defines: int | str) -> None:
    name, threads = path.split("/")[1], {"THREADS": block} if isinstance(block, int) else {}
    kernel = program.kernel(_source(path), name, f"{path}.cu", {**threads, **defines})
    program.add_launch(f"{name}: {path}", checked_launch(program.device, kernel, grid, block, arguments))


@cache
def _source(path: str) -> str:
    return (KERNELS / f"{path}.cu").read_text(encoding="utf-8")
