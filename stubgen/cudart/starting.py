"""Replaces this process with the program. With warm caches it loads neither NumPy nor `arax_client`."""

import json
import os
import shutil
import signal
import sys
from _blake2 import blake2b  # hashlib's own, without the milliseconds that loading OpenSSL takes
from collections.abc import Sequence
from typing import NoReturn

from stubgen.cudart import CannotRun

_PACKAGE = os.path.dirname(__file__)
_CHOOSES_LIBRARIES = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "PYTHONPATH", "PYTHONPYCACHEPREFIX")


def start(command: Sequence[str], address: str | None, name: str | None, priority: int) -> NoReturn:
    program = shutil.which(command[0])
    if program is None:
        there = os.path.isfile(command[0]) and not os.access(command[0], os.X_OK)
        raise CannotRun(f"{command[0]}: {'it is not executable' if there else 'no such program'}")
    environment = _original_environment()
    environment |= _preloading(_stand_ins(os.path.realpath(program)), environment)
    environment |= {"ARAX_RUN_NAME": name or os.path.basename(program), "ARAX_RUN_PRIORITY": str(priority)}
    if address is not None:
        environment["ARAX_ADDRESS"] = address
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, list(command), environment)
    except OSError as error:
        raise CannotRun(f"{command[0]}: {error.strerror}") from None


def _original_environment() -> dict[str, str]:
    """As it was before Python chose a locale."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition("=") for entry in os.fsdecode(file.read()).split("\0")]
    return {name: value for name, equals, value in entries if name and equals}


def _preloading(libraries: list[str], environment: dict[str, str]) -> dict[str, str]:
    """A preloaded library answers to its soname, whatever path the program was linked with."""
    wanted = {"LD_PRELOAD": libraries}
    if any(" " in path for path in libraries):  # which would split it in two
        folders, names = zip(*map(os.path.split, libraries), strict=True)
        wanted = {"LD_PRELOAD": list(names), "LD_LIBRARY_PATH": list(folders)}
    return {key: ":".join(filter(None, [*paths, environment.get(key)])) for key, paths in wanted.items()}


def _stand_ins(program: str) -> list[str]:
    folder = os.path.join(
        os.path.abspath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")), "arax", "cudart"
    )
    if ":" in folder:
        raise CannotRun(
            f"libraries cannot be loaded from {folder}: set XDG_CACHE_HOME to a path with no colon"
        )
    key = ascii((program, sys.executable, _PACKAGE, *map(os.environ.get, _CHOOSES_LIBRARIES)))
    note = os.path.join(folder, f"{blake2b(key.encode(), digest_size=16).hexdigest()}.json")
    try:
        with open(note) as file:
            libraries, stamps = json.load(file)
        if all(_stamp(path) == stamp for path, stamp in stamps.items()):
            return list(libraries)
    except (OSError, ValueError):
        pass
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        libraries, inputs = _prepare(program, folder)
        with open(note, "w") as file:
            json.dump([libraries, {path: _stamp(path) for path in inputs + libraries}], file)
    except OSError as error:
        raise CannotRun(f"cannot prepare the stand-in CUDA runtime: {error}") from None
    return list(libraries)


def _prepare(program: str, folder: str) -> tuple[list[str], list[str]]:
    """The libraries to preload, and the files on which that answer depends."""
    from stubgen.cudart import building, inspection, toolkit

    needs = inspection.inspect(program)
    toolkits = toolkit.find(needs.runtimes)
    libraries = [building.stand_in(each, folder) for each in toolkits] + [building.driver_guard(folder)]
    return libraries, [*needs.files, *(each.library for each in toolkits), *building.SOURCES]


def _stamp(path: str) -> list[int]:
    found = os.stat(path)
    return [found.st_ino, found.st_size, found.st_ctime_ns]
