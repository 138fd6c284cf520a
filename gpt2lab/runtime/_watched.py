from gpt2lab.runtime._headers import Watched  # noqa: F401  (to be deleted)
