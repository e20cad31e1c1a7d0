"""Logical addresses: what `Buffer.ptr` gives, and all that a kernel sees of where a buffer is."""

import threading
from collections import defaultdict, deque

from arax_client.errors import OutOfMemory
from arax_client.protocol import FIRST_ADDRESS, MAX_SLOTS, SLOT_BITS

_QUARANTINE = 256  # so that a pointer to a buffer that was just freed faults


class Lease:
    """An address, which can be used again once this is collected."""

    __slots__ = ("_returned", "address")

    def __init__(self, address: int, returned: deque[int]) -> None:
        self.address, self._returned = address, returned

    def __del__(self) -> None:
        self._returned.append(self.address)


class Addresses:
    """One connection's. They stay close together, because a kernel looks them up in a table."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._used = 0
        self._returned: defaultdict[int, deque[int]] = defaultdict(deque)  # by their number of slots

    def lease(self, nbytes: int) -> Lease:
        slots = (nbytes >> SLOT_BITS) + 1
        returned = self._returned[slots]
        if len(returned) > _QUARANTINE:
            return Lease(returned.popleft(), returned)
        if self._used + slots > MAX_SLOTS:
            raise OutOfMemory(f"at most {MAX_SLOTS:,} buffers can have an address at once")
        self._used += slots
        return Lease(FIRST_ADDRESS + (self._used - slots << SLOT_BITS), returned)
