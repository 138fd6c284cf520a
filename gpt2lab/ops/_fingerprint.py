"""The hash of a kernel: it changes with the code, and not with comments or white space."""

import hashlib
import re
from functools import lru_cache

from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._code import LITERAL, LITERAL_OR_COMMENT
from gpt2lab.runtime._compiler import project_headers

_TOKEN = re.compile(rf"{LITERAL}|(?<=#define )\w+\(|\w+|\+\+|--|&&|\S")


def fingerprint(variant: Variant) -> str:
    """Of the source, the project's headers that it includes, and the values in use of its parameters."""
    return _digest(_source_hash(variant.source or ""), sorted(variant.settings.items()))


@lru_cache(maxsize=256)
def _source_hash(source: str) -> str:
    return _digest(*(_tokens(text) for text in (source, *project_headers(source).values())))


def _tokens(text: str) -> list[str]:
    code = LITERAL_OR_COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", ""))
    tokens = []
    for line in code.splitlines():
        tokens += _TOKEN.findall(line)
        if line.lstrip().startswith("#"):
            tokens.append("\n")  # the end of a directive is the one line break that means something
    return tokens


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
