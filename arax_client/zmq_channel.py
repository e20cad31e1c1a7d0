"""The client's end of the ZeroMQ carrier, which needs no shared memory."""

import os
import select
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

import zmq

from arax_client.channel import GREETING_SECONDS, decode_reply
from arax_client.protocol import Bye, Reply, encode

_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)  # arithmetic on enums is slow


def _uninterrupted(action: Callable[[], None]) -> None:
    """Puts Ctrl-C off until `action` is over. Raised inside pyzmq, it would lose the message in hand."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        action()
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        action()
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


class ZmqChannel:
    def __init__(self, path: str) -> None:
        self.backlog: deque[bytes] = deque()
        self._held: list[Reply] = []
        self._lock = threading.RLock()  # a ZeroMQ socket serves one thread at a time
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.reconnect_ivl = -1
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(f"ipc://{path}")
        self._nudge = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self._nudge).atexit = False
        self._poller = select.poll()
        for descriptor in (self._socket.fileno(), self._monitor.fileno(), self._nudge):
            self._poller.register(descriptor, select.POLLIN)

    def send(self, message: bytes) -> bool:
        self.backlog.append(message)
        return self.flush()

    def flush(self) -> bool:
        with self._lock:
            if self._socket.closed or not self.backlog:
                return True
            _uninterrupted(self._send_backlog)
            return not self.backlog

    def _events(self) -> int:
        return self._socket.get(zmq.EVENTS)  # type: ignore[return-value]

    def _send_backlog(self) -> None:
        while self.backlog and self._events() & _POLLOUT:
            self._socket.send(self.backlog.popleft())
        # Sending swallows the edge on ZeroMQ's descriptor that a receiving thread waits for.
        if self._events() & _POLLIN:
            os.eventfd_write(self._nudge, 1)

    def _take_replies(self) -> None:
        while self._events() & _POLLIN:
            self._held.append(decode_reply(self._socket.recv()))

    def receive(self, timeout: float | None) -> list[Reply]:
        if not self._collect() and timeout != 0:
            ready = self._poller.poll(None if timeout is None else min(timeout, 1e6) * 1e3)
            if any(descriptor == self._nudge for descriptor, _ in ready):
                os.eventfd_read(self._nudge)
            self._collect()
        return self._held

    def _collect(self) -> bool:
        with self._lock:
            if self._socket.closed:
                raise EOFError
            if self._events() & _POLLIN:
                _uninterrupted(self._take_replies)
            if not self._held and self._monitor.poll(0):
                raise EOFError
            return bool(self._held or (self.backlog and self._events() & _POLLOUT))

    def consume(self) -> None:
        self._held = []

    def close(self) -> None:
        with self._lock:
            if not self._socket.closed:
                self.send(encode(Bye(0)))
                os.eventfd_write(self._nudge, 1)
                self._context.destroy(linger=0 if self._monitor.poll(0) else 500)

    def abandon(self) -> None:
        pass  # pyzmq leaves a parent's sockets alone


def greet(path: str, hello: bytes) -> tuple[ZmqChannel, Reply]:
    channel = ZmqChannel(path)
    deadline = time.monotonic() + GREETING_SECONDS
    try:
        channel.send(hello)
        while not (replies := channel.receive(max(deadline - time.monotonic(), 0))):
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
    except BaseException:
        channel.close()
        raise
    channel.consume()
    return channel, replies[0]
