"""The calls that describe and tune a kernel."""

import functools
import re

from stubgen.cudart.runtime import device, modules
from stubgen.cudart.runtime.abi import Pointer, clear, cuda, put, require, unsupported
from stubgen.cudart.runtime.context import current
from stubgen.cudart.runtime.launches import Kernel, kernel_of


def _most_threads(kernel: Kernel) -> int:
    return min(kernel.any_variant().signature.max_block, device.threads_per_block(current()))


def attributes(out: Pointer, host: int) -> None:
    kernel = kernel_of(current(), host)
    target = re.search(r"^\s*\.target\s+\w+?_(\d+)", kernel.ptx, re.MULTILINE)
    clear(out)
    out.sharedSizeBytes = kernel.any_variant().bound.traits.shared_bytes
    out.maxThreadsPerBlock = _most_threads(kernel)
    out.numRegs = device.REGISTERS_PER_THREAD
    out.ptxVersion = out.binaryVersion = int(target[1]) if target else 0
    out.maxDynamicSharedSizeBytes = kernel.most_dynamic_shared()
    out.preferredShmemCarveout = kernel.carveout


def set_attribute(host: int, attribute: int, value: int) -> None:
    context = current()
    kernel = kernel_of(context, host)
    if attribute == cuda.lib.cudaFuncAttributeMaxDynamicSharedMemorySize:
        room = device.most_shared(context) - kernel.any_variant().bound.traits.shared_bytes
        require(0 <= value <= room)
        kernel.set_dynamic_shared_limit(value)
    elif attribute == cuda.lib.cudaFuncAttributePreferredSharedMemoryCarveout:
        require(-1 <= value <= 100)
        kernel.carveout = value
    else:
        raise unsupported(f"cudaFuncSetAttribute with attribute {attribute}")


def prefer(host: int, preference: int) -> None:
    """CUDA too is free to ignore a preference for caches or banks."""
    modules.function(host)
    require(0 <= preference <= 3)


@functools.cache
def _kept(text: str) -> Pointer:
    return cuda.ffi.new("char[]", text.encode())


def name(out: Pointer, host: int) -> None:
    put(out, _kept(modules.function(host).symbol))


def active_blocks(out: Pointer, host: int, threads: int, dynamic_shared: int, flags: int = 0) -> None:
    context = current()
    kernel = kernel_of(context, host)
    require(threads > 0)
    shared = kernel.any_variant().bound.traits.shared_bytes + dynamic_shared
    fits = threads <= _most_threads(kernel) and dynamic_shared <= kernel.most_dynamic_shared()
    by_threads = device.THREADS_PER_UNIT // (-(-threads // device.WARP) * device.WARP)
    by_memory = device.most_shared(context) // max(shared, 1)
    put(out, min(by_threads, by_memory, device.BLOCKS_PER_UNIT) if fits else 0)


def available_shared(out: Pointer, host: int, blocks: int, threads: int) -> None:
    context = current()
    kernel = kernel_of(context, host)
    require(blocks > 0 and threads > 0)
    room = device.most_shared(context) // blocks - kernel.any_variant().bound.traits.shared_bytes
    put(out, max(min(room, kernel.most_dynamic_shared()), 0))
