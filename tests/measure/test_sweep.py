import json
import sys
import types

import pytest
from IPython.core.formatters import DisplayFormatter

from gpt2lab import KernelError, LabError, estimate, variant
from gpt2lab.measure import sweeping as sweep_module
from gpt2lab.measure.instruments import sweep
from gpt2lab.ops.stored.fingerprint import source_hash
from gpt2lab.ops.stored.winners import save_winner, tuned
from gpt2lab.runtime.detection import gpu
from tests.measure.fake_gpu import NAME

GELU = variant("gelu", "naive")
SMALL = {"shape": (1 << 20,), "progress": False}


def test_rows_have_code_prediction_and_time(fake_gpu):
    fake_gpu.microseconds = lambda trial: abs(trial.variant.settings["THREADS"] - 500)
    result = sweep(GELU, **SMALL)
    assert [row.settings["THREADS"] for row in result.rows] == list(GELU.parameters["THREADS"])
    assert result.best.settings == {"THREADS": 512}
    assert (result.origin, result.gpu) == ("live", NAME)
    for row in result.rows:
        assert row.registers > 4 and row.instructions > 10 and row.spill_bytes == 0
        assert row.waves == pytest.approx((1 << 20) / (132 * 2048))
        guess = estimate(GELU.replace(**row.settings), SMALL["shape"])
        assert row.predicted_microseconds == pytest.approx(guess.microseconds)
    assert "estimated us" in str(result)


def test_a_notebook_shows_a_sweep_as_print_does(fake_gpu):
    result = sweep(GELU, parameters={"THREADS": [64]}, **SMALL)
    assert DisplayFormatter().format(result)[0] == {"text/plain": str(result)}


def test_too_few_blocks_are_predicted_to_be_slow(fake_gpu):
    grids = {"naive": {"THREADS": [128]}, "warp": {"WARPS": [4]}}
    few, many = (sweep(variant("layernorm", name), parameters=grid).rows[0] for name, grid in grids.items())
    assert few.waves < 0.1 and few.predicted_microseconds > 10 * many.predicted_microseconds


def test_failures_are_listed_and_the_rest_are_timed(fake_gpu):
    def microseconds(trial):
        if trial.variant.settings["THREADS"] == 128:
            raise KernelError("A wrong kernel gets no time.")
        return 1.0

    fake_gpu.microseconds = microseconds
    picky = GELU.replace(source='static_assert(THREADS != 64, "not 64");\n' + GELU.source)
    result = sweep(picky, parameters={"THREADS": [64, 128, 256, 2048]}, **SMALL)
    compiled, wrong, right, launched = result.rows
    assert "not 64" in compiled.failure and "\n" not in compiled.failure and compiled.registers is None
    assert "wrong" in wrong.failure and wrong.microseconds is None and wrong.registers
    assert "block" in launched.failure
    assert result.best is right and result.rank_correlation is None
    assert str(result).count("failed:") == 3


def test_nothing_runs_after_a_fault(fake_gpu):
    def fault(*_):
        raise KernelError("A kernel faulted on the GPU.")

    fake_gpu.microseconds = fake_gpu.device.synchronize = fault
    result = sweep(GELU, **SMALL)
    assert len(fake_gpu.timed) == 1 and result.best is None
    assert "Not run" in result.rows[-1].failure


def test_progress_goes_to_a_terminal_on_standard_error(fake_gpu, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    sweep(GELU, shape=(1 << 20,))
    out, err = capsys.readouterr()
    assert out == "" and "compiling" in err and "timing" in err


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"TILE": [1]}, "no parameter 'TILE'"),
        ({"THREADS": []}, "one or more"),
        ({"THREADS": 128}, "list"),
        ({"THREADS": [0]}, "whole number"),
        ({"THREADS": ["128"]}, "whole number"),
        ({"THREADS": [None]}, "whole number"),
        (["THREADS"], "dict"),
    ],
)
def test_bad_parameters(parameters, words):
    with pytest.raises(LabError, match=words):
        sweep(GELU, parameters=parameters)


def test_a_variant_with_no_parameters():
    with pytest.raises(LabError, match="no parameters"):
        sweep(variant("sample", "argmax"))


def test_a_saved_winner_serves_its_own_gpu_precision_and_kernel(fake_gpu, monkeypatch):
    monkeypatch.setattr(sweep_module, "check", lambda *_, **__: True)
    fake_gpu.microseconds = lambda trial: 1 / trial.variant.settings["THREADS"]
    sweep(GELU, save=True, **SMALL)
    save_winner(GELU.replace(THREADS=128), "Another", "float16", {})
    save_winner(variant("residual", "naive"), NAME, "float16", {})

    assert tuned(GELU, NAME, "float16").settings == {"THREADS": 1024}
    assert tuned(GELU, "Another", "float16").settings == {"THREADS": 128}
    assert tuned(GELU, NAME, "float32") is GELU
    changed = GELU.replace(source="#define blockIdx (dim3(blockIdx.x ^ 1))\n" + GELU.source)
    assert tuned(changed, NAME, "float16") is changed


def test_a_winner_that_fails_at_another_shape_is_not_saved(fake_gpu, monkeypatch, folders):
    class Failed(types.SimpleNamespace):
        def __bool__(self):
            return False

    monkeypatch.setattr(sweep_module, "check", lambda *_, **__: Failed(message="fails at N=7"))
    with pytest.raises(KernelError, match="N=7"):
        sweep(GELU, save=True, **SMALL)
    with pytest.raises(LabError, match="edited"):
        sweep(GELU.replace(name="mine"), save=True, **SMALL)
    assert not folders.own.exists()


@pytest.mark.parametrize("change", [{"version": 3}, {"winners": []}, {"winners": {"x": 1}}, {"format": None}])
def test_unreadable_winners_warn_and_are_never_overwritten(change):
    path = save_winner(GELU.replace(THREADS=128), NAME, "float16", {})
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    with pytest.warns(UserWarning, match="not used"):
        assert tuned(GELU, NAME, "float16") is GELU
    with pytest.raises(LabError):
        save_winner(GELU, NAME, "float16", {})
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("int a = 1; // one", "/* so\n */ int  a\n=1;", True),
        ("int a = 1;", "int a = 2;", False),
        ("int a;", "inta;", False),
        ("a + ++b", "a++ + b", False),
        ('asm("a // b");', 'asm("a // c");', False),
        ("#define A 1\nx", "#define A 1 x", False),
        ("#define A(x) x", "#define A (x) x", False),
    ],
)
def test_the_hash_ignores_only_comments_and_white_space(first, second, same):
    assert (source_hash(GELU.replace(source=first)) == source_hash(GELU.replace(source=second))) == same


def test_the_hash_covers_settings_and_headers(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    header, mine = tmp_path / "mine.cuh", GELU.replace(source='#include "mine.cuh"\n' + GELU.source)
    header.write_text("int one;")
    before = source_hash(mine)
    assert source_hash(mine.replace(THREADS=128)) != before
    assert source_hash(mine) == before
    header.write_text("int other;")
    assert source_hash(mine) != before


@pytest.mark.gpu
def test_a_real_sweep():
    result = sweep(GELU, parameters={"THREADS": [32, 256, 2048]}, save=True, **SMALL)
    assert [row.failure is None for row in result.rows] == [True, True, False]
    assert result.best.settings == {"THREADS": 256}
    assert tuned(GELU, gpu().description, "float16").settings == result.best.settings
