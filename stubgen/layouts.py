"""The layouts of structs and the names of parameters, as the compiler records them for a debugger."""

import re
from typing import Any

from arax_client.cuda import cxx
from stubgen.dwarf import top_entries
from stubgen.model import Field, Record

_RECORDS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_ALIASES = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # by DW_AT_encoding
_PLUS_CONSTANT = 0x23
_NAMELESS = re.compile(r"^$|\b__C\d+$|\{unnamed type")  # as the compiler names a struct that has no name

_Type = tuple[str | Record, tuple[int, ...]]  # of an element, and the shape


class Layouts:
    def __init__(self, debug_ptx: str) -> None:
        self.records: list[Record] = []  # all that has been asked about, and what that leads to
        self._by_offset: dict[int, Record] = {}
        self._pointees: list[Any] = []
        self._symbols: dict[str, Any] = {}
        pending = top_entries(debug_ptx)
        while pending:
            entry = pending.pop()
            if entry.tag in ("DW_TAG_compile_unit", "DW_TAG_namespace"):
                pending += entry.iter_children()
            elif entry.tag in ("DW_TAG_subprogram", "DW_TAG_variable"):
                symbol = _text(entry, "MIPS_linkage_name") or _text(entry, "linkage_name") or _text(entry)
                self._symbols[symbol] = entry

    def visit_kernel(self, symbol: str) -> list[str]:
        """Notes the structs that it takes, and returns the names of its parameters."""
        children = self._symbols[symbol].iter_children() if symbol in self._symbols else []
        parameters = [child for child in children if child.tag == "DW_TAG_formal_parameter"]
        for parameter in parameters:
            self._visit(parameter)
        return list(map(_text, parameters))

    def visit_variable(self, symbol: str) -> Record | None:
        """The struct that it is, or is an array of."""
        element = self._visit(self._symbols[symbol]) if symbol in self._symbols else None
        return element if isinstance(element, Record) else None

    def _visit(self, entry: Any) -> str | Record:
        element, _ = self._type_of(entry, _text(entry))
        while self._pointees:  # afterwards, since a struct may point to itself
            self._type_of(self._pointees.pop(), "struct")
        return element

    def _type_of(self, owner: Any, name: str) -> _Type:
        """`name` is for a struct that has none."""
        if "DW_AT_type" not in owner.attributes:
            return "V0", ()
        entry = owner.get_DIE_from_attribute("DW_AT_type")
        size = _value(entry, "byte_size", 0)
        if entry.tag in _ALIASES:
            return self._type_of(entry, _text(entry) or name)
        if entry.tag in _POINTERS:
            self._pointees.append(entry)
            return "u8", ()
        if entry.tag == "DW_TAG_array_type":
            element, shape = self._type_of(entry, name)
            counts = [
                _value(each, "count", _value(each, "upper_bound", -1) + 1) for each in entry.iter_children()
            ]
            return element, (*counts, *shape)
        if entry.tag in _RECORDS:
            return self._record(entry, name, size)
        kind = "i" if entry.tag == "DW_TAG_enumeration_type" else _KINDS.get(_value(entry, "encoding", 0))
        return f"{kind if kind and 0 < size <= 8 else 'V'}{size}", ()

    def _record(self, entry: Any, otherwise: str, size: int) -> _Type:
        name = cxx.demangle(_text(entry))
        if (known := cxx.element(name)) and known.nbytes == size:
            return (f"c{size}", ()) if known.is_complex else (known.dtype, (known.lanes,) * (known.lanes > 1))
        if not size:  # only declared
            return "V0", ()
        if entry.offset not in self._by_offset:
            name = otherwise if _NAMELESS.search(name) else name
            fields = {field.label: field for field in self._fields(entry, name, 0)}
            self._by_offset[entry.offset] = Record(name, size, list(fields.values()))
            self.records.append(self._by_offset[entry.offset])
        return self._by_offset[entry.offset], ()

    def _fields(self, record: Any, name: str, base: int) -> list[Field]:
        """NumPy has no bit-fields or flexible arrays, so those are left as padding."""
        fields = []
        for member in record.iter_children():
            offset, label = _offset(member), _text(member)
            if offset is None or "DW_AT_bit_size" in member.attributes:
                continue
            if label:
                element, shape = self._type_of(member, f"{name}_{label}")
                fields += [Field(label, element, shape, base + offset)] if all(shape) else []
            else:  # a base class or a nameless union lends its members
                fields += self._fields(_unaliased(member), name, base + offset)
        return fields


def _unaliased(owner: Any) -> Any:
    entry = owner.get_DIE_from_attribute("DW_AT_type")
    return _unaliased(entry) if entry.tag in _ALIASES else entry


def _offset(member: Any) -> int | None:
    location = _value(member, "data_member_location", None)
    if location is None or isinstance(location, int):
        return location
    if location[0] != _PLUS_CONSTANT:  # a virtual base lies at no fixed place
        return None
    return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(location[1:]))


def _value(entry: Any, attribute: str, default: Any) -> Any:
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return default if found is None else found.value


def _text(entry: Any, attribute: str = "name") -> str:
    return str(_value(entry, attribute, b"").decode(errors="replace"))
