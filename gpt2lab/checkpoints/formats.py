"""Weight files: which of a folder's files they are, and the readers for safetensors, llm.c and PyTorch."""

import math
import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from gpt2lab.checkpoints.config import Config, config_from_transformers, settings_beside
from gpt2lab.checkpoints.tensors import Stored, bfloat16, saved_name, settings_from_shapes
from gpt2lab.errors import LabError
from gpt2lab.files import read_json, refuse_lfs_pointer
from gpt2lab.install import install_command

# What transformers calls the weights: one file, or an index of shards.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PYTORCH = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# What PEFT saves. Any one of them shows that the weights beside it are not the whole model.
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

_PYTORCH_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".tar")
ENDINGS = (".safetensors", *_PYTORCH_ENDINGS)
_OTHER_FORMATS = {".gguf": "GGUF", ".h5": "Keras", ".index": "TensorFlow", ".msgpack": "Flax", ".onnx": "ONNX"}
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")  # how such files' names begin
_FLOATS = ("F32", "F16", "BF16", "F64")
_LLMC_MODEL = 20240326
# The magic numbers of the other files that llm.c names .bin.
_LLMC_OTHERS = {20240327: "debug state", 20240328: "tokenizer", 20240520: "training data", 20240527: "optimizer state"}
_LLMC_HEADER_BYTES = 4 * 256
_LLMC_FLOAT32, _LLMC_BFLOAT16 = 3, 5  # the header's version
_SAFE_VERSION = "2.10"  # before it, a crafted file can run code in spite of weights_only=True (CVE-2026-24747)
# Where training scripts put the weights and the model's shape, likeliest first.
_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict", "module")
_SHAPE_KEYS = ("model_args", "config", "model_config", "hyper_parameters", "args")
_VALUE_MODULES = ("numpy.", "pathlib.", "datetime.")  # of a best loss, a generator's state, a folder or a date


def weight_files(path: Path) -> list[Path]:
    """The files that hold the weights of `path`: a model's folder, its one file, an index, or any of its shards."""
    refuse_adapter(path if path.is_dir() else path.parent)
    if path.is_dir():
        path = _weights_in(path)
    elif path.name == "config.json":
        path = _weights_in(path.parent)
    elif "-of-" in path.name:
        path = next((index for index in _indexes(path.parent) if path.name in shard_names(index)), path)
    if not is_index(path):
        return [path]
    shards = [path.parent / name for name in shard_names(path)]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise LabError(f"{path.parent} lacks {', '.join(missing)}, which {path.name} lists. Copy or download it.")
    return shards


def refuse_adapter(folder: Path) -> None:
    if found := [name for name in ADAPTER if (folder / name).exists()]:
        raise LabError(
            f"{folder} holds an adapter ({', '.join(found)}), which gpt2lab does not apply. Save the result of PEFT's "
            "merge_and_unload() in a new folder. To run weights without the adapter, copy them to a folder with none."
        )


def read_weights(file: Path) -> Stored:
    """The first bytes tell the format: llm.c and PyTorch both name their files .bin."""
    start = _start(file)
    refuse_lfs_pointer(file, start)
    if file.suffix == ".safetensors" or start[7:9] == b"\0{":
        return _read_safetensors(file)
    if _is_llmc(start):
        return _read_llmc(file)
    if _is_pytorch(start):
        return _read_pytorch(file)
    _refuse_other_format(file)
    raise LabError(
        f"{file} is not a safetensors, PyTorch or llm.c checkpoint, or its start is damaged. "
        "Name the model's folder, or download or save the file again."
    )


def is_index(file: Path) -> bool:
    return file.suffix == ".json" and ".index" in file.suffixes


def shard_names(index: Path) -> list[str]:
    """The names of the files that an index lists. They lie beside it."""
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise LabError(f"{index} has no weight_map that names files beside it. Download or save the model again.")
    return sorted(set(names))


