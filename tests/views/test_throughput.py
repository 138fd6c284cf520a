"""Percent of cuBLAS never mixes one GPU's time with another's."""

from dataclasses import replace
from pathlib import Path

import pytest

import gpt2lab
from gpt2lab import Benchmark, LabError, views
from gpt2lab.measure import Recording, sources
from gpt2lab.measure.kernel.case import case_for
from gpt2lab.measure.recorded.jobs import case_address
from gpt2lab.views.figures import benchmarks as benchmarks_module


def timed(name, microseconds, gpu="Card A", shape="up"):
    return Benchmark(
        **case_for(gpt2lab.variant("matmul", name), shape).identity,
        l2="warm",
        microseconds=microseconds,
        spread=0,
        gigabytes_per_second=1,
        teraflops=1,
        gpu=gpu,
        origin="recorded",
    )


@pytest.fixture(autouse=True)
def two_cards(monkeypatch):
    address = case_address("benchmark", case_for(gpt2lab.variant("matmul", "cublas"), "up"))
    header = {"path": Path("test.json"), "architecture": "sm_80", "driver": "", "nvrtc": "", "date": ""}
    header |= {"_entries": {}, "_stale": {address: False}}
    cards = [
        Recording(gpu=gpu, _results={address: timed("cublas", microseconds, gpu)}, **header)
        for gpu, microseconds in (("Card A", 10), ("Card B", 30))
    ]
    monkeypatch.setattr(sources, "recordings", lambda: cards)


def test_each_time_is_set_against_its_own_gpu(monkeypatch):
    monkeypatch.setattr(benchmarks_module, "benchmark", lambda *_, **__: timed("cublas", 50))
    live = replace(timed("pipelined", 40), origin="live")
    figure = views.plot_throughput([timed("mma", 40), timed("mma", 40, "Card B"), live])
    assert figure.data[0].x == (25, 75, 125)
    assert "reaches 125% of cuBLAS, and mma on Card A 25.0%" in figure.layout.title.text


def test_a_dict_labels_the_bars():
    figure = views.plot_throughput({"first": timed("mma", 40), "<b>second": timed("mma", 20)})
    assert (figure.layout.yaxis.ticktext, figure.data[0].x) == (("first", "&lt;b&gt;second"), (25, 50))


@pytest.mark.parametrize(
    ("benchmarks", "words"),
    [
        ([], "one or more"),
        ([replace(timed("mma", 1), op="gelu")], "op matmul"),
        ([timed("mma", 1, shape="down")], "No recording holds cuBLAS's time"),
        ([timed("mma", 1, "Card C")], "No recording holds cuBLAS's time"),
    ],
)
def test_what_cannot_be_drawn_is_explained(benchmarks, words):
    with pytest.raises(LabError, match=words):
        views.plot_throughput(benchmarks)


@pytest.mark.gpu
def test_cublas_is_about_as_fast_as_itself():
    figure = views.plot_throughput([gpt2lab.benchmark(gpt2lab.variant("matmul", "cublas"), shape=(512, 512, 512))])
    assert 50 < figure.data[0].x[0] < 200
