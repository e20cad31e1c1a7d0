"""The carrier for local clients: a Unix socket that hands over a pair of rings."""

import contextlib
import logging
import os
import socket
import struct

from arax_client import ring
from arax_client.protocol import Failed, Hello, encode
from arax_server.transport.loop import Loop, RingPort
from arax_server.transport.peer import Admit, decode_batch, decode_one, refusal
from arax_server.transport.shared_memory import create_shared, map_whole

log = logging.getLogger(__name__)
_CREDENTIALS = struct.Struct("iII")


class LocalListener:
    def __init__(self, loop: Loop, listener: socket.socket, admit: Admit) -> None:
        self._loop = loop
        self._listener = listener
        self._admit = admit
        self._spare = os.dup(listener.fileno())
        listener.setblocking(False)
        loop.watch(listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            # Out of descriptors. Turn the caller away, or it would keep the loop awake for ever.
            log.error("cannot accept a client: %s", error)
            os.close(self._spare)
            with contextlib.suppress(OSError):
                self._listener.accept()[0].close()
            self._spare = os.dup(self._listener.fileno())
            return
        self._loop.watch(sock.fileno(), lambda: self._greet(sock))

    def _greet(self, sock: socket.socket) -> None:
        pid, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        try:
            data = sock.recv(4096, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._loop.unwatch(sock.fileno())
        hello = decode_one(data)
        refused = refusal(uid, hello)
        if refused is None:
            assert isinstance(hello, Hello)
            try:
                RingPeer(self._loop, sock, pid, hello, self._admit)
                return
            except OSError as error:
                refused = Failed(0, "unavailable", f"it cannot take another client: {error}", 0)
        with sock, contextlib.suppress(OSError):
            ring.send_packet(sock, encode(refused), [], socket.MSG_DONTWAIT)


class RingPeer:
    carrier = "shared memory"

    def __init__(self, loop: Loop, sock: socket.socket, pid: int, hello: Hello, admit: Admit) -> None:
        descriptor, memory = create_shared("rings", ring.SIZE, map_whole)
        self.pid = pid
        self._rings = ring.Rings(memory, sock, server=True)
        self._receiver = admit(self, hello)
        self._port = RingPort(loop, self._rings, self._on_batch, self._receiver.end)
        with contextlib.suppress(OSError):  # a client that has left is noticed on reading
            ring.send_packet(sock, encode(self._receiver.welcome), [descriptor], socket.MSG_DONTWAIT)
        os.close(descriptor)

    def _on_batch(self, batch: bytes) -> None:
        messages = decode_batch(batch)
        if messages is None:
            self._receiver.end("the ring holds bytes that are not MessagePack")
        else:
            self._receiver.receive(messages)

    @property
    def backlog_bytes(self) -> int:
        return self._rings.backlog_bytes

    def send(self, message: bytes) -> None:
        self._rings.send(message)

    def share(self, arena: int, descriptor: int) -> None:
        self._rings.send_descriptor(arena, descriptor)

    def close(self) -> None:
        self._port.close()
        del self._receiver
