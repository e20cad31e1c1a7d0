"""The CUDA backend, through CuPy. One context per GPU; a lane is a stream."""

import contextlib
import functools
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from arax_client.pages import Bytes
from arax_server.devices.backend import (
    Backend,
    DeviceFault,
    Launcher,
    LaunchError,
    Operands,
    Outcome,
    Window,
    bind_function,
    describe_error,
    installed_function,
)
from arax_server.devices.commands import EXPRESS, DeviceInfo, Function, Scalar, Source
from arax_server.devices.cuda_transfers import Block, Copier
from arax_server.registry.steps import Constant, Fault, Operand, Scratch, Step

runtime = cupy.cuda.runtime

_TYPE_NAMES = {
    "i1": "signed char", "u1": "unsigned char", "i2": "short", "u2": "unsigned short", "i4": "int",
    "u4": "unsigned", "i8": "long long", "u8": "unsigned long long", "f4": "float", "f8": "double",
    "c8": "float2", "c16": "double2",
}  # fmt: skip
_ENTRY = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(\w+)')
_EVENT_PENDING = 600


def typed_source(code: Source) -> str:
    if not code.generic:
        return code.text
    real = {"c8": "f4", "c16": "f8"}.get(code.generic, code.generic)
    return f"typedef {_TYPE_NAMES[code.generic]} T; typedef {_TYPE_NAMES[real]} REAL;\n#line 1\n{code.text}"


