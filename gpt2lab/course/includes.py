"""Which files an answer to an exercise may have the compiler read."""

import re

from gpt2lab.errors import LabError
from gpt2lab.ops.variant import Variant
from gpt2lab.runtime.compiler import project_headers
from gpt2lab.runtime.source_text import LITERAL_OR_COMMENT, includes_of

# They would do the lesson's work. And they name headers through macros, which an answer could point at any file.
_LIBRARY = re.compile(r'[<"](?:\./)*(cub|thrust|cutlass|cute)/', re.IGNORECASE)

_GAP = r"[^!-~]*"  # whatever a compiler might take for white space
_HASH = r"(?:#|%:)"
_SPLICE = re.compile(r"\\[^!-~\n]*\n")
_READS_A_FILE = re.compile(
    rf"{_HASH}{_GAP}(?:include|import|embed|pragma{_GAP}(?:GCC|clang|hdrstop)|/\*)|\?\?[=/]|__has_(?:include|embed)"
    rf"|^[^!-~\n]*{_HASH}[^!-~\n]*(?:line\b|\d)|(?:\"|\\[nt]|[\s;{{])\.(?:include|incbin|file)[ \t\\]+\S*[\"\d]",
    re.MULTILINE,
)
_PART = r"\w[\w+()-]*(?:(?:\.| +)[\w+()-]+)*"  # it starts and ends with neither a dot nor a space
_PATH = rf"(?:\./)?(?:{_PART}/)*{_PART}"
_PLAIN_INCLUDE = re.compile(rf'#[ \t]*include[ \t]*(?:"({_PATH})"|<({_PATH})>)[ \t]*$', re.MULTILINE)


def refuse_libraries(answer: Variant) -> None:
    source = answer.source or ""
    _refuse_libraries_in(source)
    for text in project_headers(source, answer.file).values():
        _refuse_libraries_in(text)


def confined(text: str, name: str) -> tuple[str, list[str]]:
    """A stranger's source, fit to compile, and the headers that it names. Every line keeps its number.

    Raises unless each header is named by a plain path that leads down from a folder. The comments are dropped, and what
    is left is searched without regard to strings or #if. So no quirk of the compiler's reading can hide a directive.
    """
    code = LITERAL_OR_COMMENT.sub(_without_comment, text)
    joined, headers = _SPLICE.sub("", code), []
    for found in _READS_A_FILE.finditer(joined):
        if not (plain := _PLAIN_INCLUDE.match(joined, found.start())):
            line = joined[found.start() :].strip().partition("\n")[0][:80]
            raise LabError(
                f"{name} is not compiled, because `{line}` could reach another file. A hand-in may include the lab's "
                "headers, CUDA's, and its own, each by a plain path with no `..`."
            )
        headers.append(plain[1] or plain[2])
        _refuse_library(f"<{headers[-1]}>")
    return code, headers


def _without_comment(match: re.Match[str]) -> str:
    """A comment of several lines must not end a macro that it lies in."""
    return match[1] or " " + "\\\n" * match[0].count("\n")


def _refuse_libraries_in(text: str) -> None:
    for include in includes_of(text).written:
        _refuse_library(include.spelling)


def _refuse_library(spelling: str) -> None:
    if _LIBRARY.match(spelling):
        raise LabError(f"It includes {spelling}. Write an answer without CUB, Thrust and CUTLASS.")
