"""The CUDA runtime's logic, on `arax_client`. It runs inside the program, in an embedded Python.

`table` lists the calls, and `entry` connects them to the stubs. A `context` is one connection, with its
`streams` and `memory`. Importing this file loads nothing, so that `start` comes before NumPy.
"""

import gc
import os
from typing import Any


def start(ffi: Any, lib: Any, error_texts: dict[int, str]) -> None:
    from stubgen.cudart.runtime.abi import cuda, environment

    cuda.ffi, cuda.lib, cuda.error_texts = ffi, lib, error_texts
    gc.disable()
    with environment(OPENBLAS_NUM_THREADS="1"):  # or NumPy starts a pool of spinning threads
        from stubgen.cudart.runtime import entry
    gc.freeze()
    gc.enable()
    if not entry.install():
        os._exit(1)
