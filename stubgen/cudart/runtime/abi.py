"""The program's side of a call: CUDA's types and constants, errors, and the process's own state."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

Pointer = Any  # one of cffi's
Struct = Any


class _Headers:
    """What the stand-in was compiled with."""

    ffi: Any
    lib: Any
    error_texts: dict[int, str]


cuda = _Headers()
_said: set[str] = set()


class CudaError(Exception):
    """Ends a call with `cudaError<name>`."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def code(self) -> int:
        return int(getattr(cuda.lib, f"cudaError{self.name}"))


def require(condition: object, error: str = "InvalidValue") -> None:
    if not condition:
        raise CudaError(error)


def put(pointer: Pointer, value: object) -> None:
    require(pointer)
    pointer[0] = value


def clear(pointer: Pointer) -> None:
    require(pointer)
    cuda.ffi.buffer(pointer)[:] = bytes(cuda.ffi.sizeof(pointer[0]))


def say_once(message: str, topic: str = "") -> None:
    if (topic or message) not in _said:
        _said.add(topic or message)
        with contextlib.suppress(OSError):
            os.write(2, f"arax run: {message}\n".encode(errors="replace"))


def unsupported(what: str) -> CudaError:
    say_once(f"{what} is not supported")
    return CudaError("NotSupported")


@contextlib.contextmanager
def environment(**values: str) -> Iterator[None]:
    """The program gets its own values back."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
