"""Kernels on 2-D grids. Past an edge, a cell's neighbour is the cell itself."""

from typing import Any

import numpy as np

from arax_server.registry import Kernel, Operand, Scratch, Step, step, step_over

FLOATS = ("float32", "float64")

stencil = Kernel(
    "stencil(x: read T[rows, columns], out: write T[rows, columns], centre: T, neighbour: T)",
    "out = centre * x + neighbour * the sum of the four cells around",
    types=FLOATS,
    work=lambda x, *_: 4 * x.size,
)
hotspot = Kernel(
    """hotspot(temperature: read T[rows, columns], power: read T[rows, columns], out: write T[rows, columns],
    step: T, across: T, down: T, vertical: T, ambient: T)""",
    "One time step of a chip's temperature; across, down and vertical are conductances",
    types=FLOATS,
    work=lambda temperature, *_: 8 * temperature.size,
)
pathfinder = Kernel(
    "pathfinder(wall: read T[rows+1, columns], out: write T[columns])",
    "The cheapest way from the first row to each cell of the last, moving down or diagonally",
    types=("int32", "int64", *FLOATS),
    work=lambda wall, _: 2 * wall.size + 2000 * wall.shape[0],
)

_BLOCK = 128


def _over_cells(entry: str, grid: Operand, *arguments: Operand) -> list[Step]:
    """One dimension of blocks, since CUDA allows only 65,535 in the second."""
    rows, columns = grid.shape
    per_row = -(-columns // _BLOCK)
    return [step(entry, rows * per_row, _BLOCK, *arguments, rows, columns, np.int32(per_row))]


def _neighbours(x: Any) -> tuple[Any, Any]:
    """The sums of the cells left and right, and of those above and below."""
    padded = np.pad(x, 1, "edge") if x.size else np.zeros((x.shape[0] + 2, x.shape[1] + 2), x.dtype)
    return padded[1:-1, :-2] + padded[1:-1, 2:], padded[:-2, 1:-1] + padded[2:, 1:-1]


@stencil.function("host")
def stencil_on_host(x: Any, out: Any, centre: Any, neighbour: Any) -> None:
    sideways, upright = _neighbours(x)
    out[...] = centre * x + neighbour * (sideways + upright)


@stencil.source("grids.cu", speed=8)
def plan_stencil(x: Operand, *others: Operand) -> list[Step]:
    return _over_cells("stencil", x, x, *others)


@hotspot.function("host")
def hotspot_on_host(
    temperature: Any, power: Any, out: Any, step: Any, across: Any, down: Any, vertical: Any, ambient: Any
) -> None:
    sideways, upright = _neighbours(temperature)
    flow = (sideways - 2 * temperature) * across + (upright - 2 * temperature) * down
    out[...] = temperature + step * (power + flow + (ambient - temperature) * vertical)


@hotspot.source("grids.cu", speed=8)
def plan_hotspot(temperature: Operand, *others: Operand) -> list[Step]:
    return _over_cells("hotspot", temperature, temperature, *others)


@pathfinder.function("host")
def pathfinder_on_host(wall: Any, out: Any) -> None:
    out[...] = wall[0]
    for row in wall[1:]:
        best = out.copy()
        np.minimum(best[1:], out[:-1], out=best[1:])
        np.minimum(best[:-1], out[1:], out=best[:-1])
        np.add(best, row, out=out)


@pathfinder.source("grids.cu")
def plan_pathfinder(wall: Operand, out: Operand) -> list[Step] | None:
    rows, columns = wall.shape
    if rows > 20_000:
        return None  # a launch for each row would be slower than the host
    targets: list[Operand | Scratch] = [out, Scratch("other", out.nbytes)]
    return [
        step_over(
            "pathfinder",
            columns,
            wall,
            targets[(rows - row) % 2],
            targets[(rows - 1 - row) % 2],
            row,
            columns,
        )
        for row in range(rows)
    ]
