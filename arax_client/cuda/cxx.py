"""C++ names and types, as the demangler spells them."""

import ctypes
import functools
import re
from typing import NamedTuple

_NUMBERS = {
    "bool": "b1", "char": "i1", "signed char": "i1", "unsigned char": "u1", "short": "i2",
    "unsigned short": "u2", "int": "i4", "unsigned int": "u4", "long": "i8", "unsigned long": "u8",
    "long long": "i8", "unsigned long long": "u8", "float": "f4", "double": "f8", "char8_t": "u1",
    "char16_t": "u2", "char32_t": "u4", "wchar_t": "i4", "__half": "f2", "_Float16": "f2",
    "float16": "f2",  # CuPy's
}  # fmt: skip
_VECTOR = re.compile(r"(u(?=[csil]))?(char|short|int|long|longlong|float|double|__half)([1-4])(?:_(16|32)a)?")
_COMPLEX = re.compile(r"(?:(?:thrust|cuda|std)::(?:\w++::)*+)?complex<(float|double)>")
# The scopes that the compiler invents for what is private to a unit, and CCCL's versioned ones.
_PRIVATE_SCOPE = re.compile(r"\(anonymous namespace\)::|\b_(?:INTERNAL|GLOBAL__N|V_\d++_SM)_\w++::")
_RELOCATED_STATIC = re.compile(r"__nv_static_(\d{1,4})_")


class Element(NamedTuple):
    dtype: str
    lanes: int = 1
    alignment: int = 1  # in elements
    is_complex: bool = False

    @property
    def nbytes(self) -> int:
        return int(self.dtype[1:]) * self.lanes


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL("libstdc++.so.6")
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


def demangle(symbol: str) -> str:
    """A symbol that is not mangled, or not validly, comes back as it is."""
    if relocated := _RELOCATED_STATIC.match(symbol):  # then so many characters that name the unit, and "_"
        symbol = symbol[relocated.end() + int(relocated[1]) + 1 :] or symbol
    if not symbol.startswith("_Z"):
        return symbol
    text = ctypes.c_void_p(_runtime().__cxa_demangle(symbol.encode(), None, None, None))
    if not text:
        return symbol
    try:
        return _PRIVATE_SCOPE.sub("", ctypes.string_at(text).decode(errors="replace"))
    finally:
        _runtime().free(text)


def split_list(text: str) -> list[str]:
    """Splits at the commas that are not in brackets."""
    items = []
    depth = angles = start = 0
    for mark in re.finditer(r"<<|->|[][(){}<>,]", text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if not depth:
            angles = max(0, angles + (mark[0] == "<") - (mark[0] == ">"))
            if mark[0] == "," and not angles:
                items.append(text[start : mark.start()].strip())
                start = mark.end()
    last = text[start:].strip()
    return [*items, last] if items or last not in ("", "void") else []


def split_function(text: str) -> tuple[str, list[str] | None]:
    """`void f<int>(int*, long)` gives `f<int>` and the two types. What is no function has None for them."""
    if (opening := _opening(text, "(", ")")) is None:
        return text, None
    name = text[:opening]
    if (arguments := _opening(name, "<", ">")) is not None:  # only a template shows its return type
        name = name[:arguments].rpartition(" ")[2] + name[arguments:]
    return name, split_list(text[opening + 1 : -1])


def _opening(text: str, left: str, right: str) -> int | None:
    """Where the bracket that ends the text opens."""
    depth = 0
    for index in reversed(range(len(text) if text.endswith(right) else 0)):
        depth += (text[index] == right) - (text[index] == left)
        if not depth:
            return index
    return None


def unqualified(declared: str) -> str:
    words = declared.replace("*", "* ").split()
    kept = [word for word in words if word not in ("const", "volatile", "restrict", "__restrict")]
    return " ".join(kept).replace("* *", "**")


def pointee(declared: str) -> str | None:
    """What a pointer or a reference leads to, less any array sizes. None for a value."""
    declared = unqualified(declared)
    if declared.endswith(("*", "&")):
        return None if declared.endswith("::*") else unqualified(declared[:-1].removesuffix("&"))
    if nested := re.match(r"([^<(]*+(?:<[^()]*>[^<(]*+)?)\([*&]( ?\) ?\[)?", declared):
        return nested[1].strip() if nested[2] else "void"  # to an array, else to a function or a pointer
    return None


def element(declared: str) -> Element | None:
    """How NumPy holds a number, a built-in vector or a complex number."""
    declared = unqualified(declared)
    if declared in _NUMBERS:
        return Element(_NUMBERS[declared])
    if match := _COMPLEX.fullmatch(declared):
        return Element(_NUMBERS[match[1]], 2, 2, is_complex=True)
    if match := _VECTOR.fullmatch("uint3" if declared == "dim3" else declared):
        dtype = _NUMBERS[match[2].replace("longlong", "long")]
        lanes, size = int(match[3]), int(dtype[1:])
        alignment = 1 if lanes == 3 else min(lanes, int(match[4] or 16) // size)
        return Element(f"u{size}" if match[1] else dtype, lanes, alignment)
    return None
