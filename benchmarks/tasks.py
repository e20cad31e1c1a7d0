"""What one task costs."""

import asyncio
import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import zmq

import arax_client as arax
from benchmarks import direct, ray_peer
from benchmarks.harness import Bench, Row, python, rate, verdict, versus

TINY = 256  # elements
_GRAPH_STEPS = 1000
_ECHO = """
import sys, zmq
socket = zmq.Context().socket(zmq.REP)
socket.bind(sys.argv[1])
while True:
    socket.send(socket.recv())
"""

Contender = Callable[[int], None]


def one_by_one(kernel: Callable[..., object], *arguments: Any, queue: arax.Queue | None = None) -> Contender:
    def run(count: int) -> None:
        with queue or contextlib.nullcontext():
            for _ in range(count):
                kernel(*arguments)
        arax.synchronize()

    return run


def waiting_for_each(kernel: Callable[..., arax.Task], *arguments: Any) -> Contender:
    def run(count: int) -> None:
        for _ in range(count):
            kernel(*arguments).wait()

    return run


def _replayed(kernel: Callable[..., object], *arguments: Any, queue: arax.Queue) -> Contender:
    with queue.capture() as graph:
        for _ in range(_GRAPH_STEPS):
            kernel(*arguments)
    return one_by_one(graph.launch)


@contextlib.contextmanager
def _echo() -> Iterator[Contender]:
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        python("-c", _ECHO, f"ipc://{folder}/echo"),
        zmq.Context() as context,
        context.socket(zmq.REQ) as socket,
    ):
        socket.connect(f"ipc://{folder}/echo")

        def run(count: int) -> None:
            for _ in range(count):
                socket.send(b"")
                socket.recv()

        yield run


def empty(bench: Bench) -> Iterator[Row]:
    noop = arax.kernel("noop")
    with _echo() as echo:
        ours, theirs = bench.compare(waiting_for_each(noop), echo)
    yield versus("Empty task, submit and wait", ours, "pyzmq echo", theirs, 5)
    single, graph = bench.compare(one_by_one(noop), _replayed(noop, queue=arax.Queue()))
    if obstacle := ray_peer.obstacle():
        yield Row("Empty tasks, one by one", rate(single), "Ray actor", obstacle)
    else:
        theirs = ray_peer.seconds_per_call(bench.scaled(4000))
        yield versus("Empty tasks, one by one", single, "Ray actor", theirs, 100, rate)
    each = graph / _GRAPH_STEPS
    yield Row("Empty tasks, replayed", rate(each), target=verdict("3,200,000/s", 1 / each >= 3.2e6))


def tiny(bench: Bench) -> Iterator[Row]:
    host, device, name = np.ones(TINY, np.float32), bench.direct, bench.device["name"]
    launch = direct.axpy(device, TINY)
    theirs = (np.float32(0), device.array(host), device.array(host), np.int64(TINY))

    def in_process(count: int) -> None:
        for _ in range(count):
            launch(*theirs)
        device.finish()

    def operands() -> tuple[Any, ...]:
        return 0.0, arax.asarray(host), arax.asarray(host)

    axpy, pinned = arax.kernel("axpy"), arax.Queue(device=name)
    cases = [
        ("one by one", one_by_one(axpy, *operands()), 1, 0.5),
        ("replayed", _replayed(axpy, *operands(), queue=arax.Queue()), _GRAPH_STEPS, 0.9),
        (f"one by one on {name}", one_by_one(axpy, *operands(), queue=pinned), 1, 0.5),
        (f"replayed on {name}", _replayed(axpy, *operands(), queue=pinned), _GRAPH_STEPS, 0.9),
    ]
    if bench.device["kind"] == "opencl":
        own = arax.OpenCLKernel(direct.source(direct.AXPY.with_suffix(".cl")), "axpy")
        cases.append(("through a helper", one_by_one(own, (1,), (TINY,), (*operands(), TINY)), 1, 0.3))
    bench.settle(cases[2][1])
    peer, *times = bench.compare(in_process, *(case[1] for case in cases))
    for (how, _, steps, least), seconds in zip(cases, times, strict=True):
        yield versus(f"Tiny kernels, {how}", seconds / steps, device.name, peer, least, rate)


def queues(bench: Bench) -> Iterator[Row]:
    axpy = arax.kernel("axpy")

    def spread_over(number: int) -> Contender:
        work = itertools.cycle([(arax.Queue(), arax.ones(TINY, np.float32)) for _ in range(number)])

        def run(count: int) -> None:
            for queue, x in itertools.islice(work, count):
                with queue:
                    axpy(0.0, x, x)
            arax.synchronize()

        run(2 * number)
        return run

    many = bench.scaled(4000)
    ours, theirs = bench.compare(spread_over(many), spread_over(10))
    yield versus(f"Tiny kernels over {many:,} queues", ours, "10 queues", theirs, None, rate)


def interfaces(bench: Bench) -> Iterator[Row]:
    """The other ways to call, and calls that never repeat, each beside the plain loop."""
    noop, axpy = arax.kernel("noop"), arax.kernel("axpy")
    host, device = np.ones(TINY, np.float32), bench.direct
    x, launch, theirs = arax.asarray(host), direct.axpy(device, TINY), device.array(host)

    async def await_each(count: int) -> None:
        for _ in range(count):
            await noop()

    def whole_job(count: int) -> None:
        for number in range(count):
            y = arax.asarray(host)
            axpy(number, x, y)
            y.get()

    def whole_job_in_process(count: int) -> None:
        for number in range(count):
            y = device.array(host)
            launch(np.float32(number), theirs, y, np.int64(TINY))
            device.get(y, np.empty_like(host))

    ours, peer = bench.compare(whole_job, whole_job_in_process)
    yield versus("Tiny job: asarray, kernel, get", ours, device.name, peer)
    with _echo() as echo:
        ours, peer = bench.compare(lambda count: asyncio.run(await_each(count)), echo)
        yield versus("Empty task, awaited", ours, "pyzmq echo", peer)
        with arax.connect(bench.address, shared_memory=False):
            ours, stream, peer = bench.compare(waiting_for_each(noop), one_by_one(noop), echo)
    yield versus("Empty task over ZeroMQ, submit and wait", ours, "pyzmq echo", peer)
    yield Row("Empty tasks over ZeroMQ, one by one", rate(stream))
