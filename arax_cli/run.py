"""`arax run`."""

import argparse

from stubgen.cudart.starting import start


def run(arguments: argparse.Namespace) -> int:
    command = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not command:
        raise ValueError("name a program: arax run -- PROGRAM [ARGUMENT...]")
    start(command, arguments.address, arguments.name, arguments.priority)
