"""The model that users hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from gpt2lab._errors import LabError, LaunchRefusedError
from gpt2lab._host_memory import check_room
from gpt2lab.model import _generation, _inputs, _scoring
from gpt2lab.model._batches import frees_memory, in_parts, row_bytes, rows_that_fit
from gpt2lab.model._generation import Stream
from gpt2lab.model._inputs import Ids, Prompt
from gpt2lab.model._plan import Plan
from gpt2lab.model._planner import Planner
from gpt2lab.model._prefill import DeviceLogits, Prefill
from gpt2lab.model._settings import Settings
from gpt2lab.model._weights import Weights
from gpt2lab.ops._fingerprint import variant_headers
from gpt2lab.runtime._watched import Watched

_Result = TypeVar("_Result")


class Model:
    """GPT-2 on one device, with one choice of kernels. `gpt2lab.load` and `gpt2lab.random_model` make one."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        checkpoint = weights.checkpoint
        self._weights, self._settings = weights, settings
        self._planner = Planner(settings, checkpoint.config, weights.device)
        self._prefill: Prefill | None = None
        self._headers: list[Watched] = []  # of its kernels, as they were when it was laid out
        self.name, self.config, self.tokenizer = checkpoint.name, checkpoint.config, checkpoint.tokenizer
        self.device, self.precision = weights.device.name, self._planner.precision

    def __repr__(self) -> str:
        return f"<Model {self.name} on {self.device}, {self.precision}, decoder {self._planner.decoder}>"

    @property
    def plan(self) -> Plan:
        """The precision, the decoder, and each op's kernel."""
        return self._planner.plan()

    def using(self, preset: str | None = None, **settings: Any) -> Model:
        """A model that shares these weights, with a preset ("baseline" or "fastest") and other settings.

        A setting is an op with a variant or its name, or `precision`, `decoder`, `fuse`, `window`, `sinks` or
        `alignment`. A chosen variant always runs: what you leave unsaid yields to it. None takes a choice back.
        """
        return Model(self._weights, self._settings.changed(preset, settings))

    @frees_memory
    def logits(self, ids: Ids | Sequence[Ids]) -> np.ndarray:
        """float32 logits: (T, V) for a list of ids, and (B, T, V) for rows of them, in parts if the device is small."""
        tokens, V = _inputs.token_rows(ids, self.config), self.config.vocabulary
        rows = np.atleast_2d(tokens)
        check_room("These logits", 4 * tokens.size * V, "Use a smaller batch, or perplexity if it is scores you need.")
        result, T = np.empty((*rows.shape, V), np.float32), rows.shape[1]

        def fill(part: slice) -> None:
            self.forward(rows[part])._copy_to(result[part])

        in_parts(len(rows), rows_that_fit(self._weights.device, T, self._row_bytes(T)), fill)
        return result.reshape(*tokens.shape, V)

    @frees_memory
    def forward(self, ids: Ids | Sequence[Ids]) -> DeviceLogits:
        """The work of `logits`, with the result left on the device, which must have room for all of it."""
        tokens = _inputs.token_rows(ids, self.config)
        return self._replanning(lambda: self._forward(tokens))

    @frees_memory
    def perplexity(self, text: Prompt, stride: int | None = None) -> float:
        """Of a str or its ids, in windows of the full context that start `stride` tokens apart.

        By default they do not overlap. A smaller stride gives each token more context, and takes longer.
        """
        ids = _inputs.sequence(text, self._weights.checkpoint)
        return self._replanning(lambda: _scoring.perplexity(self._weights, self._planner, ids, stride))

    @frees_memory
    def generate(
        self,
        prompt: Any,
        max_new_tokens: int = 50,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        ignore_eos: bool = False,
    ) -> Any:
        """Continue a str or a list of ids, and return a Generation. A list of prompts gives a list of them.

        A temperature of 0 is greedy. `top_k` cuts first, then `top_p`. Row i of a batch samples with `seed + i`.
        """
        batch = _inputs.is_batch(prompt)
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos
        request = _inputs.request(self._weights.checkpoint, prompt if batch else [prompt], *options)
        results = _generation.generate(self._weights, self._planner, request)
        return results if batch else results[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 50,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = (),
        ignore_eos: bool = False,
    ) -> Stream:
        """`generate` for one prompt, as pieces of text that come while the model writes."""
        if _inputs.is_batch(prompt):
            raise LabError("stream takes one prompt. For a batch, use generate, or make a stream for each prompt.")
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos
        return Stream(self._weights, self._planner, _inputs.request(self._weights.checkpoint, [prompt], *options))

    def _forward(self, tokens: np.ndarray) -> DeviceLogits:
        rows, device = np.atleast_2d(tokens), self._weights.device
        # The activations are kept for the next call of this shape, but only by a call that succeeds.
        prefill, self._prefill = self._prefill, None
        if prefill is not None and prefill.shape == rows.shape:
            logits = prefill.logits(tokens)
            if not any(map(Watched.changed, self._headers)):  # asked while the GPU works, so it delays nothing
                self._prefill = prefill
                return logits
            del logits
        prefill = None  # frees the old activations before the new are allocated
        needed, fix = len(rows) * self._row_bytes(rows.shape[1]), "Use a smaller batch, or logits, which splits it."
        check_room("This forward pass", needed, fix, device.memory_bytes, device.description)
        headers = {path: file for each in self._planner.variants for path, file in variant_headers(each).files.items()}
        prefill = Prefill(self._weights, self._planner, rows.shape)
        logits = prefill.logits(tokens)
        self._prefill, self._headers = prefill, list(headers.values())
        return logits

    def _replanning(self, work: Callable[[], _Result]) -> _Result:
        """If the driver refuses a cooperative launch, do the work again with the next best plan."""
        refused: set[str] = set()
        while True:
            try:
                return work()
            except LaunchRefusedError as refusal:
                self._planner.give_up(refusal, refused)

    def _row_bytes(self, tokens: int) -> int:
        return row_bytes(self.config, self.precision, tokens=tokens, logits=tokens)