def _weights_in(folder: Path) -> Path:
    """transformers' own names come first. Failing those, there must be just one file that can be meant."""
    for name in (*SAFETENSORS, *PYTORCH):
        if (folder / name).exists():
            return folder / name

    files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))
    safetensors = [file for file in files if file.suffix == ".safetensors" and _may_be_model(file)]
    found = list(_indexes(folder)) or safetensors or [file for file in files if _may_be_model(file)]
    found = found or [file for file in files if file.name.endswith(("_ft.pkl", "_fs.pkl"))]  # DialoGPT's release
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(file.name for file in found[:4]) + (", ..." if len(found) > 4 else "")
        raise LabError(f"{folder} holds several checkpoints ({names}). Name one file, or add the index of the shards.")
    for file in files:
        _refuse_other_format(file)
    inner = sorted([*folder.glob("*/config.json"), *folder.glob("snapshots/*/config.json")])
    raise LabError(
        f"{folder} holds no model.safetensors or other checkpoint. Name the folder that has the model's weights"
        + (f", such as {inner[-1].parent}." if inner else ".")
    )


def _indexes(folder: Path) -> Iterator[Path]:
    return (file for file in sorted(folder.glob("*.json")) if is_index(file) and not file.name.startswith("."))


def _may_be_model(file: Path) -> bool:
    if file.suffix not in ENDINGS or file.name.startswith(_TRAINING_STATE):
        return False
    return not _is_llmc(start := _start(file)) or _is_llmc_model(start)


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(64)


def _refuse_other_format(file: Path) -> None:
    if file.suffix in _OTHER_FORMATS:
        raise LabError(
            f"{file} is a {_OTHER_FORMATS[file.suffix]} file, which gpt2lab does not read. "
            "Load the model in transformers, write it with save_pretrained(), and name that folder."
        )


