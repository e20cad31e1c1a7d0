"""The fat binaries, kernels and variables that the program registers. Each is read when first used."""

import functools
import mmap
import os
import struct
from typing import NamedTuple

import msgspec

from arax_client.cuda import Entry, Image, read_fatbin
from arax_client.cuda_kernel import module_variables
from arax_client.errors import AraxError, CompileError
from arax_client.kernels import LoadedKernel
from arax_client.protocol import Load
from stubgen.cudart.runtime import context as contexts
from stubgen.cudart.runtime.abi import CudaError, Pointer, cuda, put, say_once
from stubgen.cudart.runtime.context import Context, current, new_handle
from stubgen.cudart.runtime.memory import Block, host_view

_WRAPPER = struct.Struct("<4xIQQ")  # version, fatbin, and those that it was linked from
_CONTAINER = struct.Struct("<6xHQ")  # header size, size of the entries
_LINKED = 2


class Module:
    def __init__(self, wrapper: int) -> None:
        self._wrapper = wrapper
        self.units: set[str] = set()  # the server's names for those that have been used

    @functools.cached_property
    def image(self) -> Image:
        version, fatbin, parts = _WRAPPER.unpack_from(host_view, self._wrapper)
        starts = [] if version == _LINKED else [fatbin]
        while version == _LINKED and (
            start := struct.unpack_from("<Q", host_view, parts + 8 * len(starts))[0]
        ):
            starts.append(start)
        pieces = [host_view[each : each + sum(_CONTAINER.unpack_from(host_view, each))] for each in starts]
        try:
            return read_fatbin(b"".join(pieces))
        except CompileError as error:
            say_once(f"a part of this program cannot be run, as {error}")
            raise CudaError("NoKernelImageForDevice") from None


class Function(NamedTuple):
    module: Module
    symbol: str

    def entry(self) -> Entry:
        return self.module.image.entry(self.symbol)


class _Variable(NamedTuple):
    module: Module
    symbol: str
    nbytes: int
    pointer: Pointer | None  # through which the host reaches a managed one


_modules: dict[int, Module] = {}
_functions: dict[int, Function] = {}
_variables: dict[int, _Variable] = {}


def register(wrapper: int) -> int:
    _modules[handle := new_handle()] = Module(wrapper)
    return handle


def end_registration(handle: int) -> None:
    """Managed variables need pages of their own, so they come before any kernel makes their buffers."""
    if any(each.pointer and each.module is _modules[handle] for each in _variables.values()):
        contexts.after_connecting[:] = [_place_managed]
        try:
            _place_managed(current())
        except (AraxError, CudaError) as error:  # the host would use a null pointer
            say_once(f"the program's managed variables cannot be made: {error}")
            os._exit(1)


def unregister(handle: int) -> None:
    """A library that is loaded later may get the same addresses."""
    module = _modules.pop(handle)
    functions = [host for host, each in _functions.items() if each.module is module]
    contexts.unload(functions, list(module.units))
    for host in functions:
        del _functions[host]
    for host in [host for host, each in _variables.items() if each.module is module]:
        del _variables[host]


def register_function(handle: int, host: int, symbol: Pointer) -> None:
    _functions[host] = Function(_modules[handle], cuda.ffi.string(symbol).decode())


def register_variable(handle: int, host: int, _: Pointer, symbol: Pointer, extern: int, nbytes: int) -> None:
    _variables[host] = _Variable(_modules[handle], cuda.ffi.string(symbol).decode(), nbytes, None)


def register_managed(
    handle: int, host: Pointer, _: Pointer, symbol: Pointer, extern: int, nbytes: int
) -> None:
    key = int(cuda.ffi.cast("uintptr_t", host))
    _variables[key] = _Variable(_modules[handle], cuda.ffi.string(symbol).decode(), nbytes, host)


def initialise(handle: int) -> bool:
    """The host is about to use a managed variable."""
    current()
    return True


def _place_managed(context: Context) -> None:
    for key, each in list(_variables.items()):
        if each.pointer is not None:
            each.pointer[0] = variable(context, key).address


def function(host: int) -> Function:
    if host not in _functions:
        raise CudaError("InvalidDeviceFunction")
    return _functions[host]


def variable(context: Context, host: int) -> Block:
    found = _variables.get(host) or next(
        (each for each in _variables.values() if each.pointer is not None and each.pointer[0] == host), None
    )
    if found is None:
        raise CudaError("InvalidSymbol")
    with context.streams.lock:
        if found not in context.variables:
            context.variables[found] = _make(context, found)
        return context.variables[found]


def _make(context: Context, found: _Variable) -> Block:
    image = found.module.image
    ptx = image.units[image.variable(found.symbol).unit]
    traits = LoadedKernel(context.link, Load(0, found.symbol, ptx, (), ())).signature.cuda
    assert traits is not None
    found.module.units.add(traits.unit)
    managed = {each.symbol for each in _variables.values() if each.module is found.module and each.pointer}
    padded = [
        msgspec.structs.replace(each, nbytes=max(each.nbytes, mmap.PAGESIZE))
        if each.name in managed
        else each
        for each in traits.variables
    ]
    buffer = module_variables(context.link, msgspec.structs.replace(traits, variables=tuple(padded)))[
        found.symbol
    ]
    if found.pointer is not None:
        return context.memory.share("managed", buffer, found.nbytes)
    return context.memory.add(Block("variable", buffer, buffer.ptr, found.nbytes))


def symbol_address(out: Pointer, host: int) -> None:
    put(out, variable(current(), host).address)


def symbol_size(out: Pointer, host: int) -> None:
    put(out, variable(current(), host).nbytes)
