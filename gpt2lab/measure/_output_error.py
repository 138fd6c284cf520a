from gpt2lab.measure._guarded_program import WrongResultError, relative_error  # noqa: F401  (to be deleted)
