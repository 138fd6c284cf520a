"""Going: see the board."""
# ruff: noqa
from gpt2lab.views._style import *
