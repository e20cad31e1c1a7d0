"""The calls on streams."""

from collections.abc import Callable

from stubgen.cudart.runtime.abi import Pointer, cuda, put, require
from stubgen.cudart.runtime.context import current, new_handle
from stubgen.cudart.runtime.holds import Hold
from stubgen.cudart.runtime.streams import NON_BLOCKING, PER_THREAD

_LEAST_URGENT, _MOST_URGENT = 0, -1


def create(out: Pointer, flags: int = 0, priority: int = 0) -> None:
    streams = current().streams
    require(flags in (0, NON_BLOCKING))
    put(out, new_handle())
    streams.by_handle[out[0]] = streams.create(flags, min(max(priority, _MOST_URGENT), _LEAST_URGENT))


def destroy(handle: int) -> None:
    streams = current().streams
    require(handle > PER_THREAD and handle in streams.by_handle, "InvalidResourceHandle")
    streams.retired.append(streams.by_handle.pop(handle))


def synchronize(handle: int) -> None:
    context = current()
    context.synchronize(*context.streams.covered_by(handle))


def query(handle: int) -> int:
    context = current()
    if not all(context.streams.is_done(each.last) for each in context.streams.covered_by(handle)):
        return int(cuda.lib.cudaErrorNotReady)
    context.caught_up()
    return 0


def _call_in_turn(handle: int, function: Callable[[], None]) -> None:
    """The function may use managed memory that the kernels before it have written."""
    context = current()
    with context.streams.lock:
        stream = context.streams.enter(handle)
        holds = {block: Hold(block.buffer, "update") for block in context.memory.lent}

        def call() -> None:
            for block, hold in holds.items():
                block.show(hold.memory())
            function()
            for block, hold in holds.items():
                block.publish(hold.memory())

        context.streams.on_host(stream, call, list(holds.values()))


def launch_host_function(handle: int, function: Pointer, data: int, *_: object) -> None:
    require(function)
    _call_in_turn(handle, lambda: function(cuda.ffi.cast("void *", data)))


def add_callback(handle: int, function: Pointer, data: int, flags: int) -> None:
    require(function and not flags)
    context, cast = current(), cuda.ffi.cast
    _call_in_turn(
        handle, lambda: function(cast("cudaStream_t", handle), context.status(), cast("void *", data))
    )


def priority_range(least: Pointer, greatest: Pointer) -> None:
    for out, value in ((least, _LEAST_URGENT), (greatest, _MOST_URGENT)):
        if out:
            out[0] = value


def priority(handle: int, out: Pointer) -> None:
    put(out, current().streams.find(handle).priority)


def flags(handle: int, out: Pointer) -> None:
    put(out, current().streams.find(handle).flags)


def identity(handle: int, out: Pointer) -> None:
    put(out, current().streams.find(handle).queue._id)


def zero(handle: int, out: Pointer) -> None:
    """Every stream is on device 0, and none is being captured."""
    current().streams.find(handle)
    put(out, 0)
