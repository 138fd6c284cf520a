"""A progress bar, on a terminal or in a notebook."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO, TypeVar

_Item = TypeVar("_Item")


def with_progress(items: Sequence[_Item], what: str, shown: bool) -> Iterable[_Item]:
    """A bar redraws its line, which only a terminal or a notebook can do. A file or a pipe gets none."""
    if not shown or not (screen := _screen()):
        return items
    from tqdm import tqdm  # slow to import

    return tqdm(items, what, leave=False, file=screen, mininterval=0.5)


def _screen() -> TextIO | None:
    notebook = sys.modules.get("ipykernel.iostream")
    if notebook and isinstance(sys.stdout, notebook.OutStream):
        return sys.stdout  # standard error would leave a red band
    return sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None
