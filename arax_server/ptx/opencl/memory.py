"""Loads, stores and atomics as C."""

from arax_server.ptx import opcodes
from arax_server.ptx.ir import LOCAL, PARAMS, SHARED, WIDTHS, Instruction, Region
from arax_server.ptx.opencl.text import Registers, c_type, reinterpreted, unsupported

_BUILT_IN = {"exch": "xchg", "cas": "cmpxchg"} | {
    each: each for each in ("add", "min", "max", "and", "or", "xor")
}
_UPDATES = {
    "add": "old + b",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "cas": "old == b ? c : old",
}
# For what has no built-in. `shift` finds a half within its word.
_RETRYING = """
INLINE {T} {name}(volatile {space} uchar *place, {T} b, {T} c) {{
    uint shift = {shift};
    volatile {space} {word} *word = (volatile {space} {word} *)(place - shift / 8);
    for ({word} seen = *word;;) {{
        {T} old = as_{T}(({bits})(seen >> shift));
        {word} wanted = seen ^ ({word})(as_{bits}(old) ^ as_{bits}(({T})({update}))) << shift;
        {word} found = {prefix}_cmpxchg(word, seen, wanted);
        if (found == seen) return old;
        seen = found;
    }}
}}"""


def space_of(region: Region) -> str:
    return "local" if region == SHARED else "private" if region in (LOCAL, PARAMS) else "global"


def base_name(region: Region) -> str:
    return f"{region.space}_{region.index_}"


def access(instruction: Instruction, registers: Registers, functions: dict[str, str]) -> list[str]:
    """Adds the functions that it calls to `functions`."""
    (kind,), region = instruction.types, instruction.region
    if instruction.op not in ("ld", "st", "atom", "red") or kind == "b128":
        raise unsupported(instruction)
    assert region is not None
    offset = registers.read(instruction.sources[0], "b64")
    place = base_name(region) if instruction.scale > 1 else f"{base_name(region)} + {offset}"
    values = [registers.read(each, kind) for each in instruction.sources[1:]]
    space, size, count = space_of(region), WIDTHS[kind] // 8, opcodes.vector_length(instruction)
    if instruction.op in ("ld", "st"):
        held = kind if kind in ("f32", "f64") else f"b{8 * size}"
        pointer = f"({'volatile ' * opcodes.is_volatile(instruction)}{space} any_{c_type(held)} *)({place})"
        texts = [f"({pointer})[{f'{offset} + ' * (instruction.scale > 1)}{index}]" for index in range(count)]
        if instruction.op == "st":
            return [
                f"{text} = {reinterpreted(value, kind, held)};"
                for text, value in zip(texts, values, strict=True)
            ]
    else:
        texts = [
            _atomic(instruction, f"{place} + {index * size}", space, values[index::count], functions)
            for index in range(count)
        ]
        if instruction.op == "red":
            return [f"{text};" for text in texts]
    return [
        registers.write(result, kind, text) for result, text in zip(instruction.results, texts, strict=True)
    ]


def _atomic(
    instruction: Instruction, place: str, space: str, values: list[str], functions: dict[str, str]
) -> str:
    (kind,), op = instruction.types, instruction.pick(*_BUILT_IN, *_UPDATES)
    width, element = WIDTHS[kind], c_type(kind)
    prefix = "atom" if width == 64 else "atomic"
    if op in _BUILT_IN and width >= 32 and "f" not in kind:
        return f"{prefix}_{_BUILT_IN[op]}((volatile {space} {element} *)({place}), {', '.join(values)})"
    if op not in _UPDATES or width < 16 or ("f" in kind and op != "add"):
        raise unsupported(instruction)
    update, name = _UPDATES[op], f"{op}_{kind}_{space}"
    if "f16" in kind:
        half = kind.removesuffix("x2")
        sums = [f"to_{half}(from_{half}(old >> {n}) + from_{half}(b >> {n}), NEAREST)" for n in (16, 0)]
        update = f"upsample({sums[0]}, {sums[1]})" if width == 32 else sums[1]
    functions[name] = _RETRYING.format(
        name=name,
        space=space,
        prefix=prefix,
        update=update,
        T=element,
        bits=c_type(f"b{width}"),
        word=c_type(f"b{max(width, 32)}"),
        shift="((size_t)place & 2) * 8" if width == 16 else 0,
    )
    return f"{name}({place}, {', '.join([*values, '0'][:2])})"
