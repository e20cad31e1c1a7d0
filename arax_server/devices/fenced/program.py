"""A kernel on one device: its variants, and which of them a launch may use.

The variant that checks everything is built first. One that checks less is built once it would pay.
"""

import functools
import logging
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from arax_client.signature import Signature
from arax_server.devices.commands import DeviceInfo, Source
from arax_server.devices.fenced.builds import get_built
from arax_server.devices.fenced.proofs import LAUNCH_SECONDS, Proofs, Verdict
from arax_server.devices.fenced.target import Built, Enqueue, Job, Target
from arax_server.ptx.facts import Assumptions, Code

log = logging.getLogger(__name__)

_MOST_VARIANTS = 12
_MOST_KEPT = 64  # programs that no client has loaded
_BUILD_AFTER_SECONDS = 1e-3  # of launches that a better variant could have served
_WAIT_FROM_SECONDS = 0.2  # a launch this long waits for its variant
_SLICE_SECONDS = 0.5

_background = ThreadPoolExecutor(32, "arax-build")  # so that none waits behind a slow one
_unfinished: set[Future[None]] = set()


class Variant(NamedTuple):
    assumptions: Assumptions
    code: Code
    enqueue: Enqueue


class Program:
    def __init__(self, target: Target, job: Job) -> None:
        built = get_built(job)
        self.target, self.signature, self.facts = target, built.signature, built.facts
        self._job = job
        self._variants = [self._opened(Assumptions(), built)] if built.code else []
        self._building: dict[Assumptions, Future[None]] = {}
        self._wasted = 0.0

    @functools.cached_property
    def proofs(self) -> Proofs:
        assert self.facts is not None
        return Proofs(self.facts, self.target.info.is_cpu)

    def _opened(self, assumptions: Assumptions, built: Built) -> Variant:
        assert built.code is not None
        return Variant(assumptions, built.code, self.target.open_binary(built))

    def best(self, proven: Assumptions) -> tuple[Variant, bool]:
        """Of those that are built, and whether no better one will come."""
        variant = max(
            (each for each in self._variants if each.assumptions.follow_from(proven)),
            key=lambda each: each.assumptions.strength,
        )
        building = self._building.get(proven)
        given_up = building.done() if building else len(self._building) >= _MOST_VARIANTS
        return variant, variant.assumptions == proven or given_up

    def improve(self, proven: Assumptions, seconds: float, may_wait: bool) -> None:
        self._wasted += seconds + LAUNCH_SECONDS
        if proven not in self._building and self._wasted > _BUILD_AFTER_SECONDS:
            self._wasted = 0.0
            future = self._building[proven] = _background.submit(self._add_variant, proven)
            _unfinished.add(future)
            future.add_done_callback(_unfinished.discard)
        if may_wait and is_worth_waiting_for(seconds):
            self._building[proven].result()

    def _add_variant(self, assumptions: Assumptions) -> None:
        try:
            built = get_built(msgspec.structs.replace(self._job, assumptions=assumptions))
            self._variants.append(self._opened(assumptions, built))
        except Exception as error:
            log.warning(
                "%r keeps all its checks, as a quicker variant did not build: %s", self._job.entry, error
            )


def builds_under_way() -> int:
    """In the background, in this process."""
    return len(_unfinished)


def is_worth_waiting_for(seconds: float) -> bool:
    return seconds > _WAIT_FROM_SECONDS


def blocks_per_slice(verdict: Verdict) -> int:
    return max(int(_SLICE_SECONDS / verdict.block_seconds), 256)


class Programs:
    """One backend's, shared by all clients: a program holds nothing of theirs but the code."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._loaded: weakref.WeakValueDictionary[Job, Program] = weakref.WeakValueDictionary()
        self._recent: deque[Program] = deque(maxlen=_MOST_KEPT)
        self._lock_of = functools.lru_cache(maxsize=_MOST_KEPT)(lambda _: threading.Lock())
        info = target.info
        self._device = DeviceInfo("", info.kind, info.description, info.locator, is_cpu=info.is_cpu)

    def load(self, source: Source) -> tuple[dict[str, Program], Signature | None]:
        programs = {entry: self._load(source, entry) for entry in source.entries}
        return programs, programs[source.describe].signature if source.describe else None

    def _load(self, source: Source, entry: str) -> Program:
        source = msgspec.structs.replace(source, entries=())
        job = Job(source, entry, Assumptions(), self._device, self._target.toolchain)
        with self._lock_of(hash(job)):
            program = self._loaded[job] = self._loaded.get(job) or Program(self._target, job)
        self._recent.append(program)
        return program
