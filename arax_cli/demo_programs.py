"""The programs of `arax demo`. None names a device. Each returns its tasks, and whether NumPy agrees."""

from collections.abc import Callable

import numpy as np

import arax_client as arax

Outcome = tuple[list[arax.Task], bool]

_LIFE = """
__global__ void life(const unsigned char *old, unsigned char *next, int side) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, around = 0;
    for (int dy = -1; dy <= 1; dy++)
        for (int dx = -1; dx <= 1; dx++)
            around += old[(y + dy + side) % side * side + (x + dx + side) % side];
    next[y * side + x] = around == 3 || (around == 4 && old[y * side + x]);
}
"""


def game_of_life(side: int = 512, generations: int = 200) -> Outcome:
    cells = np.random.default_rng(1).integers(0, 2, (side, side), np.uint8)
    life, old, new = arax.RawKernel(_LIFE, "life"), arax.asarray(cells), arax.empty_like(cells)
    tasks = []
    for _ in range(generations):
        tasks.append(life((side // 16, side // 16), (16, 16), (old, new, side)))
        old, new = new, old
    for _ in range(generations):
        rows = cells + np.roll(cells, 1, 0) + np.roll(cells, -1, 0)
        around = rows + np.roll(rows, 1, 1) + np.roll(rows, -1, 1)
        cells = ((around == 3) | ((around == 4) & (cells == 1))).astype(np.uint8)
    return tasks, np.array_equal(old.get(), cells)


def heat_diffusion(side: int = 768, steps: int = 200) -> Outcome:
    heat = np.random.default_rng(2).random((side, side), np.float32)
    stencil, old, new = arax.kernel("stencil"), arax.asarray(heat), arax.empty_like(heat)
    tasks = []
    for _ in range(steps):
        tasks.append(stencil(old, new, 0.6, 0.1))
        old, new = new, old
    for _ in range(steps):
        edged = np.pad(heat, 1, "edge")
        heat = 0.6 * heat + 0.1 * (edged[:-2, 1:-1] + edged[2:, 1:-1] + edged[1:-1, :-2] + edged[1:-1, 2:])
    return tasks, np.allclose(old.get(), heat, rtol=1e-3)


def matrix_powers(side: int = 256, power: int = 50) -> Outcome:
    chances = np.random.default_rng(3).dirichlet(np.ones(side), side)
    matmul, step = arax.kernel("matmul"), arax.asarray(chances)
    old, new = arax.asarray(np.eye(side)), arax.empty_like(chances)
    tasks = []
    for _ in range(power):
        tasks.append(matmul(old, step, new))
        old, new = new, old
    return tasks, np.allclose(old.get(), np.linalg.matrix_power(chances, power))


def many_small_sums(queues: int = 8, rounds: int = 1000) -> Outcome:
    axpy, one = arax.kernel("axpy"), arax.ones(64, np.int64)
    totals = [(arax.Queue(), arax.zeros_like(one)) for _ in range(queues)]
    tasks = []
    for number in range(rounds):
        for queue, total in totals:
            with queue:
                tasks.append(axpy(number, one, total))
    return tasks, all((total.get() == np.arange(rounds).sum()).all() for _, total in totals)


OWN_KERNEL = "game of life"
PROGRAMS: dict[str, Callable[[], Outcome]] = {
    OWN_KERNEL: game_of_life,
    "heat diffusion": heat_diffusion,
    "matrix powers": matrix_powers,
    "many small sums": many_small_sums,
}
