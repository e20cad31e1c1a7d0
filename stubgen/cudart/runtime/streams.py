"""Streams: queues, with CUDA's rules about which must wait for which.

The server orders tasks across queues when they write the same buffer. So one stream waits for another, or
for the host, by way of a one-byte buffer that both write.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

import arax_client as arax
from arax_client.kernels import load
from stubgen.cudart.runtime.abi import CudaError
from stubgen.cudart.runtime.holds import Hold

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from stubgen.cudart.runtime.events import Mark

LEGACY, PER_THREAD = 1, 2  # CUDA's handles for the two default streams
NON_BLOCKING = 1

_MOST_TIMED = 1 << 16
_MOST_MARKS = 64


class Stream:
    def __init__(self, queue: arax.Queue, flags: int = 0, priority: int = 0) -> None:
        self.queue, self.flags, self.priority = queue, flags, priority
        self.last = 0  # the id of its newest task
        self.recent: deque[arax.Task] = deque(maxlen=_MOST_TIMED)  # for the times of events
        self.marks: deque[Mark] = deque(maxlen=_MOST_MARKS)  # that have been reached
        self.newest_mark: Mark | None = None
        self.followed: dict[Stream, int] = {}  # up to which task it already waits for each other stream
        self._thread: ThreadPoolExecutor | None = None

    def add(self, task: arax.Task) -> None:
        self.last = task._id
        self.recent.append(task)

    def run(self, kernel: str, *arguments: object) -> None:
        self.add(load(self.queue._link, kernel).launch(self.queue, arguments, ()))

    def follow(self, other: Stream, task: int) -> None:
        """What comes next here waits for that task of the other stream, and perhaps for later ones."""
        link = self.queue._link
        if other is not self and task in link.pending and self.followed.get(other, 0) < task:
            token = self.token()
            load(link, "fill").launch(other.queue, (token, 0), ())
            self.run("fill", token, 0)
            self.followed[other] = other.last

    def token(self) -> arax.Buffer:
        return arax.Buffer._new(self.queue._link, (1,), np.dtype(np.uint8), False)

    def in_background(self, action: Callable[[], None]) -> Future[None]:
        if self._thread is None:
            from concurrent.futures import ThreadPoolExecutor  # slow to import

            self._thread = ThreadPoolExecutor(1, "arax-stream", _block_signals)
        return self._thread.submit(action)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False)


class _OwnStream:
    """A thread's default stream, which goes with the thread."""

    def __init__(self, streams: Streams) -> None:
        self.stream = streams.create(0, 0)
        self._retired = streams.retired

    def __del__(self) -> None:
        self._retired.append(self.stream)


class Streams:
    def __init__(self, connection: arax.Connection) -> None:
        self.lock = threading.RLock()  # held from `enter` until the work is submitted
        self.legacy = Stream(connection._queue)
        self.by_handle = {0: self.legacy, LEGACY: self.legacy}
        self.all = [self.legacy]  # with destroyed ones that are still at work
        self.retired: deque[Stream] = deque()
        self.latest = self.legacy  # which is up to date with the default-stream rules
        self.host_work: set[Future[None]] = set()
        self.host_errors: list[arax.AraxError] = []
        self._connection, self._link = connection, connection._link
        self._local = threading.local()

    def create(self, flags: int, priority: int) -> Stream:
        with self.lock:
            for _ in range(len(self.retired)):
                self._discard(self.retired.popleft())
            # In CUDA a lower number is more urgent.
            stream = Stream(arax.Queue(min(self._connection.priority - priority, 2**31 - 1)), flags, priority)
            self.all.append(stream)
            return stream

    def _discard(self, stream: Stream) -> None:
        if stream.last in self._link.pending:
            self.retired.append(stream)
            return
        stream.close()
        self.all.remove(stream)
        for other in self.all:
            other.followed.pop(stream, None)

    def find(self, handle: int) -> Stream:
        if handle == PER_THREAD:
            if not hasattr(self._local, "own"):
                self._local.own = _OwnStream(self)
            stream: Stream = self._local.own.stream
            return stream
        if handle not in self.by_handle:
            raise CudaError("InvalidResourceHandle")
        return self.by_handle[handle]

    def covered_by(self, handle: int) -> list[Stream]:
        """The streams that synchronising with this one waits for."""
        stream = self.find(handle)
        return self._blocking() if stream is self.legacy else [stream]

    def _blocking(self) -> list[Stream]:
        return [each for each in self.all if not each.flags & NON_BLOCKING]

    def enter(self, handle: int) -> Stream:
        """The stream, made ready for more work. The legacy one and the blocking ones wait for each other."""
        stream = self.find(handle)
        if stream is not self.latest and not stream.flags & NON_BLOCKING:
            for other in self._blocking() if stream is self.legacy else [self.legacy]:
                stream.follow(other, other.last)
        self.latest = stream
        return stream

    def is_done(self, task: int) -> bool:
        return self._link.wait_until(lambda: task not in self._link.pending, 0)

    def wait(self, task: int) -> None:
        if task in self._link.pending:
            self._link.wait_until(lambda: task not in self._link.pending)

    def on_host(self, stream: Stream, action: Callable[[], None], holds: list[Hold]) -> None:
        """Has a thread call `action` in its turn, and then release the holds. The stream waits for it."""
        token = stream.token()
        stream.run("fill", token, 0)
        turn = Hold(token, "update")
        stream.run("fill", token, 0)

        def act() -> None:
            try:
                turn.memory()
                action()
            except arax.AraxError as error:
                self.host_errors.append(error)
            finally:
                for hold in (*holds, turn):
                    hold.release()

        future = stream.in_background(act)
        self.host_work.add(future)
        future.add_done_callback(self.host_work.discard)

    def wait_for_host_work(self) -> None:
        for future in list(self.host_work):
            future.result()

    def close(self) -> None:
        for stream in self.all:
            stream.close()


def _block_signals() -> None:
    """They are meant for the program's threads. Importing `signal` would take over SIGINT."""
    ctypes.CDLL(None).pthread_sigmask(0, b"\xff" * 128, None)
