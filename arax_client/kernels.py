"""Kernels, and the path from calling one to a message."""

from __future__ import annotations

import functools
import math
import os
import shlex
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import msgspec
import numpy as np

from arax_client.arguments import LocalMemory, ScalarPacker, dimensions
from arax_client.buffer import Buffer
from arax_client.connection import current_queue
from arax_client.link import Handle, Link
from arax_client.protocol import MAX_TRANSFER_BYTES, Launch, Load
from arax_client.queues import Queue
from arax_client.signature import Parameter, Signature, check_buffers
from arax_client.task import Task

_MOST_CHECKED = 4096

_packer = functools.lru_cache(maxsize=1024)(ScalarPacker)


def _picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Always gives a sequence, which itemgetter does not do for one position."""
    first = positions[0] if positions else 0
    return itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(first, first + len(positions)))


class _Loaded(msgspec.Struct):
    signature: Signature
    kinds: list[str]
    typed: bool = True


class LoadedKernel:
    """A kernel as one connection knows it."""

    def __init__(self, link: Link, request: Load) -> None:
        answer = msgspec.convert(link.ask(request), _Loaded)
        self.link = link
        self.signature = answer.signature
        self.is_typed = answer.typed
        self._handle = Handle(link, request.id)
        self._id = request.id
        self._kinds = answer.kinds
        kinds = [parameter.kind for parameter in self.signature.parameters]
        self._count = len(kinds)
        self._buffer_positions, self._scalar_positions, self._local_positions = (
            [position for position, kind in enumerate(kinds) if kind == wanted]
            for wanted in ("buffer", "scalar", "local")
        )
        self._pick_scalars = _picker(self._scalar_positions)
        self._checked: dict[tuple[int, ...], ScalarPacker] = {}
        self._pins: set[tuple[str | None, str | None]] = set()

    def launch(self, queue: Queue, arguments: Sequence[Any], geometry: tuple[int, ...]) -> Task:
        link = self.link
        if len(arguments) != self._count:
            raise wrong_count(self.signature.name, self.signature.parameters, len(arguments))
        if queue._id and (queue.device, queue.kind) not in self._pins:
            self._check_pin(queue)
        views: tuple[int, ...] = ()
        for position in self._buffer_positions:
            buffer = arguments[position]
            if type(buffer) is Buffer and buffer._allocation.usable_by is link:
                views += (buffer._view_id or buffer._declare(),)
            elif buffer is None:
                views += (0,)
            else:
                raise self._not_a_usable_buffer(position, buffer)
        scalars = b""
        if arguments:
            packer = self._checked.get(views) or self._check(views, arguments)
            if self._scalar_positions:
                scalars = packer.pack(self._pick_scalars(arguments))
        if self._local_positions:
            geometry += tuple([self._local_size(i, arguments[i]) for i in self._local_positions])
        message = Launch(0, queue._id, self._id, views, scalars, geometry)
        if queue._capture is not None:
            buffers = [argument for argument in arguments if type(argument) is Buffer]
            return queue._capture._add_launch(message, self, buffers)
        return link.submit(message, queue)

    def _check(self, views: tuple[int, ...], arguments: Sequence[Any]) -> ScalarPacker:
        buffers = [arguments[position] for position in self._buffer_positions]
        generic = check_buffers(self.signature, [None if each is None else each._extent for each in buffers])
        for index in self.signature.cuda.addressed if self.signature.cuda else ():
            if buffers[index] is not None:
                buffers[index]._allocation.logical_address()
        if len(self._checked) >= _MOST_CHECKED:
            self._checked.clear()
        packer = self._checked[views] = _packer(self.signature, generic)
        return packer

    def _check_pin(self, queue: Queue) -> None:
        if not any(
            queue.device in (None, device.name) and queue.kind in (None, device.kind)
            for device in self.link.welcome.devices
            if device.kind in self._kinds
        ):
            raise ValueError(
                f"{self.signature.name} runs on {' and '.join(self._kinds)} devices, "
                f"but the queue is pinned to {queue.device or queue.kind}"
            )
        self._pins.add((queue.device, queue.kind))

    def _where(self, position: int) -> str:
        return f"{self.signature.name}: argument '{self.signature.parameters[position].name}'"

    def _not_a_usable_buffer(self, position: int, value: object) -> Exception:
        if isinstance(value, Buffer):
            return value._allocation.refusal(self.link, self._where(position))
        what = "a raw address or number" if isinstance(value, int | np.integer) else type(value).__name__
        return TypeError(f"{self._where(position)} takes a Buffer, got {what}: copy data in with asarray")

    def _local_size(self, position: int, value: object) -> int:
        if not isinstance(value, LocalMemory):
            raise TypeError(f"{self._where(position)} takes LocalMemory(nbytes), got {type(value).__name__}")
        return value.nbytes


def wrong_count(name: str, parameters: Sequence[Parameter], count: int) -> TypeError:
    names = ", ".join(parameter.name for parameter in parameters)
    return TypeError(f"{name}({names}) takes {len(parameters)} arguments, got {count}")


def load(link: Link, name: str, source: str | None = None, options: tuple[str, ...] = ()) -> LoadedKernel:
    key = (name, source, options, None)
    return link.kernels.get(key) or link.remember_kernel(
        key, LoadedKernel(link, Load(0, name, source, options))
    )


class OpenCLKernel:
    """A kernel in OpenCL C, called as `k(grid, block, args)`, where `grid` counts blocks.

    It is built at its first call, and runs in a process that only this connection uses.
    """

    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        if not isinstance(code, str):
            raise TypeError(f"code must be a string of OpenCL C, got {type(code).__name__}")
        if len(code.encode()) > MAX_TRANSFER_BYTES:
            raise ValueError(f"the source is over the limit of {MAX_TRANSFER_BYTES:,} bytes")
        self.code = code.removeprefix("\ufeff")
        self.name = checked_name(name)
        self.options = _absolute_includes(shlex.split(options) if isinstance(options, str) else options)
        self._loaded: LoadedKernel | None = None
        self._geometries: dict[object, tuple[int, ...]] = {}

    def compile(self) -> None:
        """Builds the kernel now. Raises CompileError with the compiler's message."""
        self._loaded = load(current_queue()._link, self.name, self.code, self.options)

    def __call__(self, grid: Any, block: Any, args: Sequence[Any] = (), shared_mem: int = 0) -> Task:
        queue = current_queue()
        loaded = self._loaded
        if loaded is None or loaded.link is not queue._link:
            loaded = self._loaded = load(queue._link, self.name, self.code, self.options)
        if shared_mem:
            raise ValueError("OpenCL C has no shared_mem: pass LocalMemory(nbytes) for a `local` argument")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, got {type(args).__name__}")
        try:
            geometry = self._geometries[grid, block]
        except (KeyError, TypeError):
            geometry = self._geometry(grid, block, loaded.signature.max_block)
        return loaded.launch(queue, args, geometry)

    def _geometry(self, grid: Any, block: Any, max_block: int) -> tuple[int, ...]:
        geometry = dimensions("grid", grid, 0) + dimensions("block", block, 1)
        if math.prod(geometry[3:]) > max_block:
            raise ValueError(f"{self.name}: a block of {block} is over the limit of {max_block} threads")
        if not isinstance(grid, list) and not isinstance(block, list):
            if len(self._geometries) >= _MOST_CHECKED:
                self._geometries.clear()
            self._geometries[grid, block] = geometry
        return geometry

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenCLKernel, (self.code, self.name, self.options)

    def __repr__(self) -> str:
        return f"<OpenCLKernel {self.name}>"


def checked_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a kernel's name is a string, got {type(name).__name__}")
    return name


def _absolute_includes(options: Sequence[str]) -> tuple[str, ...]:
    """The compiler runs in another process, with another working directory."""
    result = []
    words = iter(options)
    for option in words:
        if not isinstance(option, str):
            raise TypeError(f"options must be strings, got {option!r}")
        if option.startswith("-I"):
            option = "-I" + os.path.abspath(option[2:].strip() or next(words, "."))
        result.append(option)
    return tuple(result)
