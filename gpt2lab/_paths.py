"""Where the package finds its kernels, notebooks and data, and where it keeps what it caches."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
NOTEBOOKS = _ROOT / "notebooks"
DATA = _ROOT / "data"


def home() -> Path:
    """For a user who has none, as in some containers, a path under which nothing can be found or written."""
    try:
        return Path.home()
    except RuntimeError:
        return Path(os.devnull)


def cache_folder() -> Path:
    """Files here can be deleted at any time: they are made again when needed."""
    if chosen := os.environ.get("GPT2LAB_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or home() / ".cache") / "gpt2lab"
