"""The peer to beat: the same kernels on the same device, called in this process as quickly as we know how."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from arax_server.registry.steps import BLOCK

AXPY = Path(__file__).with_name("kernels") / "axpy"
Sizes = tuple[int, ...]
Launch = Callable[..., object]


class Device(Protocol):
    name: str

    def array(self, host: NDArray[Any]) -> Any: ...
    def set(self, array: Any, host: NDArray[Any]) -> None: ...
    def get(self, array: Any, host: NDArray[Any]) -> None: ...
    def finish(self) -> None: ...

    def launcher(self, stem: Path, name: str, grid: Sizes, block: Sizes, scalar_types: list[Any]) -> Launch:
        """From the source file with that stem, with T as float. It takes NumPy scalars."""


def source(file: Path) -> str:
    return "typedef float T;\n" + file.read_text()


class PyOpenCL:
    name = "PyOpenCL"

    def __init__(self, description: str) -> None:
        from arax_server.devices import opencl_platforms  # finds the runtime that pip installs

        # isort: split
        import pyopencl

        info = next(each for each in opencl_platforms.list_devices() if each.description == description)
        self._cl = pyopencl
        self._context = opencl_platforms.context(info.locator)
        self._queue = self._cl.CommandQueue(self._context)
        self._programs: dict[Path, Any] = {}

    def array(self, host: NDArray[Any]) -> Any:
        return self._cl.Buffer(self._context, self._cl.mem_flags.COPY_HOST_PTR, hostbuf=host)

    def set(self, array: Any, host: NDArray[Any]) -> None:
        self._cl.enqueue_copy(self._queue, array, host)

    def get(self, array: Any, host: NDArray[Any]) -> None:
        self._cl.enqueue_copy(self._queue, host, array)

    def finish(self) -> None:
        self._queue.finish()

    def launcher(self, stem: Path, name: str, grid: Sizes, block: Sizes, scalar_types: list[Any]) -> Launch:
        if stem not in self._programs:
            self._programs[stem] = self._cl.Program(self._context, source(stem.with_suffix(".cl"))).build()
        kernel = self._cl.Kernel(self._programs[stem], name)
        kernel.set_scalar_arg_dtypes(scalar_types)
        return functools.partial(kernel, self._queue, tuple(map(int.__mul__, grid, block)), block)


class CuPy:
    name = "CuPy"

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def array(self, host: NDArray[Any]) -> Any:
        return self._cupy.asarray(host)

    def set(self, array: Any, host: NDArray[Any]) -> None:
        array.set(host)

    def get(self, array: Any, host: NDArray[Any]) -> None:
        array.get(out=host)

    def finish(self) -> None:
        self._cupy.cuda.Stream.null.synchronize()

    def launcher(self, stem: Path, name: str, grid: Sizes, block: Sizes, scalar_types: list[Any]) -> Launch:
        kernel = self._cupy.RawKernel(source(stem.with_suffix(".cu")), name)
        return lambda *arguments: kernel(grid, block, arguments)


def axpy(device: Device, threads: int) -> Launch:
    return device.launcher(AXPY, "axpy", (threads // BLOCK,), (BLOCK,), [np.float32, None, None, np.int64])
