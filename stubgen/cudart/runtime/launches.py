"""Loads a registered kernel, and turns a launch's C arguments into a task."""

import math
import struct
from collections.abc import Sequence

import msgspec

from arax_client.cuda_kernel import BoundKernel
from arax_client.protocol import AS_IN_C, Launch, Load
from arax_client.signature import Parameter, check_cuda_geometry
from stubgen.cudart.runtime import device, modules
from stubgen.cudart.runtime.abi import CudaError, Pointer, cuda, put, require, unsupported
from stubgen.cudart.runtime.context import Context, current
from stubgen.cudart.runtime.memory import Memory, SharedBlock, host_view

_MOST_REMEMBERED = 4096


class Variant:
    """A kernel, loaded with these of its parameters taken as pointers."""

    def __init__(self, context: Context, kernel: "Kernel", pointers: Sequence[int]) -> None:
        entry = kernel.entry
        parameters = tuple(
            Parameter(str(index + 1), "buffer", "", access="update")
            if index in pointers
            else msgspec.structs.replace(each, kind="scalar")
            for index, each in enumerate(entry.parameters)
        )
        bound = BoundKernel(
            context.link, Load(0, entry.symbol, kernel.ptx, (AS_IN_C,), parameters, entry.name[:256])
        )
        self.bound, self.id, self.signature = bound, bound.kernel._id, bound.kernel.signature
        kernel.module.units.add(bound.traits.unit)
        self.pointers = list(pointers)
        self.scalars = [(index, size) for index, size in enumerate(kernel.sizes) if index not in pointers]
        self.variables = tuple(each._allocation.id for each in bound.variables)
        blocks = [context.memory.find(each.ptr) for each in bound.variables]
        self.managed = [each for each in blocks if isinstance(each, SharedBlock)]
        self.follows_pointers = bool(bound.traits.follows_pointers)
        self.checked: set[tuple[int, ...]] = set()  # geometries


class Kernel:
    def __init__(self, context: Context, function: modules.Function) -> None:
        self.entry = entry = function.entry()
        self.module = function.module
        self.ptx = function.module.image.units[entry.unit]
        self.sizes = [8 if p.kind == "buffer" else int(p.dtype[1:]) * p.lanes for p in entry.parameters]
        self.dynamic_shared_limit: int | None = None  # until the program sets one
        self.carveout = -1
        self._context = context
        self._variants: dict[tuple[int, ...], Variant] = {}
        # An extern "C" kernel's name has no types, so the values of each launch show which are pointers.
        self._unknown = [
            i for i, each in enumerate(entry.parameters) if each.dtype == "u8" and not entry.typed
        ]
        pointers = tuple(index for index, each in enumerate(entry.parameters) if each.kind == "buffer")
        self.only_variant = None if self._unknown else self._variant(pointers)

    def _variant(self, pointers: tuple[int, ...]) -> Variant:
        if pointers not in self._variants:
            self._variants[pointers] = Variant(self._context, self, pointers)
        return self._variants[pointers]

    def variant_for(self, arguments: Pointer) -> Variant:
        values = {index: struct.unpack_from("<Q", host_view, arguments[index])[0] for index in self._unknown}
        return self._variant(
            tuple(index for index, each in values.items() if self._context.memory.near(each))
        )

    def any_variant(self) -> Variant:
        return next(iter(self._variants.values()), None) or self._variant(())

    def most_dynamic_shared(self) -> int:
        if self.dynamic_shared_limit is not None:
            return self.dynamic_shared_limit
        return max(device.shared_per_block(self._context) - self.any_variant().bound.traits.shared_bytes, 0)

    def set_dynamic_shared_limit(self, nbytes: int) -> None:
        self.dynamic_shared_limit = nbytes
        for variant in self._variants.values():
            variant.checked.clear()

    def check(self, variant: Variant, geometry: tuple[int, ...]) -> None:
        threads = math.prod(geometry[3:6])
        require(
            0 not in geometry[:6] and threads <= device.threads_per_block(self._context),
            "InvalidConfiguration",
        )
        try:
            check_cuda_geometry(variant.signature, geometry[:3], geometry[3:6])
        except ValueError:
            raise CudaError("InvalidConfiguration") from None
        require(geometry[6] <= self.most_dynamic_shared())
        if len(variant.checked) >= _MOST_REMEMBERED:
            variant.checked.clear()
        variant.checked.add(geometry)


