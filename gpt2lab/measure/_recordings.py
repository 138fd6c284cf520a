"""Going: see the board."""
# ruff: noqa
from gpt2lab.measure._store import SHIPPED, load_recording, own_folder, recordings
from gpt2lab.measure._sources import recorded
