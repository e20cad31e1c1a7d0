"""Reads the command line."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from arax_client import AraxError
from arax_server.config import ConfigError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="arax", description="Share this machine's GPUs and CPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def add(name: str, summary: str, *, config: bool = False) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument(
            "--address", metavar="ipc://PATH", help="default: ARAX_ADDRESS, or your own server"
        )
        if config:
            command.add_argument("--config", metavar="FILE", help="a TOML file; default: every device found")
        return command

    serve = add("serve", "run a server", config=True)
    serve.add_argument(
        "--exit-when-idle", type=float, metavar="SECONDS", help="after this long with no client"
    )
    serve.add_argument(
        "--background", action="store_true", help="return once a server listens at the address"
    )
    add("status", "show devices, clients and transfers").add_argument("--json", action="store_true")
    add("doctor", "show what was found, what was skipped, and how to fix it", config=True)
    add("demo", "run several programs at once on the shared devices, and check their results")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        print(importlib.import_module("importlib.metadata").version("arax"))
        return 0
    if arguments.command is None:
        parser.print_help()
        return 2
    try:
        return int(importlib.import_module(f"arax_cli.{arguments.command}").run(arguments))
    except (AraxError, ConfigError, ValueError) as error:
        print(f"arax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
