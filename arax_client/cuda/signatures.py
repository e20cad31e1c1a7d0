"""Describes the kernels and variables of PTX units, from mangled names and what else is known of them."""

import json
import math
import re
from collections.abc import Sequence

import msgspec

from arax_client.cuda import cxx
from arax_client.cuda.image import Entry, Image, Variable
from arax_client.cuda.ptx import Slot, invalid, read_unit
from arax_client.signature import Parameter

_NOTE = "// arax: "
_DTYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|V[1-9]\d{0,8}", re.ASCII)
# String literals, tables, a function's statics, and the objects of CUDA's own C++ library.
_NOT_THE_USERS = re.compile(
    r"\$|__unnamed_|__cudart_|__nv_|__const|__cccl|.*\(|.* for |(?:cuda|thrust|cub|cooperative_groups)::"
)


class _Note(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What the source told of a symbol, as a comment in PTX that travels without its source."""

    symbol: str
    expressions: tuple[str, ...] = ()
    parameters: tuple[Parameter, ...] | None = None
    dtype: str = ""
    shape: tuple[int, ...] = ()


def describe(texts: Sequence[str], log: str = "") -> Image:
    image = Image([], [], [], log)
    for index, text in enumerate(texts):
        unit = read_unit(text)
        notes = _read_notes(unit.text)
        image.units.append(unit.text)
        for symbol, slots in unit.entries.items():
            image.entries.append(_noted_entry(entry_of(symbol, index, slots), slots, notes.get(symbol)))
        for slot in filter(is_users, unit.variables):
            image.variables.append(_noted_variable(variable_of(slot, index), slot, notes.get(slot.symbol)))
        image.expressions |= {each: note.symbol for note in notes.values() for each in note.expressions}
    return image


def annotated(image: Image, unit: int) -> str:
    """A unit's PTX, with the comments from which `describe` restores its signatures."""
    notes = [
        *(_Note(e.symbol, parameters=e.parameters) for e in image.entries if e.unit == unit and e.typed),
        *(_Note(v.symbol, dtype=v.dtype, shape=v.shape) for v in image.variables if v.unit == unit),
    ]
    for note in notes:
        note.expressions = tuple(each for each, symbol in image.expressions.items() if symbol == note.symbol)
    lines = [_NOTE + json.dumps(msgspec.to_builtins(note)) for note in notes]  # in ASCII, as ptxas demands
    lines += [line for line in image.units[unit].rstrip().split("\n") if not line.startswith(_NOTE)]
    return "".join(f"{line}\n" for line in lines)


def is_users(variable: Slot) -> bool:
    return not _NOT_THE_USERS.match(cxx.demangle(variable.symbol))


def entry_of(
    symbol: str, unit: int, slots: list[Slot], probed: Sequence[tuple[str, str]] | None = None
) -> Entry:
    """`probed` has each parameter's type, and the same with an enum replaced by its integer."""
    name, types = cxx.split_function(cxx.demangle(symbol))
    if probed is None and types is not None and not _depends_on_template(name, types, slots):
        probed = list(zip(types, types, strict=True))
    if probed is None or len(probed) != len(slots):
        return Entry(symbol, name, unit, tuple(map(_untyped, range(len(slots)), slots)), typed=False)
    parameters = (_typed(index, slot, *probed[index]) for index, slot in enumerate(slots))
    return Entry(symbol, name, unit, tuple(parameters), typed=True)


def is_opaque(declared: str) -> bool:
    """Whether only the compiler knows what a value of this type is: a struct, an enum or a typedef."""
    return cxx.pointee(declared) is None and cxx.element(declared) is None


def _depends_on_template(name: str, types: list[str], slots: list[Slot]) -> bool:
    """A symbol keeps `typename Traits<T>::type` as it is written, and that could be any number or pointer."""
    return "<" in name and any(
        is_opaque(declared) and not slot.shape and declared not in name and re.search(r"::|\(", declared)
        for declared, slot in zip(types, slots, strict=False)
    )


def _untyped(index: int, slot: Slot) -> Parameter:
    dtype = f"V{slot.nbytes}" if slot.shape else slot.dtype
    declared = slot.type + "".join(f"[{size}]" for size in slot.shape)
    return Parameter(f"arg{index}", "scalar", dtype, declared=declared)


def _typed(index: int, slot: Slot, declared: str, plain: str) -> Parameter:
    name = f"arg{index}"
    declared = re.sub(r"^([\w: ]+) const(?=[*&]|$)", r"const \1", declared)
    if (target := cxx.pointee(plain)) is not None and slot.nbytes == 8:
        held = cxx.element(target)
        dtype, lanes = (held.dtype, held.alignment) if held else ("", 1)
        return Parameter(name, "buffer", dtype, lanes, declared, access="update")
    value = cxx.element(plain)
    if value and value.nbytes == slot.nbytes:
        dtype, lanes = (f"c{value.nbytes}", 1) if value.is_complex else (value.dtype, value.lanes)
        return Parameter(name, "scalar", dtype, lanes, declared)
    dtype = _untyped(index, slot).dtype
    return Parameter(name, "scalar", "i4" if dtype == "u4" else dtype, declared=declared)  # an enum is an int


def variable_of(slot: Slot, unit: int, declared: str = "") -> Variable:
    name = cxx.demangle(slot.symbol)
    base, bracket, sizes = declared.partition("[")
    shape = tuple(map(int, re.findall(r"\[(\d+)\]", bracket + sizes)))
    held = cxx.Element("u8") if cxx.pointee(base) is not None else cxx.element(base)
    if held and held.nbytes * math.prod(shape) == slot.nbytes:
        if held.is_complex:
            return Variable(slot.symbol, name, unit, f"c{held.nbytes}", shape)
        return Variable(slot.symbol, name, unit, held.dtype, shape + (held.lanes,) * (held.lanes > 1))
    if slot.dtype[0] == "V":
        return Variable(slot.symbol, name, unit, "u1", (slot.nbytes,))
    return Variable(slot.symbol, name, unit, slot.dtype, slot.shape)


def _read_notes(text: str) -> dict[str, _Note]:
    try:
        lines = re.findall(rf"^{_NOTE}(.*)", text, re.MULTILINE)
        return {note.symbol: note for note in (msgspec.json.decode(line, type=_Note) for line in lines)}
    except msgspec.DecodeError as error:
        raise invalid(f"cannot read a comment that starts with {_NOTE!r} ({error})") from None


def _noted_entry(entry: Entry, slots: list[Slot], note: _Note | None) -> Entry:
    if note is None or note.parameters is None:
        return entry
    if list(map(_size, note.parameters)) != [slot.nbytes for slot in slots]:
        raise invalid(f"the comment on {entry.symbol} does not match its parameters")
    return msgspec.structs.replace(entry, parameters=note.parameters, typed=True)


def _size(parameter: Parameter) -> int | None:
    """None for a parameter that no C++ type would give."""
    known = _DTYPE.fullmatch(parameter.dtype)
    if not 1 <= parameter.lanes <= 4 or parameter.shape is not None:
        return None
    if parameter.kind == "buffer" and parameter.access == "update" and (known or not parameter.dtype):
        return 8
    return int(parameter.dtype[1:]) * parameter.lanes if parameter.kind == "scalar" and known else None


def _noted_variable(variable: Variable, slot: Slot, note: _Note | None) -> Variable:
    if note is None:
        return variable
    valid = _DTYPE.fullmatch(note.dtype) and len(note.shape) <= 32 and min(note.shape, default=0) >= 0
    if not valid or int(note.dtype[1:]) * math.prod(note.shape) != slot.nbytes:
        raise invalid(f"the comment on {slot.symbol} does not match its size")
    return msgspec.structs.replace(variable, dtype=note.dtype, shape=note.shape)
