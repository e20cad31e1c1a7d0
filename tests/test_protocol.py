"""Drives the server with nothing but pyzmq and msgpack, as docs/protocol.md describes."""

import contextlib
import struct

import msgpack
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

FLOATS = struct.Struct("<4f")
VERBS = [
    "hello",
    "alloc",
    "view",
    "queue",
    "load",
    "launch",
    "record",
    "replay",
    "cancel",
    "write",
    "read",
    "map",
    "unmap",
    "drop",
    "locate",
    "done",
]


class Wire:
    def __init__(self, socket):
        self.socket = socket
        self._replies = {}

    def send(self, *message):
        self.socket.send(msgpack.packb(message))

    def reply(self, number):
        while number not in self._replies:
            reply = msgpack.unpackb(self.socket.recv())
            for each in reply[1] if reply[0] == "done" else [reply[1]]:
                self._replies[each] = reply
        return self._replies.pop(number)

    def ask(self, *message):
        self.send(*message)
        return self.reply(message[1])


@contextlib.contextmanager
def dial(address):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 1000
        socket.connect(address)
        wire = Wire(socket)
        yield wire
        wire.send("bye", 0)


@pytest.fixture
def wire(main_server):
    """Has axpy as kernel 1, and [1, 2, 3, 4] in buffer 2."""
    with dial(main_server.address) as wire:
        assert wire.ask("hello", 0, 1, "by hand", 0)[:3] == ["welcome", 0, 1]
        wire.ask("load", 1, "axpy")
        wire.send("alloc", 2, "f4", [4])
        assert wire.ask("write", 3, 2, 0, FLOATS.pack(1, 2, 3, 4))[0] == "done"
        yield wire
        assert wire.ask("status", 4)[2]["engine_restarts"] == 0
    assert "Traceback" not in main_server.log


def test_a_whole_program(wire):
    wire.send("alloc", 10, "f4", [4], False, struct.pack("<f", 100))
    wire.send("queue", 11, 0, "own1")
    name, tasks, seconds, device = wire.ask("launch", 12, 11, 1, [2, 10], struct.pack("<f", 2))
    assert (name, tasks, len(seconds), device) == ("done", [12], 1, "own1")
    assert wire.ask("locate", 13, 10) == ["answer", 13, ["own1"]]

    source = "kernel void negate(global float *x) { x[get_global_id(0)] *= -1; }"
    _, _, loaded = wire.ask("load", 14, "negate", source)
    assert [(each["name"], each["kind"]) for each in loaded["signature"]["parameters"]] == [("x", "buffer")]
    wire.send("view", 15, 10, 8, "f4", [2])
    assert wire.ask("record", 16, [["launch", 0, 0, 14, [15], b"", [2, 1, 1, 1, 1, 1]]]) == [
        "answer",
        16,
        None,
    ]
    wire.send("replay", 17, 0, 16)
    assert FLOATS.unpack(wire.ask("read", 18, 10, 0, 16)[2]) == (102, 104, -106, -108)
    assert wire.ask("cancel", 19, 0, 17) == ["answer", 19, False]
    wire.send("drop", 10)
    assert wire.ask("read", 20, 10, 0, 16)[:3] == ["failed", 20, "usage"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (("frobnicate", 9), "malformed"),
        (("alloc", 9, "f5", [4]), "malformed"),
        (("alloc", 9, "f4", [-1]), "malformed"),
        (("alloc", 9, "f4", [1 << 61, 1 << 61]), "at most"),
        (("alloc", 9, "f4", [4], False, b"x"), "pattern"),
        (("alloc", 2, "f4", [4]), "already in use"),
        (("view", 9, 2, 4, "f4", [4]), "past its buffer"),
        (("queue", 9, 0, "nowhere"), "no device"),
        (("launch", 9, 77, 1, [2, 2], bytes(4)), "unknown queue 77"),
        (("launch", 9, 0, 77), "unknown kernel 77"),
        (("launch", 9, 0, 1, [2, 77], bytes(4)), "unknown buffer 77"),
        (("launch", 9, 0, 1, [2], bytes(4)), "takes 2 buffers"),
        (("launch", 9, 0, 1, [2, 2], bytes(3)), "4 bytes of scalars"),
        (("launch", 9, 0, 1, [2, 0], bytes(4)), "must be a Buffer"),
        (("replay", 9, 0, 77), "unknown graph 77"),
        (("read", 9, 2, 8, 9), "past its buffer"),
        (("write", 9, 2, 16, b"x"), "past its buffer"),
        (("map", 9, 2, "write"), "no shared memory"),
        (("drop", 9), "unknown id 9"),
        (("hello", 9, 1), "already said hello"),
    ],
)
def test_a_bad_request_gets_an_error_and_loses_nothing(wire, message, words):
    name, _, kind, text, _ = wire.ask(*message)
    assert (name, kind) == ("failed", "usage")
    assert words in text
    assert FLOATS.unpack(wire.ask("read", 10, 2, 0, 16)[2]) == (1, 2, 3, 4)


