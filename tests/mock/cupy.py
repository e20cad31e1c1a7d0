"""A stand-in for the part of CuPy that the CUDA backend calls, with two GPUs made of host memory.

It is as unforgiving as it can be: a stream runs nothing until someone waits for it, new memory is dirty,
freed memory is scribbled on, copies must start from pinned memory, and work must go to the current device.
Kernels are built by g++ and run thread after thread, so they may not use barriers.
"""

import ctypes
import itertools
import re
import subprocess
import tempfile
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np

_MEMORY_BYTES = 1 << 30
_state = threading.local()
_handles = weakref.WeakValueDictionary()
_new_handle = itertools.count(1).__next__
_page_locked = {}  # address -> size
_on_device = {}


class CUDARuntimeError(RuntimeError):
    pass


class CompileException(Exception):
    pass


def _current():
    return getattr(_state, "device", 0)


def _register(thing):
    thing.ptr, thing.device = _new_handle(), _current()
    _handles[thing.ptr] = thing


class Stream:
    def __init__(self, non_blocking=False):
        assert non_blocking
        _register(self)
        self._work, self._captured, self._running = deque(), None, threading.RLock()

    def add(self, action):
        if self.device != _current():
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle")
        (self._work if self._captured is None else self._captured).append(action)

    def run_until(self, done):
        with self._running:
            while self._work and not done():
                self._work.popleft()()

    def synchronize(self):
        self.run_until(lambda: False)

    def begin_capture(self):
        self._captured = []

    def end_capture(self):
        actions, self._captured = self._captured, None
        return SimpleNamespace(launch=lambda stream: [stream.add(action) for action in actions])

    def __enter__(self):
        assert self.device == _current()
        self.synchronize()  # array functions are NumPy's, and run at once

    def __exit__(self, *_):
        pass


class Event:
    def __init__(self, block=False, disable_timing=False):
        _register(self)
        self.time, self._stream = 0.0, None

    def record(self, stream):
        assert self.device == stream.device
        self.time, self._stream = None, stream
        stream.add(lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        if self._stream:
            self._stream.run_until(lambda: self.time is not None)


class _Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset, self.ptr = memory, offset, memory.ctypes.data + offset

    def __add__(self, offset):
        return _Pointer(self.memory, self.offset + offset)


def _malloc(nbytes):
    if sum(_on_device.copy().values()) + nbytes > _MEMORY_BYTES:
        raise MemoryError(f"Out of memory allocating {nbytes:,} bytes")
    store = np.full(nbytes, 0xA5, np.uint8)
    memory = np.frombuffer(store.data, np.uint8)
    _on_device[memory.ctypes.data] = nbytes
    weakref.finalize(memory, lambda: (store.fill(0xDD), _on_device.pop(store.ctypes.data)))
    return _Pointer(memory)


def _alloc_pinned(nbytes):
    memory = np.empty(nbytes, np.uint8)
    _page_locked[memory.ctypes.data] = nbytes
    return memory


def _copy(target, source, nbytes, _kind, stream):
    known = _page_locked | _on_device
    for address in (target, source):
        assert any(start <= address <= start + size - nbytes for start, size in known.items()), "not pinned"
    _handles[stream].add(lambda: ctypes.memmove(target, source, nbytes))


def ndarray(shape, dtype, pointer, order):
    return np.ndarray(shape, dtype, pointer.memory, pointer.offset, order=order)


class _Array(_Pointer):
    def get(self, stream):
        stream.synchronize()
        return self.memory.copy()


def zeros(shape, dtype):
    return _Array(np.zeros(shape, dtype))


_ENTRY = re.compile(r"__global__\s+void\s+(\w+)")
_CUDA_IN_CPP = """
#include <cstddef>
#include <utility>
#define __global__
#define __device__
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
template <class... A, size_t... I>
int run(void (*f)(A...), unsigned grid, unsigned block, void **a, size_t *sizes, std::index_sequence<I...>) {
    if (((sizes[I] != sizeof(A)) || ...) || sizes[sizeof...(A)]) return 1;
    blockDim.x = block;
    for (blockIdx.x = 0; blockIdx.x < grid; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < block; threadIdx.x++) f(*(A *)a[I]...);
    return 0;
}
template <class... A> auto indices(void (*)(A...)) { return std::index_sequence_for<A...>(); }
#define ENTRY(f) extern "C" int run_##f(unsigned g, unsigned b, void **a, size_t *s) \\
    { return run(f, g, b, a, s, indices(f)); }
"""


class RawModule:
    def __init__(self, code, options):
        entries = "".join(f"\nENTRY({name})" for name in _ENTRY.findall(code))
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            command = [
                "g++",
                "-std=c++17",
                "-O1",
                "-fwrapv",
                "-shared",
                "-fPIC",
                "-xc++",
                "-",
                "-o",
                file.name,
            ]
            built = subprocess.run(
                command, input=_CUDA_IN_CPP + code + entries, capture_output=True, text=True
            )
            if built.returncode:
                raise CompileException(built.stderr)
            self._library = ctypes.CDLL(file.name)

    def get_function(self, name):
        entry, device = self._library[f"run_{name}"], _current()

        def launch(grid, block, arguments, shared_mem, stream):
            assert (grid[1:], block[1:], stream.device) == ((1, 1), (1, 1), device)
            values = [np.array([a.ptr]) if isinstance(a, _Pointer) else a.copy() for a in arguments]
            assert all(value.size == 1 for value in values)
            temporaries = [each for each in arguments if getattr(each, "stream_ordered", False)]
            stream.add(lambda: _run(entry, grid[0], block[0], values, temporaries))

        return SimpleNamespace(kernel=launch)


def _run(entry, grid, block, values, _kept):
    addresses = np.array([value.ctypes.data for value in values] + [0])
    sizes = np.array([value.nbytes for value in values] + [0])
    assert not entry(grid, block, addresses.ctypes, sizes.ctypes), "arguments of the wrong sizes"


def _alloc_on_stream(nbytes):
    pointer = _malloc(nbytes)
    pointer.stream_ordered = True
    return pointer


def _properties(ordinal):
    return {
        "name": b"Mock GPU",
        "uuid": bytes([ordinal + 1] * 16),
        "totalGlobalMem": _MEMORY_BYTES,
        "maxThreadsPerBlock": 1024,
    }


cuda = SimpleNamespace(
    Stream=Stream,
    Event=Event,
    MemoryPool=lambda: SimpleNamespace(malloc=_malloc),
    alloc=_alloc_on_stream,
    alloc_pinned_memory=_alloc_pinned,
    compiler=SimpleNamespace(CompileException=CompileException),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        memcpyDefault=4,
        getDeviceCount=lambda: 2,
        getDeviceProperties=_properties,
        setDevice=lambda ordinal: setattr(_state, "device", ordinal),
        deviceCanAccessPeer=lambda ordinal, peer: True,
        deviceEnablePeerAccess=lambda peer: None,
        eventQuery=lambda event: 600 if _handles[event].time is None else 0,
        eventElapsedTime=lambda start, end: (_handles[end].time - _handles[start].time) * 1e3,
        hostRegister=lambda address, size, flags: _page_locked.update({address: size}),
        hostUnregister=_page_locked.pop,
        memcpyAsync=_copy,
        memcpyPeerAsync=lambda target, _, source, __, size, stream: _copy(target, source, size, 4, stream),
        memsetAsync=lambda address, value, size, stream: _handles[stream].add(
            lambda: ctypes.memset(address, value, size)
        ),
    ),
)
