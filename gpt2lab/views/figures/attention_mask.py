"""The attention mask, under the tiles that a flash kernel loads and those that it skips."""

from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from gpt2lab.errors import LabError
from gpt2lab.ops.catalogue import OPS
from gpt2lab.ops.softmax import visible, visible_pairs
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style

SKIPPED, EDGE, WHOLE = range(3)
_KINDS = {
    SKIPPED: ("skipped", "#eef1f4"),
    EDGE: ("loaded, partly hidden", "#f6d48a"),
    WHOLE: ("loaded, all visible", "#8fc3e4"),
}
_OUTLINE = "#1f2933"
_LONGEST = 8192


@dataclass(frozen=True, kw_only=True)
class MaskTiles:
    """One head's scores, cut as a kernel cuts them: a row of tiles for each block, which streams the keys past."""

    variant: str
    T: int
    window: int | None
    sinks: int
    queries: int  # in a tile
    keys: int
    kinds: np.ndarray  # SKIPPED, EDGE or WHOLE, by tile of queries and tile of keys
    visible_scores: int

    @property
    def loaded(self) -> int:
        return int(np.count_nonzero(self.kinds))


def mask_tiles(kernel: Variant, T: int, window: int | None, sinks: int) -> MaskTiles:
    """A block loads each tile of keys that any of its queries sees."""
    shape = OPS["attention"].shape({"B": 1, "T": T, "H": 1, "D": 64, "window": window, "sinks": sinks})
    if T > _LONGEST:
        raise LabError(f"T = {T:,} has too many tiles to draw. Choose {_LONGEST:,} or fewer.")
    settings = kernel.settings
    queries = settings["WARPS"] * (16 * settings["ROW_TILES"] if "ROW_TILES" in settings else 4 * settings["ROWS"])
    edges = np.arange(0, T, settings["KEYS"])
    rows = []
    for first in range(0, T, queries):
        seen = visible(np.arange(first, min(first + queries, T)), T, window, sinks)
        some, every = np.logical_or.reduceat(seen.any(axis=0), edges), np.logical_and.reduceat(seen.all(axis=0), edges)
        rows.append(np.where(every, WHOLE, np.where(some, EDGE, SKIPPED)))
    return MaskTiles(
        variant=kernel.name,
        T=T,
        window=window,
        sinks=sinks,
        queries=queries,
        keys=settings["KEYS"],
        kinds=np.array(rows),
        visible_scores=visible_pairs(shape),
    )


def mask_figure(tiles: MaskTiles) -> go.Figure:
    T, (rows, columns) = tiles.T, tiles.kinds.shape
    figure = style.empty_figure(x="Key (position)", y="Query (position)")
    gap = 1 if max(rows, columns) <= 64 else 0
    figure.add_heatmap(
        z=tiles.kinds.astype(np.uint8),
        x=[*range(0, T, tiles.keys), T],
        y=[*range(0, T, tiles.queries), T],
        zmin=SKIPPED,
        zmax=WHOLE,
        colorscale=[(kind / WHOLE, colour) for kind, (_, colour) in _KINDS.items()],
        showscale=False,
        hoverinfo="skip",
        xgap=gap,
        ygap=gap,
    )
    for kind, (name, colour) in _KINDS.items():  # a heat map has no legend of its own
        marker = {"symbol": "square", "size": 14, "color": colour}
        count = np.count_nonzero(tiles.kinds == kind)
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=f"{name}: {count:,}")
    keys, queries = zip(*_outline(tiles), strict=True)
    line = {"color": _OUTLINE, "width": 1.2}
    figure.add_scatter(x=keys, y=queries, mode="lines", line=line, name="edge of the mask", hoverinfo="skip")

    useful = tiles.visible_scores / (tiles.loaded * tiles.queries * tiles.keys)
    finding = (
        f"{tiles.variant} loads {tiles.loaded:,} of {tiles.kinds.size:,} tiles, and needs {useful:.0%} of their scores"
    )
    origin = (
        f"Modelled from the kernel's settings, for one head. A tile is {tiles.queries} queries by {tiles.keys} keys."
    )
    figure.update_layout(
        title=style.title(finding, origin),
        height=480,
        legend={"orientation": "v", "x": 1.02, "y": 1, "yanchor": "top", "itemclick": False, "itemdoubleclick": False},
        xaxis={"range": [0, T], "showgrid": False, "constrain": "domain"},
        yaxis={"range": [T, 0], "showgrid": False, "constrain": "domain", "scaleanchor": "x"},
    )
    return figure


def _outline(tiles: MaskTiles) -> list[tuple[int, int]]:
    """The corners of the visible region, as (key, query): down the diagonal, back up the window, round the sinks."""
    T, sinks = tiles.T, tiles.sinks
    if tiles.window is None or tiles.window + 1 + sinks >= T:
        return [(0, 0), (T, T), (0, T), (0, 0)]
    reach = tiles.window + 1
    round_the_sinks = [(sinks, T), (0, T)] if sinks else []
    return [(0, 0), (T, T), (T - reach, T), (sinks, sinks + reach), *round_the_sinks, (0, 0)]
