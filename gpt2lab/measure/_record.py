from gpt2lab.measure._recorder import RecordReport, record  # noqa: F401  TEMPORARY
