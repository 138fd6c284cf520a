"""The hash of a kernel: it changes with the code, and not with comments or white space."""

import hashlib
import re
from functools import lru_cache

from gpt2lab.ops._variant import Variant
from gpt2lab.runtime._code import LITERAL, LITERAL_OR_COMMENT
from gpt2lab.runtime._compiler import headers_of
from gpt2lab.runtime._headers import Headers

_TOKEN = re.compile(rf"{LITERAL}|(?<=#define )\w+\(|\w+|\+\+|--|&&|\S")


def fingerprint(variant: Variant) -> str:
    """Of the source, its headers as they are now, and the values in use of its parameters."""
    texts = variant.source or "", *variant_headers(variant).texts.values()
    return _digest(_code_hash(texts), sorted(variant.settings.items()))


def variant_headers(variant: Variant) -> Headers:
    """The lab's and the user's headers that its source includes, directly or not."""
    file = f"{variant.op}/{variant.name}.cu"
    return headers_of(variant.source or "", file, tuple(sorted(variant.settings.items())))


@lru_cache(maxsize=256)
def _code_hash(texts: tuple[str, ...]) -> str:
    return _digest(*map(_tokens, texts))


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
