"""The calls that allocate, free and describe memory."""

from stubgen.cudart.runtime.abi import CudaError, Pointer, Struct, clear, cuda, put, require
from stubgen.cudart.runtime.context import Context, current
from stubgen.cudart.runtime.device import total_memory
from stubgen.cudart.runtime.memory import Block, SharedBlock

_PITCH = 512
_ALLOCATE_MAPPED, _ALLOCATE_FLAGS, _REGISTER_FLAGS = 2, 7, 15


def malloc(out: Pointer, nbytes: int) -> None:
    context = current()
    put(out, 0)
    with context.streams.lock:
        require(context.memory.used + nbytes <= total_memory(context), "MemoryAllocation")
        if nbytes:
            out[0] = context.memory.allocate(nbytes).address


def malloc_async(out: Pointer, nbytes: int, stream: int) -> None:
    current().streams.find(stream)
    malloc(out, nbytes)


def _pitch(width: int) -> int:
    return -(-width // _PITCH) * _PITCH


def malloc_pitch(out: Pointer, pitch: Pointer, width: int, height: int) -> None:
    require(pitch)
    malloc(out, _pitch(width) * height)
    pitch[0] = _pitch(width)


def malloc_3d(out: Pointer, extent: Struct) -> None:
    clear(out)
    malloc(cuda.ffi.cast("uintptr_t *", out), _pitch(extent.width) * extent.height * extent.depth)
    out.pitch, out.xsize, out.ysize = _pitch(extent.width), extent.width, extent.height


def malloc_managed(out: Pointer, nbytes: int, flags: int) -> None:
    context = current()
    put(out, 0)
    require(flags in (1, 2))
    require(nbytes <= context.link.welcome.max_buffer_bytes, "MemoryAllocation")
    if nbytes:
        with context.streams.lock:
            out[0] = context.memory.allocate_shared("managed", nbytes).address


def malloc_host(out: Pointer, nbytes: int, flags: int = 0) -> None:
    context = current()
    put(out, 0)
    require(not flags & ~_ALLOCATE_FLAGS)
    require(nbytes <= context.link.welcome.max_buffer_bytes, "MemoryAllocation")
    if nbytes:
        with context.streams.lock:
            block = context.memory.allocate_shared("pinned", nbytes)
            block.flags, out[0] = flags, block.address
            if flags & _ALLOCATE_MAPPED:
                context.memory.expose(block)


def _free(context: Context, address: int, *kinds: str) -> None:
    with context.streams.lock:
        block = context.memory.find(address)
        if block is None or block.address != address or block.kind not in kinds:
            raise CudaError("InvalidValue")
        context.memory.free(block)


def free(address: int) -> None:
    context = current()
    if address:
        context.synchronize(*context.streams.all)  # as CUDA does, and programs rely on it
        _free(context, address, "device", "managed")


def free_async(address: int, stream: int) -> None:
    context = current()
    context.streams.find(stream)
    if address:
        _free(context, address, "device")


def free_host(address: int) -> None:
    context = current()
    if address:
        context.synchronize(*context.streams.all)
        _free(context, address, "pinned")


def register(address: int, nbytes: int, flags: int) -> None:
    context = current()
    require(address and nbytes and not flags & ~_REGISTER_FLAGS and not context.memory.find(address))
    with context.streams.lock:
        registered = context.memory.registered
        is_new = all(each.stop <= address or address + nbytes <= each.start for each in registered)
        require(is_new, "HostMemoryAlreadyRegistered")
        registered[range(address, address + nbytes)] = flags, None


def unregister(address: int) -> None:
    context = current()
    context.synchronize(*context.streams.all)
    with context.streams.lock:
        span = context.memory.registration(address)
        if span is None or span.start != address:
            raise CudaError("HostMemoryNotRegistered")
        if block := context.memory.registered.pop(span)[1]:
            context.memory.free(block)


def _inside(context: Context, address: int) -> Block | None:
    block = context.memory.find(address)
    return block if block and address < block.address + block.nbytes else None


def _device_pointer(context: Context, address: int) -> int:
    """Of host memory, which kernels can reach from now on. 0 if it is pageable."""
    memory = context.memory
    with context.streams.lock:
        if isinstance(block := _inside(context, address), SharedBlock):
            memory.expose(block)
            return address
        if (span := memory.registration(address)) is None:
            return 0
        flags, shadow = memory.registered[span]
        shadow = shadow or memory.share("registered", memory.new_buffer(len(span)), len(span), span.start)
        memory.registered[span] = flags, shadow
        return shadow.address + address - span.start


def device_pointer(out: Pointer, address: int, flags: int) -> None:
    found = _device_pointer(current(), address)
    require(found and not flags)
    put(out, found)


def host_flags(out: Pointer, address: int) -> None:
    block = _inside(current(), address)
    if not isinstance(block, SharedBlock) or block.kind != "pinned":
        raise CudaError("InvalidValue")
    put(out, block.flags)


def pointer_attributes(out: Pointer, address: int) -> None:
    context, lib = current(), cuda.lib
    block = _inside(context, address)
    clear(out)
    if isinstance(block, SharedBlock):
        kind = lib.cudaMemoryTypeManaged if block.kind == "managed" else lib.cudaMemoryTypeHost
        device, host = address, block.host + address - block.address
    elif block:
        kind, device, host = lib.cudaMemoryTypeDevice, address, 0
    else:
        device, host = _device_pointer(context, address), address
        kind = lib.cudaMemoryTypeHost if device else lib.cudaMemoryTypeUnregistered
    out.type, out.device = kind, 0 if device else -2
    out.devicePointer, out.hostPointer = cuda.ffi.cast("void *", device), cuda.ffi.cast("void *", host)


def memory_info(free_bytes: Pointer, total_bytes: Pointer) -> None:
    context = current()
    total, name = total_memory(context), context.devices[0]["name"]
    on_device = next(each for each in context.connection.status()["devices"] if each["name"] == name)
    for out, value in (
        (free_bytes, total - max(context.memory.used, on_device["memory_used"])),
        (total_bytes, total),
    ):
        if out:
            out[0] = max(value, 0)


def advise(address: int, nbytes: int, *_: object) -> None:
    """Prefetches and advice are only hints: the server moves data when a task needs it."""
    block = _inside(current(), address)
    require(block and block.kind == "managed" and address + nbytes <= block.address + block.nbytes)


def attach(stream: int, address: int, nbytes: int, flags: int) -> None:
    """The host may already use any managed allocation that no unfinished kernel was given."""
    current().streams.find(stream)
    advise(address, nbytes)
