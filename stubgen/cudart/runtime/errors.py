"""The last error of each thread, and the names of errors."""

import functools
import threading

from stubgen.cudart.runtime import context
from stubgen.cudart.runtime.abi import CudaError, Pointer, cuda

_UNKNOWN = "unrecognized error code"


class _Last(threading.local):
    code = 0


_last = _Last()


def remember(error: CudaError) -> int:
    _last.code = error.code
    return _last.code


def peek() -> int:
    fault = context.fault()
    return CudaError(fault).code if fault else _last.code


def take() -> int:
    code, _last.code = peek(), 0
    return code


@functools.cache
def name(code: int) -> Pointer:
    return cuda.ffi.new("char[]", cuda.ffi.typeof("enum cudaError").elements.get(code, _UNKNOWN).encode())


@functools.cache
def text(code: int) -> Pointer:
    return cuda.ffi.new("char[]", cuda.error_texts.get(code, _UNKNOWN).encode())
