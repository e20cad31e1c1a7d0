"""Copies and fills boxes of memory, each in its turn in a stream."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import arax_client as arax
from arax_client import protocol
from arax_client.allocation import INLINE_BYTES
from arax_client.copying import copy as copy_array
from arax_client.pages import Bytes
from arax_client.signature import Layout
from stubgen.cudart.runtime.abi import require
from stubgen.cudart.runtime.context import Context
from stubgen.cudart.runtime.holds import Hold
from stubgen.cudart.runtime.memory import RESERVED, Block, SharedBlock, host_bytes, host_view
from stubgen.cudart.runtime.streams import Stream

Shape = tuple[int, int, int]  # slices, rows, and bytes in a row


class Place(NamedTuple):
    address: int
    pitch: int = 0
    slice_pitch: int = 0
    must_be_known: bool = False  # the program says that it is on the device


class _Box:
    """One side of a transfer. With a `block`, `start` is an offset in it, and otherwise a host address."""

    def __init__(self, context: Context, place: Place, shape: Shape) -> None:
        slices, rows, width = self.shape = shape
        self.strides = (place.slice_pitch, place.pitch, 1)
        self.span = (slices - 1) * place.slice_pitch + (rows - 1) * place.pitch + width
        self.is_dense = self.span == math.prod(shape)
        self.start = context.memory.current_copy(place.address)
        self.block: Block | None = context.memory.find(self.start)
        self.is_pageable = self.block is None and not context.memory.registration(place.address)
        if (block := self.block) is None:
            require(place.address and place.address not in RESERVED and place.address + self.span < 1 << 57)
            require(not (place.must_be_known and self.is_pageable))
            return
        self.start -= block.address
        require(self.start + self.span <= block.nbytes)
        if isinstance(block, SharedBlock) and block.hold is not None:
            self.block, self.start = None, block.host + self.start

    def hold(self, writes: bool) -> Hold | None:
        if self.block is None:
            return None
        is_whole = self.is_dense and self.span == self.block.buffer.nbytes
        return Hold(self.block.buffer, "read" if not writes else "write" if is_whole else "update")

    def array(self, hold: Hold | None) -> Bytes:
        memory = (
            hold.memory()[self.start : self.start + self.span] if hold else host_bytes(self.start, self.span)
        )
        return memory if self.is_dense and self.shape[:2] == (1, 1) else self._shaped(memory)

    def _shaped(self, memory: Bytes) -> Bytes:
        return np.ndarray(self.shape, np.uint8, memory, strides=self.strides)

    def words(self, size: int) -> arax.Buffer:
        assert self.block is not None
        layout = Layout(f"u{size}", (self.span // size,), False)
        return arax.Buffer(self.block.buffer._allocation, self.start, np.dtype(layout.dtype), layout)


def copy(context: Context, to: Place, source: Place, shape: Shape, handle: int, waits: bool) -> None:
    with context.streams.lock:
        stream = context.streams.enter(handle)
        if 0 in shape:
            return
        target, origin = _Box(context, to, shape), _Box(context, source, shape)
        finish = _start_copy(context, stream, target, origin, waits)
        _note_use(context, stream, target, origin)
    if finish is not None:
        finish()
        context.caught_up()


def _start_copy(
    context: Context, stream: Stream, target: _Box, origin: _Box, waits: bool
) -> Callable[[], None] | None:
    """Gives what is left to do once the lock is released."""
    link, streams, last = context.link, context.streams, stream.last
    is_dense = target.is_dense and origin.is_dense
    if target.block and origin.block and is_dense:
        _copy_on_device(stream, target, origin)
        is_seen = isinstance(target.block, SharedBlock) or isinstance(origin.block, SharedBlock)
        return (lambda: streams.wait(stream.last)) if waits and is_seen else None
    if is_dense and target.span <= INLINE_BYTES:
        if target.block and not streams.host_work:
            data = host_view[origin.start : origin.start + origin.span].tobytes()
            link.submit(protocol.Write(0, target.block.buffer._allocation.id, target.start, data))
            return (lambda: streams.wait(last)) if waits else None
        if origin.block and (waits or target.is_pageable):
            read = link.submit(
                protocol.Read(0, origin.block.buffer._allocation.id, origin.start, origin.span)
            )

            def receive() -> None:
                read.wait()
                streams.wait(last)
                host_view[target.start : target.start + target.span] = read._value

            return receive
    waits = waits or target.is_pageable or origin.is_pageable  # the program may touch that memory next
    into: Hold | None
    out_of: Hold | None
    if target.block and target.block is origin.block:  # a second hold would wait for the first
        into = out_of = Hold(target.block.buffer, "update")
    else:
        into, out_of = target.hold(writes=True), origin.hold(writes=False)
    holds = list(filter(None, {into, out_of}))
    return _on_host(
        context, stream, lambda: copy_array(target.array(into), origin.array(out_of)), holds, waits
    )


def _copy_on_device(stream: Stream, target: _Box, origin: _Box) -> None:
    size = math.gcd(8, target.span, target.start, origin.start)
    source = origin.words(size)
    if target.block is origin.block and abs(target.start - origin.start) < target.span:
        staged = arax.Buffer._new(stream.queue._link, source.shape, source.dtype, False)
        stream.run("copy", source, staged)
        source = staged
    stream.run("copy", source, target.words(size))


def fill(context: Context, place: Place, value: int, shape: Shape, handle: int, waits: bool) -> None:
    with context.streams.lock:
        stream = context.streams.enter(handle)
        if 0 in shape:
            return
        target, byte, finish = _Box(context, place, shape), value & 0xFF, None
        if target.block and target.is_dense:
            size = math.gcd(8, target.span, target.start)
            stream.run("fill", target.words(size), int.from_bytes(bytes([byte]) * size))
        else:
            hold = target.hold(writes=True)
            holds = [hold] if hold else []
            finish = _on_host(context, stream, lambda: target.array(hold).fill(byte), holds, waits)
        _note_use(context, stream, target)
    if finish is not None:
        finish()
        context.caught_up()
    elif waits and isinstance(target.block, SharedBlock):
        context.synchronize(stream)


def _on_host(
    context: Context, stream: Stream, action: Callable[[], None], holds: list[Hold], waits: bool
) -> Callable[[], None] | None:
    last = stream.last
    if not waits and not context.streams.is_done(last):
        context.streams.on_host(stream, action, holds)
        return None

    def now() -> None:
        try:
            context.streams.wait(last)
            context.check()
            action()
        finally:
            for hold in holds:
                hold.release()

    return now


def _note_use(context: Context, stream: Stream, *boxes: _Box) -> None:
    context.memory.used_by(stream, [box.block for box in boxes if isinstance(box.block, SharedBlock)])
