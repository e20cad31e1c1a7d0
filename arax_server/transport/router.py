"""The ZeroMQ carrier: one message a frame, for clients that share no memory with the server."""

import contextlib
import os
import socket
from collections import deque

import zmq

from arax_client.protocol import MAX_MESSAGE_BYTES, Failed, Hello, encode
from arax_server.transport.loop import Loop
from arax_server.transport.peer import Admit, decode_one, refusal

_MOST_PER_TURN = 256
_EVENTS, _POLLIN, _DONTWAIT, _SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.DONTWAIT), int(zmq.SNDMORE)
_OPTIONS = {
    zmq.ROUTER_MANDATORY: 1,  # else it drops replies silently
    zmq.MAXMSGSIZE: MAX_MESSAGE_BYTES,
    zmq.RCVHWM: 64,
    zmq.SNDHWM: 64,
    zmq.LINGER: 200,
}


class Router:
    def __init__(self, loop: Loop, listener: socket.socket, admit: Admit) -> None:
        self.loop = loop
        self.peers: dict[bytes, RouterPeer] = {}
        self.clogged: set[RouterPeer] = set()
        self._admit = admit
        self._due = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        for option, value in _OPTIONS.items():
            self._socket.setsockopt(option, value)
        path = listener.getsockname()
        listener.setblocking(False)
        self._socket.setsockopt(
            zmq.USE_FD, listener.detach()
        )  # the supervisor's, so the path is never stolen
        self._socket.bind(f"ipc://{path}")
        loop.watch(self._socket.fileno(), self._service)
        self._service_soon()

    def _service_soon(self) -> None:
        """ZeroMQ's descriptor signals only edges, and any call on the socket may swallow one."""
        if not self._due:
            self._due = True
            self.loop.post(self._service)

    def _service(self) -> None:
        self._due = True
        for _ in range(_MOST_PER_TURN):
            if self._has_input():
                identity, frames = self._socket.recv(), [self._socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(self._socket.recv(copy=False))
                self._receive(identity, frames)
            elif not (self.clogged and self._unclog()):
                self._due = False
                return
        self._unclog()
        self.loop.post(self._service)

    def _has_input(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _unclog(self) -> bool:
        """Whether there may be more to do. Looking for input can swallow news of room, so we send again."""
        sent = [peer.flush() for peer in list(self.clogged)]
        if self._has_input():
            return True
        return any(sent + [peer.flush() for peer in list(self.clogged)])

    def _receive(self, identity: bytes, frames: list[zmq.Frame]) -> None:
        if len(frames) == 1:
            message = decode_one(frames[0].bytes)
        else:
            message = Failed(0, "usage", "a message is one frame; use a DEALER socket", 0)
        _, uid, _, pid = str(frames[0].get("Peer-Address")).rsplit(":", 3)
        peer = self.peers.get(identity)
        if peer is not None and peer.pid == int(pid):
            peer.receiver.receive([message])
        elif refused := refusal(int(uid), message):
            with contextlib.suppress(zmq.ZMQError):
                self.send(identity, encode(refused))
        else:
            assert isinstance(message, Hello)
            if peer is not None:
                peer.receiver.end("")  # its routing id now belongs to another process
            RouterPeer(self, identity, int(pid), message, self._admit)

    def send(self, identity: bytes, message: bytes) -> None:
        try:
            self._socket.send(identity, _DONTWAIT | _SNDMORE)
            self._socket.send(message, _DONTWAIT)
        finally:
            self._service_soon()

    def close(self) -> None:
        self._socket.close()
        self._socket.context.term()


class RouterPeer:
    carrier = "zeromq"

    def __init__(self, router: Router, identity: bytes, pid: int, hello: Hello, admit: Admit) -> None:
        self.pid = pid
        self.backlog_bytes = 0
        self._router = router
        self._identity = identity
        self._backlog: deque[bytes] = deque()
        self._death: int | None = None
        self.receiver = admit(self, hello)
        router.peers[identity] = self
        try:
            self._death = os.pidfd_open(pid)
            router.loop.watch(self._death, self._gone)
        except ProcessLookupError:
            router.loop.post(self._gone)
        except OSError:
            pass  # another pid namespace: we learn of its end from `bye`, or when a reply cannot be sent
        self.send(encode(self.receiver.welcome))

    def _gone(self) -> None:
        self.receiver.end("")

    def send(self, message: bytes) -> None:
        self._backlog.append(message)
        self.backlog_bytes += len(message)
        if len(self._backlog) == 1:
            self.flush()

    def flush(self) -> bool:
        """Whether anything was sent."""
        before = self.backlog_bytes
        self._router.clogged.discard(self)
        try:
            while self._backlog:
                self._router.send(self._identity, self._backlog[0])
                self.backlog_bytes -= len(self._backlog.popleft())
        except zmq.Again:
            self._router.clogged.add(self)
        except zmq.ZMQError:
            self._router.loop.post(self._gone)
        return self.backlog_bytes < before

    def share(self, arena: int, descriptor: int) -> None:
        raise OSError("this connection has no shared memory; use read and write")

    def close(self) -> None:
        self._router.peers.pop(self._identity, None)
        self._router.clogged.discard(self)
        self._backlog.clear()
        if self._death is not None:
            self._router.loop.unwatch(self._death)
            os.close(self._death)
