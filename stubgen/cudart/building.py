"""Compiles the stand-in runtime and the guard that stands in for the driver, and caches them."""

import contextlib
import io
import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cffi

from arax_client.cuda.cache import digest
from stubgen.cudart import CannotRun, c_text
from stubgen.cudart.runtime.table import CALLS
from stubgen.cudart.toolkit import Toolkit, run_compiler

_PACKAGE = Path(__file__).parent
SOURCES = [str(path) for path in (*sorted(_PACKAGE.glob("*.py")), _PACKAGE / "runtime" / "table.py")]


def stand_in(toolkit: Toolkit, folder: str) -> str:
    sources = [Path(path).read_bytes() for path in (*SOURCES, toolkit.library)]
    path = _path(
        folder, f"cudart{toolkit.version}", sources, c_text.python_settings(), sys.version, cffi.__version__
    )
    if not path.exists():
        text = c_text.write(toolkit, CALLS)
        builder, source = cffi.FFI(), io.StringIO()
        builder.cdef(text.declarations)
        builder.set_source(c_text.MODULE, text.source)
        with contextlib.redirect_stdout(None):  # the program's output is its own
            builder.emit_c_code(source)
        with _library(path, toolkit.soname) as (options, scratch):
            versions = scratch / "versions"
            versions.write_text(f"{toolkit.soname} {{ global: cuda*; __cuda*; local: *; }};")
            options += [f"-Wl,--version-script={versions}", *(f"-I{each}" for each in toolkit.includes)]
            run_compiler([*options, "-D_CFFI_NO_LIMITED_API", "-ldl", *_python_options()], source.getvalue())
    return str(path)


def driver_guard(folder: str) -> str:
    """Keeps what no inspection sees, such as a script's children, from reaching a GPU on their own."""
    path = _path(folder, "guard", c_text.DRIVER_GUARD)
    if not path.exists():
        with _library(path, "libcuda.so.1") as (options, _):
            run_compiler(options, c_text.DRIVER_GUARD)
    return str(path)


def _path(folder: str, name: str, *inputs: object) -> Path:
    return Path(folder, f"libarax-{name}-{digest(ascii(inputs).encode()).hex()[:16]}.so")


@contextlib.contextmanager
def _library(path: Path, soname: str) -> Iterator[tuple[list[str], Path]]:
    """The compiler's options and a scratch folder. The library appears whole, whoever else builds it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        output = os.path.join(scratch, soname)
        yield ["-shared", "-fPIC", "-O1", "-pthread", f"-Wl,-soname,{soname}", "-o", output], Path(scratch)
        os.replace(output, path)


def _python_options() -> list[str]:
    folder, headers = sysconfig.get_config_var("LIBDIR"), sysconfig.get_path("include")
    name = f"python{sysconfig.get_config_var('LDVERSION')}"
    if not (Path(folder, f"lib{name}.so").exists() and Path(headers, "Python.h").exists()):
        raise CannotRun(
            f"the stand-in CUDA runtime needs lib{name}.so and Python.h, which {sys.executable} lacks. "
            "Install python3-dev, or use a Python built with --enable-shared"
        )
    return [f"-I{headers}", f"-L{folder}", f"-l{name}", f"-Wl,-rpath,{folder}"]
