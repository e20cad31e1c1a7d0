"""The form in which a kernel is analysed and rewritten: PTX's own instructions, in basic blocks."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

WIDTHS = {
    **{kind + str(bits): bits for kind in "bus" for bits in (8, 16, 32, 64)},
    "pred": 1, "b128": 128, "f16": 16, "bf16": 16, "f32": 32, "f64": 64, "tf32": 32,
    "f16x2": 32, "bf16x2": 32, "s16x2": 32, "u16x2": 32,
}  # fmt: skip

_new_number = itertools.count().__next__


class PtxError(Exception):
    """The PTX is invalid, or asks for something that cannot be done. The message is for the user."""


class Value:
    """A register. Its type is "pred", "f32", "f64", or "b" and a width; "_" discards a result."""

    __slots__ = ("number", "type")

    def __init__(self, declared: str) -> None:
        self.number = _new_number()
        plain = declared in ("pred", "f32", "f64", "_")
        self.type = declared if plain else f"b{max(WIDTHS[declared], 16)}"

    @property
    def width(self) -> int:
        return WIDTHS.get(self.type, 128)

    def __hash__(self) -> int:
        return self.number


class Const(NamedTuple):
    bits: int
    written_as: str = ""  # "f32" or "f64" for a floating-point literal

    def as_type(self, wanted: str) -> int:
        """Its bits, where an operand of that type is wanted."""
        if wanted in ("f32", "f64") and wanted != self.written_as:
            return float_bits(self.number(), wanted)
        return int(self.bits != 0) if wanted == "pred" else self.bits & ((1 << WIDTHS[wanted]) - 1)

    def number(self) -> float:
        if not self.written_as:
            return float(self.bits)
        data = self.bits.to_bytes(WIDTHS[self.written_as] // 8, "little")
        return float(struct.unpack("<f" if self.written_as == "f32" else "<d", data)[0])


def float_bits(number: float, kind: str) -> int:
    try:
        return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", number), "little")
    except OverflowError:
        return float_bits(math.copysign(math.inf, number), kind)


Operand = Value | Const


class Region(NamedTuple):
    """A range of memory that an access may stay within."""

    space: str  # global, shared, local or param; table, for any buffer with an address; or report
    index_: int = 0  # of a global one, among the kernel's windows

    def start_input(self) -> Input | None:
        """The region is passed as the memory that it lies in, and if need be where it starts there."""
        return (
            Input("start", self.index_)
            if self.space == "global"
            else Input("slot")
            if self == REPORT
            else None
        )


SHARED, LOCAL, PARAMS = Region("shared"), Region("local"), Region("param")
TABLE, REPORT = Region("table"), Region("report")
# Where a kernel believes these to be, as generic addresses too. Buffers lie far above.
ADDRESSES = {SHARED: 1 << 24, LOCAL: 2 << 24, PARAMS: 3 << 24, REPORT: 4 << 24}
REGION_SPAN = 1 << 24


class Input(NamedTuple):
    """A value that the launch supplies: a special register, or an argument of the rewritten kernel."""

    kind: str
    index_: int = 0
    type: str = "b64"


@dataclass(eq=False, slots=True)
class Instruction:
    """Beside PTX's there are `phi`, `input`, `special`, `address` (of a place in `region`) and `fail`."""

    op: str
    modifiers: tuple[str, ...] = ()
    results: list[Value] = field(default_factory=list)
    sources: list[Operand] = field(default_factory=list)  # an address comes first
    form: str = ""  # how the operands are written, as in "{r[0]}|{r[1]}, {s[0]}"; empty for a plain list
    place: str = ""
    guard: Value | None = None
    is_rare: bool = False  # it hardly ever runs
    region: Region | None = None  # once set on an access, its address is an offset into this
    scale: int = 1  # the bytes in each unit of that offset
    input: Input | None = None
    site: int = 0  # of an access or a `fail`: what a fault there is reported as
    message: str = ""  # of a `fail`

    @property
    def name(self) -> str:
        return ".".join((self.op, *self.modifiers))

    @property
    def types(self) -> list[str]:
        return [each for each in self.modifiers if each in WIDTHS]

    def pick(self, *choices: str) -> str:
        """Whichever of these modifiers it has, or nothing."""
        return next((each for each in self.modifiers if each in choices), "")

    def uses(self) -> Iterator[Value]:
        yield from (each for each in self.sources if isinstance(each, Value))
        if self.guard:
            yield self.guard

    def error(self, why: str) -> PtxError:
        return PtxError(f"{self.name}{self.place and f' at {self.place}'}: {why}")


@dataclass(eq=False, slots=True)
class Block:
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)  # with a condition: if it holds, and if not
    condition: Value | None = None
    predecessors: list[Block] = field(default_factory=list)  # in the order of each phi's sources
    phis: list[Instruction] = field(default_factory=list)
    aborts: bool = False  # the task has failed by the end of this block
    rolled: bool = False  # the compiler asked that its loop not be unrolled

    def jump(self, *targets: Block, condition: Value | None = None) -> None:
        self.successors, self.condition = list(targets), condition
        for target in targets:
            target.predecessors.append(self)

    def split(self, index: int) -> Block:
        """Moves the instructions from `index` on, and the way out, to a new block that nothing leads to."""
        rest = Block(self.instructions[index:], self.successors, self.condition, aborts=self.aborts)
        for successor in self.successors:
            successor.predecessors[successor.predecessors.index(self)] = rest
        del self.instructions[index:]
        self.successors, self.condition, self.aborts = [], None, False
        return rest


class Builder:
    """Appends instructions to a list."""

    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions

    def add(
        self,
        name: str,
        results: Iterable[Value],
        *sources: Operand | int,
        guard: Value | None = None,
        region: Region | None = None,
    ) -> Instruction:
        op, *modifiers = name.split(".")
        operands = [Const(each) if isinstance(each, int) else each for each in sources]
        instruction = Instruction(op, tuple(modifiers), list(results), operands, guard=guard, region=region)
        self.instructions.append(instruction)
        return instruction

    def __call__(self, name: str, *sources: Operand | int, region: Region | None = None) -> Value:
        """The instruction's one result, of its first type."""
        first_type = next(each for each in name.split(".") if each in WIDTHS)
        result = Value("pred" if name.startswith("setp") else first_type)
        self.add(name, [result], *sources, region=region)
        return result

    def input(self, wanted: Input) -> Value:
        value = self(f"input.{wanted.type}")
        self.instructions[-1].input = wanted
        return value

    def widened(self, operand: Operand) -> Operand:
        if isinstance(operand, Value) and operand.width < 64:
            return self(f"cvt.u64.u{operand.width}", operand)
        return operand
