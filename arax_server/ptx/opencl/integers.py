"""Integer, bit and predicate instructions as C expressions. Arithmetic is unsigned, so that it wraps."""

from arax_server.ptx.ir import WIDTHS, Const, Instruction
from arax_server.ptx.opencl.text import allow, c_type, unsupported

# a, b, c and d are the sources; A, B and C are the same, unsigned and of at least 32 bits; T is their type.
_TEMPLATES = {
    "add": "{A} + {B}",
    "sub": "{A} - {B}",
    "add.exact": "{a} + {b}",
    "sub.exact": "{a} - {b}",
    "mul.lo.exact": "{a} * {b}",
    "mad.lo.exact": "{a} * {b} + {c}",
    "shl.exact": "{a} * (1 << {b})",
    "addc": "{A} + {B} + {c}",
    "subc": "{A} - {B} - {c}",
    "add.sat": "add_sat({a}, {b})",
    "sub.sat": "sub_sat({a}, {b})",
    "mul.lo": "{A} * {B}",
    "mul.hi": "mul_hi({a}, {b})",
    "mul.wide": "({W}){a} * ({W}){b}",
    "mad.lo": "{A} * {B} + {C}",
    "mad.hi": "({U})mul_hi({a}, {b}) + {C}",
    "mad.hi.sat": "add_sat(mul_hi({a}, {b}), {c})",
    "mad.wide": "(ulong)(({W}){a} * ({W}){b}) + (ulong){c}",
    "madc.lo": "{A} * {B} + {C} + {d}",
    "madc.hi": "({U})mul_hi({a}, {b}) + {C} + {d}",
    "mul24.lo": "product24_{T}({a}, {b})",
    "mul24.hi": "product24_{T}({a}, {b}) >> 16",
    "mad24.lo": "product24_{T}({a}, {b}) + {c}",
    "mad24.hi": "(product24_{T}({a}, {b}) >> 16) + {c}",
    "mad24.hi.sat": "add_sat((int)(product24_int({a}, {b}) >> 16), {c})",
    "sad": "{C} + ({a} < {b} ? {B} - {A} : {A} - {B})",
    "div": "divide_{P}({a}, {b})",
    "rem": "remainder_{P}({a}, {b})",
    "abs": "{a} < 0 ? -{A} : {A}",
    "neg": "-{A}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "min.relu": "max(min({a}, {b}), 0)",
    "max.relu": "max(max({a}, {b}), 0)",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "not": "~{a}",
    "cnot": "!{a}",
    "popc": "popcount({a})",
    "clz": "clz({a})",
    "brev": "reverse({a}) >> (64 - {N})",
    "bfind": "{N} - 1 - clz({a} < 0 ? ~{a} : {a})",
    "bfind.shiftamt": "{a} == 0 || ({a} < 0 && {a} == -1) ? -1 : clz({a} < 0 ? ~{a} : {a})",
    "shl": "{b} < {N} ? {A} << {b} : 0",
    "shr": "{b} < {N} ? {a} >> {b} : {a} < 0 ? -1 : 0",
    "bfe": "extract({a}, min({b} & 255, {N}u), {c} & 255, {N}, ({T})-1 < 0)",
    "bfi": "bitselect((ulong){b}, (ulong){a} << {c}, field({c} & 255, {d} & 255))",
    "szext.clamp": "extract({a}, 0, min({b}, 32u), 32, ({T})-1 < 0)",
    "szext.wrap": "extract({a}, 0, {b} & 31, 32, ({T})-1 < 0)",
    "bmsk.clamp": "field(min({a}, 32u), min({b}, 32u))",
    "bmsk.wrap": "field({a} & 31, {b} & 31)",
    "shf.l.clamp": "upsample({b}, {a}) << min({c}, 32u) >> 32",
    "shf.l.wrap": "upsample({b}, {a}) << ({c} & 31) >> 32",
    "shf.r.clamp": "upsample({b}, {a}) >> min({c}, 32u)",
    "shf.r.wrap": "upsample({b}, {a}) >> ({c} & 31)",
    "lop3": "look_up({a}, {b}, {c}, {d})",
    "prmt": "permute(upsample({b}, {a}), {c})",
    "fns": "find_set({a}, {b}, {c})",
}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED_RELATIONS = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}


def compare(instruction: Instruction, kind: str, a: str, b: str) -> str:
    allow(instruction, (*RELATIONS, *_UNSIGNED_RELATIONS, "and", "or", "xor"))
    if relation := instruction.pick(*RELATIONS):
        return f"{a} {RELATIONS[relation]} {b}"
    unsigned = c_type("u" + kind[1:])
    return f"({unsigned}){a} {_UNSIGNED_RELATIONS[instruction.pick(*_UNSIGNED_RELATIONS)]} ({unsigned}){b}"


def compute(instruction: Instruction, kind: str, sources: list[str]) -> list[str]:
    """An expression for each result."""
    op, width = instruction.op, WIDTHS[kind]
    if op in ("dp4a", "dp2a", "vabsdiff4", "vabsdiff"):
        return [_packed(instruction, *sources)]
    key = ".".join([op, *(each for each in instruction.modifiers if each not in WIDTHS and each != "cc")])
    if key not in _TEMPLATES or kind.endswith("x2"):
        raise unsupported(instruction)
    if kind == "pred":
        return [f"!{sources[0]}" if op == "not" else _TEMPLATES[op].format(a=sources[0], b=sources[1])]
    unsigned = c_type(f"u{max(width, 32)}")
    names = dict(zip("abcd", sources, strict=False))
    names |= {letter.upper(): f"({unsigned}){text}" for letter, text in names.items()}
    names |= {"T": c_type(kind), "U": unsigned, "N": str(width), "P": c_type(f"{kind[0]}{max(width, 32)}")}
    names["W"] = c_type(f"{kind[0]}{min(max(2 * width, 16), 64)}")
    template, amount = _TEMPLATES[key], instruction.sources[-1]
    if key in ("shl", "shr") and isinstance(amount, Const) and 0 <= amount.bits < width:
        template = "{A} << {b}" if op == "shl" else "{a} >> {b}"
    result = template.format_map(names)
    if "cc" not in instruction.modifiers:
        return [result]
    carried = sources[-1] if op.endswith("c") else "0"
    if op.startswith("sub"):
        return [result, "{A} < {B} || ({A} == {B} && {0})".format(carried, **names)]
    addend = names["C" if op.startswith("mad") else "B"]
    return [result, f"{result} < {addend} || ({result} == {addend} && {carried})"]


def _packed(instruction: Instruction, a: str, b: str, c: str = "0") -> str:
    """Sums over the bytes or halves of words."""
    allow(instruction, ("lo", "hi", "add"))
    op, (left, right) = instruction.op, instruction.types[-2:]

    def part(word: str, kind: str, width: int, index: int) -> str:
        return f"(long)({c_type(kind[0] + str(width))})({word} >> {width * index})"

    if op.startswith("dp"):
        count, skipped = int(op[2]), 2 * (instruction.pick("hi") == "hi")
        terms = [f"{part(a, left, 32 // count, i)} * {part(b, right, 8, skipped + i)}" for i in range(count)]
        return " + ".join([*terms, c])
    count, sums = 4 if op == "vabsdiff4" else 1, bool(instruction.pick("add"))
    terms = [f"abs({part(a, left, 32 // count, i)} - {part(b, right, 32 // count, i)})" for i in range(count)]
    if sums or count == 1:
        return " + ".join(terms + [c] * sums)
    return " | ".join(f"({term} & 255) << {8 * index}" for index, term in enumerate(terms))
