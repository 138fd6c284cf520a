"""The plots of benchmarks and of perplexities, on made-up results."""

import dataclasses

import pytest

from gpt2lab import Benchmark, LabError, views
from gpt2lab.measure import Ceilings
from gpt2lab.measure.model_results import Perplexity
from gpt2lab.ops.catalogue import OPS
from gpt2lab.views.figures import benchmarks


def timed(op, variant, shape, **figures):
    defaults = {"microseconds": 1, "spread": 0, "gigabytes_per_second": 1, "teraflops": 1, "gpu": "Toy"}
    identity = {"op": op, "variant": variant, "shape": OPS[op].shape(shape), "precision": "float16", "l2": "warm"}
    return Benchmark(**identity, **defaults | figures)


def scored(window, sinks, perplexity):
    source = {"model": "toy", "text": "<b>.txt", "tokens": 9, "device": "cpu", "precision": "float32"}
    return Perplexity(window=window, sinks=sinks, perplexity=perplexity, **source)


@pytest.fixture(autouse=True)
def toy_ceilings(monkeypatch):
    rates = {"gigabytes_per_second": 1000, "theoretical_gigabytes_per_second": 1200}
    ceilings = Ceilings(gpu="Toy", teraflops={}, theoretical_teraflops={}, **rates)
    monkeypatch.setattr(benchmarks, "ceilings_of", {"Toy": ceilings}.__getitem__)


def test_bandwidth_is_a_share_of_the_copy():
    slow = timed("gelu", "naive", (64,), gigabytes_per_second=250, origin="recorded", stale=True)
    fast = timed("gelu", "vector", (64,), gigabytes_per_second=900, origin="recorded", stale=True)
    figure = views.plot_bandwidth([slow, fast])
    assert figure.layout.title.text == "vector reaches 90% of a copy's bandwidth, and naive 25%"
    assert views.plot_bandwidth([fast, fast]).layout.title.text.startswith("These all reach about 90%")
    assert (
        figure.layout.title.subtitle.text
        == "Recorded, Toy; stale: naive, vector changed since; N=64, float16, L2 warm."
    )
    assert [trace.x for trace in figure.data] == [(1000, 1000), (1200, 1200), (250, 900)]


def test_bars_are_named_by_what_sets_them_apart():
    results = [
        timed("gelu", "<i>", (64,), settings={"THREADS": 128, "PACKS": 1}),
        timed("gelu", "<i>", (65,), settings={"THREADS": 256, "PACKS": 1}),
        timed("residual", "naive", (7,)),
    ]
    names = "gelu/&lt;i&gt; THREADS=128 N=64", "gelu/&lt;i&gt; THREADS=256 N=65", "residual/naive"
    assert views.plot_bandwidth(results).layout.yaxis.ticktext == names


def test_scaling_has_a_line_for_each_variant_and_mask():
    results = []
    for T in (4000, 1000):
        shape = {"B": 1, "T": T, "H": 1, "D": 64}
        results.append(timed("attention", "naive", shape, microseconds=T * T, scratch_bytes=6 * T * T))
        results.append(timed("attention", "flash", shape | {"window": 8}, microseconds=T))
    figure = views.plot_scaling(results)
    assert figure.layout.title.text == "Doubling T multiplies the time by 4.0 for naive, 2.0 for flash window=8"
    _, naive_memory, flash_time, flash_memory = figure.data
    assert (flash_time.x, flash_time.y) == ((1000, 4000), (1000, 4000))
    assert (naive_memory.y[0], flash_memory.y[0]) == (6.512, 0.512)


def test_perplexities():
    figure = views.plot_perplexities([scored(None, 0, 20), scored(64, 0, 900), scored(8, 0, 5000), scored(8, 4, 60)])
    assert figure.layout.title.text == "At a window of 8, perplexity is 5,000 with no sinks, 60.0 with 4 sinks"
    assert "&lt;b&gt;.txt" in figure.layout.title.subtitle.text
    assert [trace.y for trace in figure.data] == [(5000, 900), (60, None)]
    assert figure.layout.shapes[0].y0 == 20


GELU, FLASH = timed("gelu", "naive", (64,)), timed("attention", "flash", (1, 8, 1, 64))


@pytest.mark.parametrize(
    ("plot", "results", "words"),
    [
        (views.plot_bandwidth, [], "one or more"),
        (views.plot_bandwidth, GELU, "a list"),
        (views.plot_bandwidth, [GELU, dataclasses.replace(GELU, gpu="Other")], "different GPUs"),
        (views.plot_scaling, [GELU], "attention"),
        (views.plot_scaling, [FLASH], "two lengths"),
        (views.plot_perplexities, [1.0], "recording's list"),
        (views.plot_perplexities, [], "gpt2lab record"),
        (views.plot_perplexities, [scored(8, 0, 1), dataclasses.replace(scored(8, 4, 1), text="b")], "different"),
    ],
)
def test_bad_results(plot, results, words):
    with pytest.raises(LabError, match=words):
        plot(results)
