"""Starts this user's own server."""

import subprocess
import sys
from pathlib import Path

from arax_client.address import socket_path
from arax_client.errors import ServerUnavailable

IDLE_SECONDS = 60


def start_server(address: str) -> None:
    """Returns once a server listens. Many callers may race: the server's lock lets one win."""
    log = Path(socket_path(address) + ".log")
    command = [sys.executable, "-P", "-m", "arax_cli", "serve", "--address", address]
    with log.open("ab") as output:
        start = output.tell()
        finished = subprocess.run(
            [*command, "--background", "--exit-when-idle", str(IDLE_SECONDS)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            start_new_session=True,
        )
    if finished.returncode:
        reason = log.read_bytes()[start:].decode(errors="replace").strip()
        raise ServerUnavailable(f"could not start a server at {address}: {reason}")
