"""The model that users hold, and the two ways to make one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpt2lab.checkpoints.checkpoint import Checkpoint, random_checkpoint, read_checkpoint
from gpt2lab.checkpoints.config import Config
from gpt2lab.errors import LabError
from gpt2lab.limits import check_room
from gpt2lab.model import generation, inputs, prefill, scoring
from gpt2lab.model.batches import frees_memory, in_parts, row_bytes, rows_that_fit
from gpt2lab.model.decoders import at_position
from gpt2lab.model.generation import Stream
from gpt2lab.model.inputs import Ids, Prompt
from gpt2lab.model.packing import Layout, batch_layout
from gpt2lab.model.perplexity import perplexity
from gpt2lab.model.plan import Plan, read_plan
from gpt2lab.model.planner import Decoder
from gpt2lab.model.prefill import DeviceLogits
from gpt2lab.model.prompts import prompt_program
from gpt2lab.model.scoring import Score
from gpt2lab.model.settings import Settings
from gpt2lab.model.speculation.draft import DraftModel, check_pair
from gpt2lab.model.weights import Weights
from gpt2lab.model.workspace import Workspace
from gpt2lab.ops.variant import FLOAT16, FLOAT32
from gpt2lab.runtime.detection import open_device, why_no_gpu
from gpt2lab.runtime.device import Device
from gpt2lab.runtime.program import Program
from gpt2lab.runtime.shapes import ShapeDevice


class Model:
    """GPT-2 on one device, with one choice of kernels. `gpt2lab.load` and `gpt2lab.random_model` make one."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.checkpoint = checkpoint = weights.checkpoint
        self.weights, self.settings = weights, settings
        self.planner = settings.planner(checkpoint.config, weights.device)
        self.workspace = Workspace(weights, self.planner)
        self._draft = DraftModel(self.workspace, settings.draft, settings.draft_tokens) if settings.draft else None
        self._plan: Plan | None = None
        self._last_forward: tuple[tuple[int, ...], Layout | None] = (), None
        self.name, self.config, self.tokenizer = checkpoint.name, checkpoint.config, checkpoint.tokenizer
        self.device, self.precision = weights.device.name, self.planner.precision.name

    def __repr__(self) -> str:
        weights = f", {name} weights" if (name := self.planner.precision.quantization) else ""
        return f"<Model {self.name} on {self.device}, {self.precision}{weights}, decoder {self.decoder().name}>"

    @property
    def plan(self) -> Plan:
        """The precision, the decoder, and each op's kernel."""
        if self._plan is None or len(self._plan.notes) < len(self.planner.notes):
            self._plan = read_plan(self.planner, self._draft.workspace.weights.checkpoint.name if self._draft else None)
        return self._plan

    def using(self, preset: str | None = None, **settings: Any) -> Model:
        """A model that shares these weights, with a preset ("baseline" or "fastest") and other settings.

        A setting is an op with a variant or its name, or `precision`, `weights` ("int8" or "int4"), `draft` (a smaller
        model), `draft_tokens`, `decoder`, `fuse`, `window`, `sinks` or `alignment`. A chosen variant always runs:
        settings that you leave out are chosen to fit it. None takes a choice back.
        """
        if isinstance(draft := settings.get("draft"), Model):
            if draft.settings.draft:
                raise LabError("A draft cannot have a draft of its own. Pass draft.using(draft=None).")
            settings["draft"] = draft.workspace
        model = Model(self.weights, self.settings.changed(preset, settings))
        if model.settings.draft:
            check_pair(model.workspace, model.settings.draft)
        elif settings.get("draft_tokens"):
            raise LabError(
                "draft_tokens says how many tokens a draft proposes, and this model has none. Give draft too."
            )
        return model

    @frees_memory
    def logits(self, ids: Ids | Sequence[Ids]) -> np.ndarray:
        """float32 logits: (T, V) for a list of ids, and (B, T, V) for rows of them, in parts if the device is small."""
        tokens, V = inputs.token_rows(ids, self.config), self.config.vocabulary
        rows = np.atleast_2d(tokens)
        check_room("These logits", 4 * tokens.size * V, "Use a smaller batch, or perplexity if it is scores you need.")
        result, T = np.empty((*rows.shape, V), np.float32), rows.shape[1]

        def fill(part: slice) -> None:
            self.forward(rows[part])._copy_to(result[part])

        in_parts(len(rows), rows_that_fit(self.weights.device, T, self._row_bytes(T)), fill)
        return result.reshape(*tokens.shape, V)

    @frees_memory
    def forward(self, ids: Ids | Sequence[Ids]) -> DeviceLogits:
        """The work of `logits`, with the result left on the device, which must have room for all of it."""
        tokens = inputs.token_rows(ids, self.config)
        shape, layout = self._last_forward  # the GPU is idle until the pass starts, so a loop asks only once
        if layout is None or shape != tokens.shape:
            device, (B, T) = self.weights.device, np.atleast_2d(tokens).shape
            fix = "Use a smaller batch, or logits, which splits it."
            check_room("This forward pass", B * self._row_bytes(T), fix, device.memory_bytes, device.description)
            layout = batch_layout(self.planner, B, T)
            self._last_forward = tokens.shape, layout
        return prefill.forward(self.workspace, tokens, layout)

    @frees_memory
    def score(self, texts: Sequence[Prompt], contexts: Sequence[Prompt | None] | None = None) -> list[Score]:
        """The log-probability of each token of each text: after its context, or with none, of all but its first.

        Texts and contexts are strs or lists of ids, of any lengths that together fit the model's context.
        """
        return scoring.score(self.workspace, inputs.passages(self.checkpoint, texts, contexts))

    @frees_memory
    def perplexity(self, text: Prompt, stride: int | None = None) -> float:
        """Of a str or its ids, in windows of the full context that start `stride` tokens apart.

        By default they do not overlap. A smaller stride gives each token more context, and takes longer.
        """
        return perplexity(self.workspace, inputs.sequence(text, self.checkpoint), stride)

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
        logprobs: bool = False,
        repetition_penalty: float = 1.0,
    ) -> Any:
        """Continue a str or a list of ids, and return a Generation. A list of prompts gives a list of them.

        A temperature of 0 is greedy. `repetition_penalty` comes first, then `top_k`, then `top_p`. Row i of a batch
        samples with `seed + i`. With `logprobs`, the result has each token's log-probability under the model itself.
        """
        batch = inputs.is_batch(prompt)
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos, logprobs, repetition_penalty
        request = inputs.request(self.checkpoint, prompt if batch else [prompt], *options)
        results = generation.generate(self.workspace, request, self._draft)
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
        logprobs: bool = False,
        repetition_penalty: float = 1.0,
    ) -> Stream:
        """`generate` for one prompt, as pieces of text that come while the model writes."""
        if inputs.is_batch(prompt):
            raise LabError("stream takes one prompt. For a batch, use generate, or make a stream for each prompt.")
        options = max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos, logprobs, repetition_penalty
        return Stream(self.workspace, inputs.request(self.checkpoint, [prompt], *options), self._draft)

    # The instruments and views use what follows, with `weights`, `checkpoint`, `settings` and `planner`.

    def decoder(self, rows: int = 1) -> Decoder:
        """The decoder that a generation of so many rows gets."""
        return self.planner.decoder(rows)

    def without_weights(self, *, compiles: bool = False) -> Model:
        """This model on a device that has only shapes. It lists the same launches, and needs no memory."""
        device = ShapeDevice.like(self.weights.device, compiles=compiles)
        return Model(Weights.of_shape(self.config, device, self.name), self.settings)

    def prefill_program(self, batch: int, tokens: int) -> Program:
        """The launches of `forward`. Like the next two methods, it runs nothing."""
        return prefill.forward_program(self.weights, self.planner, np.zeros((batch, tokens), np.int32))

    def prompt_program(self, batch: int, tokens: int) -> Program:
        """The launches with which `generate` reads its prompts into a KV cache."""
        return prompt_program(self.weights, self.planner, batch, tokens)

    def step_program(self, batch: int, position: int, **sampling: Any) -> Program:
        """The launches of a decode step after `position` tokens, by default greedy."""
        return at_position(self.weights, self.planner, batch, position, **sampling).step_program()

    def _row_bytes(self, tokens: int) -> int:
        return row_bytes(self.config, self.planner.precision, tokens=tokens, logits=tokens)


