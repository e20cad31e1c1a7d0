"""The one device that a program sees. It has the limits of the server's first GPU, or else of its CPU."""

from typing import Any

from stubgen.cudart.runtime.abi import Pointer, Struct, clear, cuda, put, require
from stubgen.cudart.runtime.context import Context, current

# No device is asked for these. They only shape what the occupancy calls advise.
WARP, THREADS_PER_UNIT, BLOCKS_PER_UNIT, REGISTERS_PER_THREAD = 32, 2048, 32, 32
_CAPABILITY_ELSEWHERE = (7, 5)  # what nvcc 13 compiles for by default
_SHARED_WITHOUT_ASKING = 48 << 10
_SHARED_FOR_WARPS = 32 << 10  # what a translated kernel may need for its shuffles and barriers
_FIRST_STACK_BYTES = 1024

# The attributes whose names do not follow from those of the properties. What is in neither is 0.
_ATTRIBUTES = {
    "MaxBlockDimX": ("maxThreadsDim", 0), "MaxBlockDimY": ("maxThreadsDim", 1),
    "MaxBlockDimZ": ("maxThreadsDim", 2), "MaxGridDimX": ("maxGridSize", 0),
    "MaxGridDimY": ("maxGridSize", 1), "MaxGridDimZ": ("maxGridSize", 2),
}  # fmt: skip
_PROPERTY_OF = {
    "MaxSharedMemoryPerBlock": "sharedMemPerBlock",
    "MaxSharedMemoryPerBlockOptin": "sharedMemPerBlockOptin",
    "MaxSharedMemoryPerMultiprocessor": "sharedMemPerMultiprocessor",
    "MaxRegistersPerBlock": "regsPerBlock",
    "MaxRegistersPerMultiprocessor": "regsPerMultiprocessor",
    "MaxBlocksPerMultiprocessor": "maxBlocksPerMultiProcessor",
    "TotalConstantMemory": "totalConstMem",
    "MaxPitch": "memPitch",
    "GpuOverlap": "deviceOverlap",
    "ComputeCapabilityMajor": "major",
    "ComputeCapabilityMinor": "minor",
}


def threads_per_block(context: Context) -> int:
    return min(int(context.devices[0]["max_block"]), 1024)


def shared_per_block(context: Context) -> int:
    return min(int(context.devices[0]["shared_bytes"]), _SHARED_WITHOUT_ASKING)


def most_shared(context: Context) -> int:
    """For a kernel that asks."""
    best = context.devices[0]
    room: int = best["shared_bytes"] - _SHARED_FOR_WARPS * (best["kind"] != "cuda")
    return max(room, shared_per_block(context))


def total_memory(context: Context) -> int:
    return min(int(context.devices[0]["memory_limit"]), context.link.welcome.max_buffer_bytes)


def _properties(context: Context) -> dict[str, Any]:
    best, threads = context.devices[0], threads_per_block(context)
    major, minor = best["capability"] if best["kind"] == "cuda" else _CAPABILITY_ELSEWHERE
    return {
        "name": f"Arax: {best['description']}".encode()[:255],
        "uuid": [bytes.fromhex(best["uuid"].removeprefix("GPU-").replace("-", ""))],
        "major": major,
        "minor": minor,
        "multiProcessorCount": best["units"],
        "totalGlobalMem": total_memory(context),
        "totalConstMem": 64 << 10,
        "sharedMemPerBlock": shared_per_block(context),
        "sharedMemPerBlockOptin": most_shared(context),
        "sharedMemPerMultiprocessor": most_shared(context),
        "regsPerBlock": THREADS_PER_UNIT * REGISTERS_PER_THREAD,
        "regsPerMultiprocessor": THREADS_PER_UNIT * REGISTERS_PER_THREAD,
        "warpSize": WARP,
        "maxThreadsPerBlock": threads,
        "maxThreadsDim": [threads, threads, min(threads, 64)],
        "maxGridSize": [2**31 - 1, 65_535, 65_535],
        "maxThreadsPerMultiProcessor": THREADS_PER_UNIT,
        "maxBlocksPerMultiProcessor": BLOCKS_PER_UNIT,
        "memPitch": 2**31 - 1,
        "textureAlignment": 512,
        "texturePitchAlignment": 32,
        "integrated": int(best["in_place"]),
        "asyncEngineCount": 1,
        "deviceOverlap": 1,
        "concurrentKernels": 1,
        "unifiedAddressing": 1,
        "canMapHostMemory": 1,
        "hostRegisterSupported": 1,
        "managedMemory": 1,
        "streamPrioritiesSupported": 1,
    }


def _check(device: int) -> Context:
    require(device == 0, "InvalidDevice")
    return current()


def properties(out: Pointer, device: int) -> None:
    values = _properties(_check(device))
    clear(out)
    for field in values.keys() & dir(out):  # CUDA 13 has dropped some
        setattr(out, field, values[field])


def attribute(out: Pointer, code: int, device: int) -> None:
    values = _properties(_check(device))
    name = cuda.ffi.typeof("enum cudaDeviceAttr").elements.get(code, "").removeprefix("cudaDevAttr")
    require(name and name != "Max")
    if name in _ATTRIBUTES:
        field, axis = _ATTRIBUTES[name]
        put(out, values[field][axis])
    else:
        put(out, values.get(_PROPERTY_OF.get(name, name[0].lower() + name[1:]), 0))


def count(out: Pointer) -> None:
    put(out, 0)
    out[0] = min(len(current().devices), 1)


def get(out: Pointer, *_: object) -> None:
    put(out, 0)


def select(device: int, *_: object) -> None:
    require(_check(device).devices)


def can_access_peer(out: Pointer, device: int, peer: int) -> None:
    _check(device or peer)
    put(out, 0)


def synchronize() -> None:
    context = current()
    context.synchronize(*context.streams.all)


def version(out: Pointer) -> None:
    put(out, cuda.lib.CUDART_VERSION)


def set_flags(flags: int) -> None:
    require(flags <= 0xFF)
    current().settings["flags"] = flags


def set_preference(name: str, value: int) -> None:
    require(0 <= value <= 3)
    current().settings[name] = value


def get_setting(name: str, out: Pointer) -> None:
    put(out, current().settings.get(name, 0))


def set_limit(limit: int, value: int) -> None:
    """Calls are inlined, so every kernel has all the stack that it needs."""
    require(limit == cuda.lib.cudaLimitStackSize, "UnsupportedLimit")
    current().settings["stack"] = value


def get_limit(out: Pointer, limit: int) -> None:
    require(limit == cuda.lib.cudaLimitStackSize, "UnsupportedLimit")
    put(out, current().settings.get("stack", _FIRST_STACK_BYTES))


def no_profiler() -> None:
    """As in CUDA when no profiler is attached."""


def channel_description(*sizes_and_kind: int) -> Struct:
    return sizes_and_kind
