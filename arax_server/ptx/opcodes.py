"""What each PTX instruction takes and touches. One that is not listed here runs nowhere."""

import re

from arax_server.ptx.ir import WIDTHS, Instruction, Value

# Each gives the types of the results and of the sources. T and S are the instruction's first and second
# type, W is twice T if it is .wide, and w is 32 bits. Optional operands are left off the end.
_SHAPES = {
    "T:T": "abs neg not cnot brev rcp sqrt rsqrt sin cos lg2 ex2 tanh mov",
    "T:TT": "div rem and or xor copysign mul24",
    "T:TTT": "min max fma mad24 sad",
    "Tp:TTp": "add sub addc subc",
    "W:TT": "mul",
    "Wp:TTWp": "mad madc",
    "w:T": "popc clz bfind",
    "T:Tw": "shl shr szext redux",
    "T:Tww": "bfe",
    "T:TTww": "bfi",
    "w:wwww": "lop3 shf prmt fns bmsk dp4a dp2a vabsdiff4 vabsdiff",
    "T:TTp": "selp",
    "T:TTS": "slct",
    "pp:TTp": "setp",
    "T:SSp": "set",
    "p:T": "testp",
    "T:SSw": "cvt",
    "wp:wwww": "shfl",
    "T:pw": "vote",
    "wp:Tw": "match",
    "w:": "activemask",
}
SHAPES = {op: shape.split(":") for shape, ops in _SHAPES.items() for op in ops.split()}

WARP_OPS = frozenset(("shfl", "vote", "match", "redux", "activemask"))
BARRIERS = frozenset(("bar", "barrier"))
ORDERING = frozenset(("membar", "fence", "nanosleep"))
ACCESSES = frozenset(("ld", "st", "atom", "red", "ldmatrix", "stmatrix"))
# These touch only registers, so they are safe wherever the hardware has them.
NVIDIA_ONLY = (
    frozenset(
        [
            *("mma", "wmma", "movmatrix", "elect", "vmad", "vshl", "vshr"),
            *(
                f"v{op}{n}"
                for op in ("add", "sub", "avrg", "min", "max", "set", "absdiff")
                for n in ("", 2, 4)
            ),
        ]
    )
    - SHAPES.keys()
)
KNOWN = frozenset(SHAPES.keys() | BARRIERS | ORDERING | ACCESSES | NVIDIA_ONLY)
SPACES = ("global", "const", "shared", "shared::cta", "local", "param", "param::entry", "param::func")
_ACCESS_MODIFIERS = re.compile(
    r"v[248]|weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|c[agsv]|lu|w[bt]|noftz"
    r"|L[12]::(evict_\w+|no_allocate|\d+B)|and|or|xor|cas|exch|add|inc|dec|min|max"
    r"|load|store|sync|aligned|[abcd]|row|col|m\d+n\d+(k\d+)?|x[124]|trans"
)


def operand_types(instruction: Instruction) -> tuple[list[str], list[str]]:
    """Of the results and of the sources, for an instruction in SHAPES."""
    results, sources = instruction.results, instruction.sources
    types = instruction.types
    if instruction.op == "mov" and len(results) + len(sources) > 2:
        part = f"b{WIDTHS[types[0]] // max(len(results), len(sources))}"
        return ([part] * len(results), types) if len(results) > 1 else (types, [part] * len(sources))
    wide = f"{types[0][0]}{2 * WIDTHS[types[0]]}" if "wide" in instruction.modifiers else types[0]
    meaning = {"T": types[0], "S": types[:2][-1], "W": wide, "w": "u32", "p": "pred"}
    result_shape, source_shape = SHAPES[instruction.op]
    return [meaning[c] for c in result_shape[: len(results)]], [
        meaning[c] for c in source_shape[: len(sources)]
    ]


def check_operands(instruction: Instruction) -> None:
    """Every reader of the graph may then take a register to hold at least the bits that its use needs."""
    operands = [*instruction.results, *instruction.sources]
    if is_access(instruction):
        for each in instruction.modifiers:
            if each not in WIDTHS and each not in SPACES and not _ACCESS_MODIFIERS.fullmatch(each):
                raise instruction.error(f"Arax cannot fence .{each}")
        if len(instruction.types) != 1 or instruction.types == ["pred"]:
            raise instruction.error("Arax cannot fence this type")
    if instruction.op in SHAPES:
        if not instruction.types:
            raise instruction.error("it has no type")
        results, sources = operand_types(instruction)
        wanted = results + sources if results else []
    elif instruction.op in ("ld", "st", "atom", "red"):
        elements = instruction.types * vector_length(instruction)
        stored = elements * (instruction.op != "ld") * (2 if "cas" in instruction.modifiers else 1)
        wanted = elements * (instruction.op in ("ld", "atom")) + ["b32"] + stored
    else:
        return
    if len(wanted) != len(operands):
        raise instruction.error("these are not its operands")
    for operand, name in zip(operands, wanted, strict=True):
        if isinstance(operand, Value) and (
            operand.width < WIDTHS.get(name, 256) or (operand.type == "pred" and name != "pred")
            or (name == "pred" and operand.type not in ("pred", "_"))
        ):  # fmt: skip
            raise instruction.error(f"a .{operand.type} register cannot stand for .{name}")


def is_access(instruction: Instruction) -> bool:
    return instruction.op in ACCESSES or (instruction.op == "wmma" and "mma" not in instruction.modifiers)


def writes(instruction: Instruction) -> bool:
    """Of an access."""
    return instruction.op in ("st", "atom", "red", "stmatrix") or "store" in instruction.modifiers


def is_volatile(instruction: Instruction) -> bool:
    return bool(instruction.pick("volatile", "relaxed", "acquire", "release", "cv", "mmio"))


def has_effect(instruction: Instruction) -> bool:
    if instruction.op == "ld":
        return is_volatile(instruction)
    return instruction.op in WARP_OPS or (
        instruction.op not in SHAPES and instruction.op not in ("phi", "input", "address")
    )


def access_bytes(instruction: Instruction) -> int:
    """Also the alignment that it needs. A matrix's extent depends on its stride."""
    if instruction.op in ("ldmatrix", "stmatrix", "wmma"):
        return 32 if instruction.op == "wmma" else 16
    return WIDTHS[instruction.types[0]] // 8 * vector_length(instruction)


def vector_length(instruction: Instruction) -> int:
    return int(instruction.pick("v2", "v4", "v8")[1:] or 1)
