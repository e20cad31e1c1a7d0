"""RawKernel and RawModule, after CuPy's."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from arax_client.buffer import Buffer
from arax_client.connection import current_queue
from arax_client.cuda_kernel import CudaKernel, module_variables
from arax_client.kernels import LoadedKernel, checked_name
from arax_client.protocol import Load
from arax_client.queues import Queue
from arax_client.task import Task

if TYPE_CHECKING:
    from arax_client.cuda import Image

_CUCOMPLEX = re.compile(r"#\s*include\s*[<\"]cuComplex\.h[>\"]")
_COMPLEX_BRIDGE = "#include <cupy/complex.cuh>\n#include <cupy/cuComplex_bridge.h>\n#line 1\n"


class RawModule:
    """CUDA C++ as `code`, or at `path` a .cu, .ptx or .fatbin file, or a binary that holds PTX.

    It is compiled when a kernel or variable is first asked for. `backend`, `jitify` and
    `enable_cooperative_groups` are CuPy's, and change nothing.
    """

    def __init__(
        self,
        code: str | None = None,
        path: str | os.PathLike[str] | None = None,
        options: Sequence[str] = (),
        name_expressions: Sequence[str] | None = (),
        *,
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        enable_cooperative_groups: bool = False,
        jitify: bool = False,
    ) -> None:
        if (code is None) == (path is None):
            raise TypeError("give exactly one of code and path")
        if not isinstance(code, str | None):
            raise TypeError(f"code must be a string of CUDA C++, got {type(code).__name__}")
        if translate_cucomplex and code and _CUCOMPLEX.search(code):
            code = _COMPLEX_BRIDGE + _CUCOMPLEX.sub("", code.removeprefix("\ufeff"))
        self.code, self.path = code, path and os.path.abspath(path)
        self.options, self.name_expressions = options, name_expressions or ()
        self.backend, self.enable_cooperative_groups = backend, enable_cooperative_groups
        self._functions: dict[str, RawKernel] = {}

    @functools.cached_property
    def _image(self) -> Image:
        from arax_client import cuda  # a program with no CUDA kernel does not pay for it

        if self.code is None:
            return cuda.read_file(self.path or "", self.options, self.name_expressions)
        return cuda.compile_source(self.code, self.options, self.name_expressions)

    def compile(self, log_stream: TextIO | None = None) -> None:
        """Compiles it now, and writes the compiler's warnings to `log_stream`."""
        log = self._image.log
        if log_stream is not None:
            log_stream.write(log)

    def get_function(self, name: str) -> RawKernel:
        """By its name, a name expression, or its symbol. For an overload, add the types: "f(int*)"."""
        if name not in self._functions:
            self._image.entry(checked_name(name))
            self._functions[name] = RawKernel._of(self, name)
        return self._functions[name]

    def get_global(self, name: str) -> Buffer:
        """A __device__ or __constant__ variable, which belongs to the current connection."""
        variable, link = self._image.variable(checked_name(name)), current_queue()._link
        request = Load(0, variable.symbol, self._image.units[variable.unit], (), ())
        key = (request.name, request.source)
        traits = link.kernels.get(key) or link.remember_kernel(
            key, LoadedKernel(link, request).signature.cuda
        )
        assert traits is not None
        return module_variables(link, traits)[variable.symbol].view(variable.dtype).reshape(variable.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_image"} | {"_functions": {}}

    def __repr__(self) -> str:
        return f"<RawModule {self.path or 'from source'}>"


class RawKernel:
    """A kernel in CUDA C++, called as `k(grid, block, args, shared_mem=0)`. It runs on any device but `host`.

    It is compiled at its first call. The keywords are those of RawModule.
    """

    def __init__(
        self, code: str, name: str, options: Sequence[str] = (), backend: str = "nvrtc", **keywords: bool
    ):
        expressions = [name] * ("<" in checked_name(name))
        self.name = name
        self._module = RawModule(code, None, options, expressions, backend=backend, **keywords)

    @classmethod
    def _of(cls, module: RawModule, name: str) -> RawKernel:
        kernel = cls.__new__(cls)
        kernel.name, kernel._module = name, module
        return kernel

    @functools.cached_property
    def _kernel(self) -> CudaKernel:
        image = self._module._image
        entry = image.entry(self.name)
        return CudaKernel(entry.name, entry.symbol, image.units[entry.unit], entry.parameters, entry.typed)

    def compile(self, log_stream: TextIO | None = None) -> None:
        """Compiles it and loads it now. Raises CompileError with the reason why no device can run it."""
        self._module.compile(log_stream)
        self._kernel.bind(current_queue()._link)

    def __call__(
        self,
        grid: Any,
        block: Any,
        args: Sequence[Any] = (),
        shared_mem: int | None = 0,
        stream: Queue | None = None,
    ) -> Task:
        if stream is None:
            return self._kernel.launch(grid, block, args, shared_mem)
        with stream:
            return self._kernel.launch(grid, block, args, shared_mem)

    @property
    def code(self) -> str | None:
        return self._module.code

    @property
    def options(self) -> Sequence[str]:
        return self._module.options

    @property
    def enable_cooperative_groups(self) -> bool:
        return self._module.enable_cooperative_groups

    @property
    def max_threads_per_block(self) -> int:
        return self._kernel.bind(current_queue()._link).kernel.signature.max_block

    @property
    def shared_size_bytes(self) -> int:
        """Its static shared memory."""
        return self._kernel.bind(current_queue()._link).traits.shared_bytes

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "_module": self._module}

    def __repr__(self) -> str:
        return f"<RawKernel {self.name}>"
