"""The errors that Arax raises, and their names on the wire."""


class AraxError(Exception):
    """Base of every error that Arax raises on its own account."""


class CompileError(AraxError):
    """A kernel's source did not build. The message holds the compiler's output."""


class KernelError(AraxError):
    """A task failed, or depends on the output of one that did."""


class Cancelled(KernelError):
    """A task was cancelled, or depends on the output of one that was."""


class OutOfMemory(AraxError):
    """A buffer or a task's data does not fit."""


class DataLost(AraxError):
    """A buffer's only valid copy is gone."""


class ServerUnavailable(AraxError):
    """No server answers at the address, or the connection has ended."""


class UsageError(AraxError, ValueError):
    """A request that cannot be carried out as asked, such as a task on a mapped or freed buffer."""


BY_WIRE_NAME: dict[str, type[AraxError]] = {
    "compile": CompileError,
    "kernel": KernelError,
    "cancelled": Cancelled,
    "memory": OutOfMemory,
    "lost": DataLost,
    "unavailable": ServerUnavailable,
    "usage": UsageError,
}
WIRE_NAME = {error: name for name, error in BY_WIRE_NAME.items()}
