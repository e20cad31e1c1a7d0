"""What `arax run` costs a CUDA program."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from arax_client.cuda.nvcc import find_nvcc
from benchmarks import direct
from benchmarks.harness import ROOT, Bench, Row, duration, verdict, versus

_BLOCK, _ROUNDS = 256, 500  # as in timed.cu


class _Program:
    def __init__(self, bench: Bench, nvcc: str, folder: Path) -> None:
        self._bench, self._path = bench, folder / "timed"
        libraries = Path(nvcc).resolve().parents[1] / "lib"
        for runtime in libraries.glob("libcudart.so.??"):  # pip has no libcudart.so
            (folder / "libcudart.so").symlink_to(runtime)
        options = [
            "-O2",
            "-cudart",
            "shared",
            f"-L{folder}",
            f"-L{libraries}",
            f"-Xlinker=-rpath,{libraries}",
        ]
        source = ROOT / "benchmarks" / "cuda_programs" / "timed.cu"
        subprocess.run([nvcc, *options, source, "-o", self._path], check=True)
        # The first run compiles the bytecode, as `pip install` does.
        self._environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    def run(self, *arguments: object, native: bool = False) -> bytes:
        through = [sys.executable, "-m", "arax_cli", "run", "--address", self._bench.address, "--"]
        command = [*([] if native else through), str(self._path), *map(str, arguments)]
        return subprocess.check_output(command, cwd=ROOT, env=self._environment)

    def timer(self, case: str, size: int, repeats: int, native: bool = False) -> Callable[[], float]:
        return lambda: float(self.run(case, size, self._bench.scaled(repeats), native=native))


def _medians(bench: Bench, *timers: Callable[[], float]) -> list[float]:
    """They take turns, and the first round warms the caches."""
    rounds = [[each() for each in timers] for _ in range(2 if bench.quick else 6)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _seconds(action: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _overheads(bench: Bench, program: _Program) -> Iterator[Row]:
    bare, first = _medians(
        bench,
        lambda: _seconds(lambda: program.run(native=True)),
        lambda: _seconds(lambda: program.run("launch", 32, 1)),
    )
    added = first - bare
    yield Row(
        "arax run: start, first launches and exit", duration(added), target=verdict("250 ms", added <= 0.25)
    )
    (launch,) = _medians(bench, program.timer("launch", 32, 500))
    yield Row("arax run: a launch, to the program", duration(launch), target=verdict("6 µs", launch <= 6e-6))
    mebibytes = bench.scaled(64)
    plain, *copies = _medians(
        bench, *(program.timer(case, mebibytes << 18, 30) for case in ("memcpy", "upload", "download"))
    )
    for way, seconds in zip(("to", "from"), copies, strict=True):
        yield versus(f"arax run: cudaMemcpy {way} the device, {mebibytes} MiB", seconds, "memcpy", plain, 0.8)


def _in_process(bench: Bench, case: str, size: int, repeats: int) -> Callable[[], float]:
    """A CPU cannot run the program itself, so its peer is the same kernel written in OpenCL C."""
    device, source, result = bench.direct, np.ones(size, np.float32), np.ones(size, np.float32)
    data, axpy = device.array(source), direct.axpy(device, size)
    churn = device.launcher(
        direct.AXPY.with_name("churn"), "churn", (size // _BLOCK,), (_BLOCK,), [None, np.int32, np.int64]
    )

    def compute() -> None:
        churn(data, np.int32(_ROUNDS), np.int64(size))
        device.finish()

    def transfer() -> None:
        device.set(data, source)
        axpy(np.float32(1), data, data, np.int64(size))
        device.get(data, result)

    return lambda: _seconds(compute if case == "compute" else transfer, bench.scaled(repeats))


def _workloads(bench: Bench, program: _Program) -> Iterator[Row]:
    is_gpu = bench.device["kind"] == "cuda"
    for case, size, allowed in (("compute", 1 << (24 if is_gpu else 19), 1.03), ("transfer", 1 << 24, 1.15)):
        size = bench.scaled(size)
        peer = program.timer(case, size, 30, native=True) if is_gpu else _in_process(bench, case, size, 30)
        theirs, ours = _medians(bench, peer, program.timer(case, size, 30))
        name, least = ("Native", 1 / allowed) if is_gpu else (bench.direct.name, 1 / 1.3)
        yield versus(f"arax run: a {case}-bound program", ours, name, theirs, least)


def run(bench: Bench) -> list[Row]:
    nvcc = find_nvcc()
    if nvcc is None:
        return [Row("arax run", "needs nvcc")]
    with tempfile.TemporaryDirectory() as folder:
        program = _Program(bench, nvcc, Path(folder))
        return [*_overheads(bench, program), *_workloads(bench, program)]
