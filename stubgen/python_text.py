"""Lays out Python as `ruff format` would leave it, at any line length from 88 up."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from stubgen.model import Stub

MARK = "Made by `arax stubgen`: run it again rather than edit this file."

_WIDTH = 88
_INDENT = "    "


class Group(NamedTuple):
    """Items in brackets: on one line, or else one to a line, held there by a trailing comma."""

    opening: str
    items: Sequence["str | Group"]
    closing: str

    def __str__(self) -> str:
        return self.opening + ", ".join(map(str, self.items)) + self.closing

    def lines(self, depth: int = 0, after: str = "") -> list[str]:
        indent = _INDENT * depth
        if len(whole := f"{indent}{self}{after}") <= _WIDTH:
            return [whole]
        lines = [indent + self.opening]
        for item in self.items:
            lines += [f"{indent}{_INDENT}{item},"] if isinstance(item, str) else item.lines(depth + 1, ",")
        return [*lines, indent + self.closing + after]


def tuple_of(before: str, items: Sequence[str]) -> Group:
    return Group(f"{before}(", items, ",)" if len(items) == 1 else ")")


def quoted(text: str) -> str:
    return json.dumps(text)


def docstring(paragraphs: Sequence[str], depth: int = 0) -> list[str]:
    """Whatever the text holds, it stays text."""
    indent = _INDENT * depth
    lines: list[str] = []
    for paragraph in paragraphs:
        harmless = re.sub(r'[^ -~]|["\\]', "?", paragraph)
        lines += ["", *textwrap.wrap(harmless, _WIDTH - len(indent) - 6, break_on_hyphens=False)]
    text = '"""' + "\n".join(lines[1:]) + ('"""' if len(lines) == 2 else '\n"""')
    return textwrap.indent(text, indent).split("\n")


def heading(stub: Stub) -> list[str]:
    return docstring([f"The kernels of {stub.origin}.", MARK])


def beside(stub: Stub, unit: int, before: str = "") -> Group:
    """The path of a unit's PTX."""
    return Group(f"{before}Path(__file__).with_name(", [quoted(stub.ptx_file(unit))], ")")


def module(lines: list[str]) -> str:
    return "\n".join(lines) + "\n"


def ptx_files(stub: Stub) -> dict[str, str]:
    return {stub.ptx_file(unit): f"// {MARK}\n{text}" for unit, text in stub.units.items()}
