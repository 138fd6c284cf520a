"""The launch of a kernel that is `--like` a shipped one: its parent's, fitted to what the file says and declares."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpt2lab.errors import KernelError
from gpt2lab.ops.formulas import evaluate, names_in
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.kernel_names import kernels_in, name_of
from gpt2lab.runtime.launch import Extent

Names = tuple[str, ...]


@dataclass(frozen=True)
class Inherited:
    """A launch function. `renamed` and `arguments` are by the name of the parent's kernel."""

    original: Callable[[Any], None]
    grid: str | None = None
    block: str | None = None
    shared_bytes: str | None = None
    renamed: tuple[tuple[str, str], ...] = ()
    arguments: tuple[tuple[str, tuple[int | str, ...]], ...] = ()  # each the place of the parent's, or else a scalar

    def __post_init__(self) -> None:
        self.names()

    def __call__(self, call: Any) -> None:
        self.original(_InheritedCall(call, self))

    def names(self) -> set[str]:
        """The sizes and parameters that the formulas use."""
        given = [(self.grid, 3), (self.block, 3), (self.shared_bytes, 1)]
        return {name for text, most in given if text is not None for name in names_in(text, most)}


def inheriting(parent: Variant, source: str = "", scalars: Names = (), **formulas: str) -> Variant:
    """The parent, with a launch that suits these formulas and this source. They fit the plain form, so `fusions` go."""
    theirs, own = kernels_in(parent.source or ""), kernels_in(source)
    renamed = (
        dict(zip(theirs, own, strict=True)) if len(theirs) == len(own) == 1 and theirs.keys() != own.keys() else {}
    )
    arguments = {
        name: order
        for name, declared in theirs.items()
        if (mine := own.get(renamed.get(name, name)))
        and (order := _by_name(declared.parameters, mine.parameters, scalars))
    }
    if not (formulas or renamed or arguments):
        return parent
    launch = Inherited(parent.launch, **formulas, renamed=tuple(renamed.items()), arguments=tuple(arguments.items()))
    return dataclasses.replace(parent, launch=launch, fusions=())


def _by_name(theirs: Names, own: Names, scalars: Names) -> tuple[int | str, ...] | None:
    """Where each of the file's parameters comes from, or None if they are simply the parent's, in its order.

    Arrays keep their order, whatever they are called. Scalars go by name if the lab knows all their names.
    """
    arrays = [place for place, each in enumerate(theirs) if _is_pointer(each)]
    places = {name_of(each): place for place, each in enumerate(theirs) if not _is_pointer(each)}
    names = [name_of(each) for each in own if not _is_pointer(each)]
    is_known = set(names) == places.keys() if len(own) == len(theirs) else {*places, *scalars}.issuperset(names)
    if not is_known or len(own) - len(names) != len(arrays):
        return None
    order = tuple(arrays.pop(0) if _is_pointer(each) else places.get(name_of(each), name_of(each)) for each in own)
    return None if order == tuple(range(len(theirs))) else order


def _is_pointer(parameter: str) -> bool:
    return "*" in parameter or "[" in parameter


class _InheritedCall:
    def __init__(self, call: Any, own: Inherited) -> None:
        self._call, self._own, self._launched = call, own, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def launch(self, kernel: str, grid: Extent, block: Extent, *arguments: Any, **options: Any) -> None:
        own = self._own
        if self._launched not in ("", kernel) and (own.grid or own.block or own.shared_bytes):
            raise KernelError(
                f"One launch shape cannot serve both {self._launched} and {kernel}. Give each a `launch` line instead."
            )
        self._launched = kernel
        if own.grid is not None:
            grid = evaluate(own.grid, self._call.value_of)
        if own.block is not None:
            block = evaluate(own.block, self._call.value_of)
        if own.shared_bytes is not None:
            (options["shared_bytes"],) = evaluate(own.shared_bytes, self._call.value_of)
        if order := dict(own.arguments).get(kernel):
            arguments = tuple(arguments[each] if isinstance(each, int) else self._call.value_of(each) for each in order)
        self._call.launch(dict(own.renamed).get(kernel, kernel), grid, block, *arguments, **options)
