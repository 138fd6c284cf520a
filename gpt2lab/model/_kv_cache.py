from gpt2lab.model._forward import KVCache  # GOING

__all__ = ["KVCache"]
