"""Puts the translation of a kernel together."""

import functools
import math
from pathlib import Path

from arax_server.ptx import opcodes, ssa
from arax_server.ptx.facts import ENTRY, POINTER_ARGUMENTS, Assumptions, Code
from arax_server.ptx.fence import fence
from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import LOCAL, PARAMS, REPORT, SHARED, WIDTHS, Block, Input, Instruction, Region
from arax_server.ptx.kernel import Kernel
from arax_server.ptx.opencl import floats, integers, memory
from arax_server.ptx.opencl.control import BARRIER, Control
from arax_server.ptx.opencl.divergence import Plan, plan_walk, spinning_accesses
from arax_server.ptx.opencl.meetings import ARRAYS, Scope, meeting, scope_of
from arax_server.ptx.opencl.text import Registers, c_type, unsupported

_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_CYCLES = "__builtin_readcyclecounter()"
_CPU_SPECIALS = {"clock": _CYCLES, "clock64": _CYCLES, "clock_hi": f"{_CYCLES} >> 32"}
_SPECIALS = {"smid": "0", "nsmid": "1"}


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.cl").read_text()


def write_opencl(kernel: Kernel, assumptions: Assumptions, is_cpu: bool) -> Code:
    """Fences the kernel too."""
    spinning = {each.site for each in spinning_accesses(kernel.flow)}
    fence(kernel, assumptions)
    return _Writer(kernel, assumptions, is_cpu).write(spinning)


