"""Floating-point instructions and conversions as C expressions.

Half precision is computed in single, which is wide enough for its sums and products to round correctly.
"""

import math

from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import WIDTHS, Const, Instruction, Operand, Value
from arax_server.ptx.opencl.integers import RELATIONS
from arax_server.ptx.opencl.text import allow, c_type, unsupported
from arax_server.ptx.ssa import definitions

_NEAREST = {
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "fma": "fma({a}, {b}, {c})",
    "div": "{a} / {b}",
    "rcp": "1 / {a}",
    "sqrt": "sqrt({a})",
    "rsqrt": "1 / sqrt({a})",
    "sin": "sin({a})",
    "cos": "cos({a})",
    "lg2": "log2({a})",
    "ex2": "power_of_two({a})",
    "tanh": "tanh({a})",
    "abs": "fabs({a})",
    "neg": "-{a}",
    "copysign": "copysign({b}, {a})",
    "min": "least_{T}({a}, {b})",
    "max": "-least_{T}(-{a}, -{b})",
}
_DIRECTED = {
    "add": "fma_{T}({a}, 1, {b}, {mode})",
    "sub": "fma_{T}({b}, -1, {a}, {mode})",
    "mul": "fma_{T}({a}, {b}, {mode} == DOWN ? 0.0f : -0.0f, {mode})",
    "fma": "fma_{T}({a}, {b}, {c}, {mode})",
    "div": "divide_{T}({a}, {b}, {mode})",
    "rcp": "divide_{T}(1, {a}, {mode})",
    "sqrt": "root_{T}({a}, {mode})",
}
_MODES = {"rz": "TO_ZERO", "rm": "DOWN", "rp": "UP"}
_SUFFIXES = {"rn": "_rte", "rz": "_rtz", "rm": "_rtn", "rp": "_rtp"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_CLASSES = {
    "finite": "isfinite({a})",
    "infinite": "isinf({a})",
    "number": "{a} == {a}",
    "notanumber": "{a} != {a}",
    "normal": "isnormal({a}) || {a} == 0",
    "subnormal": "isfinite({a}) && !isnormal({a}) && {a} != 0",
}
_COMPARISONS = {
    **{name: f"{{a}} {sign} {{b}}" for name, sign in RELATIONS.items()},
    "ne": "{a} < {b} || {a} > {b}",
    "neu": "{a} != {b}",
    "equ": "!({a} < {b} || {a} > {b})",
    "ltu": "!({a} >= {b})",
    "leu": "!({a} > {b})",
    "gtu": "!({a} <= {b})",
    "geu": "!({a} < {b})",
    "num": "{a} == {a} && {b} == {b}",
    "nan": "{a} != {a} || {b} != {b}",
}


def is_float(kind: str) -> bool:
    return "f" in kind


def lanes(kind: str, word: str) -> list[str]:
    return [f"(ushort){word}", f"(ushort)({word} >> 16)"] if kind.endswith("x2") else [word]


def paired(parts: list[str]) -> str:
    return parts[0] if len(parts) == 1 else f"upsample((ushort)({parts[1]}), (ushort)({parts[0]}))"


def decoded(instruction: Instruction, kind: str, text: str) -> str:
    """One lane, as a float or a double."""
    kind = kind.removesuffix("x2")
    text = f"from_{kind}({text})" if kind in ("f16", "bf16") else text
    flushes = "ftz" in instruction.modifiers and (kind == "f32" or instruction.op != "cvt")
    return f"flush_{kind}({text})" if flushes else text


def _encoded(instruction: Instruction, kind: str, text: str, rounding: str = "rn") -> str:
    kind = kind.removesuffix("x2")
    if instruction.pick("sat"):
        text = f"saturate_{'double' if kind == 'f64' else 'float'}({text})"
    if instruction.pick("relu"):
        text = f"rectify({text})"
    if kind in ("f16", "bf16"):
        text = f"to_{kind}({text}, {_MODES.get(rounding, 'NEAREST')})"
        return (
            f"flush_f16_bits({text})"
            if instruction.pick("ftz") and kind == "f16" and instruction.op != "cvt"
            else text
        )
    return (
        f"flush_{kind}({text})"
        if instruction.pick("ftz") and (kind == "f32" or instruction.op != "cvt")
        else text
    )


def mark_easy_roundings(flow: Flow) -> None:
    """Finds the directed fma that every expf has, whose rounding error takes only one more fma to find."""
    made_by = definitions(flow)

    def literal(operand: Operand) -> float:
        maker = made_by.get(operand) if isinstance(operand, Value) else None
        source = maker.sources[0] if maker and maker.name == "mov.f32" else operand
        return source.number() if isinstance(source, Const) and source.written_as == "f32" else math.nan

    for each in made_by.values():
        if (
            each.op == "fma"
            and each.modifiers in [(mode, "f32") for mode in _MODES]
            and len(each.sources) == 3
        ):
            a, b, c = each.sources
            is_fraction = (
                isinstance(a, Value) and made_by[a].op == "cvt" and made_by[a].name.endswith(".sat.f32.f32")
            )
            if is_fraction and literal(b).is_integer() and 4 * abs(literal(b)) < abs(literal(c)) < 1e30:
                each.modifiers += ("exact",)


def compute(instruction: Instruction, kind: str, sources: list[str]) -> str:
    op = "fma" if instruction.op == "mad" else instruction.op
    if op == "testp":
        return _CLASSES[instruction.modifiers[0]].format(a=sources[0])
    allow(instruction, (*_SUFFIXES, "ftz", "sat", "relu", "approx", "full", "NaN", "exact"))
    mode = _MODES.get(instruction.pick(*_MODES), "ODD" if op == "fma" and "16" in kind else "")
    template = (_DIRECTED if mode else _NEAREST).get(op)
    if (
        template is None
        or kind == "tf32"
        or len(sources) != len({*"abc"} & {*template.replace("}", "{").split("{")})
    ):
        raise unsupported(instruction)
    if instruction.name == "ex2.approx.ftz.f32":  # one test serves, and holds nothing up
        return "{a} < -126 ? 0 : power_of_two({a})".format(a=sources[0])
    if instruction.pick("exact"):
        template = "fma_near({a}, {b}, {c}, {mode})"
    if instruction.pick("NaN"):
        template = f"{{a}} != {{a}} || {{b}} != {{b}} ? NAN : {template}"
    results = []
    for lane in zip(*(lanes(kind, each) for each in sources), strict=True):
        names = dict(zip("abc", (decoded(instruction, kind, each) for each in lane), strict=False))
        text = template.format(T="double" if kind == "f64" else "float", mode=mode, **names)
        results.append(_encoded(instruction, kind, text))
    return paired(results)


def compare(instruction: Instruction, kind: str, left: str, right: str) -> list[str]:
    """For each lane."""
    allow(instruction, (*_COMPARISONS, "ftz", "and", "or", "xor"))
    template = _COMPARISONS[instruction.pick(*_COMPARISONS)]
    return [
        template.format(a=decoded(instruction, kind, a), b=decoded(instruction, kind, b))
        for a, b in zip(lanes(kind, left), lanes(kind, right), strict=True)
    ]


def convert(instruction: Instruction, sources: list[str]) -> str:
    allow(instruction, (*_SUFFIXES, *_TO_WHOLE, "ftz", "sat", "relu"))
    new, old = instruction.types
    if "tf32" in (new, old) or old.endswith("x2") or len(sources) != 1 + new.endswith("x2"):
        raise unsupported(instruction)
    return paired([_converted(instruction, new.removesuffix("x2"), old, each) for each in sources[::-1]])


def _converted(instruction: Instruction, new: str, old: str, text: str) -> str:
    if not is_float(old) and not is_float(new):
        return f"convert_{c_type(new)}_sat({text})" if instruction.pick("sat") else text
    rounding, whole = instruction.pick(*_SUFFIXES) or "rn", instruction.pick(*_TO_WHOLE)
    text = decoded(instruction, old, text) if is_float(old) else text
    if whole and (is_float(new) or whole != "rzi"):
        text = f"{_TO_WHOLE[whole]}({text})"
    if not is_float(new):
        not_a_number = 1 << WIDTHS[new] - 1 if old == "f64" or WIDTHS[new] == 64 else 0
        return f"whole_{c_type(new)}_{'double' if old == 'f64' else 'float'}({text}, {not_a_number}ul)"
    wide = "double" if new == "f64" else "float"
    if (old == "f64" and new != "f64") or not is_float(old):
        if "16" in new:  # rounding twice is harmless if the first is to odd
            text = f"odd(convert_float_rtn({text}), convert_float_rtp({text}))"
        else:
            text = f"({wide}){text}" if rounding == "rn" else f"convert_{wide}{_SUFFIXES[rounding]}({text})"
    return _encoded(instruction, new, text, rounding)
