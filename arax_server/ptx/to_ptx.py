"""Writes a fenced kernel as PTX. No text of the user's is copied: every name is made here."""

from arax_server.ptx import opcodes, ssa
from arax_server.ptx.facts import ENTRY, Assumptions, Code
from arax_server.ptx.fence import fence
from arax_server.ptx.ir import LOCAL, PARAMS, SHARED, Block, Const, Input, Instruction, Operand, Region, Value
from arax_server.ptx.kernel import Kernel

_SPECIALS = ("tid", "ntid", "ctaid")
_NAMES = {SHARED: "shared_memory", LOCAL: "local_memory", PARAMS: "parameter_block"}


def write_ptx(kernel: Kernel, assumptions: Assumptions) -> Code:
    """Fences the kernel too."""
    fence(kernel, assumptions)
    ssa.destruct(kernel.flow)
    return _Writer(kernel).write(assumptions.block)


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._registers: dict[Value, str] = {}
        self._arguments: dict[Input, str] = {}
        self._bases: dict[Region, str] = {}
        self._prologue: list[str] = []

    def write(self, block: tuple[int, ...]) -> Code:
        kernel, sizes = self._kernel, self._kernel.layout.sizes
        body = [line for block in kernel.flow.order for line in self._block(block)]
        clearing = self._clearing()
        parameters = [
            f".param .align 16 .b8 {_NAMES[PARAMS]}[{-(-sizes[PARAMS] // 8) * 8}]"
            if each.kind == "parameters"
            else f".param .b{Value(each.type).width} {name}"
            for each, name in self._arguments.items()
        ]
        # The checks take registers, and must not make a block that fitted too large.
        tuning = {key: kernel.function.tuning.get(key) for key in ("minnctapersm", "maxnreg")}
        tuning["maxntid"] = list(block or [kernel.facts.max_threads])
        lines = [
            f".version {kernel.module.version}\n.target sm_{kernel.module.target}\n.address_size 64",
            f".extern .shared .align 128 .b8 {_NAMES[SHARED]}[];",
            f".visible .entry {ENTRY}({', '.join(parameters)})",
            *(f".{key} {', '.join(map(str, numbers))}" for key, numbers in tuning.items() if numbers),
            "{",
            f".local .align 16 .b8 {_NAMES[LOCAL]}[{max(sizes[LOCAL], 16)}];" * (LOCAL in self._bases),
            ".reg .pred %more; .reg .b32 %t<5>; .reg .b64 %place, %end;",
            *(
                f".reg .{'pred' if v.type == 'pred' else f'b{v.width}'} {n};"
                for v, n in self._registers.items()
            ),
            *self._prologue,
            *clearing,
            *body,
            "}",
        ]
        return Code("\n".join(lines), list(self._arguments))

    def _argument(self, wanted: Input) -> str:
        return self._arguments.setdefault(wanted, f"argument{len(self._arguments)}")

    def _text(self, operand: Operand, kind: str = "") -> str:
        if isinstance(operand, Value):
            return (
                "_"
                if operand.type == "_"
                else self._registers.setdefault(operand, f"%r{len(self._registers)}")
            )
        if kind in ("f32", "f64") or (operand.written_as and not kind):
            kind = kind or operand.written_as
            return f"0f{operand.as_type(kind):08X}" if kind == "f32" else f"0d{operand.as_type(kind):016X}"
        return str(operand.as_type(kind or "b64"))

    def _base(self, region: Region) -> str:
        if region not in self._bases:
            base = self._bases[region] = self._text(Value("b64"))
            if region == PARAMS:
                self._argument(Input("parameters"))
            if region in _NAMES:
                self._prologue.append(f"mov.u64 {base}, {_NAMES[region]};")
                return base
            self._prologue.append(f"ld.param.u64 {base}, [{self._argument(Input(*region))}];")
            if start := region.start_input():
                self._prologue += [
                    f"ld.param.u64 %place, [{self._argument(start)}];",
                    f"add.u64 {base}, {base}, %place;",
                ]
        return self._bases[region]

    def _block(self, block: Block) -> list[str]:
        position = self._kernel.flow.position
        lines = [f"B{position[block]}:", *['.pragma "nounroll";'] * block.rolled]
        lines += map(self._instruction, block.instructions)
        jumps = [f"bra B{position[each]};" for each in block.successors] or ["ret;"]
        if block.condition:
            jumps[0] = f"@{self._text(block.condition)} {jumps[0]}"
        return lines + jumps

    def _instruction(self, instruction: Instruction) -> str:
        op, name, region = instruction.op, instruction.name, instruction.region
        results = [self._text(each) for each in instruction.results]
        if wanted := instruction.input:
            if wanted.kind in _SPECIALS:
                return f"mov.u32 {results[0]}, %{wanted.kind}.{'xyz'[wanted.index_]};"
            return f"ld.param.b{instruction.results[0].width} {results[0]}, [{self._argument(wanted)}];"
        if op == "special":
            return f"mov.{instruction.types[0]} {results[0]}, %{instruction.modifiers[0]};"
        kinds = opcodes.operand_types(instruction)[1] if op in opcodes.SHAPES else []
        kinds += [instruction.types[0] if op in ("st", "atom", "red") else ""] * len(instruction.sources)
        sources = list(map(self._text, instruction.sources, kinds))
        before = ""
        if op in opcodes.BARRIERS and "warp" not in instruction.modifiers:
            _check_barrier(instruction)
            if sources[0] != "0":
                before, sources[0] = f"and.b32 %t0, {sources[0]}, 15; ", "%t0"
        elif _may_leave_out_own_lane(instruction):
            before, sources[-1] = f"mov.u32 %t0, %lanemask_eq; or.b32 %t0, %t0, {sources[-1]}; ", "%t0"
        if region:
            before = f"add.u64 %place, {self._base(region)}, {self._text(instruction.sources[0], 'b64')}; "
            name, sources[0] = _placed(instruction, region), "%place" if instruction.form else "[%place]"
        operands = (
            instruction.form.format(r=results, s=sources)
            if instruction.form
            else ", ".join(results + sources)
        )
        return (
            f"{before}{f'@{self._text(instruction.guard)} ' if instruction.guard else ''}{name} {operands};"
        )

    def _clearing(self) -> list[str]:
        """Shared and local memory hold what an earlier kernel, perhaps another client's, left there."""
        lines, sizes = [], self._kernel.layout.sizes
        for region in filter(self._bases.__contains__, (LOCAL, SHARED)):
            base = self._bases[region]
            lines.append(f"mov.u64 %place, {base}; mov.u32 %t0, 1; add.u64 %end, {base}, {sizes[region]};")
            if region == SHARED:
                lines += [
                    "mov.u32 %t0, %ntid.x; mov.u32 %t1, %ntid.y; mov.u32 %t2, %tid.z; mov.u32 %t3, %tid.y;",
                    "mad.lo.u32 %t2, %t2, %t1, %t3; mov.u32 %t3, %tid.x; mad.lo.u32 %t2, %t2, %t0, %t3;",
                    "mul.lo.u32 %t0, %t0, %t1; mov.u32 %t1, %ntid.z; mul.lo.u32 %t0, %t0, %t1;",
                    "mad.wide.u32 %place, %t2, 16, %place;",
                    f"mov.u32 %t1, %dynamic_smem_size; mad.wide.u32 %end, %t1, 1, {base};",
                ]
            lines += [
                f"clear_{region.space}: setp.lt.u64 %more, %place, %end;",
                f"@%more st.{region.space}.v4.b32 [%place], {{0, 0, 0, 0}};",
                f"mad.wide.u32 %place, %t0, 16, %place; @%more bra clear_{region.space};",
                *["bar.sync 0;"] * (region == SHARED),
            ]
        return lines


