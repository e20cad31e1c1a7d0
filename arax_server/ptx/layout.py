"""Gives each variable a place: in a register, in a region of the launch, or in a buffer of its own."""

from dataclasses import dataclass, field

from arax_server.ptx import printf
from arax_server.ptx.flow import reach
from arax_server.ptx.inlining import MAX_RECURSION, Inliner
from arax_server.ptx.ir import (
    LOCAL,
    PARAMS,
    REPORT,
    SHARED,
    WIDTHS,
    Builder,
    Const,
    Instruction,
    PtxError,
    Region,
    Value,
)
from arax_server.ptx.lowering import Use
from arax_server.ptx.module import Function, Variable

MAX_LOCAL_BYTES = 512 << 10
MAX_STATIC_SHARED_BYTES = 48 << 10
MAX_PARAMETER_BYTES = 32_764


@dataclass(slots=True)
class Layout:
    parameters: list[tuple[int, int]] = field(default_factory=list)  # offset and size
    sizes: dict[Region, int] = field(default_factory=lambda: dict.fromkeys((PARAMS, SHARED, LOCAL), 0))
    has_dynamic_shared: bool = False  # it follows the static part
    variables: list[Variable] = field(default_factory=list)  # windows, after the pointer parameters

    def reserve(self, region: Region, size: int, align: int) -> int:
        offset = -(-self.sizes[region] // align) * align
        self.sizes[region] = offset + size
        return offset


def lay_out(inliner: Inliner, kernel: Function, pointers: int) -> Layout:
    """Completes every `address` instruction."""
    layout, places = Layout(), {}
    for variable in kernel.parameters:
        places[variable] = PARAMS, layout.reserve(PARAMS, variable.size, variable.align)
        layout.parameters.append((places[variable][1], variable.size))
    dynamic = [each for each in inliner.uses if each.space == "shared" and each.extern]
    strides: dict[Instruction, int] = {}
    for variable, uses in inliner.uses.items():
        if variable in places or variable in dynamic:
            continue
        if variable is printf.library().variables["$report"]:
            places[variable] = REPORT, 0
        elif variable.extern:
            raise PtxError(f"{variable.name} is not defined in this PTX; build it in one file, without -rdc")
        elif variable.space in ("global", "const"):
            places[variable] = Region("global", pointers + len(layout.variables)), 0
            layout.variables.append(variable)
        elif variable.space == "shared":
            places[variable] = SHARED, layout.reserve(SHARED, variable.size, variable.align)
        elif variable in inliner.stacked:
            stride = -(-variable.size // variable.align) * variable.align
            places[variable] = LOCAL, layout.reserve(LOCAL, stride * MAX_RECURSION, variable.align)
            strides |= dict.fromkeys((use.address for use in uses), stride)
        elif variable.space == "local" or not _keep_in_registers(uses):
            places[variable] = LOCAL, layout.reserve(LOCAL, variable.size, variable.align)
    _check_sizes(layout)
    layout.has_dynamic_shared = bool(dynamic)
    end = layout.reserve(SHARED, 0, max([16, *(each.align for each in dynamic)]))
    places |= dict.fromkeys(dynamic, (SHARED, end))
    layout.reserve(LOCAL, 0, 16)
    for variable, (region, offset) in places.items():
        for address, _ in inliner.uses[variable]:
            address.region, address.sources = region, [Const(offset + _offset(address))]
    if strides:
        _index_by_depth(inliner, strides)
    return layout


def _check_sizes(layout: Layout) -> None:
    for region, most, what in (
        (LOCAL, MAX_LOCAL_BYTES, "local memory for each thread"),
        (SHARED, MAX_STATIC_SHARED_BYTES, "static shared memory"),
        (PARAMS, MAX_PARAMETER_BYTES, "parameters"),
    ):
        if layout.sizes[region] > most:
            raise PtxError(f"it has {layout.sizes[region]:,} bytes of {what}; the limit is {most:,}")


def _offset(address: Instruction) -> int:
    assert isinstance(address.sources[0], Const)
    return address.sources[0].bits


def _keep_in_registers(uses: list[Use]) -> bool:
    """An argument or result can be, if each part that is stored is loaded from its start."""
    accesses = [(_offset(address), access) for address, access in uses if access]
    widths: dict[int, int] = {}
    for offset, access in accesses:
        widths[offset] = max(widths.get(offset, 0), WIDTHS[access.types[0]])
    starts = sorted(widths)
    if (
        len(accesses) < len(uses)
        or any(a + widths[a] // 8 > b for a, b in zip(starts, starts[1:], strict=False))  # noqa: RUF007
        or any(each.op == "st" and WIDTHS[each.types[0]] < widths[at] for at, each in accesses)
    ):
        return False
    cells: dict[int, Value] = {}
    for offset, access in sorted(accesses, key=lambda pair: pair[1].op != "st"):
        (kind,) = access.types
        cell = cells.setdefault(
            offset, Value(kind if WIDTHS[kind] == widths[offset] else f"b{widths[offset]}")
        )
        if access.op == "st":
            access.results, access.sources = [cell], access.sources[1:]
        else:
            access.sources = [cell]
        as_conversion(access, kind)
    return True


def as_conversion(access: Instruction, kind: str) -> None:
    """Makes it a copy of its one source, which is cut and extended as a load or store of `kind` would."""
    (result,), (source,), width = access.results, access.sources, WIDTHS[kind]
    if isinstance(source, Const) or result.type == "_" or result.width == source.width == width:
        if isinstance(source, Const):
            access.sources = [Const(source.as_type(kind), kind if kind in ("f32", "f64") else "")]
        access.op, access.modifiers = "mov", (f"b{max(width, 16)}" if result.type == "_" else result.type,)
    else:
        sign = "s" if kind[0] == "s" else "u"
        access.op, access.modifiers = "cvt", (f"{sign}{result.width}", f"{sign}{width}")
    access.form = ""


def _index_by_depth(inliner: Inliner, strides: dict[Instruction, int]) -> None:
    for block in reach([inliner.entry], lambda each: each.successors):
        instructions, block.instructions = block.instructions, []
        build = Builder(block.instructions)
        for instruction in instructions:
            block.instructions.append(instruction)
            if instruction in strides:
                (result,) = instruction.results
                depth = inliner.depth if result.width == 64 else build("cvt.u32.u64", inliner.depth)
                build.add(f"mad.lo.u{result.width}", [result], depth, strides[instruction], result)
