"""Turns byte offsets into 64-bit element indices, the only form in which a CPU's vectoriser sees that
neighbouring threads touch neighbouring elements. It is ten times quicker for a tiled matrix product.

An index times its scale equals the offset modulo 2**64, so this changes no address.
"""

from collections import defaultdict

from arax_server.ptx import opcodes, ssa
from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import WIDTHS, Builder, Const, Input, Instruction, Operand, Value

_MOST_ZEROS = 4
_LINEAR = {"phi": "", "mov": "", "selp": "", "add": "", "sub": "", "shl": "", "mul": "lo", "mad": "lo"}


def use_indices(flow: Flow, input_zeros: dict[Input, int]) -> None:
    """`input_zeros` says how many low bits of some inputs are zero."""
    indexer = _Indexer(flow, input_zeros)
    for access in [each for block in flow.order for each in block.instructions if each.region]:
        offset = access.sources[0]
        if access.op in ("ld", "st") and isinstance(offset, Value) and offset.width >= 32:
            power = (WIDTHS[access.types[0]] // 8).bit_length() - 1
            if indexer.zeros(offset) >= power:
                access.sources[0], access.scale = indexer.divided(offset, power), 1 << power
    ssa.insert_after(flow, indexer.finish())


def _signed(constant: Const, width: int) -> int:
    return (constant.bits + (1 << width - 1)) % (1 << width) - (1 << width - 1)


def _linear_form(instruction: Instruction) -> str:
    """Its operation, if that is the same on its operands widened with their signs."""
    op, kinds = instruction.op, instruction.types
    if len(instruction.results) != 1 or op not in (*_LINEAR, "cvt"):
        return ""
    width, extras = instruction.results[0].width, [m for m in instruction.modifiers if m not in WIDTHS]
    if op == "phi":
        return op
    if any(kind[0] not in "bus" or kind.endswith("x2") for kind in kinds):
        return ""
    widths = [each.width for each in instruction.sources if isinstance(each, Value) and each.type != "pred"]
    if op == "cvt":
        return (
            "mov"
            if instruction.name in ("cvt.s64.s32", "cvt.u64.u64")
            and width == 64
            and widths == [WIDTHS[kinds[1]]]
            else ""
        )
    if instruction.name in ("mul.wide.s32", "mad.wide.s32"):
        factors = [each.width for each in instruction.sources[:2] if isinstance(each, Value)]
        return op if width == 64 and 64 not in factors else ""
    fits = (
        (op != "mov" or len(instruction.sources) == 1)
        and width == WIDTHS[kinds[0]]
        and all(each == width for each in widths)
    )
    wraps = width < 64 and op not in ("mov", "selp") and "exact" not in extras
    is_plain = [each for each in extras if each != "exact"] == [_LINEAR[op]] * bool(_LINEAR[op])
    by_number = op != "shl" or (
        isinstance(instruction.sources[1], Const) and 0 <= instruction.sources[1].bits < 32
    )
    return op if fits and not wraps and is_plain and by_number and width >= 32 else ""


class _Indexer:
    def __init__(self, flow: Flow, input_zeros: dict[Input, int]) -> None:
        self._input_zeros = input_zeros
        self._made_by = ssa.definitions(flow)
        self._zeros = dict.fromkeys(self._made_by, _MOST_ZEROS)  # low bits, lowered until they are sure
        self._known: dict[tuple[Value, int], Value] = {}
        self._work: list[tuple[Value, int]] = []
        self._round_phis = {phi: loop.latches[0] for loop in flow.loops for phi in loop.header.phis}
        changed = True
        while changed:
            changed = False
            for value, maker in self._made_by.items():
                if (zeros := self._find_zeros(maker)) < self._zeros[value]:
                    self._zeros[value], changed = zeros, True

    def zeros(self, operand: Operand) -> int:
        if isinstance(operand, Value):
            return self._zeros[operand]
        return (
            min((operand.bits & -operand.bits).bit_length() - 1, _MOST_ZEROS) if operand.bits else _MOST_ZEROS
        )

    def _find_zeros(self, maker: Instruction) -> int:
        """Only through linear steps. Intel's runtime misreads an index that is shifted back down."""
        if maker.input:
            return self._input_zeros.get(maker.input, 0)
        op, zeros = _linear_form(maker), [self.zeros(each) for each in maker.sources]
        if op in ("mul", "mad"):
            return min([zeros[0] + zeros[1], *zeros[2:]])
        if op == "shl" and isinstance(amount := maker.sources[1], Const):
            return zeros[0] + amount.bits
        return min(zeros if op == "phi" else zeros[:2]) if op else 0

    def divided(self, operand: Operand, power: int, width: int = 64) -> Operand:
        """Widened with its sign, and divided by 2**power."""
        if isinstance(operand, Const):
            return Const(_signed(operand, width) >> power)
        if (operand, power) not in self._known:
            self._known[operand, power] = Value("b64")
            self._work.append((operand, power))
        return self._known[operand, power]

    def finish(self) -> dict[Instruction, list[Instruction]]:
        added: defaultdict[Instruction, list[Instruction]] = defaultdict(list)
        while self._work:
            value, power = self._work.pop()
            self._define(value, power, Builder(added[self._made_by[value]]))
        return added

    def _define(self, value: Value, power: int, build: Builder) -> None:
        maker, result = self._made_by[value], [self._known[value, power]]
        op, sources = _linear_form(maker), maker.sources
        if maker.input and maker.input.kind == "tid":
            build.add("input.b64", result).input = Input("tid", maker.input.index_)
            return
        if not op:
            build.add("shr.s64", result, build(f"cvt.s64.s{value.width}", value), power)
            return
        widths = [WIDTHS[each] for each in opcodes.operand_types(maker)[1]] if op != "phi" else []
        powers = [power] * len(sources)
        if op == "shl":
            op, sources, widths = "mul", [sources[0], Const(1 << sources[1].bits)], [widths[0], 64]  # type: ignore[union-attr]
        if op in ("mul", "mad"):
            powers[1] = min(self.zeros(sources[1]), power)
            powers[0] -= powers[1]
        widths = widths or [value.width] * len(sources)
        parts = [
            s if w == 1 else self.divided(s, p, w) for s, p, w in zip(sources, powers, widths, strict=True)
        ]
        if maker in self._round_phis:  # what it has gained is often the same in all threads, and seen to be
            gain = Value("b64")
            build.add(
                "phi", [gain], 0, Builder(self._round_phis[maker].instructions)("sub.u64", parts[1], parts[0])
            )
            build.add("add.u64", result, parts[0], gain)
            return
        build.add("phi" if op == "phi" else f"{op}{'.lo' * bool(_LINEAR[op])}.u64", result, *parts)
