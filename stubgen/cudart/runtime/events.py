"""Events, and when they happened."""

from __future__ import annotations

import functools
import math
import time
from typing import TYPE_CHECKING

from stubgen.cudart.runtime.abi import CudaError, Pointer, cuda, put, require, unsupported
from stubgen.cudart.runtime.context import Context, current, new_handle
from stubgen.cudart.runtime.streams import Stream

if TYPE_CHECKING:
    from concurrent.futures import Future

_DISABLE_TIMING, _INTERPROCESS, _FLAGS = 2, 4, 7


class Mark:
    """A point in a stream. Recording an event again makes a new one.

    A thread notes when the task before it is reported. That is always late, and more so when the server
    reports a batch at once, so the measured run times of later tasks pull it back.
    """

    def __init__(self, context: Context, stream: Stream, is_timed: bool) -> None:
        self.stream, self.task = stream, stream.last
        self._streams = context.streams
        self._recorded = time.perf_counter()
        self._latest = math.inf  # it was reached by then
        self._work = 0.0  # seconds of tasks since the timed mark before it
        self._watcher: Future[None] | None = None
        if not is_timed:
            return
        if context.streams.is_done(self.task):
            self._latest = self._recorded = time.perf_counter()
        before, stream.newest_mark = stream.newest_mark, self
        if self._latest == math.inf or (before and before._watcher and not before._watcher.done()):
            self._watcher = stream.in_background(self._watch)
        else:
            self._watch()

    @functools.cached_property
    def time(self) -> float:
        """Of a mark that has been reached. Once the program has seen it, it stays."""
        for mark in (self, self.stream.newest_mark):
            if mark and mark._watcher and self._streams.is_done(mark.task):
                mark._watcher.result()
        return max(self._latest, self._recorded)

    def _watch(self) -> None:
        self._streams.wait(self.task)
        latest, recent, index = time.perf_counter(), self.stream.recent, 0
        while recent and recent[0]._id <= self.task:
            self._work += recent.popleft().elapsed or 0.0
        while index < len(recent) and recent[index]._finished:
            latest -= recent[index].elapsed or 0.0
            index += 1
        self._latest, later = min(latest, self._latest), self
        for earlier in reversed(self.stream.marks):
            if earlier._latest <= later._latest - later._work:
                break
            earlier._latest, later = later._latest - later._work, earlier
        self.stream.marks.append(self)


class Event:
    def __init__(self, flags: int) -> None:
        self.is_timed = not flags & _DISABLE_TIMING
        self.mark: Mark | None = None


def _find(context: Context, handle: int) -> Event:
    if handle not in context.events:
        raise CudaError("InvalidResourceHandle")
    event: Event = context.events[handle]
    return event


def create(out: Pointer, flags: int = 0) -> None:
    require(not flags & ~_FLAGS)
    if flags & _INTERPROCESS:
        raise unsupported("cudaEventInterprocess")
    put(out, new_handle())
    current().events[out[0]] = Event(flags)


def destroy(handle: int) -> None:
    require(current().events.pop(handle, None), "InvalidResourceHandle")


def record(handle: int, stream: int, flags: int = 0) -> None:
    context = current()
    event = _find(context, handle)
    require(not flags)
    with context.streams.lock:
        event.mark = Mark(context, context.streams.enter(stream), event.is_timed)


def query(handle: int) -> int:
    context = current()
    mark = _find(context, handle).mark
    if mark and not context.streams.is_done(mark.task):
        return int(cuda.lib.cudaErrorNotReady)
    context.caught_up()
    return 0


def synchronize(handle: int) -> None:
    context = current()
    if mark := _find(context, handle).mark:
        context.streams.wait(mark.task)
    context.caught_up()


def elapsed(out: Pointer, start: int, end: int) -> int:
    context = current()
    marks = [
        event.mark for event in (_find(context, start), _find(context, end)) if event.is_timed and event.mark
    ]
    require(len(marks) == 2, "InvalidResourceHandle")
    if not all(context.streams.is_done(mark.task) for mark in marks):
        return int(cuda.lib.cudaErrorNotReady)
    put(out, (marks[1].time - marks[0].time) * 1e3)
    return 0


def make_stream_wait(stream: int, handle: int, flags: int) -> None:
    context = current()
    mark = _find(context, handle).mark
    require(not flags)
    with context.streams.lock:
        waiter = context.streams.enter(stream)
        if mark:
            waiter.follow(mark.stream, mark.task)
