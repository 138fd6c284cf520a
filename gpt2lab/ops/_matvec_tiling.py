from gpt2lab.ops._matvec import tiling  # noqa: F401  (to be deleted)
