"""Read what torch.save writes: transformers' pytorch_model.bin, nanoGPT's ckpt.pt, and state dicts at large.

Such a file is a pickle, which can run any code as it loads. So only PyTorch's own restricted reader ever opens one.
"""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpt2lab._errors import LabError
from gpt2lab._install import install_command
from gpt2lab.model._config import Config, config_from_transformers
from gpt2lab.model._tensors import Stored, bfloat16, settings_from_shapes

_SAFE_VERSION = "2.10"  # before it, a crafted file can run code in spite of weights_only=True (CVE-2026-24747)
# Where training scripts put the weights and the model's shape, likeliest first.
_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "module")
_SHAPE_KEYS = ("model_args", "config", "model_config", "hyper_parameters", "args")


def wrote(start: bytes) -> bool:
    """Whether a file that starts so may be torch.save's: a zip archive, or before PyTorch 1.6 a bare pickle."""
    return start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def safe_pytorch(what: object) -> Any:
    """The torch module, if it can read a pickle safely. `what` is the file that needs it."""
    from packaging.version import Version

    try:
        import torch
    except (ImportError, OSError) as error:
        found = f"importing it failed ({error})"
    else:
        if Version(torch.__version__) >= Version(_SAFE_VERSION):
            return torch
        found = f"this one is {torch.__version__}"
    raise LabError(
        f"{what} is in PyTorch's format. Reading that safely needs PyTorch {_SAFE_VERSION} or later, and {found}. "
        f"Save the model as safetensors (save_pretrained() does), or run: {install_command('peers')}"
    )


def read(file: Path) -> Stored:
    torch = safe_pytorch(file)
    try:
        content = _load(torch, file)
        tensors = {
            name: _as_array(torch, value)
            for name, value in _state_dict(torch, content, file).items()
            if isinstance(name, str) and torch.is_tensor(value) and value.is_floating_point()
        }
    except LabError:
        raise
    except pickle.UnpicklingError as error:
        raise LabError(
            f"{file} is damaged, or holds Python objects besides tensors, and loading those could run any code. "
            "Where it was made, save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # PyTorch reports damage as almost any type of error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise LabError(f"{file} is cut off or damaged ({reason}). Download or save it again.") from error
    return Stored(tensors, _config(content, tensors, file))


def _load(torch: Any, file: Path) -> Any:
    """A script's own class of settings, such as GPTConfig, is never imported: a plain namespace takes its fields."""
    is_archive = zipfile.is_zipfile(file)
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_archive else []
    stand_ins = [(SimpleNamespace, name) for name in classes if name.endswith(("Config", "argparse.Namespace"))]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        # With mmap, an optimizer's state, which is twice the size of the weights, is never read.
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_archive)


def _state_dict(torch: Any, content: Any, file: Path) -> Mapping[Any, Any]:
    """The file's mapping from names to tensors: under a usual key, else under any other, else at the top."""
    if isinstance(content, Mapping):
        inner = [content[key] for key in (*_WEIGHT_KEYS, *content) if isinstance(content.get(key), Mapping)]
        for mapping in (*inner, content):
            names = [name for name, each in mapping.items() if isinstance(name, str) and torch.is_tensor(each)]
            if any("." in name or "/" in name for name in names):
                return mapping
    raise LabError(f"{file} holds no model's weights. Name the file that has its state_dict().")


def _as_array(torch: Any, tensor: Any) -> np.ndarray:
    """A copy, because a training run may write over the mapped file at any time."""
    tensor = tensor.detach()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16()).copy()
    return tensor.numpy().copy()


def _config(content: Mapping[Any, Any], tensors: Mapping[str, np.ndarray], file: Path) -> Config | None:
    """The shape, if the file has the settings of nanoGPT or its kin. The tensors themselves tell the sizes."""
    for key in _SHAPE_KEYS:
        settings = vars(found) if isinstance(found := content.get(key), SimpleNamespace) else found
        if isinstance(settings, Mapping) and "n_head" in settings:
            usual = {"activation_function": "gelu"} if key == "model_args" else {}  # that key is nanoGPT's
            try:
                return config_from_transformers({**usual, **settings, **settings_from_shapes(tensors.items())})
            except LabError as error:
                raise LabError(f"{file}: {error}") from error
    return None
