"""One row of a generation, on the host: its tokens, its text, and why it has ended."""

import codecs
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint
from gpt2lab.model.inputs import Request

_Utf8 = codecs.getincrementaldecoder("utf-8")  # a character can span tokens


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
    # If they were asked for: of each token under the model itself, before the temperature, the cuts and the penalty.
    logprobs: list[float] | None = field(default=None, repr=False)
    # If a draft served this row: what it proposed in the place of each token, or None where it proposed nothing.
    proposals: list[int | None] | None = field(default=None, repr=False)

    @property
    def proposed(self) -> int:
        """For how many of the tokens a draft made a proposal."""
        return sum(proposal is not None for proposal in self.proposals or ())

    @property
    def accepted(self) -> int:
        """How many of those proposals were right."""
        return sum(proposal == token for proposal, token in zip(self.proposals or (), self.tokens, strict=False))


class Continuation:
    def __init__(self, checkpoint: Checkpoint, request: Request, index: int) -> None:
        self._request, self._tokenizer = request, checkpoint.tokenizer
        self._prompt, self.seed = request.prompts[index], request.seed + index
        room = checkpoint.config.context - len(self._prompt)
        self._limit = min(request.max_new_tokens, room)
        self._reason_at_limit = "length" if request.max_new_tokens <= room else "context"
        self.finish_reason = None if self._limit else self._reason_at_limit
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._proposals: dict[int, int | None] | None = None  # by the token's index
        self._seconds: list[float] = []
        self._first_seconds: float | None = None
        self._text, self._utf8 = "", _Utf8(errors="replace")

    @property
    def remaining(self) -> int:
        return 0 if self.finish_reason else self._limit - len(self._tokens)

    @property
    def ids(self) -> np.ndarray:
        """The prompt, and all that has been made since."""
        return np.concatenate([self._prompt, self._tokens], dtype=np.int32) if self._tokens else self._prompt

    def extend(self, tokens: list[int], logprobs: list[float], seconds_each: float, seconds_so_far: float) -> None:
        """Take tokens until the row ends. The last of them came `seconds_so_far` after the call began."""
        if self._first_seconds is None:
            self._first_seconds = seconds_so_far - seconds_each * (len(tokens) - 1)
        before = len(self._tokens)
        if not self._take(tokens):
            for token in tokens:
                self._take([token])
        taken = len(self._tokens) - before
        self._logprobs += logprobs[:taken]
        self._seconds += [seconds_each] * taken
        if taken and not before:
            self._seconds[0] = self._first_seconds

    def expect_proposals(self) -> None:
        self._proposals = self._proposals or {}

    def note_proposals(self, proposals: list[int | None]) -> None:
        """Those for the tokens that come next."""
        assert self._proposals is not None
        self._proposals.update(enumerate(proposals, len(self._tokens)))

    def certain_text(self) -> str:
        """The text so far, less any ending that may yet turn out to begin a stop string."""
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
            logprobs=self._logprobs.copy() if self._request.sampling.logprobs else None,
            proposals=None if self._proposals is None else list(map(self._proposals.get, range(len(self._tokens)))),
        )

    def _take(self, given: list[int]) -> bool:
        """Several tokens are refused if they spell a stop string, as it is not known which of them ends the row."""
        if self.finish_reason:
            return True
        tokens, ends = given[: self.remaining], self._request.end_tokens
        reason = self._reason_at_limit if len(tokens) == self.remaining else None
        if not ends.isdisjoint(tokens):
            tokens, reason = list(takewhile(lambda token: token not in ends, tokens)), "eos"
        if self._tokenizer is not None:
            state = self._utf8.getstate()
            text = self._text + self._utf8.decode(self._tokenizer.bytes_of(tokens), final=reason is not None)
            old = len(self._text)
            found = [at for stop in self._request.stop if (at := text.find(stop, max(old - len(stop), 0))) >= 0]
            if found and len(given) > 1:
                self._utf8.setstate(state)
                return False
            self._text, reason = (text[: min(found)], "stop") if found else (text, reason)
        self._tokens += tokens
        self.finish_reason = reason
        return True