def _placed(access: Instruction, region: Region) -> str:
    """Its name, with the space that it now has, and without what that space does not allow."""
    space = region.space if region in _NAMES else "global"
    kept = [each for each in access.modifiers if each not in opcodes.SPACES]
    if space != "global":
        ordering = ("volatile", "weak", "relaxed", "acquire", "release", "cta", "gpu", "sys") * (
            region != SHARED
        )
        kept = [
            each for each in kept if each not in ("nc", *ordering) and not each.startswith(("L1:", "L2:"))
        ]
    if access.op == "ld" and (access.pick("const") or region.space == "directory"):
        return ".".join(("ld", "global", "nc", *kept))
    at = 1 if access.op == "wmma" else 0
    return ".".join((access.op, *kept[: 2 * at], space, *kept[2 * at :]))


def _may_leave_out_own_lane(instruction: Instruction) -> bool:
    """Such a mask is an illegal instruction."""
    has_mask = "sync" in instruction.modifiers and instruction.op in opcodes.WARP_OPS | opcodes.BARRIERS
    return has_mask and instruction.sources[-1] not in (Const(-1), Const(0xFFFFFFFF))


def _check_barrier(barrier: Instruction) -> None:
    """A wrong number here would end the whole context."""
    counts = barrier.sources[1 : -1 if "red" in barrier.modifiers else None]
    if not all(isinstance(each, Const) and 0 < each.bits <= 1024 and each.bits % 32 == 0 for each in counts):
        raise barrier.error("a barrier's count of threads must be a constant multiple of 32")
