"""Finds the regions that each access may be meant for, and its offset where there is just one.

This is a reading of intent, not a proof: the fence holds an access to these regions whatever it computes.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from arax_server.ptx import opcodes
from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import (
    ADDRESSES,
    LOCAL,
    PARAMS,
    REPORT,
    SHARED,
    TABLE,
    Builder,
    Const,
    Instruction,
    Operand,
    Region,
    Value,
)
from arax_server.ptx.ssa import definitions, insert_after

_LINEAR = ("phi", "mov", "selp", "add", "sub", "mad")
_SYMMETRIC = ("add", "and", "or", "xor", "min", "max")
_BY_SPACE = {"shared": (SHARED,), "local": (LOCAL,), "param": (PARAMS, LOCAL)}


class Targets(NamedTuple):
    regions: dict[Instruction, list[Region]]  # by access
    escaping: set[Region]  # their addresses may come back from memory


def _carriers(instruction: Instruction) -> list[int]:
    """The positions of the sources that, as pointers, make the result one."""
    op, count = instruction.op, len(instruction.sources)
    if op == "phi":
        return list(range(count))
    if len(instruction.results) != 1 or not instruction.types or instruction.pick("sat", "hi"):
        return []
    if op in ("mov", "selp"):
        return [0, 1] if op == "selp" else [0] * (count == 1)
    if any(each not in ("b32", "u32", "s32", "b64", "u64", "s64") for each in instruction.types):
        return []
    carried = {"sub": (0,), "cvt": (0,), "mad": (2,)} | dict.fromkeys(_SYMMETRIC, (0, 1))
    return [position for position in carried.get(op, ()) if position < count]


class _Origins:
    def __init__(self, flow: Flow) -> None:
        self.defined_by = definitions(flow)
        self.instructions = [each for block in flow.order for each in block.phis + block.instructions]
        self.carriers = {each: _carriers(each) for each in self.instructions}
        self._regions: dict[Operand, frozenset[Region]] = {}
        self._unknown: set[Operand] = set()  # may hold an address that came from elsewhere
        self._users = defaultdict(list)
        for instruction in self.instructions:
            for value in instruction.uses():
                self._users[value].append(instruction)
        self._settle(self._find_regions)
        self._settle(self._find_unknown)

    def regions(self, operand: Operand) -> frozenset[Region]:
        return self._regions.get(operand, frozenset())

    def is_certain(self, operand: Operand) -> bool:
        return bool(self.regions(operand)) and operand not in self._unknown

    def carried(self, instruction: Instruction) -> list[Operand]:
        return [instruction.sources[position] for position in self.carriers[instruction]]

    def _settle(self, changes: Callable[[Instruction], bool]) -> None:
        work = self.instructions[::-1]
        while work:
            instruction = work.pop()
            if instruction.results and changes(instruction):
                work += [user for result in instruction.results for user in self._users[result]]

    def _find_regions(self, instruction: Instruction) -> bool:
        result = instruction.results[0]
        found = frozenset([instruction.region] if instruction.op == "address" and instruction.region else [])
        found = found.union(*map(self.regions, self.carried(instruction)))
        if result.width < 64:
            found = frozenset(each for each in found if each in ADDRESSES)
        changed = found != self.regions(result)
        self._regions[result] = found
        return changed

    def _find_unknown(self, instruction: Instruction) -> bool:
        carried = self.carried(instruction)
        if instruction.op == "address" or instruction.results[0] in self._unknown:
            return False
        if instruction.op not in ("phi", "selp"):
            carried = [each for each in carried if self.regions(each)] or carried
        if carried and self._unknown.isdisjoint(carried):
            return False
        self._unknown.update(instruction.results)
        return True

    def escaping(self) -> set[Region]:
        found: set[Region] = set()
        for instruction in self.instructions:
            kept = [0] if opcodes.is_access(instruction) else self.carriers[instruction]
            if instruction.op in ("setp", "set", "sub") and len(instruction.results) == 1:
                continue
            for position, source in enumerate(instruction.sources):
                survives = self.regions(instruction.results[0]) if self.carriers[instruction] else None
                if position not in kept:
                    found |= self.regions(source)
                elif survives is not None:
                    found |= self.regions(source) - survives
        return found


def find_targets(flow: Flow, pointers: int) -> Targets:
    """An access with one region gets it, and an offset in place of its address."""
    origins = _Origins(flow)
    escaping, targets = origins.escaping(), {}
    for access in filter(opcodes.is_access, origins.instructions):
        address, space = access.sources[0], access.pick(*opcodes.SPACES).partition("::")[0]
        regions = set(origins.regions(address))
        if not origins.is_certain(address):
            regions |= {TABLE} | {each for each in escaping if each in ADDRESSES}
        if space in _BY_SPACE:
            regions = regions.intersection(_BY_SPACE[space]) or {_BY_SPACE[space][0]}
        elif space:
            regions = {each for each in regions if each not in ADDRESSES}
        if access.op not in ("ld", "st"):
            regions -= {LOCAL, PARAMS}
        if access.op in ("ldmatrix", "stmatrix"):
            regions = {SHARED}
        targets[access] = sorted(regions - {PARAMS} if opcodes.writes(access) else regions) or [TABLE]
        if PARAMS in regions:
            escaping |= {Region("global", index) for index in range(pointers)}
    offsets = _Offsets(origins)
    for access, found in targets.items():
        if len(found) == 1 and found != [TABLE]:
            access.sources[0], access.region = offsets.of(access.sources[0], found[0]), found[0]
    offsets.insert(flow)
    return Targets(targets, escaping - {REPORT})


class _Offsets:
    """Repeats the arithmetic on a pointer from zero, so that its logical address is seldom needed."""

    def __init__(self, origins: _Origins) -> None:
        self._origins = origins
        self._known: dict[tuple[Value, Region], Value] = {}
        self._work: list[tuple[Value, Region]] = []
        self._after: defaultdict[Instruction, list[Instruction]] = defaultdict(list)

    def of(self, pointer: Operand, region: Region) -> Operand:
        if isinstance(pointer, Const):
            return Const(pointer.as_type("b64") - ADDRESSES.get(region, 1 << 62))
        if (pointer, region) not in self._known:
            self._known[pointer, region] = Value(f"b{pointer.width}")
            self._work.append((pointer, region))
        return self._known[pointer, region]

    def insert(self, flow: Flow) -> None:
        while self._work:
            self._define(*self._work.pop())
        insert_after(flow, self._after)

    def _define(self, pointer: Value, region: Region) -> None:
        origins, offset = self._origins, self._known[pointer, region]
        maker = origins.defined_by[pointer]
        build, kind = Builder(self._after[maker]), f"u{pointer.width}"
        if maker.op == "address" and maker.region == region:
            build.add(f"mov.{kind}", [offset], maker.sources[0])
            return
        positions = [i for i in origins.carriers[maker] if origins.regions(maker.sources[i]) == {region}]
        expected = len(origins.carriers[maker]) if maker.op in ("phi", "selp") else 1
        narrows = maker.op == "cvt" and maker.types[0].endswith("32") and pointer.width == 32
        if (maker.op in _LINEAR or narrows) and len(positions) == expected:
            sources = [
                self.of(each, region) if i in positions else each for i, each in enumerate(maker.sources)
            ]
            build.add(maker.name, [offset], *sources)
            return
        build.add(f"sub.{kind}", [offset], pointer, build(f"address.{kind}", 0, region=region))
