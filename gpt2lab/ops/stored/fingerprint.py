"""Fingerprints, which tell whether a stored figure is of the kernels that would run now.

A fingerprint has two hashes of a list of launches. Both cover the grids, the blocks and the arguments. One covers each
kernel's source and constants: it needs no compiler, and is the same on every machine. The other covers the kernel's
PTX: it outlasts a renamed variable or an unused constant, but differs between versions of NVRTC. A figure is fresh
while either hash is the same.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpt2lab.errors import LabError
from gpt2lab.files import DATA
from gpt2lab.ops.call import lay_out
from gpt2lab.ops.catalogue import op_of
from gpt2lab.ops.variant import Shape, Variant
from gpt2lab.runtime.cards import CARDS
from gpt2lab.runtime.compiler import Kernel, compile_kernel, headers_of
from gpt2lab.runtime.device import Launch
from gpt2lab.runtime.headers import Headers
from gpt2lab.runtime.launch import TensorMap
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice
from gpt2lab.runtime.source_text import LITERAL, LITERAL_OR_COMMENT
from gpt2lab.runtime.threads import in_threads
from gpt2lab.runtime.toolkit import nvrtc_version, why_no_compiler

INDEX = DATA / "ptx_hashes.json"  # of the lab's kernels by their source, so that reading a recording compiles nothing

_TOKEN = re.compile(rf"{LITERAL}|(?<=#define )\w+\(|\w+|\+\+|--|&&|\S")
# Comments, line numbers, and the sections that debuggers read.
_PTX_NOTES = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*|\.section\s[^}]*}", re.MULTILINE)
_PTX_ITEM = re.compile(r"^(?=\.(?:visible|weak|extern|entry|func|global|const|shared)\b)", re.MULTILINE)
_PTX_DECLARATION = re.compile(r"(?<![\w.])\.(?:reg|shared|local|param|global|const|entry|func)\s[^;=\n]*")
_PTX_NAME = re.compile(r"(?<![\w.$%:])[A-Za-z_$][\w$]*")
_PTX_LABEL = re.compile(rf"({_PTX_NAME.pattern}):(?!:)")
_PTX_RESULT = re.compile(r"(?<=\.func)\s*\([^)]*\)")


@dataclass(frozen=True)
class Fingerprint:
    architecture: str  # of the card for which the launches were listed
    source: str
    ptx: dict[str, str] = field(default_factory=dict)  # by the version of NVRTC


@dataclass(frozen=True)
class KernelSource:
    """All that the compiler is given for one kernel. Two are equal if their hashes are."""

    hash: str
    text: str = field(compare=False)
    name: str = field(compare=False)
    file: str = field(compare=False)
    defines: dict[str, Any] = field(compare=False)
    architecture: str = field(compare=False)


@dataclass(frozen=True)
class Listing:
    """Launches as a fingerprint sees them: each one's kernel, and a description of the rest."""

    architecture: str
    kernels: tuple[KernelSource, ...]
    launches: tuple[str, ...]

    @classmethod
    def of(cls, programs: Iterable[Program], architecture: str) -> "Listing":
        launches = [(launch, program.overlap) for program in programs for launch in program.launches]
        sources = {kernel: _kernel_source(kernel, architecture) for kernel in {launch.kernel for launch, _ in launches}}
        kernels = tuple(sources[launch.kernel] for launch, _ in launches)
        return cls(architecture, kernels, tuple(_describe(*each) for each in launches))

    @property
    def source_hash(self) -> str:
        return digest([kernel.hash for kernel in self.kernels], self.launches)

    def ptx_hash(self, version: str) -> str | None:
        """None unless every kernel is in the index of that NVRTC, or can be compiled by it here."""
        hashes = [_ptx_hash_by(version, kernel) for kernel in self.kernels]
        return None if None in hashes else digest(hashes, self.launches)


def listing_device(architecture: str) -> ShapeDevice:
    """The lab's card of that architecture, or the nearest earlier one, so that every machine lists alike."""
    capability = int(re.sub(r"\D", "", architecture) or 0)
    earlier = [card for card in CARDS.values() if card.capability <= capability]
    return ShapeDevice(max(earlier, key=lambda card: card.capability, default=CARDS["sm_75"]))


def variant_program(variant: Variant, shape: Shape, precision: str, device: ShapeDevice) -> Program:
    """The launches of one call. There are none if the variant refuses it, as some settings of a sweep do."""
    try:
        return lay_out(op_of(variant), variant, shape, precision, device)
    except LabError:
        return Program(device)


def fingerprints(listings: Sequence[Listing]) -> list[Fingerprint]:
    """With the PTX hashes of this machine's NVRTC and of the index's, so that both kinds of machine can compare."""
    versions = sorted(filter(None, {local_nvrtc(), index()["nvrtc"]}))
    ptx_hashes(kernel for listing in listings for kernel in listing.kernels if not _is_indexed(local_nvrtc(), kernel))
    return [
        Fingerprint(each.architecture, each.source_hash, {v: ptx for v in versions if (ptx := each.ptx_hash(v))})
        for each in listings
    ]


