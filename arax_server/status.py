"""The report that `arax status` shows."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

from arax_client.protocol import VERSION
from arax_server.devices.fenced.program import builds_under_way

if TYPE_CHECKING:
    from arax_server.engine import Engine


def report(engine: Engine) -> dict[str, Any]:
    scheduler = engine.scheduler
    return {
        "address": engine.address,
        "protocol": VERSION,
        "pid": os.getppid(),
        "engine_pid": os.getpid(),
        "engine_restarts": engine.restarts,
        "uptime": time.monotonic() - engine.started,
        "devices": [
            {
                "name": device.info.name,
                "kind": device.info.kind,
                "description": device.info.description,
                "in_place": device.info.in_place,
                "is_cpu": device.info.is_cpu,
                "uuid": device.info.uuid,
                "units": device.info.units,
                "capability": device.info.capability,
                "max_block": device.info.max_block,
                "shared_bytes": device.info.shared_bytes,
                "cores": device.info.cores,
                "memory_used": device.budget.used,
                "memory_limit": device.budget.limit,
                "busy_lanes": len(device.busy),
                "tasks": device.tasks,
                "busy_seconds": device.busy_seconds,
            }
            for device in scheduler.sites.devices
        ],
        "clients": [
            {
                "id": client.number,
                "name": session.name,
                "pid": session.peer.pid,
                "priority": session.priority,
                "carrier": session.peer.carrier,
                "queues": len(session.queues),
                "buffers": len(client.buffers),
                "buffer_bytes": sum(buffer.nbytes for buffer in client.buffers),
                "pending": client.unfinished,
                "tasks": client.tasks_done,
            }
            for client, session in engine.sessions.items()
        ],
        "helpers": [
            {"pid": helper.pid, "client": site.owner and site.owner.number, "cores": site.cores}
            for site, helper in engine.helpers.items()
        ],
        "building": builds_under_way() + len(scheduler.sites.loads),
        "helper_crashes": engine.helper_crashes,
        "transfers": scheduler.placement.counts,
        "kernels": [
            {
                "name": name,
                "declaration": kernel.declaration,
                "summary": kernel.summary,
                "kinds": kernel.kinds,
            }
            for name, kernel in sorted(engine.kernels.items())
        ],
    }
