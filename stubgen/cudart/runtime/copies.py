"""The forms of memcpy and memset. The table says of each whether it waits."""

from stubgen.cudart.runtime import modules
from stubgen.cudart.runtime.abi import CudaError, Pointer, Struct, cuda, require, unsupported
from stubgen.cudart.runtime.context import current
from stubgen.cudart.runtime.transfers import Place, Shape, copy, fill

_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _DEFAULT = 1, 2, 3, 4


def _on_device(kind: int) -> tuple[bool, bool]:
    """Whether the program says so of the target, and of the source."""
    require(0 <= kind <= _DEFAULT, "InvalidMemcpyDirection")
    return kind in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE), kind in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE)


def memcpy(waits: bool, to: int, source: int, nbytes: int, kind: int, stream: int) -> None:
    into, out_of = _on_device(kind)
    copy(current(), Place(to, 0, 0, into), Place(source, 0, 0, out_of), (1, 1, nbytes), stream, waits)


def memcpy_peer(
    waits: bool, to: int, to_device: int, source: int, from_device: int, nbytes: int, stream: int = 0
) -> None:
    require(to_device == from_device == 0, "InvalidDevice")
    memcpy(waits, to, source, nbytes, _DEVICE_TO_DEVICE, stream)


def memcpy_2d(
    waits: bool,
    to: int,
    to_pitch: int,
    source: int,
    pitch: int,
    width: int,
    rows: int,
    kind: int,
    stream: int,
) -> None:
    into, out_of = _on_device(kind)
    require(width <= min(to_pitch, pitch), "InvalidPitchValue")
    copy(
        current(),
        Place(to, to_pitch, 0, into),
        Place(source, pitch, 0, out_of),
        (1, rows, width),
        stream,
        waits,
    )


def memcpy_3d(waits: bool, request: Pointer, stream: int) -> None:
    require(request)
    _copy_3d(waits, request, request.kind, stream)


def memcpy_3d_peer(waits: bool, request: Pointer, stream: int) -> None:
    require(request)
    require(request.srcDevice == request.dstDevice == 0, "InvalidDevice")
    _copy_3d(waits, request, _DEVICE_TO_DEVICE, stream)


def _copy_3d(waits: bool, request: Pointer, kind: int, stream: int) -> None:
    if request.srcArray or request.dstArray:
        raise unsupported("cudaMemcpy3D with a CUDA array")
    into, out_of = _on_device(kind)
    shape = _shape(request.extent)
    to, source = request.dstPos, request.srcPos
    copy(
        current(),
        _place(request.dstPtr, (to.z, to.y, to.x), shape, into),
        _place(request.srcPtr, (source.z, source.y, source.x), shape, out_of),
        shape,
        stream,
        waits,
    )


def _shape(extent: Struct) -> Shape:
    return extent.depth, extent.height, extent.width


def _place(pitched: Struct, corner: Shape, shape: Shape, on_device: bool) -> Place:
    (z, y, x), pitch = corner, pitched.pitch
    require(x + shape[2] <= pitch, "InvalidPitchValue")
    require(y + shape[1] <= pitched.ysize or z + shape[0] <= 1)
    start = int(cuda.ffi.cast("uintptr_t", pitched.ptr))
    return Place(start + (z * pitched.ysize + y) * pitch + x, pitch, pitch * pitched.ysize, on_device)


def _in_symbol(symbol: int, offset: int, nbytes: int) -> int:
    block = modules.variable(current(), symbol)
    require(offset + nbytes <= block.nbytes)
    return block.address + offset


def to_symbol(
    waits: bool, symbol: int, source: int, nbytes: int, offset: int, kind: int, stream: int
) -> None:
    if kind not in (_HOST_TO_DEVICE, _DEVICE_TO_DEVICE, _DEFAULT):
        raise CudaError("InvalidMemcpyDirection")
    memcpy(waits, _in_symbol(symbol, offset, nbytes), source, nbytes, kind, stream)


def from_symbol(waits: bool, to: int, symbol: int, nbytes: int, offset: int, kind: int, stream: int) -> None:
    if kind not in (_DEVICE_TO_HOST, _DEVICE_TO_DEVICE, _DEFAULT):
        raise CudaError("InvalidMemcpyDirection")
    memcpy(waits, to, _in_symbol(symbol, offset, nbytes), nbytes, kind, stream)


def memset(waits: bool, address: int, value: int, nbytes: int, stream: int) -> None:
    fill(current(), Place(address, 0, 0, True), value, (1, 1, nbytes), stream, waits)


def memset_2d(waits: bool, address: int, pitch: int, value: int, width: int, rows: int, stream: int) -> None:
    require(width <= pitch or rows <= 1)
    fill(current(), Place(address, pitch, 0, True), value, (1, rows, width), stream, waits)


def memset_3d(waits: bool, pitched: Struct, value: int, extent: Struct, stream: int) -> None:
    shape = _shape(extent)
    fill(current(), _place(pitched, (0, 0, 0), shape, True), value, shape, stream, waits)
