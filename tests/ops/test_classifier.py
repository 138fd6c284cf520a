import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure.kernel.case import Case
from gpt2lab.ops.classifier import CLASSIFIER, reference
from gpt2lab.runtime.emulated import Emulator
from gpt2lab.runtime.program import Program

BLOCK = gpt2lab.variant("classifier", "block")
GPT2_ROWS = {"M": 2, "V": 50257, "P": 50304, "probabilities": True, "gradients": True}
# Besides the logits, each warp of each of the 4 rows loads a sector for the target, and one for its logit.
TARGET_SECTORS = {"warp": 4 * 2, "block": 4 * 2 * BLOCK.settings["THREADS"] // 32}


def sectors(name, **options):
    """Loaded and stored, for 4 rows of float16 logits: 1,024 sectors."""
    device = Emulator(count=True)
    program = Program(device)
    shape = CLASSIFIER.shape({"M": 4, "V": 4096, "P": 4096, **options})
    Case(CLASSIFIER.variant(name), shape, "float16").add_to(program)
    program.run()
    return device.counts.global_load_sectors, device.counts.global_store_sectors


def test_the_reference_on_known_probabilities():
    logits = np.array([[*(np.log([0.5, 0.25, 0.25]) - 90), 0]])
    losses, probabilities, gradients = np.empty(1), np.empty((1, 4)), np.empty((1, 4))
    reference(losses, logits, np.array([1]), probabilities, gradients, V=3)
    np.testing.assert_allclose(losses, [np.log(4)])
    np.testing.assert_allclose(probabilities, [[0.5, 0.25, 0.25, 0]])
    np.testing.assert_allclose(gradients, [[0.5, -0.75, 0.25, 0]])


@pytest.mark.parametrize("name", ["warp", "block"])
def test_a_fused_loss_reads_the_logits_once_and_stores_only_losses(name):
    loaded, stored = sectors(name)
    assert loaded == 1024 + TARGET_SECTORS[name]
    assert stored == 4


@pytest.mark.parametrize("name", ["warp", "block"])
def test_fused_gradients_cost_one_more_read_and_one_write(name):
    loaded, stored = sectors(name, gradients=True)
    assert loaded == 2048 + TARGET_SECTORS[name]
    assert stored == 1024 + 4


def test_unfused_writes_a_whole_float32_array_for_the_loss_alone():
    loaded, stored = sectors("unfused")
    assert loaded >= 3 * 1024
    assert stored >= 2 * 1024


@pytest.mark.parametrize("options", [{}, {"wide": True}, {"data": "negative"}], ids=str)
def test_block_passes_on_rows_as_long_as_gpt2s(options):
    result = gpt2lab.check(BLOCK, "emulator", shape=GPT2_ROWS | options, precision="float16")
    assert result.passed, result.message


@pytest.mark.parametrize("settings", [{"THREADS": 128, "LOADS": 8}, {"THREADS": 1024, "LOADS": 1}], ids=str)
def test_block_passes_at_the_ends_of_its_sweep(settings):
    result = gpt2lab.check(BLOCK.replace(**settings), "emulator")
    assert result.passed, result.message


def test_the_check_notices_padding_in_the_softmax():
    careless = BLOCK.replace(source=BLOCK.source.replace("int tail = V /", "int tail = P /"))
    result = gpt2lab.check(careless, "emulator", shape={"M": 2, "V": 65, "P": 128, "data": "negative"})
    assert not result.passed
    assert "losses[0]" in result.message


def test_a_vocabulary_longer_than_its_row_is_refused():
    with pytest.raises(gpt2lab.LabError, match="V must be at most P"):
        gpt2lab.check(BLOCK, "emulator", shape=(1, 9, 8))


@pytest.mark.gpu
def test_block_reaches_rows_past_two_billion_logits():
    import cupy

    from gpt2lab.ops.call import add_op
    from gpt2lab.runtime.detection import gpu

    M, V, P = 42_700, 50257, 50304
    program = Program(gpu())
    if cupy.cuda.Device().mem_info[0] < 3 * M * P:
        pytest.skip("needs 6 GB of free GPU memory")
    arrays = {
        "losses": cupy.zeros(M, np.float32),
        "logits": cupy.zeros((M, P), np.float16),
        "targets": cupy.zeros(M, np.int32),
    }
    arrays["logits"][-1, 0] = 10
    cupy.cuda.Device().synchronize()
    add_op(program, CLASSIFIER, BLOCK, "float16", arrays, CLASSIFIER.shape((M, V, P)))
    program.run()
    losses = gpu().download(arrays["losses"])
    np.testing.assert_allclose(losses[-2:], [np.log(V), np.log(V - 1 + np.exp(10)) - 10], rtol=1e-5)
