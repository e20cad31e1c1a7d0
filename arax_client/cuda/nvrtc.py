"""NVRTC, through ctypes, which lets other threads run while it compiles."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from arax_client.cuda.headers import Headers, cuda_folders, cupy_folders
from arax_client.cuda.inputs import Inputs
from arax_client.cuda.options import Options
from arax_client.errors import CompileError


class Output(NamedTuple):
    ptx: str | None  # None if the compiler failed
    log: str
    symbols: dict[str, str]  # of the name expressions


@functools.cache
def _library() -> tuple[ctypes.CDLL, str]:
    from cuda import pathfinder

    try:
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except pathfinder.DynamicLibNotFoundError:
        raise CompileError(
            'compiling CUDA source needs NVRTC, which is not installed: run pip install ".[nvrtc]" in '
            "Arax's folder. It needs no GPU"
        ) from None
    library = ctypes.CDLL(path)
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library, path


class Nvrtc:
    def __init__(
        self, filename: str, options: Options, headers: Headers, inputs: Inputs, extra: Sequence[str] = ()
    ) -> None:
        self._library, path = _library()
        inputs.add_tool(path)
        self._filename = filename
        self._stand_ins = headers.stand_ins()
        # PTX is not checked against its target, so inline assembly takes the assembler as well.
        self._assemble = any(word in text for text in headers.texts for word in ("asm(", "asm ", "__asm"))
        folders = [options.beside, *options.folders, *cuda_folders(inputs), *cupy_folders(inputs)]
        self._options = [
            *(f"-I{folder}" for folder in folders),
            *map("".join, options.macros),
            *(f"--pre-include={name}" for name in options.preincludes),
            *options.others,
            *(option for option in extra if option not in options.others),
        ]
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        if (major.value, minor.value) >= (12, 9):
            self._options.append("--no-cache")  # its cache would start the CUDA driver in the client

    def run(self, code: str, architecture: str, expressions: Sequence[str]) -> Output:
        options = [*self._options, f"-arch={'sm' if self._assemble else 'compute'}_{architecture}"]
        program = ctypes.c_void_p()
        headers = self._stand_ins
        self._call(
            "CreateProgram",
            ctypes.byref(program),
            _encoded(code),
            _encoded(self._filename),
            len(headers),
            _array(headers.values()),
            _array(headers),
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self._call, "DestroyProgram", ctypes.byref(program))
            for expression in expressions:
                self._call("AddNameExpression", program, _encoded(expression))
            status = self._library.nvrtcCompileProgram(program, len(options), _array(options))
            log = self._text("ProgramLog", program).strip()
            if status:
                return Output(None, log or self._library.nvrtcGetErrorString(status).decode(), {})
            symbols = {expression: self._symbol(program, expression) for expression in expressions}
            return Output(self._text("PTX", program), log, symbols)

    def _symbol(self, program: ctypes.c_void_p, expression: str) -> str:
        symbol = ctypes.c_char_p()
        self._call("GetLoweredName", program, _encoded(expression), ctypes.byref(symbol))
        return (symbol.value or b"").decode()

    def _text(self, what: str, program: ctypes.c_void_p) -> str:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, text)
        return text.value.decode(errors="replace")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise CompileError(f"nvrtc{name}: {self._library.nvrtcGetErrorString(status).decode()}")


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _array(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = list(map(_encoded, texts))
    return (ctypes.c_char_p * len(encoded))(*encoded)
