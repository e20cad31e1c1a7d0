"""A PTX kernel on a connection: loading it, giving it its module's variables, and launching it."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from arax_client.arguments import dimensions
from arax_client.buffer import Buffer
from arax_client.connection import current_queue
from arax_client.errors import UsageError
from arax_client.kernels import LoadedKernel, wrong_count
from arax_client.link import Link
from arax_client.protocol import Load
from arax_client.signature import CudaTraits, Parameter, check_cuda_geometry
from arax_client.task import Task

_MOST_GEOMETRIES = 4096
_MOST_SHARED_BYTES = 1 << 20
_making_variables = threading.RLock()


def module_variables(link: Link, traits: CudaTraits) -> dict[str, Buffer]:
    """The unit's variables on this connection, as bytes. Those that `traits` lists are made if need be."""
    with _making_variables:
        buffers: dict[str, Buffer] = link.variables.setdefault(traits.unit, {})
        new = [each for each in traits.variables if each.name not in buffers]
        made = {each.name: Buffer._new(link, (each.nbytes,), np.dtype(np.uint8), False) for each in new}
        for variable in new:
            initial = bytearray(variable.initial)
            for offset, target, addend in variable.pointers:
                address = (made[target] if target in made else buffers[target]).ptr + addend
                initial[offset : offset + 8] = (address % (1 << 64)).to_bytes(8, "little")
            if initial:
                made[variable.name][: len(initial)].set(np.frombuffer(initial, np.uint8))
        buffers |= made
        return buffers


class BoundKernel:
    """A kernel as one connection knows it, with the variables that follow its own arguments."""

    def __init__(self, link: Link, request: Load) -> None:
        self.link = link
        self.kernel = LoadedKernel(link, request)
        signature = self.kernel.signature
        assert signature.cuda is not None
        self.traits = signature.cuda
        variables = module_variables(link, self.traits)
        self.variables = tuple(
            variables[each.name]
            for each in signature.parameters[len(signature.parameters) - self.traits.variable_count :]
        )
        self.geometries: dict[object, tuple[int, ...]] = {}


class CudaKernel:
    """With no `ptx` it is an installed one. If it is not `typed`, each call shows which are pointers."""

    def __init__(
        self, name: str, symbol: str, ptx: str | None, parameters: tuple[Parameter, ...], typed: bool
    ):
        self.name, self.parameters = name, parameters
        self._symbol, self._ptx, self._typed = symbol, ptx, typed
        self._bound: dict[tuple[type, ...] | None, BoundKernel] = {}

    def bind(self, link: Link, arguments: Sequence[Any] = ()) -> BoundKernel:
        pattern = None if self._typed else tuple(map(type, arguments))
        bound = self._bound.get(pattern)
        if bound is None or bound.link is not link:
            parameters = self.parameters
            if not self._typed:
                likely = [None if each.dtype == "u8" else 0 for each in parameters]
                parameters = tuple(map(_as_passed, parameters, arguments or likely))
            key = (self._symbol, self._ptx, parameters)
            bound = link.kernels.get(key) or BoundKernel(
                link, Load(0, self._symbol, self._ptx, (), parameters, self.name[:256])
            )
            self._bound[pattern] = link.remember_kernel(key, bound)
        return bound

    def launch(self, grid: Any, block: Any, args: Sequence[Any], shared_mem: int | None) -> Task:
        queue = current_queue()
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, got {type(args).__name__}")
        if len(args) != len(self.parameters):
            raise wrong_count(self.name, self.parameters, len(args))
        bound = self._bound.get(None)
        if bound is None or bound.link is not queue._link:
            bound = self.bind(queue._link, args)
        try:
            geometry = bound.geometries[grid, block, shared_mem]
        except (KeyError, TypeError):
            geometry = self._geometry(bound, grid, block, shared_mem)
        if bound.traits.follows_pointers and any(each.lease for each in list(queue._link.mapped)):
            raise UsageError(
                f"{self.name} follows stored pointers, and a buffer that has an address is mapped"
            )
        return bound.kernel.launch(queue, (*args, *bound.variables) if bound.variables else args, geometry)

    def _geometry(self, bound: BoundKernel, grid: Any, block: Any, shared_mem: int | None) -> tuple[int, ...]:
        geometry = (
            *dimensions("grid", grid, 0),
            *dimensions("block", block, 1),
            operator.index(shared_mem or 0),
        )
        check_cuda_geometry(bound.kernel.signature, geometry[:3], geometry[3:6])
        if not 0 <= geometry[6] <= _MOST_SHARED_BYTES:
            raise ValueError(f"shared_mem must be from 0 to {_MOST_SHARED_BYTES:,} bytes, got {shared_mem}")
        if not isinstance(grid, list) and not isinstance(block, list):
            if len(bound.geometries) >= _MOST_GEOMETRIES:
                bound.geometries.clear()
            bound.geometries[grid, block, shared_mem] = geometry
        return geometry


def _as_passed(parameter: Parameter, value: Any) -> Parameter:
    """PTX tells only a parameter's size, and sometimes that it is a float."""
    size, replace = parameter.dtype[1:], msgspec.structs.replace
    if size == "8" and parameter.dtype != "f8" and (value is None or isinstance(value, Buffer)):
        return replace(parameter, kind="buffer", dtype="", declared="")
    if parameter.dtype[0] != "u":
        return parameter
    if isinstance(value, float | np.floating) and parameter.declared.startswith(".b") and size != "1":
        return replace(parameter, dtype=f"f{size}")
    return parameter if isinstance(value, np.unsignedinteger) else replace(parameter, dtype=f"i{size}")
