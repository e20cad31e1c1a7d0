"""Converts scalar arguments and launch geometry as a kernel's signature asks."""

import numbers
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from arax_client.signature import GENERIC, Parameter, Signature, scalar_formats

# What `struct` converts faithfully. It would drop the imaginary part of a NumPy complex number.
_CONVERTIBLE = frozenset([int, float, bool, *(np.dtype(code).type for code in "bBhHiIlLqQefd")])


class LocalMemory:
    """Stands for a `local` pointer argument: `nbytes` of memory shared by each block."""

    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int) -> None:
        self.nbytes = operator.index(nbytes)
        if not 0 <= self.nbytes < 1 << 31:
            raise ValueError(f"not a valid size for local memory: {nbytes}")

    def __repr__(self) -> str:
        return f"LocalMemory({self.nbytes})"


class ScalarPacker:
    def __init__(self, signature: Signature, generic: str) -> None:
        self._signature = signature
        self._generic = generic
        self._formats = scalar_formats(signature, generic)
        self._pack = struct.Struct("<" + "".join(self._formats)).pack
        self._plain = not any(code.endswith("s") for code in self._formats)

    def pack(self, values: Sequence[Any]) -> bytes:
        if self._plain and _CONVERTIBLE.issuperset(map(type, values)):
            try:
                return self._pack(*values)
            except (struct.error, OverflowError, TypeError):
                pass  # convert one by one, which also finds out what to say
        parameters = self._signature.of_kind("scalar")
        return b"".join(map(self._convert, parameters, self._formats, values))

    def _convert(self, parameter: Parameter, code: str, value: Any) -> bytes:
        dtype = np.dtype(self._generic if parameter.dtype == GENERIC else parameter.dtype)
        where = (
            f"{self._signature.name}: argument '{parameter.name}' takes {parameter.declared or dtype.name}"
        )
        if dtype.kind == "V" or parameter.lanes > 1:
            return _aggregate(where, dtype, parameter.lanes, value)
        if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
            value = value.item()
        if not isinstance(value, numbers.Complex if dtype.kind == "c" else numbers.Real):
            raise TypeError(f"{where}, got {type(value).__name__}")
        if dtype.kind == "c":
            return np.asarray(value, dtype).tobytes()
        if dtype.kind != "f" and isinstance(value, float) and value.is_integer():
            value = int(value)
        try:
            return struct.pack("<" + code, value)
        except (struct.error, OverflowError):
            raise ValueError(f"{where}, which cannot hold {value!r}") from None


def _aggregate(where: str, dtype: np.dtype[Any], lanes: int, value: Any) -> bytes:
    """A struct, given as a NumPy structured scalar, or a vector, given as that or as a sequence."""
    size = dtype.itemsize * lanes
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind == "V":
        if value.nbytes != size:
            raise TypeError(f"{where}, of {size} bytes, got {value.nbytes} bytes")
        return value.tobytes()
    if dtype.kind == "V":
        raise TypeError(
            f"{where}: pass a NumPy structured scalar of {size} bytes, not {type(value).__name__}"
        )
    if isinstance(value, complex | np.complexfloating):
        value = (value.real, value.imag)
    lengths = (3, 4) if lanes == 4 and where.endswith("3") else (lanes,)
    if not isinstance(value, tuple | list | np.ndarray) or np.ndim(value) != 1 or len(value) not in lengths:
        raise TypeError(f"{where}: pass a sequence of {lengths[0]} numbers")
    with np.errstate(all="ignore"):
        elements = np.asarray(value).astype(dtype)
    if not np.allclose(elements, value, rtol=1e-3 * (dtype.kind == "f"), atol=1e-7, equal_nan=True):
        raise ValueError(f"{where}, which cannot hold {value!r}")
    return elements.tobytes().ljust(size, b"\0")


def dimensions(name: str, value: Any, least: int) -> tuple[int, ...]:
    """A grid or a block, padded to three sizes."""
    try:
        sizes = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of one to three integers, got {value!r}") from None
    if not 1 <= len(sizes) <= 3 or not all(least <= size < 1 << 31 for size in sizes):
        raise ValueError(f"{name} must have one to three sizes from {least} to 2**31 - 1, got {value!r}")
    return sizes + (1,) * (3 - len(sizes))
