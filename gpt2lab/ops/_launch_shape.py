from gpt2lab.ops._formulas import Reshaped  # noqa: F401  (to be deleted)
