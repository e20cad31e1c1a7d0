"""Starting the server's own processes."""

import ctypes
import logging
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *numbers: int) -> list[str]:
    """Runs `module.main(*numbers)` in a new interpreter that ignores the working directory."""
    return [sys.executable, "-P", "-c", f"from {module} import main; main{numbers!r}"]


def die_with_parent(parent: int) -> None:
    """Also leaves Ctrl-C and SIGTERM, which reach a whole process group, to the supervisor."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(0)
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s arax: %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("arax_server").setLevel(logging.INFO)


def how_it_ended(code: int) -> str:
    return (
        f"was ended by signal {-code} ({signal.strsignal(-code)})"
        if code < 0
        else f"exited with status {code}"
    )
