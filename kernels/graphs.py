"""Breadth-first search, one level a task. The graph's indices come from data, so each one is checked."""

from typing import Any

import numpy as np

from arax_server.registry import Fault, Kernel, Operand, Step, step, step_over

bfs = Kernel(
    """bfs(offsets: read int32[nodes+1], edges: read int32[count], depth: update int32[nodes], level: int32,
    grew: write int32[])""",
    "Gives depth level + 1 to each unreached (-1) neighbour of a node at `level`; grew = 1 if there was one",
)

_BAD_GRAPH = "an offset or an edge points outside the graph"


@bfs.function("host")
def bfs_on_host(offsets: Any, edges: Any, depth: Any, level: Any, grew: Any) -> None:
    frontier = np.flatnonzero(depth == level)
    starts, ends = offsets[frontier].astype(np.int64), offsets[frontier + 1].astype(np.int64)
    counts = ends - starts
    # Ranges that overlap would let a small graph ask for any amount of memory.
    if (starts < 0).any() or (counts < 0).any() or (ends > edges.size).any() or counts.sum() > edges.size:
        raise IndexError(_BAD_GRAPH)
    targets = edges[np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())]
    if ((targets < 0) | (targets >= depth.size)).any():
        raise IndexError(_BAD_GRAPH)
    reached = targets[depth[targets] == -1]
    depth[reached] = level + 1
    grew[...] = reached.size > 0


@bfs.source("graphs.cu")
def plan_bfs(offsets: Operand, edges: Operand, depth: Operand, level: Operand, grew: Operand) -> list[Step]:
    arguments = (offsets, edges, depth, level, grew, Fault(_BAD_GRAPH), depth.size, edges.size)
    return [step("clear", 1, 1, grew), step_over("bfs", depth.size, *arguments)]
