"""Which tokens a list of byte-pair merges can make.

transformers joins only the pairs that the list names, and tiktoken any two neighbours that spell a token. They agree
once tiktoken's vocabulary has no token that the list never reaches, as a vocabulary that was extended or cut may have.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

Pair = tuple[str, str]
_BYTE = (-1, "", "")


def reachable_tokens(merges: Sequence[Pair]) -> set[str]:
    """The tokens of several bytes that some text is encoded to. A byte is one character."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    made: dict[str, tuple[int, str, str]] = {}  # a token's rank, and its two parts
    doubtful = set()  # encoding each token would tell for all of them, but takes several times as long
    for (left, right), rank in ranks.items():
        has_parts = (left in made or len(left) == 1) and (right in made or len(right) == 1)
        if has_parts and not _is_preempted(left, right, ranks, made):
            made[left + right] = rank, left, right
        else:
            doubtful.add(left + right)
    return made.keys() | {token for token in doubtful - made.keys() if _merges_whole(token, ranks)}


def _merges_whole(token: str, ranks: Mapping[Pair, int]) -> bool:
    parts = list(token)
    while found := [(ranks[pair], at) for at, pair in enumerate(pairwise(parts)) if pair in ranks]:
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) == 1


def _is_preempted(left: str, right: str, ranks: Mapping[Pair, int], made: Mapping[str, tuple[int, str, str]]) -> bool:
    """Whether another merge joins the two across their border before both are whole.

    It undoes the merges at the border, the latest first, and looks at each pair that has met there.
    """
    while True:
        left_rank, _, left_end = made.get(left, _BYTE)
        right_rank, right_start, _ = made.get(right, _BYTE)
        if left_rank > right_rank:
            left, limit = left_end, left_rank
        elif right_start:
            right, limit = right_start, right_rank + 1  # of two equal merges, the one on the left goes first
        else:
            return False
        if ranks.get((left, right), limit) < limit:
            return True
