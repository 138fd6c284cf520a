"""To be deleted: use _case."""
# ruff: noqa
# mypy: ignore-errors
from gpt2lab.measure._case import Case as Trial, case_for, changed_settings, shipped


def trial_for(variant, shape=None, precision=None, l2=None, alignment=None):
    return case_for(variant, shape, precision, alignment, l2=l2)
