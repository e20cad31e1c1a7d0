"""nvcc, for sources with host code, which NVRTC does not take."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from arax_client.cuda.headers import cupy_folders
from arax_client.cuda.inputs import Inputs
from arax_client.cuda.nvrtc import Output
from arax_client.cuda.options import Options

# nvcc has no name expressions. A variable that points to one instantiates it, and shows its symbol.
_POINTER = re.compile(r"^.*\b__arax_name_(\d+) = (?:generic\()?([\w$]+)\)?;\n", re.MULTILINE)


def find_nvcc() -> str | None:
    from cuda import pathfinder

    found: str | None = pathfinder.find_nvidia_binary_utility("nvcc")
    return found or shutil.which("nvcc")


class Nvcc:
    def __init__(self, program: str, filename: str, options: Options, inputs: Inputs) -> None:
        inputs.add_tool(program)
        self._command = [program, "-ptx", "-Wno-deprecated-gpu-targets", *options.others]
        self._folders = [options.beside, *options.folders, *cupy_folders(inputs)]
        # nvcc splits options at commas and hands them to a shell, so the user's text goes in the source.
        lines = [
            *(_directive(option, value) for option, value in options.macros),
            *(f'#include "{name}"' for name in options.preincludes),
            '#line 1 "' + re.sub(r'["\\]', r"\\\g<0>", filename).replace("\n", " ") + '"',
        ]
        self._preamble = "".join(f"{line}\n" for line in lines)

    def run(self, code: str, architecture: str, expressions: Sequence[str]) -> Output:
        code += '\n\n#line 1 "name_expressions"\n' + "".join(
            f"__device__ void* __arax_name_{index} = (void*)({expression});\n"
            for index, expression in enumerate(expressions)
        )
        with tempfile.TemporaryDirectory(prefix="arax-") as scratch:
            source, target = os.path.join(scratch, "arax-unit.cu"), os.path.join(scratch, "arax-unit.ptx")
            with open(source, "wb") as file:
                file.write((self._preamble + code).encode(errors="surrogateescape"))
            links = {os.path.join(scratch, f"{n}.dir"): folder for n, folder in enumerate(self._folders)}
            for link, folder in links.items():
                os.symlink(os.path.abspath(folder), link)
            includes = [f"-I{link}" for link in links]
            command = [*self._command, *includes, f"-arch=compute_{architecture}", source, "-o", target]
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
            log = done.stdout.decode(errors="replace").strip()
            for link, folder in links.items():
                log = log.replace(link, os.fsencode(folder).decode(errors="replace"))
            log = re.sub(r'.* in the compilation of ".*arax-unit\.cu"\.', "", log).strip()
            if done.returncode:
                return Output(None, log, {})
            with open(target, encoding="utf-8", errors="replace") as result:
                ptx = result.read()
        symbols = {expressions[int(index)]: symbol for index, symbol in _POINTER.findall(ptx)}
        return Output(_POINTER.sub("", ptx), log, symbols)


def _directive(option: str, value: str) -> str:
    name, equals, body = value.partition("=")
    return f"#undef {name}" if option == "-U" else f"#define {name} {body if equals else 1}"