def load(model: str | os.PathLike[str] = "gpt2", device: str = "auto", precision: str | None = None) -> Model:
    """Load GPT-2 by its name on the Hugging Face hub, or from a folder or file.

    `device` is "cuda", "cpu" (NumPy), "emulator" (the CUDA kernels, on the CPU) or "auto", which says on standard
    error whether it took `cuda` or `cpu`. `precision` is by default "float16" for kernels and "float32" on `cpu`.
    """
    return _make(lambda: read_checkpoint(model), device, precision)


def random_model(config: Config, seed: int = 0, device: str = "auto", precision: str | None = None) -> Model:
    """A model with random weights, for tests and timings. It has no tokenizer, so it takes and gives token ids."""
    return _make(lambda: random_checkpoint(config, seed), device, precision)


def shapes_only(config: Config, device: ShapeDevice, name: str = "shapes") -> Model:
    """A model with no weights. It has a plan and lists its launches, and it cannot compute."""
    return Model(Weights.of_shape(config, device, name), _default_settings(device))


def _default_settings(device: Device) -> Settings:
    return Settings((FLOAT16 if device.runs_kernels else FLOAT32).name)


def _make(read: Callable[[], Checkpoint], device_name: str, precision: str | None) -> Model:
    device = open_device(device_name)  # a mistake here or in the precision shows before any download
    settings = _default_settings(device).changed(None, {"precision": precision})
    model = Model(Weights(read(), device), settings)
    if device_name == "auto":
        reason = why_no_gpu()
        print(f"Using cpu, because {reason}" if reason else f"Using cuda: {device.description}.", file=sys.stderr)
    return model
