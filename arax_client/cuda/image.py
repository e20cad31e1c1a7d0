"""The PTX of a module, and the kernels and variables in it."""

from collections.abc import Sequence
from typing import TypeVar

import msgspec

from arax_client.errors import CompileError
from arax_client.signature import Parameter

_MOST_LISTED = 30


class Entry(msgspec.Struct, frozen=True):
    symbol: str  # the .entry name in the PTX
    name: str  # as a person would write it: "saxpy", "ns::scale<float>"
    unit: int  # index into Image.units
    parameters: tuple[Parameter, ...]  # one for each .param, in order
    typed: bool  # False when only the PTX's own .param types are known

    def __str__(self) -> str:
        return f"{self.name}({', '.join(parameter.declared for parameter in self.parameters)})"


class Variable(msgspec.Struct, frozen=True):
    """A __device__, __constant__ or __managed__ variable. One of unknown type is a row of "u1"."""

    symbol: str
    name: str
    unit: int
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.name


_Member = TypeVar("_Member", Entry, Variable)


class Image(msgspec.Struct):
    units: list[str]  # PTX text, one for each translation unit
    entries: list[Entry]
    variables: list[Variable]
    log: str  # the compiler's warnings
    expressions: dict[str, str] = {}  # the symbol of each name expression

    def entry(self, name: str) -> Entry:
        """The kernel with this name expression, symbol, C++ name, or C++ name and parameter types."""
        return _find("kernel", self.entries, self.expressions.get(name, name))

    def variable(self, name: str) -> Variable:
        return _find("variable", self.variables, self.expressions.get(name, name))


def _find(what: str, members: Sequence[_Member], name: str) -> _Member:
    wanted = _squeezed(name)
    found = (
        [each for each in members if each.symbol == name]
        or [each for each in members if wanted in (_squeezed(each.name), _squeezed(str(each)))]
        or [each for each in members if f"::{_squeezed(each.name)}".endswith(f"::{wanted}")]
        or [each for each in members if f"::{each.name.partition('<')[0]}".endswith(f"::{wanted}")]
    )
    # Every unit that uses a template holds its own copy of the same kernel.
    copies = what == "kernel" and "<" in "".join(each.name for each in found[:1])
    if len(found) == 1 or (copies and len({each.symbol for each in found}) == 1):
        return found[0]
    if found:
        choices = [f"{each}, symbol {each.symbol} in unit {each.unit}" for each in found]
        raise CompileError(f"{name!r} could be any of these {what}s:{_listed(choices)}")
    there = f"The module has:{_listed(list(map(str, members)))}" if members else "The module has none."
    hint = "\nA template is compiled only when name_expressions lists it." if "<" in name else ""
    raise CompileError(f"there is no {what} named {name!r}. {there}{hint}")


def _squeezed(name: str) -> str:
    return "".join(name.split()).removeprefix("&").removeprefix("::")


def _listed(lines: list[str]) -> str:
    rest = [f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else []
    return "".join(f"\n  {line}" for line in lines[:_MOST_LISTED] + rest)
