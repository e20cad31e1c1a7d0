"""Elementwise kernels. `Buffer.fill` and `Buffer.copy` are built on `fill`, `tile` and `copy`."""

from typing import Any

import numpy as np

from arax_server.registry import Kernel, Operand, Step, step, step_over

NUMBERS = ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

noop = Kernel("noop()", "Does nothing", work=lambda: 0)
fill = Kernel(
    "fill(out: write T[...], value: T)", "out[...] = value", types=NUMBERS, work=lambda out, _: out.size
)
copy = Kernel(
    "copy(x: read T[...], out: write T[...])", "out[...] = x", types=NUMBERS, work=lambda x, _: x.size
)
tile = Kernel(
    "tile(out: write T[rows, n], row: read T[n])",
    "out[...] = row",
    types=NUMBERS,
    work=lambda out, _: out.size,
)
axpy = Kernel(
    "axpy(a: T, x: read T[...], y: update T[...])", "y += a * x", types=NUMBERS, work=lambda a, x, y: x.size
)

_CHUNK = 1 << 16  # elements; the temporary stays in the cache


@noop.function("host")
def noop_on_host() -> None:
    pass


@noop.source("noop.cu")
def plan_noop() -> list[Step]:
    return [step("noop", 1, 1)]


@fill.function("host", speed=2)
def fill_on_host(out: Any, value: Any) -> None:
    out.fill(value)


@fill.source("basics.cu")
def plan_fill(out: Operand, value: Operand) -> list[Step]:
    return [step_over("fill", out.size, out, value, out.size)]


@copy.function("host", speed=2)
def copy_on_host(x: Any, out: Any) -> None:
    np.copyto(out, x)


@copy.source("basics.cu")
def plan_copy(x: Operand, out: Operand) -> list[Step]:
    return [step_over("copy", x.size, x, out, x.size)]


@tile.function("host", speed=2)
def tile_on_host(out: Any, row: Any) -> None:
    np.copyto(out, row)


@tile.source("basics.cu")
def plan_tile(out: Operand, row: Operand) -> list[Step]:
    return [step_over("tile", out.size, out, row, row.size, out.size)]


@axpy.function("host")
def axpy_on_host(a: Any, x: Any, y: Any) -> None:
    if x.size <= _CHUNK:
        y += a * x
        return
    x, y = x.ravel("K"), y.ravel("K")
    for start in range(0, x.size, _CHUNK):
        y[start : start + _CHUNK] += a * x[start : start + _CHUNK]


@axpy.source("basics.cu")
def plan_axpy(a: Operand, x: Operand, y: Operand) -> list[Step]:
    return [step_over("axpy", x.size, a, x, y, x.size)]
