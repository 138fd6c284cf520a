"""The pictures that are drawn from the emulator's accesses."""

import numpy as np
import pytest

import gpt2lab
from gpt2lab import LabError, views
from gpt2lab.measure.instruments import traffic
from gpt2lab.measure.kernel.trace import trace, writers

SMALL = (32, 32, 32)


def matmul(name, **settings):
    return gpt2lab.variant("matmul", name).replace(**settings)


def cells(panel):
    return np.array(panel.z, float)


def labels(figure):
    return [annotation.text for annotation in figure.layout.annotations]


def test_a_strided_load_wastes_seven_words_of_each_sector():
    figure = views.sectors(matmul("naive"), matmul("coalesced"), array="x", shape=SMALL)
    strided, adjacent = map(cells, figure.data)
    assert ((strided == 1).sum(), (strided == 0).sum()) == (32, 32 * 7)
    assert adjacent.tolist() == [[1] * 32]
    assert list(figure.data[1].text[0]) == [str(lane) for lane in range(32)]
    assert "32 sectors in naive, and 4 in coalesced" in figure.layout.title.text


def test_alignment_moves_a_load_across_sectors_and_lines():
    figure = views.sectors(gpt2lab.variant("residual", "naive"), array="x", alignments=[4, 32, 128, 256])
    drawn = [(np.isfinite(cells(panel)).sum() // 8, len(panel.z)) for panel in figure.data]
    assert drawn == [(5, 2), (4, 2), (4, 1), (4, 1)]
    assert "aligned to 4, x: 5 sectors in 2 lines, 80%" in labels(figure)[0]


@pytest.mark.parametrize(
    ("variant", "array"),
    [
        (matmul("tiled"), "w_tile"),
        (matmul("tiled"), "x_tile"),
        (matmul("tiled", UNROLL=1), "w_tile"),
        (matmul("padded", PAD=2), "w_tile"),
        (matmul("padded", PAD=8), "w_tile"),
        (matmul("swizzled"), "w_tile"),
        (matmul("register"), "w_tiles"),
        (matmul("mma"), "stages"),
    ],
    ids=str,
)
def test_the_banks_drawn_are_those_that_the_emulator_counted(variant, array):
    accesses = trace(variant, shape=SMALL, precision=variant.precisions[0]).accesses
    loads = [each for each in accesses if (each.array, each.kind) == (array, "load")]
    access = max(loads, key=lambda each: each.bank_conflicts)
    (panel,) = views.banks(variant, array=array, shape=SMALL).data
    assert len(panel.z) == access.cost
    assert (cells(panel) == 2).any(axis=1).sum() == access.bank_conflicts
    assert any(row[access.units[0]].split(",")[0] in ("lane 0", "lanes 0") for row in panel.hovertext)


def test_panels_name_the_parameter_that_differs():
    figure = views.banks(matmul("padded"), matmul("padded", PAD=2), array="w_tile", shape=SMALL)
    assert [label.split(",")[0] for label in labels(figure)] == ["padded PAD=1", "padded PAD=2"]


def test_writers_follow_the_kernels_indexing():
    rows, columns = np.indices((33, 40))
    naive, tiled = (writers(matmul(name), shape=(33, 40, 8)) for name in ("naive", "tiled"))
    assert np.array_equal(naive.threads, columns % 32 * 32 + rows % 32)
    assert np.array_equal(naive.blocks, columns // 32 * 2 + rows // 32)
    assert np.array_equal(tiled.threads, rows % 32 * 32 + columns % 32)
    assert np.array_equal(tiled.blocks, rows // 32 * 2 + columns // 32)


def test_owners_shows_a_warp_as_a_column_a_row_and_a_patch():
    register = matmul("register")
    figure = views.owners(matmul("naive"), matmul("tiled"), register)
    warps = [np.array(panel.customdata)[..., 0] == 0 for panel in figure.data]
    assert warps[0][:, 0].all() and warps[0].sum() == 32
    assert warps[1][0].all() and warps[1].sum() == 32
    owned = register.settings["THREAD_M"] * register.settings["THREAD_N"]
    assert warps[2].sum() == 32 * owned
    assert figure.layout.title.text.endswith(f"1 in naive, 1 in tiled, {owned} in register")


def test_rasterized_blocks_go_down_a_group_before_they_go_right():
    plain, grouped = matmul("pipelined"), matmul("rasterized", GROUP=2)
    shape = 3 * plain.settings["BLOCK_M"], 4 * plain.settings["BLOCK_N"], 8
    figure = views.tile_order(plain, grouped, shape=shape, together=4)
    orders = [np.array(panel.text).astype(int).tolist() for panel in figure.data]
    assert orders[0] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert orders[1] == [[0, 2, 4, 6], [1, 3, 5, 7], [8, 9, 10, 11]]
    assert labels(figure) == ["pipelined: 1 of x, 4 of W", "rasterized GROUP=2: 2 of x, 2 of W"]


def test_hot_lines_puts_the_conflicts_on_their_line():
    tiled = matmul("tiled")
    counts = traffic(tiled, "emulator", shape=SMALL, precision="float32")
    listing = views.hot_lines(tiled, shape=SMALL)
    (line,) = (line for line in listing.text.splitlines() if "sum += " in line)
    assert line.split()[:2] == [f"{counts.shared_load_wavefronts:,}", f"{counts.bank_conflicts:,}"]
    assert listing.markup.count("rgba(213,94,0") == 1


def test_hot_lines_shows_the_helpers_that_touch_memory():
    assert "ldmatrix.sync" in views.hot_lines(matmul("mma"), shape=SMALL).text


def test_names_and_source_stay_text():
    tiled = matmul("tiled")
    mine = tiled.replace(name="<i>mine", source=tiled.source.replace("// both tiles", "// <script> both tiles"))
    markup = views.hot_lines(mine, shape=SMALL).markup
    assert "&lt;i&gt;mine" in markup and "&lt;script&gt;" in markup and "<script>" not in markup
    figure = views.banks(mine, shape=SMALL)
    assert "&lt;i&gt;mine" in figure.layout.title.text and "&lt;i&gt;mine" in labels(figure)[0]


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        (lambda: views.banks(), "one or more variants"),
        (lambda: views.banks("tiled"), "Expected a Variant"),
        (lambda: views.banks(matmul("naive"), shape=SMALL), "no shared load"),
        (lambda: views.banks(matmul("tiled"), array="w", shape=SMALL), "Choose from: w_tile, x_tile"),
        (lambda: views.sectors(matmul("naive"), kind="read"), "kind must be"),
        (lambda: views.sectors(matmul("naive"), alignments=4), "must be a list"),
        (lambda: views.sectors(matmul("naive"), alignments=[3]), "power of two"),
        (lambda: views.hot_lines(matmul("cublas")), "cublas"),
        (lambda: views.owners(matmul("cublas")), "cublas"),
        (lambda: views.owners(gpt2lab.variant("gelu", "naive")), "not a linear layer"),
        (lambda: views.tile_order(matmul("tiled"), together=0), "together must be"),
    ],
)
def test_bad_input_is_explained(draw, words):
    with pytest.raises(LabError, match=words):
        draw()


def test_hidden_lines_are_counted_and_the_others_keep_their_numbers():
    warp = gpt2lab.variant("layernorm", "warp")
    for view in views.source, views.diff:
        whole, shown = view(warp).text.splitlines(), view(warp, hide=["#include"]).text.splitlines()
        assert shown[1:] == [line for line in whole[1:] if "#include" not in line] != whole[1:]
        assert f"({len(whole) - len(shown)} line" in shown[0]