class _Lane:
    def __init__(self, number: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.blocking = number != EXPRESS  # brief work is awaited by spinning
        self.spare_events: list[Any] = []
        # Batches that the lane's own thread issues. Each counter has one writer.
        self.deferred = self.deferred_issued = 0

    def mark(self) -> Any:
        event = self.spare_events.pop() if self.spare_events else cupy.cuda.Event(block=self.blocking)
        event.record(self.stream)
        return event


class _Batch:
    def __init__(self, lane: _Lane) -> None:
        self.lane = lane
        self.stream = lane.stream
        self.marks: list[Any] = []  # one before the first launch, and one after each
        self.errors: dict[int, str] = {}
        self.faults: list[tuple[int, Any, str]] = []


class _Launch:
    """`plain` ones only launch kernels, so a CUDA graph can hold them; `slow` ones may compile or wait."""

    def __init__(self, issue: Callable[[_Batch, bytes], Any], *, plain: bool, slow: bool = False) -> None:
        self.issue, self.plain, self.slow = issue, plain, slow

    def __call__(self, batch: _Batch, scalars: bytes) -> None:
        self.issue(batch, scalars)


class CudaBackend(Backend):
    lanes_contend = True  # a long kernel can fill every multiprocessor

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._ordinal = info.locator[1]
        self._lanes: dict[int, _Lane] = {}
        self._per_thread = threading.local()
        runtime.setDevice(self._ordinal)
        self._pool = cupy.cuda.MemoryPool()  # used only with the default stream current, so it has one arena
        self._canary = cupy.cuda.Event(disable_timing=True)
        self._recorder = cupy.cuda.Stream(non_blocking=True)

    def _check_health(self) -> None:
        """After an illegal access every call fails, until the process ends."""
        status = runtime.eventQuery(self._canary.ptr)
        if status not in (0, _EVENT_PENDING):
            raise DeviceFault(f"{self.info.name} reported CUDA error {status}")

    @contextlib.contextmanager
    def _copier(self) -> Iterator[Copier]:
        try:
            runtime.setDevice(self._ordinal)
            if not hasattr(self._per_thread, "copier"):
                self._per_thread.copier = Copier()
            yield self._per_thread.copier
        except runtime.CUDARuntimeError:
            self._check_health()
            raise

    def allocate(self, nbytes: int) -> Block:
        with self._copier():
            return Block(self._pool.malloc(nbytes), self._ordinal)  # CuPy's OutOfMemoryError is a MemoryError

    def zero(self, block: Block, nbytes: int) -> None:
        with self._copier() as copier:
            runtime.memsetAsync(block.pointer.ptr, 0, nbytes, copier.stream.ptr)
            copier.wait(nbytes)

    def upload(self, block: Block, host: Bytes) -> None:
        with self._copier() as copier:
            copier.upload(block, host)

    def download(self, block: Block, host: Bytes) -> None:
        with self._copier() as copier:
            copier.download(block, host)

    def copy(self, block: Block, source: Block, nbytes: int) -> None:
        with self._copier() as copier:
            _enable_peer_access(self._ordinal, source.ordinal)
            runtime.memcpyPeerAsync(
                block.pointer.ptr,
                self._ordinal,
                source.pointer.ptr,
                source.ordinal,
                nbytes,
                copier.stream.ptr,
            )
            copier.wait(nbytes)

    def load(self, code: Source | Function) -> tuple[Any, None]:
        if isinstance(code, Function):
            return installed_function(code, "cuda"), None
        runtime.setDevice(self._ordinal)
        try:
            module = cupy.RawModule(code=typed_source(code), options=code.options)
            return {name: module.get_function(name).kernel for name in _ENTRY.findall(code.text)}, None
        except cupy.cuda.compiler.CompileException as error:
            raise LaunchError(str(error)) from None

    def prepare(self, program: Any, steps: Sequence[Step], operands: Operands) -> Launcher:
        runtime.setDevice(self._ordinal)
        if callable(program):
            return _Launch(_on_stream(bind_function(program, operands, _as_array)), plain=False, slow=True)
        values = [
            each.memory.pointer + each.offset if isinstance(each, Window) else each for each in operands
        ]
        launches = [_prepare_step(program[step.entry], step, values) for step in steps if all(step.grid)]
        extras = {each for step in steps for each in step.arguments if isinstance(each, Scratch | Fault)}

        def issue(batch: _Batch, scalars: bytes) -> None:
            temporaries = _temporaries(batch, extras) if extras else None
            for launch in launches:
                launch(batch.stream, scalars, temporaries)

        return _Launch(issue, plain=not extras)

    def record(self, launchers: list[Launcher], scalars: list[bytes]) -> Launcher:
        launches: list[Any] = launchers

        def one_by_one(batch: _Batch, _: bytes) -> None:
            for launch, packed in zip(launches, scalars, strict=True):
                launch(batch, packed)

        if not all(isinstance(launch, _Launch) and launch.plain for launch in launches):
            return _Launch(
                one_by_one, plain=False, slow=any(getattr(each, "slow", False) for each in launches)
            )
        runtime.setDevice(self._ordinal)
        capture = _Batch(self._lane(EXPRESS))
        capture.stream = self._recorder
        self._recorder.begin_capture()
        try:
            one_by_one(capture, b"")
        finally:
            graph = self._recorder.end_capture()
        # The graph holds bare addresses, so the launches that own the memory are kept with it.
        return _Launch(lambda batch, _, kept=launches: graph.launch(batch.stream), plain=False)  # type: ignore[misc]

    def _lane(self, number: int) -> _Lane:
        if number not in self._lanes:
            self._lanes[number] = _Lane(number)
        return self._lanes[number]

    def start(self, lane: int, launchers: list[Launcher], scalars: list[bytes]) -> Callable[[], Outcome]:
        runtime.setDevice(self._ordinal)
        batch = _Batch(self._lane(lane))
        if batch.lane.deferred > batch.lane.deferred_issued or any(getattr(e, "slow", 0) for e in launchers):
            batch.lane.deferred += 1
            return functools.partial(self._issue_and_finish, batch, launchers, scalars)
        self._issue(batch, launchers, scalars)
        return functools.partial(self._finish, batch)

    def _issue(self, batch: _Batch, launchers: list[Launcher], scalars: list[bytes]) -> None:
        try:
            batch.marks.append(batch.lane.mark())
            for position, launcher in enumerate(launchers):
                try:
                    launcher(batch, scalars[position])
                except Exception as error:
                    batch.errors[position] = describe_error(error)
                batch.marks.append(batch.lane.mark())
        except runtime.CUDARuntimeError as error:
            raise DeviceFault(f"{self.info.name} reported {error}") from None

    def _issue_and_finish(self, batch: _Batch, launchers: list[Launcher], scalars: list[bytes]) -> Outcome:
        runtime.setDevice(self._ordinal)
        self._issue(batch, launchers, scalars)
        batch.lane.deferred_issued += 1
        return self._finish(batch)

    def _finish(self, batch: _Batch) -> Outcome:
        marks = batch.marks
        try:
            runtime.setDevice(self._ordinal)
            marks[-1].synchronize()
            seconds = [runtime.eventElapsedTime(a.ptr, b.ptr) * 1e-3 for a, b in zip(marks, marks[1:])]  # noqa: B905, RUF007
            for position, flag, message in batch.faults:
                with self._copier() as copier:
                    if flag.get(stream=copier.stream)[0]:
                        batch.errors.setdefault(position, message)
        except runtime.CUDARuntimeError as error:
            raise DeviceFault(f"{self.info.name} reported {error}") from None
        batch.lane.spare_events += marks
        return seconds, batch.errors


def _on_stream(call: Callable[[bytes], Any]) -> Callable[[_Batch, bytes], None]:
    def issue(batch: _Batch, scalars: bytes) -> None:
        with batch.stream:
            call(scalars)

    return issue


def _as_array(window: Window) -> Any:
    dtype, shape, fortran = window.layout
    return cupy.ndarray(shape, dtype, window.memory.pointer + window.offset, order="F" if fortran else "C")


def _by_value(data: bytes) -> Any:
    """CuPy passes a NumPy array of one element as its bytes."""
    return np.frombuffer(bytearray(data), f"V{len(data)}")


def _prepare_step(function: Any, step: Step, values: list[Any]) -> Callable[[Any, bytes, Any], None]:
    arguments = [values[each.index] if isinstance(each, Operand) else each for each in step.arguments]
    slots = [(position, each) for position, each in enumerate(arguments) if isinstance(each, Scalar)]
    extras = [
        (position, each) for position, each in enumerate(arguments) if isinstance(each, Scratch | Fault)
    ]
    arguments = [_by_value(each.data) if isinstance(each, Constant) else each for each in arguments]
    packed = b""

    def launch(stream: Any, scalars: bytes, temporaries: Any) -> None:
        nonlocal packed
        if scalars != packed:
            for position, slot in slots:
                arguments[position] = _by_value(scalars[slot.start : slot.start + int(slot.dtype[1:])])
            packed = scalars
        given = arguments.copy()
        for position, extra in extras:
            given[position] = temporaries[extra]
        function(step.grid, step.block, given, 0, stream)

    return launch


def _temporaries(batch: _Batch, extras: set[Scratch | Fault]) -> dict[Scratch | Fault, Any]:
    """From the stream's own arena of CuPy's pool, so that reuse follows the stream's order."""
    temporaries: dict[Scratch | Fault, Any] = {}
    with batch.stream:
        for extra in extras:
            if isinstance(extra, Scratch):
                temporaries[extra] = cupy.cuda.alloc(max(extra.nbytes, 1))
            else:
                temporaries[extra] = cupy.zeros(1, np.int32)
                batch.faults.append((len(batch.marks) - 1, temporaries[extra], extra.message))
    return temporaries


@functools.cache
def _enable_peer_access(ordinal: int, peer: int) -> None:
    """Without it the driver still copies, through the host."""
    if peer != ordinal and runtime.deviceCanAccessPeer(ordinal, peer):
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.deviceEnablePeerAccess(peer)


def list_devices() -> list[DeviceInfo]:
    infos = []
    for ordinal in range(runtime.getDeviceCount()):
        properties = runtime.getDeviceProperties(ordinal)
        infos.append(
            DeviceInfo(
                name="",
                kind="cuda",
                description=properties["name"].decode(),
                locator=("CUDA", ordinal),
                uuid=f"GPU-{uuid.UUID(bytes=properties['uuid'][:16].ljust(16, bytes(1)))}",
                is_cpu=False,
                in_place=False,
                memory_bytes=properties["totalGlobalMem"],
                max_block=properties["maxThreadsPerBlock"],
            )
        )
    return infos


def open_device(info: DeviceInfo) -> Backend:
    return CudaBackend(info)
