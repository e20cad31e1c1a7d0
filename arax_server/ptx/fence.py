"""Rewrites a kernel so that it cannot leave its memory, and can be stopped.

An access that fails its check touches nothing, and a load gives zero. The thread carries on, so its
barriers still match, and reports its first fault when it ends. A loop that may not end looks at the report
now and then, and leaves once anything is written there.
"""

import dataclasses
import re

from arax_client.protocol import FIRST_ADDRESS, SLOT_BITS
from arax_server.ptx import opcodes, printf, ssa
from arax_server.ptx.facts import FAULT_OFFSET_AT, FORGIVEN_AT, REPORT_BYTES, UNREAD_AT, Assumptions
from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import (
    ADDRESSES,
    LOCAL,
    PARAMS,
    REPORT,
    SHARED,
    TABLE,
    WIDTHS,
    Block,
    Builder,
    Const,
    Input,
    Instruction,
    Operand,
    Region,
    Value,
)
from arax_server.ptx.kernel import Kernel, constant

DIRECTORY = Region("directory")  # of the table: for each slot of addresses, where its buffer is
DIRECTORY_ROW = 32  # bytes: the buffer's address, its size, and its offset in TABLE
POLL_EVERY = 256  # rounds


def fence(kernel: Kernel, assumptions: Assumptions) -> None:
    """Changes the kernel in place. Afterwards each access has a region, and a 64-bit offset into it."""
    _Fence(kernel, assumptions).apply()


