"""Compiler options, in the spellings that CuPy, NVRTC and nvcc take."""

import os
import re
from collections.abc import Sequence

from arax_client.errors import CompileError

_PORTABLE_FIRST = ("75", "80", "90")
_LONG_NAMES = {
    "--include-path": "-I",
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--pre-include": "-include",
    "--gpu-architecture": "-arch",
    "--generate-code": "-gencode",
    "--std": "-std",
}
_WITH_VALUE = re.compile(rf"({'|'.join([*_LONG_NAMES, *_LONG_NAMES.values()])})\s*=?\s*(.*)", re.DOTALL)
_RELOCATABLE = ("-dc", "--device-c")


class Options:
    def __init__(self, words: Sequence[str], filename: str) -> None:
        self.beside = os.path.dirname(filename) or "."
        self.folders: list[str] = []
        self.macros: list[tuple[str, str]] = []  # ("-D", "N=3") or ("-U", "N"), in order
        self.preincludes: list[str] = []
        self.architectures: tuple[str, ...] = _PORTABLE_FIRST  # to try in turn
        self.others: list[str] = []
        remaining = (word.strip() for word in words if word.strip())
        for word in remaining:
            if match := _WITH_VALUE.fullmatch(word):
                if not (value := match[2] or next(remaining, "")):
                    raise CompileError(f"the option {word} needs a value")
                self._add(_LONG_NAMES.get(match[1], match[1]), value)
            elif not re.fullmatch(r"-O\d", word):  # nvcc's, for host code
                self.others.append("-rdc=true" if word in _RELOCATABLE else word)

    def _add(self, option: str, value: str) -> None:
        if option == "-I":
            folder = os.path.expanduser(value.strip('"'))
            self.folders += dict.fromkeys(map(os.path.normpath, [folder, os.path.join(self.beside, folder)]))
        elif option == "-include":
            self.preincludes.append(value)
        elif option == "-std":
            self.others.append(f"-std={value}")
        elif option in ("-D", "-U"):
            self.macros.append((option, value))
        elif match := re.search(r"(?:sm|compute)_(\d+[a-z]?)\b", value):
            self.architectures = (match[1],)
        else:
            raise CompileError(f"{option}={value} names no architecture: give one such as -arch=compute_80")