class _Writer:
    def __init__(self, kernel: Kernel, assumptions: Assumptions, is_cpu: bool) -> None:
        self._kernel, self._assumptions, self._is_cpu = kernel, assumptions, is_cpu
        self._registers = Registers()
        self._arguments: dict[Input, str] = {}
        self._regions: dict[Region, None] = {}
        self._functions: dict[str, str] = {}
        self._threads = math.prod(assumptions.block) if assumptions.block else kernel.facts.max_threads

    def write(self, spinning: set[int]) -> Code:
        scopes = _isolate_meetings(self._kernel.flow, spinning)
        flow = Flow(self._kernel.flow.order[0])
        plan = None if spinning else plan_walk(flow, scopes) if scopes else Plan({}, set())
        ssa.destruct(flow)
        meetings = {block: meeting(block.instructions[0], self._registers, bool(plan)) for block in scopes}
        statements = {
            block: [self._statement(each) for each in block.instructions[block in scopes :]]
            for block in flow.order
        }
        conditions = {block: self._registers.name(block.condition) for block in flow.order if block.condition}
        control = Control(flow, statements, conditions, meetings, self._report_deadlock)
        body = "\n".join(control.in_step(plan) if plan else control.one_by_one())
        exchange, exchange_bytes = self._exchange(sorted(control.arrays), "stamps" in body or "ANY(" in body)
        bases = [line for region in self._regions for line in self._base(region)]
        block = self._assumptions.block
        lines = [
            _prelude(),
            *self._functions.values(),
            f"typedef struct {{ ulong words[{-(-self._kernel.layout.sizes[PARAMS] // 8) or 1}]; }} Parameters;",
            f"__attribute__((reqd_work_group_size{block}))" * bool(block),
            f"kernel void {ENTRY}({', '.join(map(self._declaration, self._arguments))}) {{",
            f"uint thread = ({self._id(2)} * {self._size(1)} + {self._id(1)}) * {self._size(0)} + {self._id(0)};",
            f"uint threads = {' * '.join(map(self._size, range(3)))}, turn = 0; ulong round = 0; int next = 0;",
            *(f"{c_type(value.type)} {name} = 0;" for value, name in self._registers.names.items()),
            *bases,
            *exchange,
            *[BARRIER] * bool(exchange or SHARED in self._regions),
            body,
            "}",
        ]
        frame = self._kernel.layout.sizes[LOCAL]
        return Code(
            "\n".join(lines), list(self._arguments), exchange_bytes, frame + 8 * _most_live(flow, scopes)
        )

    def _id(self, axis: int) -> str:
        return "0" if self._size(axis) == "1" else f"get_local_id({axis})"

    def _size(self, axis: int) -> str:
        return str(self._assumptions.block[axis]) if self._assumptions.block else f"get_local_size({axis})"

    def _argument(self, wanted: Input) -> str:
        return self._arguments.setdefault(wanted, f"{wanted.kind}_{len(self._arguments)}_in")

    def _declaration(self, wanted: Input) -> str:
        pointers = dict.fromkeys(POINTER_ARGUMENTS, "global uchar *")
        kinds = pointers | {"shared": "local ulong2 *", "parameters": "Parameters "}
        return (
            kinds.get(wanted.kind, c_type(wanted.type if wanted.type != "b8" else "b16") + " ")
            + self._arguments[wanted]
        )

    def _base(self, region: Region) -> list[str]:
        """Shared and local memory start as zeros: they hold what another client's kernel may have left."""
        name, layout = memory.base_name(region), self._kernel.layout
        words = -(-layout.sizes.get(region, 0) // 16) or 1
        if region == PARAMS:
            return [f"private uchar *{name} = (private uchar *)&{self._argument(Input('parameters'))};"]
        if region == LOCAL:
            return [
                f"any_ulong frame[{2 * words}] ALIGNED = {{0}}; private uchar *{name} = (private uchar *)frame;"
            ]
        if region != SHARED:
            start = region.start_input()
            return [
                f"global uchar *{name} = {self._argument(Input(*region))} + {self._argument(start) if start else 0};"
            ]
        lines, count = [f"local any_ulong block_memory[{2 * words}] ALIGNED;"], str(2 * words)
        if layout.has_dynamic_shared:
            lines = [f"local any_ulong *block_memory = (local any_ulong *){self._argument(Input('shared'))};"]
            count = f"({layout.sizes[SHARED] + 7} + {self._argument(Input('dynamic_shared', 0, 'b32'))}) / 8"
        loop = (
            "if (!thread) for (uint i = 0; i < {}; i++)"
            if self._is_cpu
            else "for (uint i = thread; i < {}; i += threads)"
        )
        return [
            *lines,
            f"local uchar *{name} = (local uchar *)block_memory; {loop.format(count)} block_memory[i] = 0;",
        ]

    def _exchange(self, arrays: list[str], votes: bool) -> tuple[list[str], int]:
        """The local memory that meetings use, and its size. Lanes past the last thread never post."""
        lanes = -(-self._threads // 32) * 32
        lines = [f"local {ARRAYS[each]} {each}[2][{lanes}] ALIGNED;" for each in arrays]
        if arrays and not (self._assumptions.block and lanes == self._threads):
            cleared = " ".join(f"{each}[0][i] = {each}[1][i] = 0;" for each in arrays)
            lines.append(f"if (!thread) for (uint i = threads; i % 32; i++) {{ {cleared} }}")
        if votes:
            lines.append(
                "local ulong stamps[2][3]; if (!thread) for (uint i = 0; i < 6; i++) stamps[i / 3][i % 3] = 0;"
            )
        sizes = {"uchar": 1, "uint": 4, "ulong": 8}
        return lines, 256 + sum(2 * lanes * sizes[ARRAYS[each]] for each in arrays)

    def _report_deadlock(self) -> str:
        self._regions[REPORT] = None
        site = len(self._kernel.facts.sites) - 1
        return f"atomic_cmpxchg((volatile global uint *){memory.base_name(REPORT)}, 0u, {site}u);"

    def _statement(self, instruction: Instruction) -> str:
        try:
            text = " ".join(self._translate(instruction))
        except (LookupError, ValueError, TypeError):
            raise unsupported(instruction) from None
        return f"if ({self._registers.name(instruction.guard)}) {{ {text} }}" if instruction.guard else text

    def _translate(self, instruction: Instruction) -> list[str]:
        op, registers, results = instruction.op, self._registers, instruction.results
        if instruction.region:
            self._regions[instruction.region] = None
            return memory.access(instruction, registers, self._functions)
        if wanted := instruction.input:
            axis = wanted.index_
            if wanted.kind in ("tid", "ntid", "ctaid"):
                text = {"tid": self._id(axis), "ntid": self._size(axis)}.get(
                    wanted.kind, f"get_group_id({axis})"
                )
            else:
                text = self._argument(wanted)
            return [registers.write(results[0], results[0].type, text)]
        if op == "special":
            text = (_SPECIALS | _CPU_SPECIALS if self._is_cpu else _SPECIALS)[instruction.modifiers[0]]
            return [registers.write(results[0], instruction.types[0], text)]
        if op in opcodes.ORDERING:
            return ["FENCE();"] * (op != "nanosleep")
        kinds, source_kinds = opcodes.operand_types(instruction)
        sources = list(map(registers.read, instruction.sources, source_kinds))
        expressions = _expressions(instruction, kinds[0], source_kinds[0], sources)
        return [
            registers.write(result, kinds[index], expressions[index]) for index, result in enumerate(results)
        ]


def _expressions(instruction: Instruction, kind: str, source_kind: str, sources: list[str]) -> list[str]:
    op, width = instruction.op, WIDTHS[source_kind]
    if op == "mov" and len(sources) > 1:
        return [
            " | ".join(f"({c_type(kind)}){each} << {index * width}" for index, each in enumerate(sources))
        ]
    if op == "mov":
        return [
            sources[0],
            *(f"{sources[0]} >> {shift}" for shift in range(WIDTHS[kind], width, WIDTHS[kind])),
        ]
    if op == "selp":
        return ["{2} ? {0} : {1}".format(*sources)]
    if op == "slct":
        return [
            f"{floats.decoded(instruction, instruction.types[1], sources[2])} >= 0 ? {sources[0]} : {sources[1]}"
        ]
    if op == "cvt":
        return [floats.convert(instruction, sources)]
    if op in ("setp", "set"):
        return _comparison(instruction, kind, source_kind, sources)
    if floats.is_float(source_kind):
        return [floats.compute(instruction, source_kind, sources)]
    return integers.compute(instruction, source_kind, sources)


def _comparison(instruction: Instruction, kind: str, source_kind: str, sources: list[str]) -> list[str]:
    if floats.is_float(source_kind):
        tests = floats.compare(instruction, source_kind, *sources[:2])
    else:
        tests = [integers.compare(instruction, source_kind, *sources[:2])]
    tests += [f"!({tests[0]})"] * (instruction.op == "setp" and len(tests) == 1)
    if logic := instruction.pick(*_LOGIC):
        tests = [f"({each}) {_LOGIC[logic]} {sources[2]}" for each in tests]
    if instruction.op == "setp":
        return tests
    true = {"f32": "1.0f", "f16": "0x3C00", "bf16": "0x3F80"}.get(kind.removesuffix("x2"), "-1")
    return [floats.paired([f"({each}) ? {true} : 0" for each in tests])]


def _isolate_meetings(flow: Flow, spinning: set[int]) -> dict[Block, Scope]:
    """Makes each meeting the first instruction of a block, and each branch a block of its own.

    Code that relies on a warp running in step says so with `volatile`, so threads pause around such stores.
    """
    scopes: dict[Block, Scope] = {}
    for block in flow.order:
        paced = []
        for each in block.instructions:
            in_step = each.op == "st" and each.region == SHARED and each.pick("volatile")
            waits = in_step or (each.site and each.site in spinning)
            paced += [*[Instruction("pause")] * bool(in_step), each, *[Instruction("pause")] * bool(waits)]
        block.instructions = paced
        if block.condition:
            block.jump(block.split(len(paced)))
        for index in reversed(range(len(paced))):
            if scope := scope_of(paced[index]):
                rest = block.split(index)
                block.jump(rest)
                scopes[rest] = scope
    return scopes


def _most_live(flow: Flow, scopes: dict[Block, Scope]) -> int:
    """No fewer than the registers that a CPU runtime keeps for each thread across barriers."""
    home = {result: block for block in flow.order for each in block.instructions for result in each.results}
    crossing = {
        v for block in flow.order for each in block.instructions for v in each.uses() if home[v] is not block
    }
    return len(crossing) * bool(scopes)