class _Fence:
    def __init__(self, kernel: Kernel, assumptions: Assumptions) -> None:
        self._kernel, self._assumptions = kernel, assumptions
        self._defined_by = ssa.definitions(kernel.flow)
        self._prologue = Builder([])
        self._inputs: dict[Input, Value] = {}
        self._limits: dict[tuple[Region, int], Value] = {}
        self._first: dict[
            int, tuple[Value, Value]
        ] = {}  # the site and offset of a thread's, by place in the report

    def apply(self) -> None:
        kernel, flow = self._kernel, self._kernel.flow
        for block in flow.order:
            instructions, block.instructions = block.instructions, []
            for instruction in instructions:
                self._rewrite(instruction, Builder(block.instructions))
        polled = [loop for number, loop in enumerate(flow.loops) if number not in self._assumptions.loops]
        nesting = {outer for loop in polled for outer in flow.loops_around(loop.header)[1:]}
        for loop in polled:
            # Counting afresh each time is cheaper, as all threads then have the same count.
            start = self._prologue if loop in nesting else Builder(loop.header.predecessors[0].instructions)
            self._poll(loop.latches[0], start("mov.u32", POLL_EVERY))
        for source, _ in () if flow.reducible else flow.retreating:
            self._poll(source, self._prologue("mov.u32", POLL_EVERY))
        for place, (site, offset) in self._first.items():
            _report(place, site, offset, Builder(kernel.exit.instructions))
        flow.order[0].instructions[:0] = self._prologue.instructions
        kernel.flow = Flow(flow.order[0])
        ssa.remove_unused(kernel.flow)

    def _input(self, kind: str, index: int = 0, width: str = "b64") -> Value:
        wanted = Input(kind, index, width)
        if wanted not in self._inputs:
            self._inputs[wanted] = self._prologue.input(wanted)
        return self._inputs[wanted]

    def _rewrite(self, instruction: Instruction, build: Builder) -> None:
        if opcodes.is_access(instruction):
            self._access(instruction, build)
        elif instruction.op == "fail":
            self._note(instruction.site, Const(0), build("mov.pred", 1), build)
        elif instruction.op == "address" and instruction.region:
            place = build("add.u64", self._address(instruction.region), instruction.sources[0])
            build.add(f"cvt.{instruction.types[0]}.u64", instruction.results, place)
        elif instruction.input and instruction.input.kind == "ctaid":
            axis = instruction.input.index_
            own, first = self._input("ctaid", axis, "b32"), self._input("first_block", axis, "b32")
            build.add("add.u32", instruction.results, own, first)
        else:
            build.instructions.append(instruction)

    def _address(self, region: Region) -> Operand:
        return Const(ADDRESSES[region]) if region in ADDRESSES else self._input("address", region.index_)

    def _static_size(self, region: Region) -> int:
        if region == REPORT:
            return printf.TEXT_AT + printf.CAPACITY if self._kernel.facts.prints else REPORT_BYTES
        return self._kernel.layout.sizes.get(region, 0)

    def _size(self, region: Region) -> Operand:
        if region.space == "global":
            return self._input("size", region.index_)
        if region == SHARED and self._kernel.layout.has_dynamic_shared:
            dynamic = self._prologue.widened(self._input("dynamic_shared", 0, "b32"))
            return self._prologue("add.u64", dynamic, self._static_size(region))
        return Const(self._static_size(region))

    def _is_fixed_inside(self, access: Instruction) -> bool:
        if access.region not in (SHARED, LOCAL, PARAMS) or access.op == "wmma":
            return False
        region, number = constant(access.sources[0], self._defined_by) or (access.region, 0)
        offset, nbytes = number * access.scale, opcodes.access_bytes(access)
        return (
            region is None
            and offset % nbytes == 0
            and 0 <= offset <= self._static_size(access.region) - nbytes
        )

    def _access(self, access: Instruction, build: Builder) -> None:
        nbytes, given = opcodes.access_bytes(access), access.sources[0]
        # Shared and local memory are small, so a negative offset is as wrong as a huge one.
        is_short = isinstance(given, Value) and given.width == 32 and access.region in (SHARED, LOCAL)
        given = build("cvt.s64.s32", given) if is_short else build.widened(given)
        if access.site in self._assumptions.sites or self._is_fixed_inside(access):
            access.sources[0] = given
            build.instructions.append(access)
            return
        index, given = given, build("mul.lo.u64", given, access.scale) if access.scale > 1 else given
        extent = _matrix_bytes(access, build) if access.op == "wmma" else None
        for result in access.results:
            if result.type != "_":
                build.add(f"mov.{result.type}", [result], 0)
        missing = build("mov.pred", 1)
        for region in self._kernel.targets.regions[access]:
            offset: Operand
            if region == TABLE:
                offset, fits = self._look_up(given, nbytes, extent, build)
            else:
                offset = given if access.region else build("sub.u64", given, self._address(region))
                fits = self._check(region, offset, nbytes, extent, build)
            if access.op not in ("ld", "st", "atom", "red"):  # a warp does these together or not at all
                fits = build("vote.sync.all.pred", fits, -1)
            fits = build("and.pred", fits, missing)
            sources = [index if access.region else offset, *access.sources[1:]]
            build.instructions.append(dataclasses.replace(access, sources=sources, guard=fits, region=region))
            missing = build("xor.pred", missing, fits)
        forgiven = self._kernel.facts.forgives_loads and access.op == "ld" and not opcodes.is_volatile(access)
        self._note(access.site, given, missing, build, FORGIVEN_AT * forgiven)

    def _check(
        self, region: Region, offset: Operand, nbytes: int, extent: Value | None, build: Builder
    ) -> Value:
        if not extent and (region, nbytes) not in self._limits:
            self._limits[region, nbytes] = _limit(self._size(region), Const(nbytes), self._prologue)
        limit = _limit(self._size(region), extent, build) if extent else self._limits[region, nbytes]
        placed = (
            build("add.u64", offset, self._input("start", region.index_))
            if region.space == "global"
            else offset
        )
        return _aligned(build("setp.lt.u64", offset, limit), placed, nbytes, build)

    def _look_up(
        self, address: Operand, nbytes: int, extent: Value | None, build: Builder
    ) -> tuple[Value, Value]:
        """The directory ends with an empty row, for addresses past its last slot."""
        slot = build("shr.u64", build("sub.u64", address, FIRST_ADDRESS), SLOT_BITS)
        row = build("mul.lo.u64", build("min.u64", slot, self._input("slots")), DIRECTORY_ROW)
        start, size, place = (
            build("ld.u64", build("add.u64", row, 8 * i), region=DIRECTORY) for i in range(3)
        )
        offset = build("sub.u64", address, start)
        inside = build("setp.lt.u64", offset, _limit(size, extent or Const(nbytes), build))
        return build("add.u64", place, offset), _aligned(inside, offset, nbytes, build)

    def _note(self, site: int, offset: Operand, failed: Value, build: Builder, place: int = 0) -> None:
        if place not in self._first:
            self._first[place] = self._prologue("mov.u32", 0), self._prologue("mov.u64", 0)
        first_site, first_offset = self._first[place]
        is_first = Value("pred")
        build.add("setp.eq.u32", [is_first], first_site, 0, guard=failed)
        build.add("selp.b64", [first_offset], offset, first_offset, is_first, guard=failed)
        build.add("selp.b32", [first_site], site, first_site, is_first, guard=failed)
        for instruction in build.instructions[-3:]:
            instruction.is_rare = True

    def _poll(self, latch: Block, countdown: Value) -> None:
        again, look, leave, stay = latch.split(len(latch.instructions)), Block(), Block(aborts=True), Block()
        build = Builder(latch.instructions)
        build.add("sub.u32", [countdown], countdown, 1)
        latch.jump(
            look, again, condition=build("setp.eq.u32", build("and.b32", countdown, POLL_EVERY - 1), 0)
        )
        build = Builder(look.instructions)
        trouble = build("or.b32", build("ld.volatile.u32", 0, region=REPORT), self._first.get(0, (0,))[0])
        look.instructions[0].is_rare = True
        look.jump(leave, stay, condition=build("setp.ne.u32", trouble, 0))
        stay.jump(again)
        leave.jump(self._kernel.exit)