def still_hold(pairs: Sequence[tuple[Fingerprint, Listing]]) -> list[bool]:
    """Whether each fingerprint is of its listing. Only kernels that were edited after the index was made are compiled.

    Where the source differs and no PTX can be compared, as with no NVRTC, the answer is no.
    """
    known, local = index()["nvrtc"], local_nvrtc()
    answers: dict[int, bool] = {}
    for number, (stored, listing) in enumerate(pairs):
        if stored.source == listing.source_hash:
            answers[number] = True
        elif known in stored.ptx and all(_is_indexed(known, kernel) for kernel in listing.kernels):
            answers[number] = stored.ptx[known] == listing.ptx_hash(known)
        elif local not in stored.ptx:
            answers[number] = False
    edited = {number: pair for number, pair in enumerate(pairs) if number not in answers}
    ptx_hashes(kernel for _, listing in edited.values() for kernel in listing.kernels if not _is_indexed(local, kernel))
    answers |= {number: stored.ptx[local] == listing.ptx_hash(local) for number, (stored, listing) in edited.items()}
    return [answers[number] for number in range(len(pairs))]


def ptx_hashes(kernels: Iterable[KernelSource]) -> dict[str, str | None]:
    """By each kernel's source hash, from this machine's NVRTC."""
    distinct = list(dict.fromkeys(kernels))
    in_threads(partial(_compiled_hash, kernel) for kernel in distinct)
    return {kernel.hash: _compiled_hash(kernel) for kernel in distinct}


def local_nvrtc() -> str:
    """Such as "12.9", or "" where there is none."""
    return "" if why_no_compiler() else "{}.{}".format(*nvrtc_version())


@cache
def index() -> dict[str, Any]:
    """`make refresh` writes it: `nvrtc` is the version that it used, and `kernels` is what `ptx_hashes` gave."""
    return json.loads(INDEX.read_bytes())


def source_hash(variant: Variant) -> str:
    """Of a variant's source, its headers as they are now, and its settings, whatever their comments and layout."""
    texts = variant.source or "", *variant_headers(variant).texts.values()
    return digest(tokens_hash(texts), sorted(variant.settings.items()))


def variant_headers(variant: Variant) -> Headers:
    """The lab's and the user's headers that its source includes, directly or not."""
    return headers_of(variant.source or "", variant.file, tuple(sorted(variant.settings.items())))


@lru_cache(maxsize=256)
def tokens_hash(texts: tuple[str, ...]) -> str:
    return digest(*map(_tokens, texts))


def hash_of_ptx(ptx: str, entry: str) -> str:
    """Of one kernel and of the functions and variables that it reaches, with every declared name made a number."""
    items = {}
    for item in _PTX_ITEM.split(_PTX_NOTES.sub("", ptx))[1:]:
        if name := _PTX_NAME.search(_PTX_RESULT.sub("", item, 1)):
            items[name[0]] = item  # a function's definition follows its declaration, and replaces it
    reached = [entry]
    for each in reached:
        reached += [name for name in dict.fromkeys(_PTX_NAME.findall(items[each])) if name in items.keys() - reached]
    code = "".join(items[name] for name in reached)
    declared = {*reached, *_PTX_LABEL.findall(code), *_PTX_NAME.findall(" ".join(_PTX_DECLARATION.findall(code)))}
    numbers: dict[str, str] = {}

    def numbered(name: re.Match[str]) -> str:
        return numbers.setdefault(name[0], f"#{len(numbers)}") if name[0] in declared else name[0]

    return digest("".join(_PTX_NAME.sub(numbered, code).split()))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _is_indexed(version: str, kernel: KernelSource) -> bool:
    return version == index()["nvrtc"] and kernel.hash in index()["kernels"]


def _ptx_hash_by(version: str, kernel: KernelSource) -> str | None:
    if _is_indexed(version, kernel):
        return index()["kernels"][kernel.hash]
    return _compiled_hash(kernel) if version == local_nvrtc() else None


@lru_cache(maxsize=4096)
def _compiled_hash(kernel: KernelSource) -> str | None:
    """None if it does not compile here: it has a mistake, or NVRTC or CUTLASS is missing."""
    if not local_nvrtc():
        return None
    try:
        virtual = kernel.architecture.replace("sm_", "compute_")  # which spares the assembler's time
        compiled = compile_kernel(kernel.text, kernel.name, virtual, kernel.file, kernel.defines)
    except LabError:
        return None
    return hash_of_ptx(compiled.ptx, compiled.entry)


def _kernel_source(kernel: Kernel, architecture: str) -> KernelSource:
    text = kernel.sources[kernel.file]
    code = tokens_hash((text, *headers_of(text, kernel.file, ()).texts.values()))
    constants = sorted(f"{name}={value}" for name, value in kernel.defines.items())
    whole = digest(code, kernel.name, constants, architecture)
    return KernelSource(whole, text, kernel.name, kernel.file, dict(kernel.defines), architecture)


def _describe(launch: Launch, overlap: bool) -> str:
    arguments = [_describe_argument(each) for each in launch.arguments]
    return repr((launch.grid, launch.block, launch.shared_bytes, launch.cooperative, overlap, arguments))


def _describe_argument(value: Any) -> object:
    """A number is the same whether or not it has been cast to the kernel's type."""
    if isinstance(value, TensorMap):
        return "map", value.array.dtype.name, tuple(value.array.shape), tuple(value.box)
    if isinstance(value, Integral | np.bool_):
        return int(value)
    if isinstance(value, Real):
        return int(float(value)) if float(value).is_integer() else float(np.float32(float(value)))
    return value.tobytes() if isinstance(value, np.generic) else ("array", value.dtype.name, int(value.size))


@lru_cache(maxsize=256)
def _tokens(text: str) -> list[str]:
    code = LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", ""))
    tokens = []
    for line in code.splitlines():
        tokens += _TOKEN.findall(line)
        if line.lstrip().startswith("#"):
            tokens.append("\n")  # the end of a directive is the one line break that means something
    return tokens
