"""Pictures of the emulator's accesses: a warp's sectors and banks, and which thread or block writes each output."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from gpt2lab.emulator.analysis.traffic import BANKS, SECTOR, WORD, WarpAccess
from gpt2lab.emulator.lanes import WARP
from gpt2lab.emulator.tiles import PIECE
from gpt2lab.errors import LabError
from gpt2lab.measure.kernel.case import ShapeLike
from gpt2lab.measure.kernel.trace import Writers, trace, writers
from gpt2lab.ops.op import is_whole
from gpt2lab.ops.variant import Variant
from gpt2lab.views import style
from gpt2lab.views.figures import panels
from gpt2lab.views.style import counted

_LINE = BANKS * WORD  # bytes of a cache line, and of a wavefront
_ROW_PIXELS, _LEAST_PIXELS, _GAP_PIXELS = 13, 24, 58
_TILE_ROWS, _PIECE_WORDS = 8, PIECE // WORD
_SLATE = "#6b7683"  # a grey on which a white number can be read
_IDLE, _USED, _EXTRA = range(3)

_Lanes = dict[tuple[int, int], list[int]]  # the lanes that want the word at each (row, column)

_PATCH_SHAPE = (256, 256, 8)  # holds the patch of any shipped setting. K moves no store
_GAP = 0.07  # between panels, as a share of the width
_MOST_PATCHES = 4096


@dataclass(frozen=True)
class _Grid:
    """Rows of 32 words."""

    label: str
    rows: list[str]
    states: dict[tuple[int, int], int]
    lanes: _Lanes


def sectors(
    *variants: Variant,
    array: str | None = None,
    kind: str = "load",
    shape: ShapeLike | None = None,
    precision: str | None = None,
    alignments: Sequence[int] | None = None,
) -> go.Figure:
    """Draw the costliest global load, or store, of each variant's first warp. The data is `measure.trace`'s.

    `array` keeps to one array, such as "x". `alignments` gives a panel to each. Precision is float32 if there is one.
    """
    if alignments is not None and (not isinstance(alignments, Sequence) or not alignments):
        raise LabError(f"alignments must be a list, such as [4, 32, 128], not {alignments!r}.")
    grids, costs = [], {}
    for variant, name in zip(variants, panels.names(variants), strict=True):
        for alignment in [None] if alignments is None else alignments:
            found = _accesses(variant, "global", array, kind, shape, precision, alignment)
            access = max(found, key=lambda each: each.cost)
            label = f"{name} aligned to {alignment}" if alignment else name
            grids.append(_sector_grid(label, access, alignment or 0))
            costs[label] = access.cost
    figure = _draw(
        grids,
        _finding(f"One {kind} of a warp touches", "sector", costs),
        "Emulated. A row is a 128-byte cache line of four sectors. Blue: the lane that wants it. Grey: moved, unused.",
        {"title": "Byte in the cache line", "tickvals": [-0.5, 7.5, 15.5, 23.5], "ticktext": [0, 32, 64, 96]},
    )
    return figure.update_yaxes(title="Line")


def banks(
    *variants: Variant,
    array: str | None = None,
    kind: str = "load",
    shape: ShapeLike | None = None,
    precision: str | None = None,
) -> go.Figure:
    """Draw the shared load, or store, of each variant's first warp that conflicts most. The data is `measure.trace`'s.

    `array` keeps to one array, such as "w_tile". Precision is float32 if there is one. If only the TMA and wgmma touch
    a lone variant's shared memory in that way, the picture is `swizzle`'s.
    """
    names = panels.names(variants)
    if len(variants) == 1 and kind == "load" and variants[0].min_arch >= 90:
        traced = trace(variants[0], shape=shape, precision=panels.widest(variants[0], precision))
        if traced.tiles and not any((each.space, each.kind) == ("shared", kind) for each in traced.accesses):
            return swizzle(variants[0], array=array, shape=shape)
    grids, costs = [], {}
    for variant, name in zip(variants, names, strict=True):
        found = _accesses(variant, "shared", array, kind, shape, precision, None)
        access = max(found, key=lambda each: (each.bank_conflicts, len(set(each.offsets))))
        grids.append(_bank_grid(name, access))
        costs[name] = access.bank_conflicts
    figure = _draw(
        grids,
        _finding(f"One {kind} of a warp has", "bank conflict", costs),
        "Emulated. A row is a wavefront, and a number is the lane that a bank serves. Orange: it had to wait.",
        {"title": "Bank", "tickvals": list(range(0, BANKS, 4))},
    )
    return figure.update_yaxes(title="Pass")


def swizzle(variant: Variant, *, array: str | None = None, shape: ShapeLike | None = None) -> go.Figure:
    """Draw where the TMA puts the first rows of a tile in shared memory, and where they would lie with no swizzle.

    `array` chooses the tile by its global array, such as "w". The data is `measure.trace`'s.
    """
    tiles = trace(variant, shape=shape).tiles
    if not (found := [each for each in tiles if array in (None, each.array)]):
        arrays = ", ".join(sorted({each.array for each in tiles}))
        fix = f"Choose from: {arrays}." if tiles else "Choose a variant that has one, such as matmul/wgmma."
        raise LabError(f"{variant.op}/{variant.name} moves no such tile by a tensor map. {fix}")
    tile = found[0]
    placed = np.array(tile.banks[:_TILE_ROWS])
    plain = (placed.min() + _PIECE_WORDS * np.arange(placed.size).reshape(placed.shape)) % BANKS
    layouts = {"With no swizzle": plain, f"Swizzled over {tile.swizzle} bytes": placed}
    if not tile.swizzle:
        layouts = {"With no swizzle": placed}
    depths = [int(np.bincount(each[:8, 0]).max()) for each in layouts.values()]
    grids = [
        _tile_grid(f"{name}: 8 rows of a column take {counted(depth, 'wavefront')}", first_banks)
        for (name, first_banks), depth in zip(layouts.items(), depths, strict=True)
    ]
    figure = _draw(
        grids,
        f"The TMA spreads a column of {tile.array}'s tile over {_PIECE_WORDS * len(set(placed[:8, 0]))} banks",
        "Emulated. A number is which 16 bytes of its row a bank holds. Blue: the first, which are read together.",
        {"title": "Bank", "tickvals": list(range(0, BANKS, 4))},
        "piece",
    )
    figure.update_traces(**panels.flat(_SLATE, style.BLUE, style.RED))
    return figure.update_yaxes(title="Row")


def _tile_grid(label: str, first_banks: np.ndarray) -> _Grid:
    """Its lanes are the pieces of a row."""
    pieces: _Lanes = defaultdict(list)
    for (row, piece), bank in np.ndenumerate(first_banks):
        for word in range(_PIECE_WORDS):
            pieces[row, int(bank) + word].append(piece)
    states = {cell: _USED if 0 in held else _IDLE for cell, held in pieces.items()}
    return _Grid(label, [str(row) for row in range(len(first_banks))], states, pieces)


def _accesses(
    variant: Variant,
    space: str,
    array: str | None,
    kind: str,
    shape: ShapeLike | None,
    precision: str | None,
    alignment: int | None,
) -> list[WarpAccess]:
    if kind not in ("load", "store"):
        raise LabError(f'kind must be "load" or "store", not {kind!r}.')
    traced = trace(variant, shape=shape, precision=panels.widest(variant, precision), alignment=alignment)
    found = [each for each in traced.accesses if (each.space, each.kind) == (space, kind)]
    where = f"The first {len(traced.accesses)} accesses of {variant.op}/{variant.name} include no {space} {kind}"
    if not found:
        raise LabError(f"{where}. If it makes one later, pass a smaller shape.")
    arrays = sorted({each.array for each in found})
    if array is not None and array not in arrays:
        raise LabError(f"{where} of {array!r}. Choose from: {', '.join(arrays)}; or pass a smaller shape.")
    return [each for each in found if array in (None, each.array)]


def _words(access: WarpAccess, start: int = 0) -> Iterator[tuple[int, int]]:
    """Each (lane, word) of the access, for an array that begins at the byte `start`."""
    for lane, offset in enumerate(access.offsets):
        if offset is not None:
            first = (start + offset) // WORD
            yield from ((lane, first + word) for word in range(-(-access.width // WORD)))


def _sector_grid(name: str, access: WarpAccess, alignment: int) -> _Grid:
    """An array with an alignment begins that many bytes into a line. Lines that no lane touches are left out."""
    words = list(_words(access, alignment % _LINE))
    lines = sorted({word // BANKS for _, word in words})
    lanes: _Lanes = defaultdict(list)
    for lane, word in words:
        lanes[lines.index(word // BANKS), word % BANKS].append(lane)
    span = SECTOR // WORD
    moved = {(row, column // span * span + word): _IDLE for row, column in lanes for word in range(span)}
    used = len(set(access.offsets) - {None}) * access.width / (access.cost * SECTOR)
    cost = f"{counted(access.cost, 'sector')} in {counted(len(lines), 'line')}, {used:.0%} of the bytes used"
    label = f"{name}, {access.array}: {cost}"
    return _Grid(label, [str(line) for line in lines], moved | dict.fromkeys(lanes, _USED), lanes)


def _bank_grid(name: str, access: WarpAccess) -> _Grid:
    """The emulator has counted the groups of lanes that are served together, which says how large they are."""
    group_lanes = min(WARP, _LINE // access.width)
    busy_groups = {lane // group_lanes for lane, _ in _words(access)}
    if len(busy_groups) > access.cost - access.bank_conflicts:
        group_lanes *= 2
    lane, word = next(_words(access))
    first_bank = (access.units[lane] or 0) - word  # the bank where the array begins

    lanes: _Lanes = defaultdict(list)
    states: dict[tuple[int, int], int] = {}
    rows = 0
    for group in range(WARP // group_lanes):
        queues: dict[int, list[int]] = defaultdict(list)
        for lane, word in _words(access, first_bank * WORD):
            if lane // group_lanes == group:
                queue = queues[word % BANKS]
                if word not in queue:
                    queue.append(word)
                cell = rows + queue.index(word), word % BANKS
                lanes[cell].append(lane)
                states[cell] = _USED if queue[0] == word else _EXTRA
        rows += max(map(len, queues.values()), default=0)
    cost = f"{counted(access.cost, 'wavefront')} where {access.cost - access.bank_conflicts} would do"
    label = f"{name}, {access.array}: {access.width} bytes a lane, {cost}"
    return _Grid(label, [str(row + 1) for row in range(rows)], states, lanes)


def _finding(start: str, noun: str, costs: dict[str, int]) -> str:
    most, least = max(costs, key=costs.__getitem__), min(costs, key=costs.__getitem__)
    if costs[most] == costs[least]:
        return f"{start} {counted(costs[most], noun)} in {most if len(costs) == 1 else 'each of these'}"
    return f"{start} {counted(costs[most], noun)} in {most}, and {costs[least]} in {least}"


def _draw(grids: list[_Grid], finding: str, origin: str, x: dict[str, Any], noun: str = "lane") -> go.Figure:
    heights = [max(_LEAST_PIXELS, len(grid.rows) * (_ROW_PIXELS if len(grid.rows) > 8 else 18)) for grid in grids]
    pixels = sum(heights) + _GAP_PIXELS * (len(grids) - 1)
    figure = panels.frame(finding, origin, pixels)
    top = pixels
    for grid, height in zip(grids, heights, strict=True):
        cells = [[(row, column) for column in range(BANKS)] for row in range(len(grid.rows))]
        picture = go.Heatmap(
            z=[[grid.states.get(cell) for cell in row] for row in cells],
            text=[[_short(grid.lanes.get(cell, [])) for cell in row] for row in cells],
            hovertext=[[_long(grid.lanes.get(cell, []), noun) for cell in row] for row in cells],
            hoverinfo="text",
            texttemplate="%{text}",
            textfont={"size": 10, "color": "white"},
            xgap=1,
            ygap=1,
            **panels.flat(style.GREY, style.BLUE, style.RED),
        )
        ticks = list(range(0, len(grid.rows), 4 if len(grid.rows) > 8 else 1))
        y = {
            "domain": [(top - height) / pixels, top / pixels],
            "tickvals": ticks,
            "ticktext": [style.plain(grid.rows[row]) for row in ticks],
        }
        panels.add_panel(figure, grid.label, picture, x if top == height else x | {"title": None}, y)
        top -= height + _GAP_PIXELS
    return figure


def _short(lanes: list[int]) -> str:
    return "" if not lanes else "all" if len(lanes) == WARP else f"{lanes[0]}{'+' if len(lanes) > 1 else ''}"


def _long(lanes: list[int], noun: str) -> str:
    return f"{noun}{'s' if len(lanes) > 1 else ''} {', '.join(map(str, lanes))}" if lanes else f"no {noun}"


def owners(*variants: Variant, shape: ShapeLike = _PATCH_SHAPE, precision: str | None = None) -> go.Figure:
    """Draw the patch of y that each variant's first block stores, warp by warp."""
    names = panels.names(variants)
    patches = [_first_patch(_writers(variant, shape, precision)) for variant in variants]
    owned = [int((patch == patch[patch >= 0].min()).sum()) for patch in patches]
    shares = ", ".join(f"{count} in {name}" for name, count in zip(names, owned, strict=True))
    figure = panels.frame(
        f"Elements of y that a thread stores: {shares}",
        "Emulated: the stores of one block. Orange: its first thread. Blue: the rest of that warp. Grey: other warps.",
        300,
    )
    for name, patch, domain in zip(names, patches, _domains(len(names)), strict=True):
        first = patch[patch >= 0].min()
        warps = patch // WARP
        paint = np.select([patch == first, warps == first // WARP], [4, 3], warps % 3)
        picture = go.Heatmap(
            z=np.where(patch < 0, np.nan, paint).astype(np.float32),
            customdata=np.dstack([warps, patch % WARP]).tolist(),
            hovertemplate="y[%{y}][%{x}]: warp %{customdata[0]}, lane %{customdata[1]}<extra></extra>",
            **panels.flat(style.DARK, style.LIGHT, style.GREY, style.BLUE, style.RED),
        )
        rows, columns = patch.shape
        label = f"{name}: {rows} x {columns}, {counted(len(np.unique(warps[patch >= 0])), 'warp')}"
        x = {"domain": domain, "title": "Column n", "dtick": max(8, columns // 64 * 16)}
        y = {"title": None if figure.data else "Row m", "dtick": max(8, rows // 64 * 16)}
        panels.add_panel(figure, label, picture, x, y)
    return figure


def tile_order(
    *variants: Variant, shape: ShapeLike = (1024, 1152, 8), precision: str | None = None, together: int = 16
) -> go.Figure:
    """Number each patch of y by the block that stores it, and mark the first `together`, which a GPU starts at once."""
    names = panels.names(variants)
    if not is_whole(together, 1):
        raise LabError(f"together must be a whole number of 1 or more, not {together!r}.")
    orders = [_patches(_writers(variant, shape, precision)) for variant in variants]
    waves = [(order >= 0) & (order <= np.unique(order[order >= 0])[:together][-1]) for order in orders]
    bands = [(int(wave.any(axis=1).sum()), int(wave.any(axis=0).sum())) for wave in waves]
    needs = ", ".join(f"{sum(each)} in {name}" for name, each in zip(names, bands, strict=True))
    figure = panels.frame(
        f"Bands of x and W that the first {together} blocks read: {needs}",
        "Emulated, from the stores. A cell is a patch of y, with its block's number. Blue: those that start first.",
        260,
    )
    for name, order, wave, (rows, columns), domain in zip(
        names, orders, waves, bands, _domains(len(names)), strict=True
    ):
        picture = go.Heatmap(
            z=wave.astype(int).tolist(),
            text=[[str(block) if block >= 0 else "" for block in row] for row in order],
            texttemplate="%{text}" if order.shape[1] * len(names) <= 40 else None,
            textfont={"size": 10},
            hovertemplate="block %{text}<extra></extra>",
            xgap=1,
            ygap=1,
            **panels.flat(style.LIGHT, style.BLUE),
        )
        x = {"domain": domain, "title": "Band of W (a column of patches)"}
        y = {"title": None if figure.data else "Band of x (a row of patches)"}
        panels.add_panel(figure, f"{name}: {rows} of x, {columns} of W", picture, x, y)
    return figure


def _writers(variant: Variant, shape: ShapeLike, precision: str | None) -> Writers:
    found = writers(variant, shape=shape, precision=panels.widest(variant, precision))
    if found.blocks.max() < 0:
        raise LabError(f"{variant.op}/{variant.name} stores nothing in y. Mend it until gpt2lab.check passes.")
    return found


def _first_patch(found: Writers) -> np.ndarray:
    """The threads of the lowest block that stores anything, from y's corner to the last that it stores."""
    own = found.blocks == found.blocks[found.blocks >= 0].min()
    rows, columns = np.nonzero(own)
    return np.where(own, found.threads, -1)[: rows.max() + 1, : columns.max() + 1]


def _patches(found: Writers) -> np.ndarray:
    """The blocks, with each run of equal rows, and of equal columns, as one."""
    blocks = found.blocks
    blocks = blocks[np.r_[True, np.diff(blocks, axis=0).any(axis=1)]]
    blocks = blocks[:, np.r_[True, np.diff(blocks, axis=1).any(axis=0)]]
    if blocks.size > _MOST_PATCHES:
        raise LabError(f"{found.op}/{found.variant} has {blocks.size:,} patches: too many. Use a smaller shape.")
    return blocks


def _domains(count: int) -> Sequence[tuple[float, float]]:
    """One panel alone is no wider than one of two."""
    step = 1 / max(count, 2)
    return [(index * step, (index + 1) * step - min(_GAP, step / 4)) for index in range(count)]