def _report(place: int, site: Value, offset: Value, build: Builder) -> None:
    """The first thread to report is the one that is heard."""
    failed, earlier, is_first, where = (
        build("setp.ne.u32", site, 0),
        Value("b32"),
        Value("pred"),
        Value("b64"),
    )
    build.add("atom.cas.b32", [earlier], place, 0, site, guard=failed, region=REPORT).is_rare = True
    build.add("setp.eq.u32", [is_first], earlier, 0, guard=failed)
    build.add("selp.b64", [where], place + FAULT_OFFSET_AT, place + UNREAD_AT, is_first, guard=failed)
    build.add("st.u64", [], where, offset, guard=failed, region=REPORT)


def _limit(size: Operand, extent: Operand, build: Builder) -> Value:
    """The first offset at which that many bytes no longer fit."""
    return build("max.s64", build("sub.s64", build("add.s64", size, 1), extent), 0)


def _aligned(inside: Value, offset: Operand, nbytes: int, build: Builder) -> Value:
    if nbytes == 1:
        return inside
    return build("and.pred", inside, build("setp.eq.u64", build("and.b64", offset, nbytes - 1), 0))


def _matrix_bytes(access: Instruction, build: Builder) -> Value:
    """From the first element of a wmma fragment to its last. A stride that misaligns rows fits nowhere."""
    shape = re.search(r"\.m(\d+)n(\d+)k(\d+)", access.name)
    if shape is None or not (which := access.pick("a", "b", "c", "d")):
        raise access.error("Arax cannot fence this shape")
    m, n, k = map(int, shape.groups())
    lines, length = {"a": (m, k), "b": (k, n)}.get(which, (m, n))[:: -1 if access.pick("col") else 1]
    has_stride = access.form.count("{s[") > 1 and not access.form.endswith("}}")
    itemsize = WIDTHS[access.types[0]] // 8
    stride = build("mul.lo.u64", build.widened(access.sources[-1]) if has_stride else length, itemsize)
    extent = build("mad.lo.u64", stride, lines - 1, length * itemsize)
    return build("selp.b64", extent, 1 << 62, build("setp.eq.u64", build("and.b64", stride, 15), 0))
