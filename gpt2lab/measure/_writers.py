from gpt2lab.measure._trace import Writers, writers  # noqa: F401  (to be deleted)
