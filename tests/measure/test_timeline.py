import pytest

import gpt2lab
from gpt2lab.measure.whole_model.timeline import Timeline, spans_from, timeline
from gpt2lab.runtime.detection import gpu
from gpt2lab.runtime.program import Program

TINY = gpt2lab.Config(layers=2, heads=2, width=128, context=64, vocabulary=300)


def test_spans_are_medians_laid_end_to_end():
    spans = spans_from(["a", "b", "a"], [[1, 5, 2], [90, 6, 2], [3, 7, 2]])
    assert [(span.start, span.microseconds) for span in spans] == [(0, 3), (3, 6), (9, 2)]
    about = {"model": "m", "phase": "decode", "batch": 1, "tokens": 8, "precision": "float16", "gpu": "a card"}
    result = Timeline(**about, spans=spans, microseconds=8, overhead=1)
    assert list(result.by_label().items()) == [("b", 6), ("a", 5)]
    assert "3 launches" in str(result)
    for last, parts in ("sample: decoder/megakernel", "stages"), ("sample: sample/argmax", "launches"):
        spans = spans_from(["decode: decoder/megakernel", last], [[1, 1]])
        assert Timeline(**about, spans=spans, microseconds=2, overhead=0).parts == parts


@pytest.mark.parametrize(("phase", "words"), [("prefill", 'on "cuda"'), ("backward", "phase must be")])
def test_bad_input_is_explained(phase, words):
    with pytest.raises(gpt2lab.LabError, match=words):
        timeline(gpt2lab.random_model(TINY, device="cpu"), phase)


@pytest.mark.gpu
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_every_launch_is_timed(phase):
    result = timeline(gpt2lab.random_model(TINY, device="cuda").using(decoder="graph"), phase)
    assert sum(span.label.startswith("qkv: ") for span in result.spans) >= TINY.layers
    assert all(span.microseconds > 0 for span in result.spans)
    assert -1 < result.overhead < 10, result


@pytest.mark.gpu
def test_the_megakernel_is_timed_by_stage():
    model = gpt2lab.random_model(TINY, device="cuda")
    if model.plan.decoder != "megakernel":
        pytest.skip("this card cannot run the megakernel")
    result = timeline(model, "decode")
    assert [span.label for span in result.spans[:2]] == ["embed: decoder/megakernel", "qkv: decoder/megakernel"]
    assert "13 stages" in str(result) and -1 < result.overhead < 1, result
    assert timeline(model, "decode", batch=2).parts == "launches"
    assert timeline(model.using(decoder="megakernel"), "decode", batch=2).parts == "launches"


@pytest.mark.gpu
def test_a_step_has_a_range_only_under_a_profiler(monkeypatch):
    import cupy

    calls, program = [], Program(gpu())
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePush", calls.append)
    monkeypatch.setattr(cupy.cuda.nvtx, "RangePop", lambda: calls.append("end"))
    monkeypatch.delenv("NVTX_INJECTION64_PATH", raising=False)
    program.add("unseen", lambda: calls.append("first"))
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "")
    program.add("seen", lambda: calls.append("second"))
    program.run()
    assert calls == ["first", "seen", "second", "end"]
