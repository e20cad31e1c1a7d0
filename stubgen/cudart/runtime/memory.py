"""The program's allocations, and who has those that both the host and kernels use.

A device pointer is a buffer's logical address. That range of the program's own address space is reserved, so
following a device pointer on the host crashes, as it would in CUDA. Pinned and managed memory is the
buffer's home, mapped at that very address. The host holds it until a kernel takes it, and gets it back at
the first synchronisation after that kernel.
"""

import ctypes
import mmap
import os
from typing import Literal

import numpy as np

import arax_client as arax
from arax_client.link import Link
from arax_client.pages import Bytes
from arax_client.protocol import FIRST_ADDRESS, SLOT_BITS, Expose
from stubgen.cudart.runtime.abi import CudaError, require, say_once
from stubgen.cudart.runtime.holds import Hold
from stubgen.cudart.runtime.streams import Stream, Streams

Kind = Literal["device", "variable", "managed", "pinned", "registered"]

RESERVED = range(FIRST_ADDRESS, 1 << 46)
_HOST_END = 1 << 48  # the program's own memory lies between the reserved range and this
_MAP_FIXED, _MAP_NORESERVE, _MAP_FIXED_NOREPLACE, _MREMAP_TO = 0x10, 0x4000, 0x100000, 3

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_void_p
_is_reserved = False

# All of the address space, so that a slice of it is the program's memory at that address.
host_view = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")


def host_bytes(address: int, nbytes: int) -> Bytes:
    return np.frombuffer(host_view[address : address + nbytes], np.uint8)


class Block:
    def __init__(self, kind: Kind, buffer: arax.Buffer, address: int, nbytes: int) -> None:
        self.kind, self.buffer, self.address, self.nbytes = kind, buffer, address, nbytes


class SharedBlock(Block):
    """`host` is where the host sees it, which for registered memory is the program's own copy."""

    def __init__(self, kind: Kind, buffer: arax.Buffer, address: int, nbytes: int, host: int) -> None:
        super().__init__(kind, buffer, address, nbytes)
        if kind != "registered" and address not in RESERVED:
            say_once(
                f"pinned or managed memory cannot be had once {len(RESERVED) >> SLOT_BITS:,} allocations "
                "have been live at once"
            )
            raise CudaError("MemoryAllocation")
        self.host = host
        self.flags = 0
        self.hold: Hold | None = None  # while the host has it
        self.users: dict[Stream, int] = {}  # the first task of each stream since it was lent
        self._home = 0
        self._published: Bytes | None = None

    def reclaim(self) -> None:
        hold = Hold(self.buffer, "update")
        self.show(hold.memory())
        self.hold = hold
        self.users.clear()

    def lend(self) -> None:
        if self.hold is not None:
            self.publish(self.hold.memory())
            self.hold.release()
            self.hold = None

    def show(self, home: Bytes) -> None:
        """Lets the host see what is in the home."""
        if self._published is not None:  # only what has changed, as the host may have written the rest
            np.copyto(host_bytes(self.host, self.nbytes), home, where=home != self._published)
        elif home.ctypes.data != self._home:
            mapped = _libc.mremap(home.ctypes.data, 0, home.size, _MREMAP_TO, self.address)
            require(mapped == self.address, "MemoryAllocation")
            self._home = home.ctypes.data

    def publish(self, home: Bytes) -> None:
        if self.kind == "registered":
            home[:] = self._published = host_bytes(self.host, self.nbytes).copy()


