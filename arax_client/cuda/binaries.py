"""Takes the PTX out of fatbins, and out of the ELF files and archives that embed them."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from arax_client.cuda.inputs import decode
from arax_client.cuda.ptx import MAX_UNIT_BYTES
from arax_client.errors import CompileError

_MAX_TOTAL_BYTES = 1 << 30
_MAX_RATIO = 1000  # of a file's PTX to its own size, past the first unit; real ones are near 10

_FATBIN, _ELF, _ARCHIVE = b"\x50\xed\x55\xba", b"\x7fELF", b"!<arch>\n"
_SECTIONS = (b".nv_fatbin\0", b"__nv_relfatbin\0")
_CONTAINER = struct.Struct("<4s2xHQ")  # magic, header size, size of the entries
# Kind, header size, payload size, compressed size, architecture, flags, uncompressed size.
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_MEMBER = struct.Struct("48x10s2s")  # of an archive: size in decimal, end mark
_PTX, _LZ4, _ZSTD = 1, 0x2000, 0x8000
_NOT_PADDING = re.compile(rb"[^\0]")

_REBUILD = "build it again with nvcc -gencode arch=compute_75,code=compute_75, or load its source"


class _Payload(NamedTuple):
    architecture: int
    flags: int
    size: int
    data: memoryview


def units_of_file(data: bytes) -> tuple[list[str], str]:
    """The PTX of each translation unit, and a warning if some unit has none."""
    if data.startswith(_FATBIN):
        return units_of_fatbins([data])
    if data.startswith(_ELF):
        return units_of_fatbins(_sections(data))
    if data.startswith(_ARCHIVE):
        objects = (member for member in _members(data) if member.startswith(_ELF))
        return units_of_fatbins(section for member in objects for section in _sections(member))
    if ".version" not in (text := decode(data)):
        raise CompileError(
            "this is not PTX, a fatbin, an object, a library or an executable. If it is source, name it *.cu"
        )
    return [text], ""


def units_of_fatbins(fatbins: Iterable[bytes]) -> tuple[list[str], str]:
    chosen, without, size = [], 0, 0
    for fatbin in fatbins:
        size += len(fatbin)
        for container in _containers(fatbin):
            payloads = list(_ptx_payloads(container))
            chosen += sorted(payloads, key=lambda payload: payload.architecture)[:1]
            without += not payloads and not _is_link_stub(container)
    if not chosen and without:
        raise CompileError(f"it holds machine code for particular GPUs, but no PTX: {_REBUILD}")
    if not chosen:
        raise CompileError("it holds no CUDA kernels: name the file that nvcc compiled them into")
    if max(payload.size for payload in chosen) > MAX_UNIT_BYTES:
        raise CompileError(f"a unit's PTX is over the limit of {MAX_UNIT_BYTES >> 20} MiB: split its source")
    if sum(payload.size for payload in chosen) > min(_MAX_TOTAL_BYTES, MAX_UNIT_BYTES + size * _MAX_RATIO):
        raise CompileError("it holds too much PTX to unpack: load the object that has the kernel you need")
    warning = f"{without} of its units have no PTX. If a kernel is missing, {_REBUILD}" if without else ""
    return list(dict.fromkeys(map(_unpacked, chosen))), warning


def _damaged(what: str, why: object) -> CompileError:
    return CompileError(f"the {what} is truncated or damaged ({why}): copy or build it again")


def _containers(fatbin: bytes) -> Iterator[memoryview]:
    position = 0
    while found := _NOT_PADDING.search(fatbin, position):
        start = found.start()
        if len(fatbin) - start < _CONTAINER.size or not fatbin.startswith(_FATBIN, start):
            raise _damaged("fatbin", f"no container starts at byte {start}")
        _, header, size = _CONTAINER.unpack_from(fatbin, start)
        position = start + header + size
        if header < _CONTAINER.size or position > len(fatbin):
            raise _damaged("fatbin", f"the container at byte {start} does not fit")
        yield memoryview(fatbin)[start + header : position]


def _is_link_stub(container: memoryview) -> bool:
    """nvcc adds a cubin with no code to whatever it links."""
    data = bytes(container)
    return _ELF in data and not _ENTRY.unpack_from(data)[5] & (_LZ4 | _ZSTD) and b".text." not in data


def _ptx_payloads(rest: memoryview) -> Iterator[_Payload]:
    while rest:
        if len(rest) < _ENTRY.size:
            raise _damaged("fatbin", "an entry's header does not fit")
        kind, header, size, compressed, architecture, flags, raw = _ENTRY.unpack_from(rest)
        if header < _ENTRY.size or header + size > len(rest):
            raise _damaged("fatbin", "an entry does not fit")
        if kind == _PTX:
            data = rest[header : header + size]
            packed = flags & (_LZ4 | _ZSTD)
            yield _Payload(architecture, flags, *((raw, data[:compressed]) if packed else (size, data)))
        rest = rest[header + size :]


def _unpacked(payload: _Payload) -> str:
    import lz4.block
    import zstandard

    try:
        if payload.flags & _ZSTD:  # as a stream, since a frame's own size could be anything
            data = zstandard.ZstdDecompressor().stream_reader(bytes(payload.data)).read(payload.size + 1)
        elif payload.flags & _LZ4:
            data = lz4.block.decompress(payload.data, uncompressed_size=payload.size)
        else:
            data = bytes(payload.data)
    except (zstandard.ZstdError, lz4.block.LZ4BlockError) as error:
        raise _damaged("fatbin", error) from None
    if len(data) != payload.size:
        raise _damaged("fatbin", "its PTX is not of the stated size")
    return decode(data.rstrip(b"\0"))


def _sections(data: bytes) -> list[bytes]:
    from elftools.common.exceptions import ELFError
    from elftools.construct import ConstructError
    from elftools.elf.elffile import ELFFile

    # Only the headers are read: making the library's section objects can take quadratic time.
    try:
        elf = ELFFile(io.BytesIO(data))
        parse, table, size = elf.structs.Elf_Shdr.parse, elf["e_shoff"], elf.structs.Elf_Shdr.sizeof()
        starts = range(table, table + elf.num_sections() * size, size)
        headers = [parse(data[start : start + size]) for start in starts]
        names = headers[elf.get_shstrndx()].sh_offset if headers else 0
    except (ELFError, ConstructError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise _damaged("ELF file", error) from None
    if elf["e_machine"] == "EM_CUDA":
        raise CompileError(f"it is a cubin, which is machine code for one kind of GPU: {_REBUILD}")
    sections = []
    for name in _SECTIONS:
        for header in [each for each in headers if data.startswith(name, names + each.sh_name)][:1]:
            if header.sh_offset + header.sh_size > len(data):
                raise _damaged("ELF file", "its kernels lie past its end")
            sections.append(data[header.sh_offset : header.sh_offset + header.sh_size])
    return sections


def _members(archive: bytes) -> Iterator[bytes]:
    position = len(_ARCHIVE)
    while position < len(archive):
        start = position + _MEMBER.size
        size, mark = _MEMBER.unpack_from(archive, position) if start <= len(archive) else (b"", b"")
        if mark != b"`\n" or not size.strip().isdigit() or start + int(size) > len(archive):
            raise _damaged("archive", f"the member at byte {position} does not fit")
        yield archive[start : start + int(size)]
        position = start + int(size) + int(size) % 2