@pytest.mark.parametrize("frames", [[b""], [b"\xc1"], [b"\x93\xa3abc"], [b"\x91" * 100_000], [b"", b"\x90"]])
def test_bytes_that_are_no_message(wire, frames):
    wire.socket.send_multipart(frames)
    assert wire.reply(0)[:3] == ["failed", 0, "usage"]


def test_ids_are_private_to_a_connection(wire, main_server):
    with dial(main_server.address) as other:
        other.ask("hello", 0, 1)
        assert "unknown buffer 2" in other.ask("read", 5, 2, 0, 16)[3]


@pytest.mark.parametrize(
    ("first", "words"), [(("hello", 0, 99), "speaks 99"), (("status", 0), "starts with hello")]
)
def test_a_wrong_greeting_is_refused(main_server, first, words):
    with dial(main_server.address) as wire:
        name, _, kind, text, _ = wire.ask(*first)
    assert (name, kind) == ("failed", "unavailable")
    assert words in text


ids = st.integers(0, 7)
sizes = st.one_of(st.integers(0, 20), st.sampled_from([1 << 31, 1 << 62]))
shapes, types = st.lists(sizes, max_size=3), st.sampled_from(["f4", "f4", "u1", "c8", "V3"])
launches = st.tuples(
    st.just("launch"), ids, ids, ids, st.lists(ids, max_size=3), st.sampled_from([b"", bytes(4)]), shapes
)
plausible = st.one_of(
    st.tuples(st.just("alloc"), ids, types, shapes, st.booleans()),
    st.tuples(st.just("view"), ids, ids, sizes, types, shapes),
    st.tuples(st.just("queue"), ids, st.none(), st.sampled_from([None, "own1"])),
    st.tuples(st.just("load"), ids, st.sampled_from(["noop", "copy", "matmul", "fft", "sum"])),
    launches,
    st.tuples(st.just("launch"), ids, st.just(0), st.just(1), st.just([2, 2]), st.just(bytes(4))),
    st.tuples(st.just("record"), ids, st.lists(launches, max_size=2)),
    st.tuples(st.sampled_from(["replay", "cancel"]), ids, ids, ids),
    st.tuples(st.just("write"), ids, ids, sizes, st.binary(max_size=16), st.booleans()),
    st.tuples(st.just("read"), ids, ids, sizes, sizes),
    st.tuples(st.just("map"), ids, ids, st.sampled_from(["read", "write"])),
    st.tuples(st.just("unmap"), ids, st.booleans()),
    st.tuples(st.just("drop"), ids),
)
anything = st.recursive(
    st.one_of(ids, st.none(), st.text(max_size=3), st.binary(max_size=3), st.floats()), st.lists
)
wild = st.builds(lambda verb, rest: (verb, *rest), st.sampled_from(VERBS), st.lists(anything, max_size=6))


@given(messages=st.lists(st.one_of(plausible, plausible, wild), min_size=20, max_size=80))
def test_no_series_of_messages_harms_the_server(main_server, messages):
    with dial(main_server.address) as wire:
        for message in [("hello", 0, 1), ("load", 1, "axpy"), ("alloc", 2, "f4", [4]), *messages]:
            wire.send(*message)
        assert wire.ask("status", 100)[2]["engine_restarts"] == 0
    assert "Traceback" not in main_server.log
