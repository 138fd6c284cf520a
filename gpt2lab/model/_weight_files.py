"""Which files of a folder hold a model's weights, and in which format."""

from collections.abc import Iterator
from pathlib import Path

from gpt2lab._errors import LabError
from gpt2lab._text_files import read_json, refuse_lfs_pointer
from gpt2lab.model import _llmc, _pytorch, _safetensors
from gpt2lab.model._tensors import Stored

# What transformers calls the weights: one file, or an index of shards.
SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
PYTORCH = ("pytorch_model.bin", "pytorch_model.bin.index.json")
# What PEFT saves. Any one of them shows that the weights beside it are not the whole model.
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

_PYTORCH_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".tar")
ENDINGS = (".safetensors", *_PYTORCH_ENDINGS)
_OTHER_FORMATS = {".gguf": "GGUF", ".h5": "Keras", ".index": "TensorFlow", ".msgpack": "Flax", ".onnx": "ONNX"}
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")  # how such files' names begin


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
        return _safetensors.read(file)
    if _llmc.wrote(start):
        return _llmc.read(file)
    if _pytorch.wrote(start):
        return _pytorch.read(file)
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
    return not _llmc.wrote(start := _start(file)) or _llmc.is_model(start)


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(64)


def _refuse_other_format(file: Path) -> None:
    if file.suffix in _OTHER_FORMATS:
        raise LabError(
            f"{file} is a {_OTHER_FORMATS[file.suffix]} file, which gpt2lab does not read. "
            "Load the model in transformers, write it with save_pretrained(), and name that folder."
        )
