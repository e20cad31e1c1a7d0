"""Registers and numbers as C expressions."""

from collections.abc import Container, Iterable

from arax_server.ptx.ir import WIDTHS, Const, Instruction, Operand, PtxError, Value

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_OTHERS = {"pred": "bool", "f32": "float", "f64": "double"}


def unsupported(instruction: Instruction) -> PtxError:
    return instruction.error("only NVIDIA GPUs have this instruction")


def allow(instruction: Instruction, modifiers: Iterable[str]) -> None:
    """A modifier that the translation does not know could change the result."""
    if not {*instruction.modifiers} <= {*modifiers, *WIDTHS}:
        raise unsupported(instruction)


def c_type(kind: str) -> str:
    """Half precision is held as its bits."""
    return _OTHERS.get(kind) or "u" * (kind[0] != "s") + _INTEGERS[WIDTHS[kind]]


def reinterpreted(expression: str, old: str, new: str) -> str:
    """Cuts it, or extends it as the old type's sign says."""
    if c_type(old) == c_type(new):
        return expression
    if old in ("f32", "f64"):
        expression = f"as_{c_type('b' + old[1:])}({expression})"
    if new in ("f32", "f64"):
        return f"as_{c_type(new)}(({c_type('b' + new[1:])}){expression})"
    return f"({c_type(new)}){expression}"


class Registers:
    """Those that are `kept` are fields of the thread's `own` struct, and the others plain variables."""

    def __init__(self, kept: Container[Value] = ()) -> None:
        self._kept = kept
        self._names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        return "own->" * (value in self._kept) + self._names.setdefault(value, f"r{len(self._names)}")

    def fields(self) -> list[str]:
        return [f"{c_type(value.type)} {name};" for value, name in self._names.items() if value in self._kept]

    def variables(self) -> list[str]:
        return [f"{c_type(v.type)} {name} = 0;" for v, name in self._names.items() if v not in self._kept]

    def read(self, operand: Operand, kind: str) -> str:
        if not isinstance(operand, Const):
            return reinterpreted(self.name(operand), operand.type, kind)
        if kind == "pred":
            return "true" if operand.bits else "false"
        width = 64 if WIDTHS[kind] == 64 else 32
        return reinterpreted(f"{operand.as_type(kind)}{'ul' if width == 64 else 'u'}", f"b{width}", kind)

    def write(self, value: Value, kind: str, expression: str) -> str:
        if value.type == "_":
            return f"(void)({expression});"
        return f"{self.name(value)} = {reinterpreted(f'({c_type(kind)})({expression})', kind, value.type)};"