def _read_safetensors(file: Path) -> Stored:
    """Each tensor keeps the dtype that it was saved in."""
    try:
        with safe_open(file, framework="numpy") as tensors:
            dtypes = {name: tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
            if "BF16" in dtypes.values():
                bfloat16()
            return Stored({name: tensors.get_tensor(name) for name, dtype in dtypes.items() if dtype in _FLOATS})
    except (SafetensorError, ValueError) as error:
        raise LabError(f"{file} is cut off or damaged ({error}). Download or save it again.") from error


def _is_llmc(start: bytes) -> bool:
    """Whether a file that starts so is one of llm.c's."""
    return _is_llmc_model(start) or _magic(start) in _LLMC_OTHERS


def _is_llmc_model(start: bytes) -> bool:
    return _magic(start) == _LLMC_MODEL


def _read_llmc(file: Path) -> Stored:
    """llm.c writes a header of 256 integers, then each kind of tensor for all the layers together."""
    with file.open("rb") as opened:
        config, padded, dtype = _read_llmc_header(file, opened.read(_LLMC_HEADER_BYTES))
        shapes = _llmc_shapes(config, padded)
        size = file.stat().st_size
        expected = _LLMC_HEADER_BYTES + dtype.itemsize * sum(map(math.prod, shapes.values()))
        if size != expected:
            raise LabError(
                f"{file} is cut off or damaged: it has {size:,} bytes, and its header implies {expected:,}. "
                "Download or save it again."
            )
        blocks = {name: np.fromfile(opened, dtype, math.prod(shape)).reshape(shape) for name, shape in shapes.items()}

    blocks["wte"] = blocks["wte"][: config.vocabulary]
    tensors: dict[str, np.ndarray] = {}
    for name, block in blocks.items():
        if name.startswith("*"):
            tensors |= {saved_name(name.replace("*", str(layer))): tensor for layer, tensor in enumerate(block)}
        else:
            tensors[saved_name(name)] = block
    return Stored(tensors, config)


def _magic(start: bytes) -> int:
    return int.from_bytes(start[:4], "little")


def _read_llmc_header(file: Path, header: bytes) -> tuple[Config, int, np.dtype]:
    if not _is_llmc_model(header):
        raise LabError(
            f"{file} is llm.c's {_LLMC_OTHERS[_magic(header)]}, not a model. Name one such as gpt2_124M.bin."
        )
    if len(header) < _LLMC_HEADER_BYTES:
        raise LabError(f"{file} is cut off inside its header. Download or save it again.")
    _, version, context, vocabulary, layers, heads, width, padded = np.frombuffer(header, "<i4", 8).tolist()
    if version not in (_LLMC_FLOAT32, _LLMC_BFLOAT16):
        raise LabError(
            f"{file} is in version {version} of llm.c's format, and gpt2lab reads {_LLMC_FLOAT32} (float32) and "
            f"{_LLMC_BFLOAT16} (bfloat16). Write it again with llm.c's train_gpt2.py."
        )
    try:
        config = Config(layers=layers, heads=heads, width=width, context=context, vocabulary=vocabulary)
        if padded < vocabulary:
            raise LabError(f"The padded vocabulary ({padded}) is smaller than the vocabulary ({vocabulary}).")
    except LabError as error:
        raise LabError(f"{file} has a damaged header. {error} Download or save it again.") from None
    return config, padded, np.dtype("<f4") if version == _LLMC_FLOAT32 else bfloat16()


def _llmc_shapes(config: Config, padded: int) -> dict[str, tuple[int, ...]]:
    """The file's blocks in order. A name with a * holds that tensor of every layer."""
    L, C = config.layers, config.width
    shapes: dict[str, tuple[int, ...]] = {"wte": (padded, C), "wpe": (config.context, C)}
    shapes |= {"*.norm1.gain": (L, C), "*.norm1.bias": (L, C)}
    shapes |= {"*.qkv.weight": (L, 3 * C, C), "*.qkv.bias": (L, 3 * C)}
    shapes |= {"*.proj.weight": (L, C, C), "*.proj.bias": (L, C)}
    shapes |= {"*.norm2.gain": (L, C), "*.norm2.bias": (L, C)}
    shapes |= {"*.up.weight": (L, 4 * C, C), "*.up.bias": (L, 4 * C)}
    shapes |= {"*.down.weight": (L, C, 4 * C), "*.down.bias": (L, C)}
    return shapes | {"final_norm.gain": (C,), "final_norm.bias": (C,)}


def _is_pytorch(start: bytes) -> bool:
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


def _read_pytorch(file: Path) -> Stored:
    """Read what torch.save writes: transformers' pytorch_model.bin, nanoGPT's ckpt.pt, or any state dict.

    Such a file is a pickle, which can run any code as it loads. So only PyTorch's own restricted reader ever opens one.
    """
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


class _Unread:
    """Takes the place of a value that a training script saved beside the weights, and keeps nothing of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def _load(torch: Any, file: Path) -> Any:
    """A script's own class of settings, such as GPTConfig, is never imported: a plain namespace takes its fields."""
    is_archive = zipfile.is_zipfile(file)
    classes = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_archive else []
    stand_ins: list[tuple[type, str]] = [(_Unread, name) for name in classes if name.startswith(_VALUE_MODULES)]
    stand_ins += [(SimpleNamespace, name) for name in classes if name.endswith(("Config", "argparse.Namespace"))]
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
    found = _settings_in(content)
    if not file.with_name("config.json").exists():  # Lightning saves a `config` argument among its hyper_parameters
        found += [inner for _, settings in found for inner in _settings_in(settings)]
    for key, settings in found:
        if "n_head" in settings:
            try:
                own = {**settings, **settings_from_shapes(tensors.items())}
                if key == "model_args":  # nanoGPT's
                    return config_from_transformers({"activation_function": "gelu"} | own)
                return config_from_transformers((settings_beside(file, config_from_transformers(own)) or {}) | own)
            except LabError as error:
                raise LabError(f"{file}: {error}") from error
    return None


def _settings_in(content: Mapping[Any, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    found = {key: vars(each) if isinstance(each := content.get(key), SimpleNamespace) else each for key in _SHAPE_KEYS}
    return [(key, settings) for key, settings in found.items() if isinstance(settings, Mapping)]
