from gpt2lab.measure._resources import Footprint, footprint, predicted_microseconds  # noqa: F401  (to be deleted)
