"""Host access to a buffer that takes its place among the tasks now, and is used later."""

from arax_client import Buffer, protocol
from arax_client.pages import Bytes


class Hold:
    """Later tasks on the buffer wait until it is released. Any thread may wait for it and release it."""

    def __init__(self, buffer: Buffer, mode: protocol.MapMode) -> None:
        self._buffer, self._link = buffer, buffer._allocation.link
        self._request = protocol.Map(0, buffer._allocation.id, mode)
        self._task = self._link.submit(self._request)

    def memory(self) -> Bytes:
        """Waits for its turn."""
        self._task.wait()
        arena, offset = self._task._value
        return self._link.arena(arena)[offset : offset + self._buffer._allocation.nbytes]

    def release(self) -> None:
        self._link.owed.append(protocol.Unmap(self._request.id, self._request.mode != "read"))
        self._link.send_owed()
