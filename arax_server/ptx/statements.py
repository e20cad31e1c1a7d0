"""Parses a function's body into statements whose names are resolved."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from arax_server.ptx.ir import WIDTHS, Const, PtxError, Value
from arax_server.ptx.module import IDENTIFIER, Function, Module, Variable, parse_literal, parse_variable

_ITEM = re.compile(
    rf"\s*+(?:(?P<brace>[{{}}])|(?P<label>{IDENTIFIER})\s*+:(?!:)|\.loc\s++(?P<loc>[^\n]*+)"
    r"|(?P<directive>\.[^;]*+);"
    rf"|(?:@(?P<guard>!?{IDENTIFIER})\s*+)?(?P<name>[a-z]\w*+(?:\.\w++(?:::\w++)*+)*+)(?P<operands>[^;]*+);"
    r"|;|(?P<done>\Z))",
    re.ASCII,
)
_REGISTERS = re.compile(
    rf"\.reg\s*+\.(\w++)\s++((?:{IDENTIFIER}\s*+(?:<\d{{1,9}}>\s*+)?(?:,\s*+)?)++)", re.ASCII
)
_GROUP = re.compile(r"(\[[^\]]*+\]|\{[^}]*+\}|\([^)]*+\)|[^,\[{(]++)(?:,|\Z)")
_SUM = re.compile(rf"({IDENTIFIER}|\w++)(?:\+?(-?\w++)|\[(\d{{1,19}})\])?", re.ASCII)
_MOST_SCOPES = 200


@dataclass(eq=False, slots=True)
class Label:
    name: str
    scope: _Scope
    targets: list[Label] = field(default_factory=list)  # of a .branchtargets

    def resolved(self) -> Label:
        """A jump may come before its label, so it is looked up once the whole body is read."""
        scope: _Scope | None = self.scope
        while scope and self.name not in scope.labels:
            scope = scope.outer
        if scope is None:
            raise PtxError(f"invalid PTX: {self.name} is not declared")
        return scope.labels[self.name]


class Special(NamedTuple):
    name: str


class Not(NamedTuple):
    predicate: Term


class Place(NamedTuple):
    """An address: a variable or a register, plus a number."""

    base: Term
    offset: int


Term = Value | Const | Variable | Function | Label | Special | Not | Place


class Group(NamedTuple):
    brackets: str  # "[", "{", "(", "|", or nothing
    terms: list[Term]


class Statement(NamedTuple):
    op: str
    modifiers: tuple[str, ...]
    operands: list[Group]
    guard: Term | None
    place: str


class Body(NamedTuple):
    items: list[Statement | Label]
    parameters: list[Variable | Value]
    returns: list[Variable | Value]


class _Scope:
    def __init__(self, outer: _Scope | None) -> None:
        self.outer = outer
        self.depth: int = outer.depth + 1 if outer else 0
        self.names: dict[str, Value | Variable] = {}
        self.series: dict[str, tuple[str, int]] = {}  # %r<5>: type and count
        self.labels: dict[str, Label] = {}

    def declare(self, variable: Variable) -> Value | Variable:
        self.names[variable.name] = Value(variable.type) if variable.space == "reg" else variable
        return self.names[variable.name]

    def find(self, name: str) -> Value | Variable | None:
        if name not in self.names:
            stem = name.rstrip("0123456789")
            declared, count = self.series.get(stem, ("", 0))
            if stem == name or int(name[len(stem) :]) >= count:
                return self.outer.find(name) if self.outer else None
            self.names[name] = Value(declared)
        return self.names[name]


class _Reader:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.scope = _Scope(None)
        self.items: list[Statement | Label] = []
        self.source_line = ""

    def read(self, found: re.Match[str], line: int) -> None:
        if found["name"]:
            op, *modifiers = found["name"].split(".")
            guard = self._term(found["guard"]) if found["guard"] else None
            place = self.source_line or f"line {line} of the PTX"
            if op in ("tex", "tld4", "txq", "suld", "sust", "sured", "suq"):
                self.items.append(Statement(op, tuple(modifiers), [], guard, place))
            else:
                self.items.append(
                    Statement(op, tuple(modifiers), self._groups(found["operands"]), guard, place)
                )
        elif found["label"]:
            self.scope.labels[found["label"]] = label = Label(found["label"], self.scope)
            self.items.append(label)
        elif found["directive"]:
            self._directive(found["directive"])
        elif found["loc"]:
            file, number = found["loc"].split()[:2]
            self.source_line = f"{self.module.files.get(file, 'the source')}:{int(number)}"
        elif found["brace"] == "{" and self.scope.depth < _MOST_SCOPES:
            self.scope = _Scope(self.scope)
        elif found["brace"]:
            if found["brace"] == "{" or self.scope.outer is None:
                raise ValueError("braces are unbalanced, or too deep")
            self.scope = self.scope.outer

    def _directive(self, text: str) -> None:
        label = self.items[-1] if self.items else None
        if (registers := _REGISTERS.fullmatch(text)) and registers[1] in WIDTHS:
            for name, count in re.findall(rf"({IDENTIFIER})\s*(?:<(\d+)>)?", registers[2]):
                if count:
                    self.scope.series[name] = registers[1], int(count)
                else:
                    self.scope.names[name] = Value(registers[1])
        elif text.startswith(".pragma"):
            if "nounroll" in text:
                self.items.append(Statement("nounroll", (), [], None, ""))
        elif text.startswith(".branchtargets") and isinstance(label, Label):
            label.targets = [Label(name, self.scope) for name in re.findall(IDENTIFIER, text[14:])]
        elif not text.startswith((".callprototype", ".calltargets")):
            variable = parse_variable(text)
            if variable.space not in ("param", "local", "shared"):
                raise ValueError(f"cannot declare {variable.name} here")
            self.scope.declare(variable)

    def _groups(self, text: str) -> list[Group]:
        text, position, groups = "".join(text.split()), 0, []
        while position < len(text):
            found = _GROUP.match(text, position)
            if found is None:
                raise ValueError(f"cannot read the operands {text[:60]!r}")
            item, position = found[1], found.end()
            if item[0] in "[{(":
                groups.append(Group(item[0], [self._term(each) for each in item[1:-1].split(",") if each]))
            else:
                groups.append(Group("|" * ("|" in item), [self._term(each) for each in item.split("|")]))
        return groups

    def _term(self, text: str) -> Term:
        if found := self.scope.find(text) or parse_literal(text):
            return found
        if known := self.module.variables.get(text) or self.module.functions.get(text):
            return known
        if text == "_":
            return Value("_")
        if text == "WARP_SZ":
            return Const(32)
        if text.startswith("%") and re.fullmatch(r"%\w+(\.[xyz])?", text):
            return Special(text[1:])
        if text.startswith("!") and not text.startswith("!!"):
            return Not(self._term(text[1:]))
        parts = _SUM.fullmatch(text)
        if parts and parts[1] == text:
            return Label(text, self.scope)
        if parts and (offset := parse_literal(parts[2] or parts[3])):
            base = self._term(parts[1])
            scale = WIDTHS[base.type] // 8 if parts[3] and isinstance(base, Variable) else 1
            return Place(base, offset.bits * scale)
        raise ValueError(f"cannot read the operand {text[:60]!r}")


def parse_body(module: Module, function: Function) -> Body:
    reader, text = _Reader(module), function.body or ""
    parameters = [reader.scope.declare(each) for each in function.parameters]
    returns = [reader.scope.declare(each) for each in function.returns]
    position, line = 0, function.line
    while (found := _ITEM.match(text, position)) is None or found["done"] is None:
        end = found.end() if found else len(text) - len(text[position:].lstrip())
        line, position = line + text.count("\n", position, end), end
        try:
            if found is None:
                raise ValueError(f"cannot read {text[end : end + 40].splitlines()[0]!r}")
            reader.read(found, line)
        except ValueError as error:
            raise PtxError(f"invalid PTX at line {line}: {error}") from None
    return Body(reader.items, parameters, returns)
