"""Reduction, matrix product and FFT. NumPy's calls reach CUB, cuBLAS and cuFFT when given CuPy arrays."""

from typing import Any

import numpy as np

from arax_server.registry import Kernel, Operand, Scratch, Step, step, step_over

total = Kernel(
    "sum(x: read T[...], out: write T[])",
    "out = the sum of all of x",
    types=("float32", "float64", "int32", "int64", "uint32", "uint64"),
    work=lambda x, _: x.size,
)
matmul = Kernel(
    "matmul(a: read T[m, k], b: read T[k, n], out: write T[m, n])",
    "out = a @ b",
    types=("float32", "float64"),
    work=lambda a, b, out: out.size * (a.shape[1] + 1),
    strided=True,
)
fft = Kernel(
    "fft(x: read T[...], out: write T[...])",
    "out = the discrete Fourier transform of x along its last axis",
    types=("complex64", "complex128"),
    work=lambda x, _: x.size * x.size.bit_length(),
)

_SUM_BLOCK = 64
_SUM_RUN = 64  # elements that one thread adds up
_MATMUL_TILE = 16
_LARGEST_RADIX = 4096


@total.function("host", "cuda", speed=3)
def sum_with_arrays(x: Any, out: Any) -> None:
    out[...] = x.sum(dtype=x.dtype)


@total.source("sum.cl")
def plan_sum(x: Operand, out: Operand) -> list[Step]:
    steps: list[Step] = []
    source: Operand | Scratch = x
    count = x.size
    while (blocks := -(-count // (_SUM_BLOCK * _SUM_RUN))) > 1:
        partial = Scratch(f"level {len(steps)}", blocks * x.itemsize)
        steps.append(step("sum", blocks, _SUM_BLOCK, source, partial, count))
        source, count = partial, blocks
    return [*steps, step("sum", 1, _SUM_BLOCK, source, out, count)]


@matmul.function("host", "cuda", speed=50)
def matmul_with_arrays(a: Any, b: Any, out: Any) -> None:
    np.matmul(a, b, out=out)


@matmul.source("matmul.cl")
def plan_matmul(a: Operand, b: Operand, out: Operand) -> list[Step]:
    (m, k), n = a.shape, b.shape[1]
    strides = [
        size for each in (a, b, out) for size in ((1, each.shape[0]) if each.fortran else (each.shape[1], 1))
    ]
    grid = (-(-n // _MATMUL_TILE), -(-m // _MATMUL_TILE))
    return [step("matmul", grid, (_MATMUL_TILE, _MATMUL_TILE), a, b, out, m, k, n, *strides)]


@fft.function("host", "cuda", speed=10)
def fft_with_arrays(x: Any, out: Any) -> None:
    if x.size:
        out[...] = np.fft.fft(x) if x.ndim else x


@fft.source("fft.cl")
def plan_fft(x: Operand, out: Operand) -> list[Step] | None:
    """One Stockham pass for each factor of the length, back and forth so that the last one writes `out`."""
    length = x.shape[-1] if x.shape else 1
    radices = _factors(length)
    if radices is None:
        return None
    stride = x.size // length if x.fortran else 1
    other = Scratch("other", x.nbytes)
    steps: list[Step] = []
    source: Operand | Scratch = x
    done = 1
    for index, radix in enumerate(radices):
        target = out if (len(radices) - index) % 2 else other
        steps.append(step_over("fft_pass", x.size, source, target, x.size, length, stride, done, radix))
        source, done = target, done * radix
    return steps


def _factors(length: int) -> list[int] | None:
    factors = []
    for radix in (4, *range(2, min(length, _LARGEST_RADIX) + 1)):
        while length > 1 and length % radix == 0:
            factors.append(radix)
            length //= radix
        if length <= 1:
            return factors or [1]
    return None
