"""The rings deliver every message once, in order, whatever its size and however the two ends take turns."""

import mmap
import select
import socket

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from arax_client import ring

sizes = st.one_of(
    st.integers(0, 40), st.integers(0, 3 * ring.CAPACITY), st.integers(ring.CAPACITY - 8, ring.CAPACITY)
)


@pytest.fixture(scope="module")
def ends():
    """Shared by the examples, so that the counters wrap around."""
    memory = mmap.mmap(-1, ring.SIZE)
    near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with near, far:
        yield ring.Rings(memory, near, server=False), ring.Rings(memory, far, server=True)


def take(reader):
    batch = reader.peek()
    assert reader.peek() == batch
    if not batch:
        return []
    reader.consume()
    return msgpack.unpackb(batch)


def was_woken(end):
    woken = False
    while select.select([end.socket], [], [], 0)[0]:
        woken = end.clear_wakeups()
    return woken


@given(actions=st.lists(st.one_of(sizes, st.sampled_from(["read", "flush", "burst"])), max_size=40))
def test_any_interleaving(ends, actions):
    writer, reader = ends
    sent, received = [], []
    for action in actions:
        if action == "read":
            received += take(reader)
        elif action == "flush":
            writer.flush()
        else:
            for size in [2] * 3000 if action == "burst" else [action]:
                sent.append(bytes([len(sent) % 251]) * size)
                writer.send(msgpack.packb(sent[-1]))
    while not writer.flush():
        received += take(reader)
        assert was_woken(writer)
    assert received + take(reader) == sent
    assert writer.backlog_bytes == 0


def test_only_a_sleeping_reader_is_woken(ends):
    writer, reader = ends
    was_woken(reader)
    writer.send(msgpack.packb("awake"))
    assert not was_woken(reader)
    assert not reader.announce_sleep()
    assert take(reader) == ["awake"]
    assert reader.announce_sleep()
    writer.send(msgpack.packb("asleep"))
    assert was_woken(reader)
    reader.announce_awake()
    assert take(reader) == ["asleep"]
