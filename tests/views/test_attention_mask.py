import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.views.figures.attention_mask import EDGE, SKIPPED, WHOLE, mask_tiles
from gpt2lab.views.widgets import mask


def controls(box):
    return {control.description: control for row in box.children[:2] for control in row.children}


def finding(box):
    return box.figure.layout.title.text


@pytest.mark.parametrize("name", ["flash", "flash_simt"])
@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (32, 0), (32, 4)])
def test_the_tiles_drawn_are_those_that_the_kernel_loads(name, window, sinks):
    kernel, T, D = gpt2lab.variant("attention", name), 256, 16
    tiles = mask_tiles(kernel, T, window, sinks)
    shape = {"B": 1, "T": T, "H": 1, "D": D, "window": window, "sinks": sinks}
    loaded = 32 * gpt2lab.traffic(kernel, "emulator", shape=shape).global_load_sectors
    assert loaded == 2 * D * (T + 2 * tiles.loaded * tiles.keys)  # each query once, and each tile's keys and values


def test_tiles_are_told_apart():
    flash = gpt2lab.variant("attention", "flash").replace(WARPS=4, ROW_TILES=1, KEYS=64)
    assert mask_tiles(flash, 330, 128, 4).kinds[4].tolist() == [EDGE, SKIPPED, EDGE, WHOLE, EDGE, SKIPPED]


def test_every_control_redraws():
    box = views.attention_mask(512)
    menu = controls(box)
    assert menu["Sinks"].disabled
    seen = [(box.tiles.loaded, finding(box))]
    for name, value in [("T", 1024), ("Window", 128), ("Sinks", 4), ("Kernel", "flash_simt")]:
        menu[name].value = value
        seen.append((box.tiles.loaded, finding(box)))
    short, long, windowed, with_sinks, _ = (loaded for loaded, _ in seen)
    assert short < long and windowed < with_sinks < long
    assert all(f"loads {loaded:,} of" in text for loaded, text in seen)
    assert finding(box).startswith("flash_simt")
    assert not menu["Sinks"].disabled


def test_a_window_moves_the_time_and_the_perplexity():
    box = views.attention_mask(1024, window=128)
    assert {each.origin for each in box.times.values()} == {"recorded"}
    ruined = box.perplexities[128, 0]
    controls(box)["Sinks"].value = 4
    assert box.perplexities[None, 0] < box.perplexities[128, 4] < ruined
    controls(box)["Window"].value = 32
    full, windowed = box.times.values()
    assert full.origin == windowed.origin == "estimated" and windowed.microseconds < full.microseconds
    assert "estimated" in box.costs.layout.title.text and "within" in box._notes.value


def test_a_perplexity_that_no_recording_has_is_computed_on_request(tiny, monkeypatch):
    monkeypatch.setattr(mask, "load", lambda name: tiny)
    monkeypatch.setattr(mask, "_CONTEXT", 48)
    box = views.attention_mask(128, window=7)
    assert not box.perplexities and "No recording has" in box._notes.value
    box._compute.click()
    assert len(set(box.perplexities.values())) == 2 and "live, on 48 tokens" in box.costs.to_json()
    assert box._compute.layout.display == "none"


def test_scaling_is_estimated_throughout_if_one_time_is_not_recorded():
    flash = gpt2lab.variant("attention", "flash")
    for window, origin in (None, "Recorded, "), (32, "Estimated, "):
        shapes = [{"B": 1, "T": T, "H": 12, "D": 64, "window": each} for each in (None, window) for T in (512, 1024)]
        assert views.plot_scaling(flash, shapes).layout.title.subtitle.text.startswith(origin)


def test_unusual_values_join_the_menus():
    tiles = views.attention_mask(100, window=7, sinks=3).tiles
    assert (tiles.T, tiles.window, tiles.sinks) == (100, 7, 3)


@pytest.mark.parametrize("options", [{"T": 0}, {"T": "long"}, {"T": 10**6}, {"window": -1}, {"sinks": None}])
def test_bad_arguments(options):
    with pytest.raises(LabError, match=next(iter(options))):
        views.attention_mask(**options)