def kernel_of(context: Context, host: int) -> Kernel:
    with context.streams.lock:
        if host not in context.kernels:
            context.kernels[host] = Kernel(context, modules.function(host))
        kernel: Kernel = context.kernels[host]
        return kernel


def launch(
    host: int,
    gx: int,
    gy: int,
    gz: int,
    bx: int,
    by: int,
    bz: int,
    arguments: Pointer,
    shared: int,
    handle: int,
) -> None:
    context = current()
    streams, memory = context.streams, context.memory
    with streams.lock:
        kernel = context.kernels.get(host) or kernel_of(context, host)
        if kernel.sizes and not arguments:
            raise CudaError("InvalidValue")
        variant = kernel.only_variant or kernel.variant_for(arguments)
        geometry = (gx, gy, gz, bx, by, bz, shared)
        if geometry not in variant.checked:
            kernel.check(variant, geometry)
        stream = streams.by_handle.get(handle)
        if stream is not streams.latest:
            stream = streams.enter(handle)
        pointers = scalars = b""
        for index in variant.pointers:
            pointers += host_view[(at := arguments[index]) : at + 8]
        for index, size in variant.scalars:
            scalars += host_view[(at := arguments[index]) : at + size]
        views, offsets, lent = memory.bindings.get(pointers) or _bind(memory, pointers)
        if variant.follows_pointers:
            lent = lent + _reachable(memory, scalars)
        elif variant.managed:
            lent = lent + variant.managed
        if lent:
            memory.lend(lent)
        queue = stream.queue
        request = Launch(0, queue._id, variant.id, views + variant.variables, scalars + offsets, geometry)
        stream.add(context.link.submit(request, queue))
        if lent:
            memory.used_by(stream, lent)


def _bind(memory: Memory, pointers: bytes) -> tuple[tuple[int, ...], bytes, list[SharedBlock]]:
    """Each pointer's buffer and offset. One into no allocation is an offset from null, and faults if used."""
    views, offsets, shared = [], b"", []
    for (address,) in struct.iter_unpack("<q", pointers):
        block = memory.near(address)
        views.append(block.buffer._allocation.id if block else 0)
        offsets += struct.pack("<q", address - block.address if block else address)
        if isinstance(block, SharedBlock):
            shared.append(block)
    if len(memory.bindings) >= _MOST_REMEMBERED:
        memory.bindings.clear()
    found = memory.bindings[pointers] = tuple(views), offsets, shared
    return found


def _reachable(memory: Memory, scalars: bytes) -> list[SharedBlock]:
    """All exposed memory, and pinned memory that a struct among the arguments points to."""
    return [
        *memory.shared,
        *(each for each in memory.hidden if struct.pack("<I", each.address >> 32) in scalars),
    ]


def launch_with_attributes(config: Pointer, host: int, arguments: Pointer) -> None:
    require(config)
    if config.numAttrs:
        raise unsupported("cudaLaunchKernelEx with attributes")
    stream = int(cuda.ffi.cast("uintptr_t", config.stream))
    grid, block = config.gridDim, config.blockDim
    launch(
        host, grid.x, grid.y, grid.z, block.x, block.y, block.z, arguments, config.dynamicSmemBytes, stream
    )


def kernel_handle(out: Pointer, host: int) -> None:
    """A kernel's handle is its host function."""
    modules.function(host)
    put(out, host)
