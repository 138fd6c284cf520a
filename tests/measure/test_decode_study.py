import json
import types

import numpy as np
import pytest

import gpt2lab
from gpt2lab.measure import decode_study, load_recording, record, sources
from gpt2lab.measure.recorded.entries import entry_for
from gpt2lab.measure.whole_model import decode_study as decode_study_module
from gpt2lab.measure.whole_model.decode_study import changes_to_try, least_bytes
from gpt2lab.measure.whole_model.timeline import from_timestamps
from gpt2lab.model.megakernel import MEGAKERNEL
from gpt2lab.model.megakernel_sizing import Sizing
from gpt2lab.runtime.shapes import ShapeDevice
from tests.measure.fake_gpu import CEILINGS, NAME, made_up_notes, outline

H100 = Sizing(MEGAKERNEL, gpt2lab.Config(), ShapeDevice("sm_90a"))
STAGES = ["embed", "qkv", "attention", "sample"]


@pytest.fixture
def path(recorder):
    return record(parts=["kernels"], progress=False).path


def test_the_stopwatch_keeps_the_notes_to_ten_nanoseconds():
    stopwatch = from_timestamps(made_up_notes(3, STAGES), STAGES, 9)
    times, nan = stopwatch.microseconds(), np.nan
    np.testing.assert_allclose(times[0], [[nan, 0, 0.2], [0.8, 1, 1.2], [1.8, 2, 2.2], [nan, 3, 3.2]])
    np.testing.assert_allclose(times[2, 1:3], [[0.82, 1.02, 1.22], [nan] * 3])
    assert stopwatch.stage_microseconds() == pytest.approx([0.22, 1, 0.99, 1.01])


def test_a_note_from_an_earlier_token_is_left_out():
    notes = made_up_notes(3, STAGES)
    notes[1, 2, :2] -= 50_000  # its tile of keys has since left the window
    assert np.isnan(from_timestamps(notes, STAGES, 9).microseconds()[1, 2]).all()


def test_a_whole_card_s_stopwatch_is_small():
    stopwatch = from_timestamps(made_up_notes(H100.blocks, H100.stages), H100.stages, 256)
    assert len(json.dumps(entry_for(("stopwatch", ""), None, stopwatch).data, separators=(",", ":"))) < 100_000


def test_each_form_is_another_kernel_that_fits():
    for settings in changes_to_try(H100).values():
        form = Sizing(MEGAKERNEL.replace(**settings), H100.config, H100.device)
        assert settings and form.decoder.settings != MEGAKERNEL.settings and form.why_not() is None
    assert "the portable form" not in changes_to_try(Sizing(MEGAKERNEL, H100.config, ShapeDevice("sm_80")))


def test_the_floor_counts_the_matrices_and_the_cache():
    assert least_bytes(gpt2lab.Config(), 256) == 2 * (12 * 12 * 768**2 + 50257 * 768) + 256 * 36_864


def test_each_form_has_its_own_time_and_a_wrong_one_has_none(monkeypatch):
    def time_decode(model, *_, top_k=0, **__):
        decoder = model.decoder()
        return 100 + Sizing(decoder, H100.config, H100.device).slots + top_k if decoder.persistent else 500

    replacements = {
        "time_decode": time_decode,
        "_logits": lambda model: np.arange(9.0) * (2 if model.decoder().settings.get("KEYS") == 64 else 1),
        "decode_program": lambda *_: types.SimpleNamespace(steps=[None] * 88),
        "live_ceilings": lambda: CEILINGS,
        "gpu": lambda: H100.device,
    }
    for name in "compile_models", "time_handoffs", "read_stopwatch", *replacements:
        monkeypatch.setattr(decode_study_module, name, replacements.get(name, lambda *_, **__: None))
    result = decode_study_module.study(outline(gpt2lab.Config()), progress=False)
    forms = {form.name: form for form in result.forms}
    assert forms["a ring of 2 slots"].microseconds == 102 and result.decoders["graph"] == 500
    assert forms["tiles of 64 keys"].microseconds is None and "logits differ" in forms["tiles of 64 keys"].failure
    assert result.sampling["with top-k 50"] - 50 == result.sampling["greedy"] == result.decoders["megakernel"]
    assert result.floor_microseconds == pytest.approx(85.5, abs=0.1)


def test_with_no_gpu_it_is_the_recorded_one(path, monkeypatch):
    monkeypatch.setattr(sources, "why_no_gpu", lambda: "there is none.")
    result = decode_study()
    assert (result.origin, result.gpu, result.stale, result.decoders["graph"]) == ("recorded", NAME, False, 300)
    assert sum(result.stopwatch.stage_microseconds()) == pytest.approx(7.23)
    assert "failed  half the SMs" in str(result)
    path.unlink()
    with pytest.raises(gpt2lab.LabError, match="needs a GPU, and there is none"):
        decode_study()


def test_an_older_card_skips_it(recorder):
    recorder.device.capability = 75
    report = record(parts=["kernels"], progress=False)
    assert any("megakernel needs a GPU of sm_80" in reason for reason in report.skipped) and not report.failures
    with pytest.raises(gpt2lab.LabError, match="has no decode_study"):
        _ = load_recording().decode_study


@pytest.mark.gpu
@pytest.mark.slow
def test_a_real_study():
    if reason := decode_study_module.why_no_study(decode_study_module.gpu()):
        pytest.skip(reason)
    result = decode_study(progress=False)
    assert result.origin == "live" and [form.failure for form in result.forms if form.failure] == []
    assert 0.8 * result.floor_microseconds < result.decoders["megakernel"] < result.decoders["cached"]
    assert sum(result.stopwatch.stage_microseconds()) == pytest.approx(result.decoders["megakernel"], rel=0.3)
