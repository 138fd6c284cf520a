"""A progress bar on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def with_progress(items: Sequence[_Item], what: str, shown: bool) -> Iterable[_Item]:
    """A bar redraws its line, which only a terminal or a notebook can do. A file or a pipe gets none."""
    if not shown or not _can_redraw():
        return items
    from tqdm import tqdm  # slow to import

    return tqdm(items, what, leave=False, mininterval=0.5)


def _can_redraw() -> bool:
    notebook = sys.modules.get("ipykernel.iostream")
    if notebook and isinstance(sys.stderr, notebook.OutStream):
        return True
    return sys.stderr is not None and sys.stderr.isatty()
