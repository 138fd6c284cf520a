from gpt2lab.runtime._compiler import count_instructions  # noqa: F401  (to be deleted)
