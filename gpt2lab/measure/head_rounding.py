"""What rounding the head alone does to a model's predictions, and which of its columns are to blame."""

from dataclasses import dataclass

import numpy as np

from gpt2lab.measure.comparison import divergence, scored_ids
from gpt2lab.model.forward import Pass
from gpt2lab.model.model import Model
from gpt2lab.model.quantization import column_scales
from gpt2lab.ops.quantized import Packing

_TOKENS = 48
_CHUNK_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class HeadRounding:
    bits: int
    scaled: bool  # whether the columns were scaled first, as `using(weights=)` does
    mean_kl: float
    input_sizes: np.ndarray  # the root mean square of each of the head's inputs
    logit_errors: np.ndarray  # the deviation of what each column's rounding adds to a logit
    scored: str


class HeadStudy:
    """It runs the layers once, with the weights as they are. Each rounding then needs only the head's product."""

    def __init__(self, model: Model) -> None:
        model = model.using(weights=None, quantized_matvec=None)
        ids, kind = scored_ids(model, min(_TOKENS, model.config.context))
        device, work, tensors = model.weights.device, Pass(model.weights, model.planner), model.checkpoint.tensors
        x = work.layers(device.upload(ids[None].astype(np.int32)), device.upload(np.zeros(1, np.int32)), len(ids))
        normed = work.norm("final_norm", x)
        work.program.run()
        self._inputs, self._scored = device.download(normed).astype(np.float32), f"{len(ids)} {kind}"
        self._head = tensors.get("head", tensors["wte"]).astype(np.float32, copy=False)
        self._logits = self._inputs @ self._head.T
        gain, bias = (tensors[f"final_norm.{name}"].astype(np.float32) for name in ("gain", "bias"))
        self._scales = column_scales(self._head, np.hypot(gain, bias))

    def rounded(self, bits: int, scaled: bool) -> HeadRounding:
        packing, scales = Packing(bits, self._head.shape[1]), self._scales if scaled else 1
        chunks = (self._head[first : first + _CHUNK_ROWS] for first in range(0, len(self._head), _CHUNK_ROWS))
        errors = np.concatenate([packing.unpack(packing.pack(chunk * scales)) / scales - chunk for chunk in chunks])
        sizes = np.sqrt(np.square(self._inputs).mean(axis=0))
        return HeadRounding(
            bits=bits,
            scaled=scaled,
            mean_kl=divergence(self._logits, self._logits + self._inputs @ errors.T)[0],
            input_sizes=sizes,
            logit_errors=sizes * errors.std(axis=0),
            scored=self._scored,
        )
