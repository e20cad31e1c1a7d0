"""Copies between arrays. One core cannot keep memory busy, so a large copy is shared among a few."""

import functools
import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from concurrent.futures import Executor

_BYTES_PER_THREAD = 8 << 20
_MOST_THREADS = 4

_copy_part = functools.partial(np.copyto, casting="unsafe")


@functools.cache
def _pool() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    return ThreadPoolExecutor(_MOST_THREADS - 1, "arax-copy")


os.register_at_fork(after_in_child=_pool.cache_clear)


def copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    """The two have one shape. Elements are cast as `astype` would."""
    parts = target.nbytes // _BYTES_PER_THREAD
    if parts > 1:
        parts = min(parts, _MOST_THREADS, len(os.sched_getaffinity(0)))
    if parts < 2 or not target.ndim or np.may_share_memory(target, source):
        _copy_part(target, source)
        return
    axis = max(range(target.ndim), key=lambda i: (target.shape[i] >= parts, abs(target.strides[i])))
    first, *others = zip(
        np.array_split(target, parts, axis), np.array_split(source, parts, axis), strict=True
    )
    futures = []
    try:
        for pair in others:
            try:
                futures.append(_pool().submit(_copy_part, *pair))
            except RuntimeError:  # the interpreter is exiting
                _copy_part(*pair)
        _copy_part(*first)
    finally:
        for future in futures:
            future.result()