class Memory:
    """Changes are made under the streams' lock."""

    def __init__(self, link: Link, streams: Streams) -> None:
        global _is_reserved
        _reserve(RESERVED.start, len(RESERVED), _MAP_FIXED if _is_reserved else _MAP_FIXED_NOREPLACE)
        _is_reserved = True
        self.used = 0
        self.shared: dict[SharedBlock, None] = {}  # those that kernels can reach
        self.hidden: set[SharedBlock] = set()  # pinned memory that no kernel has been given yet
        self.lent: dict[SharedBlock, None] = {}
        self.registered: dict[range, tuple[int, SharedBlock | None]] = {}  # flags, and its buffer once mapped
        self.bindings: dict[bytes, tuple[tuple[int, ...], bytes, list[SharedBlock]]] = {}  # see launches.py
        self._link, self._streams = link, streams
        self._slots: dict[int, Block] = {}
        self._gap: object = None

    def find(self, address: int) -> Block | None:
        """Also for a pointer that has left its allocation, as C's often do, but not by much."""
        return self._slots.get(address >> SLOT_BITS)

    def near(self, address: int) -> Block | None:
        """A pointer may stand before its allocation, and be indexed back into it."""
        below, above = self.find(address), self.find(address + (1 << SLOT_BITS - 1))
        if below and (above is None or address <= below.address + below.nbytes):
            return below
        return above

    def new_buffer(self, nbytes: int) -> arax.Buffer:
        addresses = self._link.addresses
        if self._gap is None and FIRST_ADDRESS + (addresses._used << SLOT_BITS) + nbytes >= RESERVED.stop:
            self._gap = addresses.lease(_HOST_END - FIRST_ADDRESS - (addresses._used << SLOT_BITS))
        return arax.Buffer._new(self._link, (nbytes,), np.dtype(np.uint8), False)

    def add(self, block: Block) -> Block:
        self._slots |= dict.fromkeys(_slots_of(block), block)
        self.bindings.clear()
        return block

    def allocate(self, nbytes: int) -> Block:
        buffer = self.new_buffer(nbytes)
        block = self.add(Block("device", buffer, buffer.ptr, nbytes))
        self.used += nbytes
        return block

    def allocate_shared(self, kind: Kind, nbytes: int) -> SharedBlock:
        """Kernels that follow stored pointers take every exposed buffer, so pinned memory starts hidden."""
        buffer = self.new_buffer(max(nbytes, mmap.PAGESIZE))  # only whole pages can be mapped
        lease = buffer._allocation.lease = self._link.addresses.lease(buffer.nbytes)
        block = SharedBlock(kind, buffer, lease.address, nbytes, lease.address)
        block.reclaim()
        self.add(block)
        self.hidden.add(block)
        if kind != "pinned":
            self.expose(block)
        return block

    def share(self, kind: Kind, buffer: arax.Buffer, nbytes: int, host: int = 0) -> SharedBlock:
        block = SharedBlock(kind, buffer, buffer.ptr, nbytes, host or buffer.ptr)
        if kind == "registered":
            block.hold = Hold(buffer, "update")
        else:
            block.reclaim()
        self.add(block)
        self.shared[block] = None
        return block

    def expose(self, block: SharedBlock) -> None:
        if block in self.hidden:
            self.hidden.remove(block)
            self._link.send(Expose(block.buffer._allocation.id, block.address))
            self.shared[block] = None

    def free(self, block: Block) -> None:
        for slot in _slots_of(block):
            del self._slots[slot]
        self.bindings.clear()
        if isinstance(block, SharedBlock):
            self.hidden.discard(block)
            self.shared.pop(block, None)
            self.lent.pop(block, None)
            if block.kind != "registered":
                _reserve(block.address, block.buffer.nbytes, _MAP_FIXED)
            if block.hold is not None:
                block.hold.release()
        else:
            self.used -= block.nbytes
        block.buffer.free()

    def lend(self, blocks: list[SharedBlock]) -> None:
        """To the tasks that are submitted next. Follow it with `used_by`."""
        for block in blocks:
            if block.hold is not None:
                self._streams.wait_for_host_work()  # which may still be using it
                self.expose(block)
                block.lend()
                self.lent[block] = None

    def used_by(self, stream: Stream, blocks: list[SharedBlock]) -> None:
        for block in blocks:
            block.users.setdefault(stream, stream.last)

    def reclaim(self) -> None:
        """Takes back what an ended task has used, since the program may look at it."""
        if self.lent:
            with self._streams.lock:
                for block in list(self.lent):
                    if any(task not in self._link.pending for task in block.users.values()):
                        block.reclaim()
                        del self.lent[block]

    def current_copy(self, address: int) -> int:
        """While kernels have registered memory, the program's own copy is out of date."""
        span = self.registration(address) if self.lent else None
        shadow = self.registered[span][1] if span else None
        return shadow.address + address - shadow.host if shadow and shadow.hold is None else address

    def registration(self, address: int) -> range | None:
        return next((each for each in list(self.registered) if address in each), None)


def _slots_of(block: Block) -> range:
    return range(block.address >> SLOT_BITS, (block.address + block.nbytes >> SLOT_BITS) + 1)


def _reserve(address: int, nbytes: int, flags: int) -> None:
    flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    if _libc.mmap(address, nbytes, 0, flags, -1, 0) != address:
        raise OSError(
            f"cannot reserve addresses for device pointers ({os.strerror(ctypes.get_errno())}). "
            "A limit set with `ulimit -v`, or a sanitizer, prevents it"
        )
