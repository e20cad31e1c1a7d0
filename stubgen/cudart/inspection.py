"""Finds, before a program starts, whatever would let it go around the server."""

import io
import os
import re
import stat
import subprocess
from pathlib import Path
from typing import NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from arax_client.cuda import read_file
from arax_client.errors import CompileError
from stubgen.cudart import CannotRun
from stubgen.cudart.toolkit import VERSIONS

LINK_SHARED = "NVCC_APPEND_FLAGS='-cudart shared' make"
ADD_PTX = "NVCC_APPEND_FLAGS='-cudart shared -gencode arch=compute_75,code=compute_75' make"

_NOT_FORWARDED = {
    "cublas": "cuBLAS", "nvblas": "cuBLAS", "cudnn": "cuDNN", "cufft": "cuFFT", "curand": "cuRAND",
    "cusparse": "cuSPARSE", "cusolver": "cuSOLVER", "cutensor": "cuTENSOR", "cudss": "cuDSS",
    "cufile": "cuFile", "nccl": "NCCL", "npp": "NPP", "nvjpeg": "nvJPEG", "nvinfer": "TensorRT",
    "nvshmem": "NVSHMEM",
}  # fmt: skip
_LISTED = re.compile(r"^\s*(\S+) => (/.*) \(0x|^\s*(\S+) => not found", re.MULTILINE)
_DRIVER_CALL = re.compile(rb"\0(cu[A-Z]\w+)")


class Needs(NamedTuple):
    runtimes: dict[int, str | None]  # where the loader finds each version of libcudart; none for a script
    files: list[str]  # that were looked at


def inspect(program: str) -> Needs:
    """Raises CannotRun. A program with no CUDA of its own passes, since it may start one that has some."""
    needs = Needs({}, [program])
    libraries = _libraries(program)
    for soname in libraries:
        if title := next((v for k, v in _NOT_FORWARDED.items() if soname.startswith(f"lib{k}")), None):
            raise CannotRun(
                f"{program} needs {title} ({soname}), which Arax does not forward: it would use a GPU behind "
                f"the server's back. Build the program without {title}, or run it without `arax run`"
            )
    for soname, path in libraries.items():
        if soname.startswith("libcudart.so"):
            version = soname.removeprefix("libcudart.so.")
            if version not in map(str, VERSIONS):
                raise CannotRun(f"{program} needs {soname}: build it again with CUDA 12 or 13")
            needs.runtimes[int(version)] = path
        elif path is not None and not soname.startswith("libcuda.so"):
            needs.files.append(path)
    for path in needs.files:
        _check_file(path, links_driver="libcuda.so.1" in libraries)
    if os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID):
        raise CannotRun(f"{program} is setuid or setgid, so it would not load Arax's runtime: chmod ug-s it")
    return needs


def _libraries(program: str) -> dict[str, str | None]:
    listing = subprocess.run(["ldd", program], capture_output=True, env=os.environ | {"LC_ALL": "C"}).stdout
    return {name or missing: path or None for name, path, missing in _LISTED.findall(os.fsdecode(listing))}


def _check_file(path: str, links_driver: bool) -> None:
    data = Path(path).read_bytes()
    if not data.startswith(b"\x7fELF"):
        return
    try:
        elf = ELFFile(io.BytesIO(data))
        names = section.data() if (section := elf.get_section_by_name(".dynstr")) else b""
        has_fatbin = elf.has_section(".nv_fatbin")
    except ELFError as error:
        raise CannotRun(f"{path} is truncated or damaged ({error}): copy or build it again") from None
    if links_driver and (call := _DRIVER_CALL.search(names)):
        raise CannotRun(
            f"{path} calls CUDA's driver API ({call[1].decode()}), and Arax forwards only the runtime API"
        )
    if not has_fatbin:
        return
    _check_ptx(path)
    if b"__cudaRegisterFatBinary" not in names:
        raise CannotRun(
            f"{path} has the CUDA runtime linked in statically, so its calls cannot reach the server. "
            f"Link it again with -cudart shared:\n    {LINK_SHARED}"
        )


def _check_ptx(path: str) -> None:
    try:
        read_file(path)
    except CompileError as error:
        if "but no PTX" in str(error):
            raise CannotRun(
                f"{path} holds machine code for particular GPUs, but no PTX. Build it again with some:"
                f"\n    {ADD_PTX}"
            ) from None
        if "holds no CUDA kernels" not in str(error):
            raise CannotRun(str(error)) from None
