"""Finds the headers that a source includes: the user's, CUDA's, CuPy's, and stand-ins for the C library's."""

import importlib.util
import os
import re

from arax_client.cuda.declarations import without_comments
from arax_client.cuda.inputs import Inputs, decode
from arax_client.cuda.options import Options

_INCLUDE = re.compile(
    r'(?:^[ \t]*+#[ \t]*+include\b|__has_include[ \t]*+\()[ \t]*+(?:"([^"\n]++)"|<([^>\n]++)>|(\w))',
    re.MULTILINE,
)


def _from_cuda_std(name: str) -> str:
    return f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}"


def _in_std(names: str) -> str:
    return f"namespace std {{ {' '.join(f'using ::{name};' for name in names.split())} }}"


def _defined(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


_MATH_CONSTANTS = _defined(
    M_E="2.718281828459045",
    M_LOG2E="1.4426950408889634",
    M_LOG10E="0.4342944819032518",
    M_LN2="0.6931471805599453",
    M_LN10="2.302585092994046",
    M_PI="3.141592653589793",
    M_PI_2="(M_PI / 2)",
    M_PI_4="(M_PI / 4)",
    M_1_PI="0.3183098861837907",
    M_2_PI="0.6366197723675814",
    M_2_SQRTPI="1.1283791670955126",
    M_SQRT2="1.4142135623730951",
    M_SQRT1_2="(M_SQRT2 / 2)",
    INFINITY="__builtin_bit_cast(float, 0x7f800000)",
    NAN="__builtin_bit_cast(float, 0x7fc00000)",
    HUGE_VALF="INFINITY",
    HUGE_VAL="((double)INFINITY)",
)
_MATH_FUNCTIONS = (
    "abs fabs fmod remainder fma fmax fmin fdim exp exp2 expm1 log log2 log10 log1p pow sqrt cbrt hypot "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc tgamma lgamma ceil floor "
    "trunc round lround llround rint lrint llrint nearbyint frexp ldexp modf scalbn ilogb logb nextafter "
    "copysign isfinite isinf isnan signbit fabsf sqrtf expf logf powf sinf cosf floorf ceilf fminf fmaxf"
)
_CXX_HEADERS = "algorithm array bit complex cstdint functional limits numeric tuple type_traits utility"

# NVRTC has the functions of these headers built in, but not the headers.
_STAND_INS = {
    **dict.fromkeys(["assert.h", "cassert", "stdbool.h", "string.h", "time.h"], ""),
    **dict.fromkeys(["cuda_runtime_api.h", "device_launch_parameters.h", "device_functions.h"], ""),
    **dict.fromkeys(["cuda.h", "cuda_runtime.h"], "#include <math.h>\n#include <limits.h>"),
    **dict.fromkeys(["stdio.h", "stdlib.h"], "#include <stddef.h>"),
    **dict.fromkeys(["stdint.h", "inttypes.h"], "#include <cuda/std/cstdint>"),
    **dict.fromkeys(["limits.h", "climits"], "#include <cuda/std/climits>"),
    **dict.fromkeys(["float.h", "cfloat"], "#include <cuda/std/cfloat>"),
    **{name: _from_cuda_std(name) for name in _CXX_HEADERS.split()},
    "stddef.h": _defined(NULL="0"),
    "math.h": _MATH_CONSTANTS,
    "cmath": "#include <math.h>\n" + _in_std(_MATH_FUNCTIONS),
    "cstddef": "#include <stddef.h>\n" + _in_std("size_t ptrdiff_t"),
    "cstdio": "#include <cstddef>\n" + _in_std("printf"),
    "cstdlib": "#include <cstddef>\n" + _in_std("abs malloc free"),
    "cstring": "#include <cstddef>\n" + _in_std("memcpy memset"),
}


class Headers:
    """The user's headers that a source may reach, whichever way its conditions go."""

    def __init__(self, code: str, options: Options, inputs: Inputs) -> None:
        self.texts = [without_comments(code)]  # the source, then each header
        self._found: set[str] = set()
        self._folders = [options.beside, *options.folders]
        self._inputs = inputs
        preincludes = "".join(f'#include "{name}"\n' for name in options.preincludes)
        pending = [(preincludes + self.texts[0], options.beside)]
        seen = set()
        while pending:
            text, beside = pending.pop()
            for quoted, angled, macro in _INCLUDE.findall(text):
                if macro:
                    inputs.complete = False
                elif found := self._read(quoted or angled, [beside] if quoted else []):
                    path, data = found
                    if (real := os.path.realpath(path)) not in seen:
                        seen.add(real)
                        self.texts.append(without_comments(decode(data)))
                        pending.append((self.texts[-1], os.path.dirname(path)))

    def _read(self, name: str, first: list[str]) -> tuple[str, bytes] | None:
        for folder in first + self._folders:
            path = os.path.join(folder, name)
            if (data := self._inputs.read_header(path)) is not None:
                self._found.add(name)
                return path, data
        return None

    def stand_ins(self) -> dict[str, str]:
        return {
            name: f"#pragma once\n{text}\n" for name, text in _STAND_INS.items() if name not in self._found
        }


def cuda_folders(inputs: Inputs) -> list[str]:
    from cuda import pathfinder

    folders = []
    for part in ("cudart", "cccl", "nvcc"):
        if folder := pathfinder.find_nvidia_header_directory(part):
            folders.append(folder)
            inputs.add_tool(os.path.join(folder, pathfinder.SUPPORTED_HEADERS_CTK[part]))
    return list(dict.fromkeys(folders))


def cupy_folders(inputs: Inputs) -> list[str]:
    package = importlib.util.find_spec("cupy")
    if package is None or package.origin is None:
        return []
    inputs.add_tool(package.origin)
    return [os.path.join(os.path.dirname(package.origin), "_core", "include")]
