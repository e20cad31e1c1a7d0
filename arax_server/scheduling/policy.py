"""Chooses the device for a task that is about to run: the one where it is expected to end soonest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from arax_server.memory.copies import PATTERN, Memory
from arax_server.scheduling.model import Call, Device, Executor, Op

_BYTES_PER_SECOND = 8e9
_TRANSFER_SECONDS = 20e-6
_SWITCH_SECONDS = 100e-6  # a queue must drain before it changes device
_LOAD_SECONDS = 0.3
_WORTH_LOADING_SECONDS = 20e-6
_MOST_LOOKAHEAD = 16
# Each time a device is passed over, it is believed quicker by this share of the winner's time. So a stale or
# unlucky measurement is taken again in the end, at a cost of about this share.
_DOUBT = 0.01


class Option(NamedTuple):
    device: Device
    executor: Executor | None  # None until its helper is first needed
    loaded: bool


def choose(op: Op, options: Sequence[Option], home: Memory) -> tuple[Option, Option]:
    """Where to run now, and where it would be best to run if the code were loaded everywhere."""
    if len(options) == 1:
        return options[0], options[0]
    assert op.call.profile is not None
    estimates = [op.call.profile.on(option.device.info) for option in options]
    costs = [
        _cost(op, option, each.expected(), home) for option, each in zip(options, estimates, strict=True)
    ]
    now = best = min(range(len(costs)), key=costs.__getitem__)
    if not options[best].loaded:
        now = min(range(len(costs)), key=lambda i: costs[i] + (0 if options[i].loaded else _LOAD_SECONDS))
    doubt = _DOUBT * estimates[now].expected()
    for index, estimate in enumerate(estimates):
        if index != now:
            estimate.doubt += doubt
    return options[now], options[best]


def _cost(op: Op, option: Option, run_seconds: float, home: Memory) -> float:
    queue = op.queue
    device, executor, loaded = option
    seconds = run_seconds + (0 if loaded else _WORTH_LOADING_SECONDS)
    for sharer in (device, *device.rivals):
        for lane in sharer.busy:
            if not lane.inline:  # the engine waits for those, so they delay every device alike
                seconds += lane.seconds
    if executor is not None:
        seconds += run_seconds * len(executor.line) + executor.stalled
    if queue.in_flight and queue.lane.executor is not executor:
        seconds += _SWITCH_SECONDS + (
            0 if queue.lane.executor.device in device.rivals else queue.lane.seconds
        )
    memory = executor.memory if executor else home if device.info.in_place else None
    # What is moved for this task is likely to serve those queued behind it too.
    return seconds + _moving_seconds(op.call, memory, home) / min(len(queue.pending), _MOST_LOOKAHEAD)


def _moving_seconds(call: Call, memory: Memory | None, home: Memory) -> float:
    """An output that lives elsewhere counts too: its readers are probably there."""
    seconds = 0.0
    for buffer in call.buffers:
        if memory in buffer.valid or memory in buffer.arriving:
            continue
        if PATTERN not in buffer.valid:
            seconds += _TRANSFER_SECONDS + buffer.nbytes / _BYTES_PER_SECOND
        elif memory is not home:
            seconds += _TRANSFER_SECONDS
    return seconds


def shortfall(call: Call, device: Device, memory: Memory | None) -> str:
    """Why the call's buffers do not fit in the device's own memory; empty if they do."""
    if device.info.in_place:
        return ""
    sizes = [buffer.size for buffer in call.buffers if memory not in buffer.allocated]
    if max(sizes, default=-math.inf) > device.info.max_allocation:
        return f"{device.info.name} allows {device.info.max_allocation:,} bytes a buffer, not {max(sizes):,}"
    return (
        device.budget.shortfall(sum(sizes)) if device.budget.used + sum(sizes) > device.budget.limit else ""
    )
