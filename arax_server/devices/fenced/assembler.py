"""Assembles PTX with nvJitLink, which needs no GPU and may be newer than the driver's own assembler."""

import ctypes
import functools
import re

from arax_server.devices.backend import LaunchError


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvJitLink").abs_path)


def assemble(ptx: str, architecture: str) -> bytes:
    """Returns a cubin."""
    try:
        return _link(ptx, architecture)
    except LaunchError as error:
        newest = re.search(r"Unsupported \.version .*current version is '([\d.]+)'", str(error))
        if newest is None:
            raise
    # A newer compiler seldom uses anything that is really new.
    return _link(re.sub(r"\.version \S+", f".version {newest[1]}", ptx, count=1), architecture)


def _link(ptx: str, architecture: str) -> bytes:
    library, handle, text = _library(), ctypes.c_void_p(), ptx.encode() + b"\0"

    def output(name: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvJitLinkGet{name}Size"](handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        library[f"nvJitLinkGet{name}"](handle, buffer)
        return buffer.raw[: size.value]

    options = (ctypes.c_char_p * 1)(f"-arch={architecture}".encode())
    if library.nvJitLinkCreate(ctypes.byref(handle), 1, options):
        raise LaunchError(f"this nvJitLink cannot build for {architecture}")
    try:
        ptx_input, size = 2, ctypes.c_size_t(len(text))
        if library.nvJitLinkAddData(handle, ptx_input, text, size, b"fenced") or library.nvJitLinkComplete(
            handle
        ):
            raise LaunchError(output("ErrorLog").decode(errors="replace").strip("\0\n"))
        return output("LinkedCubin")
    finally:
        library.nvJitLinkDestroy(ctypes.byref(handle))
