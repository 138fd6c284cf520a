"""One row's new tokens: when they end, and how much of their text is certain."""

import codecs
from dataclasses import dataclass, field
from itertools import takewhile

from gpt2lab.model._inputs import Request
from gpt2lab.model._tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What the model wrote after a prompt. The prompt itself is left out."""

    text: str  # ends before a stop string; empty if the model has no tokenizer
    tokens: list[int]  # without a closing end-of-text token, but with those that spell a stop string
    finish_reason: str | None  # "length", "eos", "stop" or "context"; None while a stream is still running
    seconds_to_first_token: float
    # The time of each token, the first with its prompt. Tokens that the GPU made in one run share its time equally.
    token_seconds: list[float] = field(repr=False)
    tokens_per_second: float  # of this row, after its first token; 0 if there was no second


class Continuation:
    def __init__(self, request: Request, room: int, tokenizer: Tokenizer | None) -> None:
        """`room` is how many more tokens the context holds."""
        self._request, self._tokenizer = request, tokenizer
        self._limit = min(request.max_new_tokens, room)
        self._reason_at_limit = "length" if request.max_new_tokens <= room else "context"
        self.finish_reason = None if self._limit else self._reason_at_limit
        self._tokens: list[int] = []
        self._seconds: list[float] = []
        self._first_seconds: float | None = None
        self._text = ""
        self._decoded_tokens = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character can span tokens

    @property
    def remaining(self) -> int:
        return 0 if self.finish_reason else self._limit - len(self._tokens)

    def extend(self, tokens: list[int], seconds_each: float) -> None:
        if self._first_seconds is None:
            self._first_seconds = seconds_each
        if not self._request.stop:  # the GPU waits meanwhile, so a run is taken whole where it can be
            self._take(tokens, seconds_each)
            return
        for token in tokens:
            self._take([token], seconds_each)
            self._decode()

    def certain_text(self) -> str:
        """The text so far, less any ending that may yet turn out to begin a stop string."""
        self._decode()
        if self.finish_reason:
            return self._text
        beginnings = (stop[:length] for stop in self._request.stop for length in range(1, len(stop)))
        held = max((len(beginning) for beginning in beginnings if self._text.endswith(beginning)), default=0)
        return self._text[: len(self._text) - held]

    def result(self) -> Generation:
        later = self._seconds[1:]
        return Generation(
            text=self.certain_text(),
            tokens=self._tokens.copy(),
            finish_reason=self.finish_reason,
            seconds_to_first_token=self._first_seconds or 0.0,
            token_seconds=self._seconds.copy(),
            tokens_per_second=len(later) / sum(later) if later else 0.0,
        )

    def _take(self, tokens: list[int], seconds_each: float) -> None:
        tokens, ends = tokens[: self.remaining], self._request.end_tokens
        if not ends.isdisjoint(tokens):
            tokens, self.finish_reason = list(takewhile(lambda token: token not in ends, tokens)), "eos"
        self._tokens += tokens
        self._seconds += [seconds_each] * len(tokens)
        if not self.finish_reason and len(self._tokens) == self._limit:
            self.finish_reason = self._reason_at_limit

    def _decode(self) -> None:
        """Bring the text up to date, and cut it at the first stop string."""
        if self._tokenizer is None or self.finish_reason == "stop":
            return
        new_bytes = self._tokenizer.decode_bytes(self._tokens[self._decoded_tokens :])
        self._decoded_tokens = len(self._tokens)
        self._text += self._decoder.decode(new_bytes, final=self.finish_reason is not None)
        if found := [index for stop in self._request.stop if (index := self._text.find(stop)) >= 0]:
            self._text, self.finish_reason = self._text[: min(found)], "stop"
