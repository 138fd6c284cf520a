import pytest

from gpt2lab import LabError, measure, views

LENGTHS = [9, 1, 2, 3, 4]


def test_a_static_batch_waits_for_its_longest_answer_and_a_continuous_one_does_not():
    static, continuous = (views.schedule(LENGTHS, 2, policy) for policy in ("static", "continuous"))
    assert [turn.start for turn in static.turns] == [0, 0, 9, 9, 12]
    assert [(turn.slot, turn.start) for turn in continuous.turns] == [(0, 0), (1, 0), (1, 1), (1, 3), (1, 6)]
    assert (static.steps, continuous.steps, continuous.busy_share) == (16, 10, 0.95)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], 2), "lengths"),
        (([0], 2), "lengths"),
        (("12", 2), "lengths"),
        (([1], 0), "slots"),
        (([1], 2, "x"), "policy"),
    ],
)
def test_bad_input_names_its_cause(arguments, words):
    with pytest.raises(LabError, match=words):
        views.schedule(*arguments)


def test_every_control_redraws():
    box = views.slots(LENGTHS)
    row, canvas = box.children
    controls = {control.description: control for control in row.children}
    controls["Slots"].value = 2
    assert "10 steps" in canvas.figure.layout.title.text
    controls["Policy"].value = "static"
    assert "16 steps" in canvas.figure.layout.title.text
    controls["Step"].value = 12
    assert [trace.name for trace in canvas.figure.data[1:]] == ["finished: 4", "being written: 1", "waiting: 0"]


@pytest.mark.parametrize("recorded", [{}, {1: 100.0, 32: 400.0}])
def test_batches_show_their_floors_and_the_steps_that_were_recorded(recorded, monkeypatch):
    recording = measure.load_recording("H100", own=False)
    workloads = {
        f"decode batch {rows}": measure.WorkloadTime(microseconds=time, spread=0, gpu=recording.gpu, origin="recorded")
        for rows, time in recorded.items()
    }
    monkeypatch.setattr(type(recording), "workloads", workloads)
    figure = views.plot_batches(recording)
    weights, cache, *steps = figure.data
    assert 80 < weights.y[0] == weights.y[-1] < 90
    assert cache.y[-1] == pytest.approx(256 * cache.y[0])
    assert [step.text for step in steps] == [("100 µs, 10.0 k tokens/s", "400 µs, 80.0 k tokens/s")] * bool(recorded)
    assert ("no step recorded" in figure.layout.title.subtitle.text) == (not recorded)
