"""Finds an installation of CUDA's runtime, and reads its types, prototypes, symbols and error texts."""

import ctypes
import glob
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from stubgen.cudart import CannotRun

VERSIONS = {13: "nvidia-cuda-runtime nvidia-cuda-crt", 12: "nvidia-cuda-runtime-cu12 nvidia-cuda-nvcc-cu12"}

_LINE_MARK = re.compile(r'^# \d+ "(.*)".*\n', re.MULTILINE)
_PROTOTYPE = re.compile(r"\bextern\s+([\w\s*]+?)\b(\w+)\s*\(([^()]*)\)\s*;")


class Prototype(NamedTuple):
    result: str
    parameters: tuple[str, ...]  # their types


class Toolkit(NamedTuple):
    version: int
    library: str
    includes: tuple[str, ...]

    @property
    def soname(self) -> str:
        return f"libcudart.so.{self.version}"

    def declarations(self, more: str) -> tuple[str, dict[str, Prototype]]:
        """The types as cffi takes them, and the prototypes of the headers and of `more`."""
        options = ["-D__attribute__(x)=", *(f"-I{folder}" for folder in self.includes)]
        _, *pieces = _LINE_MARK.split(run_compiler(["-E", *options], "#include <cuda_runtime_api.h>\n"))
        own = [text for file, text in zip(pieces[::2], pieces[1::2], strict=True) if self._is_own(file)]
        text = re.sub(r"(?m)^\s*#.*", "", "".join(own))
        prototypes = {
            name: Prototype(" ".join(result.split()), _types(parameters))
            for result, name, parameters in _PROTOTYPE.findall(text + more)
        }
        # cffi has no sizeof. This one is of an enum, and the compiler checks the layout that results.
        return re.sub(r"sizeof\(\w+ID\)", "4", _PROTOTYPE.sub("", text)), prototypes

    def _is_own(self, header: str) -> bool:
        """By name, since Debian keeps CUDA's headers among the system's."""
        return bool(re.fullmatch(r"cuda\w+\.h|\w+_types\.h", os.path.basename(header))) and (
            os.path.dirname(header) == self.includes[0]
        )

    def symbols(self) -> list[str]:
        with open(self.library, "rb") as file:
            found = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            return sorted(each.name for each in found if re.match(r"(__)?cuda[A-Z]", each.name))

    def error_texts(self, codes: Sequence[int]) -> dict[int, str]:
        describe = ctypes.CDLL(self.library).cudaGetErrorString
        describe.restype = ctypes.c_char_p
        return {code: describe(code).decode() for code in codes}


def _types(parameters: str) -> tuple[str, ...]:
    declared = [" ".join(each.replace("*", " * ").split()) for each in parameters.split(",")]
    return tuple(each.rpartition(" ")[0] for each in declared if each not in ("", "void"))


def run_compiler(options: Sequence[str], source: str) -> str:
    try:
        done = subprocess.run(["cc", "-xc", "-", *options], input=source, capture_output=True, text=True)
    except FileNotFoundError:
        raise CannotRun(
            "the stand-in CUDA runtime is built on first use, which needs `cc`: install gcc"
        ) from None
    if done.returncode:
        raise CannotRun(f"the stand-in CUDA runtime did not build:\n{done.stderr[-2000:]}")
    return done.stdout


def find(wanted: dict[int, str | None]) -> list[Toolkit]:
    """One for each version, by preference around the library given. With none wanted, all that there are."""
    found = {
        version: next(_installations(version, wanted.get(version)), None) for version in wanted or VERSIONS
    }
    for version, toolkit in found.items():
        if toolkit is None and (wanted or not any(found.values())):
            raise CannotRun(
                f"CUDA {version}'s runtime and headers were not found. Set CUDA_HOME, or:"
                f"\n    {sys.executable} -m pip install {VERSIONS[version]}"
            )
    return list(filter(None, found.values()))


def _installations(version: int, preferred: str | None) -> Iterator[Toolkit]:
    homes = [glob.escape(os.environ[key]) for key in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(key)]
    homes += [*(f"{glob.escape(folder)}/nvidia/*" for folder in sys.path), "/usr/local/cuda*"]
    libraries = [path for home in homes for path in sorted(glob.glob(f"{home}/lib*/libcudart.so.{version}"))]
    for library in map(os.path.realpath, filter(None, [preferred, *libraries])):
        for home in Path(library).parents[1:3]:
            header = home / "include" / "cuda_runtime_api.h"
            if header.exists() and re.search(rb"CUDART_VERSION\s+%d\d\d\d\b" % version, header.read_bytes()):
                # pip's CUDA 12 keeps crt/ in the compiler's package.
                yield Toolkit(
                    version, library, (str(header.parent), str(home.parent / "cuda_nvcc" / "include"))
                )
