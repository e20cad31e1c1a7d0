"""Reads the debugging sections of PTX that was built with -G."""

import inspect
import io
import re
from typing import Any

from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

_SECTION = re.compile(r"\.section\s+\.(debug_(?:info|abbrev|str))\s*\{([^{}]*)\}")
_DATA = re.compile(r"\.b(8|16|32|64)\s+(.*)")


def top_entries(ptx: str) -> list[Any]:
    """The root of each compilation unit's tree, as pyelftools has it."""
    sections: dict[str, Any] = dict.fromkeys(list(inspect.signature(DWARFInfo).parameters)[1:])
    for name, body in _SECTION.findall(ptx):
        data = _assembled(body)
        sections[f"{name}_sec"] = DebugSectionDescriptor(io.BytesIO(data), name, 0, len(data), 0)
    config = DwarfConfig(little_endian=True, machine_arch="x64", default_address_size=8)
    return [unit.get_top_DIE() for unit in DWARFInfo(config, **sections).iter_CUs()]


def _assembled(body: str) -> bytes:
    """A label counts as zero: it is the start of a section, or an address that is of no use here."""
    return b"".join(
        (int(value) if value.strip().isdigit() else 0).to_bytes(int(bits) // 8, "little")
        for bits, values in _DATA.findall(body)
        for value in values.split(",")
    )
