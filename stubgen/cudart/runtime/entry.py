"""Connects the table's calls to the stubs, and turns exceptions into CUDA's error codes."""

import ctypes
import os
import re
from collections.abc import Callable
from typing import Any

from arax_client import AraxError
from stubgen.cudart.runtime import context, errors
from stubgen.cudart.runtime.abi import CudaError, cuda, say_once, unsupported
from stubgen.cudart.runtime.table import CALLS

_at_exit = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: context.report_at_exit())


def install() -> bool:
    """False if there is no server. A program that ignores errors must not go on without one."""
    ffi = cuda.ffi
    unknown = cuda.lib.cudaErrorUnknown
    for name in dir(cuda.lib):
        if name.startswith("py_"):
            function = CALLS[re.sub(r"^py_|_v\d$", "", name)]
            if ffi.typeof(getattr(cuda.lib, name)).result.kind == "enum":
                ffi.def_extern(name, error=unknown)(_with_error_code(function))
            else:
                ffi.def_extern(name)(function)
    ffi.def_extern("unsupported")(_with_error_code(_refuse))
    os.register_at_fork(after_in_child=context.forget)
    ctypes.CDLL(None)["__cxa_atexit"](_at_exit, None, None)
    try:
        context.current()
    except (AraxError, ValueError, OSError) as error:
        say_once(str(error))
        return False
    return True


def _refuse(name: Any) -> None:
    raise unsupported(cuda.ffi.string(name).decode())


def _with_error_code(function: Callable[..., int | None]) -> Callable[..., int]:
    """A code that the function returns, unlike one that it raises, does not become the last error."""

    def call(*arguments: Any) -> int:
        try:
            return function(*arguments) or 0
        except CudaError as error:
            return errors.remember(error)
        except AraxError as error:
            return errors.remember(context.fail(error))

    return call
