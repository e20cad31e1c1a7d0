"""Two plates cool at once, each in a queue of its own, each replaying a recorded pair of steps."""

import asyncio

import numpy as np

import arax_client as arax


async def cool(side: int, priority: int) -> None:
    stencil = arax.kernel("stencil")
    plate, spare = arax.zeros((side, side), np.float32), arax.empty((side, side), np.float32)
    plate[side // 2] = 100.0
    with arax.Queue(priority=priority).capture() as two_steps:
        stencil(plate, spare, 0.2, 0.2)
        stencil(spare, plate, 0.2, 0.2)
    tasks = [two_steps.launch() for _ in range(100)]
    await tasks[-1]
    with plate.map(readonly=True) as heat:
        assert np.isclose(heat.sum(), 100 * side, rtol=1e-3)
        print(f"{side} x {side}: the hottest cell is at {heat.max():.1f}, last on {tasks[-1].device}")


async def main() -> None:
    await asyncio.gather(cool(512, priority=0), cool(64, priority=1))


asyncio.run(main())
