"""The ways to get an Image, and the caches in front of them. What a miss needs is imported on a miss."""

import functools
import os
import sys
from collections.abc import Callable, Sequence

import msgspec

from arax_client.cuda.cache import DiskCache, digest
from arax_client.cuda.image import Image
from arax_client.cuda.inputs import Inputs, decode, normalised
from arax_client.errors import CompileError

SOURCE_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c", ".h", ".hpp")

_MOST_REMEMBERED = 256
_CHOOSES_THE_COMPILER = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "LD_LIBRARY_PATH", "PYTHONPATH")

_disk = DiskCache("cuda")
_remembered: dict[tuple[object, ...], tuple[Image, Inputs]] = {}


def compile_source(
    code: str,
    options: Sequence[str] = (),
    name_expressions: Sequence[str] = (),
    *,
    filename: str = "kernel.cu",
) -> Image:
    """Compiles CUDA C++. Messages name `filename`, and headers are looked for beside it."""
    if not isinstance(code, str):
        raise TypeError(f"code must be a string of CUDA C++, got {type(code).__name__}")
    return _compile(code, options, name_expressions, filename, is_file=False)


def read_file(
    path: str | os.PathLike[str], options: Sequence[str] = (), name_expressions: Sequence[str] = ()
) -> Image:
    """Reads source, PTX, a fatbin, an object, an archive, a shared library or an executable."""
    name = os.fsdecode(path)
    try:
        with open(name, "rb") as file:
            data = file.read()
    except OSError as error:
        raise CompileError(f"cannot read {name}: {error.strerror}. Check the path") from None
    if name.lower().endswith(SOURCE_SUFFIXES):
        return _compile(decode(data), options, name_expressions, name, is_file=True)

    def unpack(_: Inputs) -> Image:
        from arax_client.cuda import binaries, signatures

        try:
            return signatures.describe(*binaries.units_of_file(data))
        except CompileError as error:
            raise CompileError(f"{name}: {error}") from None

    return _cached((digest(data),), unpack)


def read_ptx(text: str) -> Image:
    from arax_client.cuda import signatures

    return signatures.describe([normalised(text)])


def read_fatbin(data: bytes) -> Image:
    """Reads one or more containers that lie end to end."""

    def unpack(_: Inputs) -> Image:
        from arax_client.cuda import binaries, signatures

        return signatures.describe(*binaries.units_of_fatbins([data]))

    return _cached((digest(data), "fatbin"), unpack)


def _compile(
    code: str, options: Sequence[str], expressions: Sequence[str], filename: str, *, is_file: bool
) -> Image:
    words, names = _strings("options", options), _strings("name_expressions", expressions)

    def compile_now(inputs: Inputs) -> Image:
        from arax_client.cuda.build import Build

        return Build(normalised(code), words, names, filename, is_file, inputs).image()

    return _cached((code, words, names, filename, is_file), compile_now)


def _strings(what: str, values: Sequence[str]) -> tuple[str, ...]:
    strings = tuple(values)
    if isinstance(values, str) or not all(isinstance(value, str) for value in strings):
        raise TypeError(f"{what} must be a sequence of strings, got {values!r}")
    return strings


def _cached(request: tuple[object, ...], make: Callable[[Inputs], Image]) -> Image:
    known = _remembered.get(request)
    if known and known[1].same_headers():
        return known[0]
    key = ascii((request, _own_code(), sys.prefix, *map(os.environ.get, _CHOOSES_THE_COMPILER)))
    stored = _disk.get(key)
    known = msgspec.msgpack.decode(stored, type=tuple[Image, Inputs]) if stored else None
    if not (known and known[1].same_tools() and known[1].same_headers()):
        inputs = Inputs()
        known = make(inputs), inputs
        if not inputs.same_headers():  # one was saved while the compiler ran, or they are not all known
            return known[0]
        _disk.put(key, msgspec.msgpack.encode(known))
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[request] = known
    return known[0]


@functools.cache
def _own_code() -> bytes:
    folder = os.path.dirname(__file__)
    inputs = Inputs()
    for name in [*sorted(os.listdir(folder)), "../signature.py"]:
        if name.endswith(".py"):
            inputs.read_header(os.path.join(folder, name))
    return digest(msgspec.msgpack.encode(list(inputs.headers.values())))
