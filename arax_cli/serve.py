"""`arax serve`."""

import argparse
import os
import sys

from arax_client.address import SYSTEM_ADDRESS, SYSTEM_CONFIG, configured_address, own_address
from arax_server.config import Config, read_config
from arax_server.processes import log_to_stderr
from arax_server.supervisor import AlreadyServing, ServeError, Supervisor


def address_and_config(arguments: argparse.Namespace) -> tuple[str, Config]:
    address = configured_address(arguments.address)
    file = arguments.config or (SYSTEM_CONFIG if address == SYSTEM_ADDRESS else None)
    return own_address() if address is None else address, read_config(file)


def run(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    address, config = address_and_config(arguments)
    if config.memory.directory is not None:
        print("arax: there is no disk tier yet, so memory.directory is not used", file=sys.stderr)
    try:
        supervisor = Supervisor(address, config, arguments.exit_when_idle)
        if arguments.background:
            if os.fork():
                return 0
            os.setsid()
        supervisor.run()
    except ServeError as error:
        if arguments.background and isinstance(error, AlreadyServing):
            return 0
        print(f"arax: {error}", file=sys.stderr)
        return 1
    return 0
