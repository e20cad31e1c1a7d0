"""What the supervisor and the engine say to each other. Descriptors travel with the messages."""

import msgspec

from arax_server.config import Config


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Start(_Message):
    """Comes with the local listener, ZeroMQ's listener and the ledger."""

    address: str
    config: Config
    restarts: int
    exit_when_idle: float | None


class Ready(_Message):
    devices: list[str]


class Refused(_Message):
    reason: str


class Hold(_Message):
    """Comes with an arena."""

    client: int
    arena: int


class Release(_Message):
    client: int


class Idle(_Message):
    """There has been no client for `exit_when_idle` seconds."""


FromEngine = Ready | Refused | Hold | Release | Idle
