"""The KV cache."""

from gpt2lab.model._weights import Weights


class KVCache:
    """Room for the keys and values of S tokens a row, in every layer. It never grows or moves."""

    def __init__(self, weights: Weights, precision: str, B: int, S: int) -> None:
        config = weights.checkpoint.config
        shape = config.layers, B, config.heads, S, config.head_size
        self.keys, self.values = weights.device.empty(shape, precision), weights.device.empty(shape, precision)
        self.layers = [{"keys": self.keys[layer], "values": self.values[layer]} for layer in range(config.layers)]
