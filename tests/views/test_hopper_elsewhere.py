"""What a machine with no Hopper GPU makes of Hopper's kernels."""

import pytest

import gpt2lab
from gpt2lab import LabError, views

HOPPER = gpt2lab.variant("attention", "flash_hopper")


def test_the_emulator_of_another_card_says_which_it_takes():
    with pytest.raises(LabError, match=r'does not run on an A100\. Emulate an H100, with device="emulator:H100"'):
        gpt2lab.check(HOPPER, "emulator:A100")


def test_the_picture_of_banks_shows_a_swizzled_tile():
    figure = views.banks(HOPPER)
    plain, swizzled = ([[int(text) for text in row[::4]] for row in each.text] for each in figure.data)
    assert plain == 8 * [list(range(8))]
    assert swizzled == [[piece ^ row for piece in range(8)] for row in range(8)]
    assert "over 32 banks" in figure.layout.title.text
    with pytest.raises(LabError, match=r"no such tile by a tensor map\. Choose from: qkv, y"):
        views.banks(HOPPER, array="w")


def test_a_long_kernel_is_shown_in_parts_also_from_its_headers():
    text = views.source(HOPPER, only=["produce", "LazySoftmax"]).text
    assert "attention/flash_hopper.cu, attention/lazy_softmax.cuh" in text
    assert "void produce(" in text and "// A softmax may subtract" in text
    assert "void consume(" not in text and "hide_keys" not in text


@pytest.mark.parametrize(("only", "words"), [("missing", "no function or struct 'missing'"), (3, "only must be")])
def test_a_part_that_is_not_there_is_refused(only, words):
    with pytest.raises(LabError, match=words):
        views.source(HOPPER, only=only)
