"""Programs that mostly compute, and programs that mostly move data."""

from collections.abc import Iterator

import numpy as np

import arax_client as arax
from arax_server.registry.steps import BLOCK
from benchmarks import direct
from benchmarks.harness import ROOT, Bench, Row, duration, versus
from benchmarks.tasks import Contender, one_by_one, waiting_for_each

_CHURN = ROOT / "benchmarks" / "kernels" / "churn"


def long_kernels(bench: Bench) -> Iterator[Row]:
    device = bench.direct
    size = 1 << 16 if bench.device["in_place"] else 1 << 22
    host = np.zeros(size, np.float32)
    launch, theirs = (
        device.launcher(_CHURN, "churn", (size // BLOCK,), (BLOCK,), [None, np.int32, np.int64]),
        device.array(host),
    )

    def in_process(rounds: int, wait: bool) -> Contender:
        arguments = (theirs, np.int32(rounds), np.int64(size))

        def run(count: int) -> None:
            for _ in range(count):
                launch(*arguments)
                if wait:
                    device.finish()
            device.finish()

        return run

    seconds_per_round = bench.compare(in_process(500, False))[0] / 500
    own = arax.OpenCLKernel(_CHURN.with_suffix(".cl").read_text(), "churn")
    for milliseconds, wait in ((1, False), (1, True), (10, True)):
        rounds = round(milliseconds * 1e-3 / seconds_per_round)
        style = waiting_for_each if wait else one_by_one
        cases = [("", style(arax.kernel("churn"), arax.asarray(host), rounds), 1 / 1.03)]
        if bench.device["kind"] == "opencl":
            arguments = (arax.asarray(host), rounds, size)
            cases.append((", through a helper", style(own, (size // BLOCK,), (BLOCK,), arguments), 1 / 1.05))
        peer, *times = bench.compare(in_process(rounds, wait), *(case[1] for case in cases))
        for (how, _, least), seconds in zip(cases, times, strict=True):
            measure = f"{milliseconds} ms kernels, {'each awaited' if wait else 'queued'}{how}"
            yield versus(measure, seconds, device.name, peer, least)


def transfers(bench: Bench) -> Iterator[Row]:
    for mebibytes in (1, bench.scaled(64)):
        yield _round_trips(bench, mebibytes)


def _round_trips(bench: Bench, mebibytes: int) -> Row:
    device, size = bench.direct, mebibytes << 18
    source, result = np.ones(size, np.float32), np.ones(size, np.float32)
    launch, theirs = direct.axpy(device, size), device.array(source)
    axpy, ours, queue = arax.kernel("axpy"), arax.asarray(source), arax.Queue(device=bench.device["name"])

    def through_arax(count: int) -> None:
        with queue:
            for _ in range(count):
                ours.set(source)
                axpy(1, ours, ours)
                ours.get(out=result)

    def in_process(count: int) -> None:
        for _ in range(count):
            device.set(theirs, source)
            launch(np.float32(1), theirs, theirs, np.int64(size))
            device.get(theirs, result)

    peer, seconds = bench.compare(in_process, through_arax)
    assert (result == 2).all()
    return versus(f"Set, axpy and get, {mebibytes} MiB", seconds, device.name, peer, 1 / 1.15)


def host_copies(bench: Bench) -> Iterator[Row]:
    mebibytes = bench.scaled(256)
    one, other = np.ones(mebibytes << 20, np.uint8), np.ones(mebibytes << 20, np.uint8)
    buffer = arax.asarray(one)

    def open_map() -> None:
        with buffer.map() as array:
            array[0] = 1

    copy, put, take, mapped = bench.compare(
        one_by_one(np.copyto, other, one),
        one_by_one(buffer.set, one),
        one_by_one(buffer.get, other),
        one_by_one(open_map),
    )
    yield versus(f"set, {mebibytes} MiB", put, "NumPy copy", copy, 0.8)
    yield versus(f"get(out=), {mebibytes} MiB", take, "NumPy copy", copy, 0.8)
    yield Row(f"map, {mebibytes} MiB", duration(mapped))
