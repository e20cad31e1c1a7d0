"""Reads what a PTX unit declares, in time linear in its length. Function bodies are left to the server."""

import math
import re
from typing import NamedTuple

from arax_client.errors import CompileError

MAX_UNIT_BYTES = 24 << 20

_NOISE = re.compile(r'"(?:[^"\\\n]|\\.)*+"?|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_HEADER = re.compile(r"\s*+\.version\s++\d++\.\d++\s++\.target\s++\w++(?:\s*+,\s*+\w++)*+")
_LINE_DIRECTIVE = re.compile(r'\.(?:address_size\s++\d++|file\s++\d++\s*+" *+"?(?:\s*+,\s*+\d++)*+)')
_DEBUG_SECTION = re.compile(r"\.section\s++\.debug_\w++\s*+\{[^{}]*+\}")
_DEBUG_REFERENCE = re.compile(r"(\.target\s++\w++)\s*+,\s*+debug\b|,\s*+function_name\b[^\n]*+")
_NAME = r"[A-Za-z_$%][\w$]*+"
_LINKAGE = r"((?:\.(?:visible|weak|extern|common)\s*+)*+)"
_ENTRY = re.compile(rf"{_LINKAGE}\.entry\s++({_NAME})\s*+(?:\(([^()]*+)\))?+[^()]*+", re.ASCII)
_VARIABLE = re.compile(rf"{_LINKAGE}\.(?:global|const)\b")
_ATTRIBUTES = re.compile(r"(?:\s*+\.(?:align\s++\d++|attribute\s*+\([^()]*+\)?+|\w++))*+")
_DECLARATOR = re.compile(
    rf"\s*+({_NAME})\s*+((?:\[\s*+\d{{0,18}}\s*+\]\s*+){{0,16}})(?:=\s*+(?:\{{(\d++)\}})?+.*+)?+",
    re.ASCII | re.DOTALL,
)
_TYPE = re.compile(r"\.(?:[bus](?:8|16|32|64|128)|f(?:16|32|64)|(?:tex|surf|sampler)ref)\b")


class Slot(NamedTuple):
    """A parameter or a variable, as PTX declares it."""

    symbol: str
    type: str  # ".u64"
    shape: tuple[int, ...]

    @property
    def dtype(self) -> str:
        kind = {"b": "u", "u": "u", "s": "i", "f": "f"}[self.type[1]]
        size = int(self.type[2:]) // 8
        return f"{kind if size <= 8 else 'V'}{size}"

    @property
    def nbytes(self) -> int:
        return int(self.dtype[1:]) * math.prod(self.shape)


class Unit(NamedTuple):
    text: str  # without debugging sections
    entries: dict[str, list[Slot]]
    variables: list[Slot]


def invalid(why: str) -> CompileError:
    return CompileError(f"the PTX is damaged: {why}. Make it again with nvcc -ptx, or load the source")


def read_unit(text: str) -> Unit:
    text = text.rstrip("\0")
    bare = _NOISE.sub(_blank, text)
    if not (header := _HEADER.match(bare)):
        raise invalid("it does not start with .version and .target")
    if re.search(r"\.address_size\s++32", bare):
        raise CompileError("the PTX has 32-bit addresses: build it again with nvcc -m64")
    text, bare = _cut(_DEBUG_SECTION, text, bare)
    if len(text) > MAX_UNIT_BYTES:
        raise CompileError(f"the PTX is over the limit of {MAX_UNIT_BYTES >> 20} MiB: split its source")
    unit = Unit(_cut(_DEBUG_REFERENCE, text, bare)[0].encode(errors="replace").decode(), {}, [])
    *statements, rest = _outline(_LINE_DIRECTIVE.sub("", bare[header.end() :])).split(";")
    if rest.strip():
        raise invalid(f"it ends in the middle of {_quoted(rest)}")
    for statement in filter(None, map(str.strip, statements)):
        _read_statement(statement, unit)
    return unit


def _blank(noise: re.Match[str]) -> str:
    """Keeps positions and lines, so that what is found in the result can be cut from the original."""
    if noise[0][0] == '"':
        return '"'.ljust(len(noise[0]) - 1) + '"' * (len(noise[0]) > 1)
    return "\n".join(" " * len(line) for line in noise[0].split("\n"))


def _cut(pattern: re.Pattern[str], text: str, bare: str) -> tuple[str, str]:
    """Removes each match, but for its first group."""
    kept, start = [], 0
    for match in pattern.finditer(bare):
        kept.append(slice(start, match.end(1) if match.lastindex else match.start()))
        start = match.end()
    kept.append(slice(start, None))
    return "".join(text[part] for part in kept), "".join(bare[part] for part in kept)


def _outline(bare: str) -> str:
    """Replaces a body with `{};`, and an initialiser with `{its length}`."""
    parts = []
    depth = start = 0
    for brace in re.finditer(r"[{}]", bare):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            raise invalid(f"line {bare.count(chr(10), 0, brace.start()) + 1} after .target has a stray '}}'")
        if depth == 1 and brace[0] == "{":
            parts.append(bare[start : brace.start()].rstrip())
            start = brace.end()
        elif not depth:
            is_value = parts[-1].endswith("=")
            parts.append(f"{{{bare.count(',', start, brace.start()) + 1}}}" if is_value else "{};")
            start = brace.end()
    if depth:
        raise invalid(f"it ends in the middle of {_quoted(parts[-1].rpartition(';')[2])}")
    return "".join(parts) + bare[start:]


def _read_statement(statement: str, unit: Unit) -> None:
    if entry := _ENTRY.fullmatch(statement):
        if statement.endswith("{}"):  # else it is only declared
            if entry[2] in unit.entries:
                raise invalid(f"it defines {entry[2]} twice")
            declarations = entry[3].split(",") if (entry[3] or "").strip() else []
            unit.entries[entry[2]] = list(map(_parameter, declarations))
    elif variable := _VARIABLE.match(statement):
        if "extern" not in variable[1]:
            unit.variables.extend(_slots(statement))
    elif not statement.startswith(".") or ".entry" in statement:
        raise invalid(f"cannot read {_quoted(statement)}")


def _parameter(declaration: str) -> Slot:
    slots = _slots(declaration)
    if not declaration.lstrip().startswith(".param") or not slots or not slots[0].nbytes:
        raise invalid(f"cannot read the parameter {_quoted(declaration)}")
    return slots[0]


def _slots(declaration: str) -> list[Slot]:
    attributes = _ATTRIBUTES.match(declaration)
    assert attributes is not None
    declarators = [_DECLARATOR.fullmatch(each) for each in declaration[attributes.end() :].split(",")]
    if not (kind := _TYPE.search(attributes[0])) or not all(declarators):
        raise invalid(f"cannot read {_quoted(declaration)}")
    if kind[0].endswith("ref"):  # a texture has no bytes to reach, and is passed as a handle
        return [Slot("", ".u64", ())] if ".param" in attributes[0] else []
    lanes = [int(count) for count in re.findall(r"\.v([248])\b", attributes[0])[:1]]
    slots = []
    for declarator in filter(None, declarators):
        written = re.findall(r"\[\s*+(\d*+)", declarator[2])
        known = math.prod([int(size) for size in written if size] + lanes)
        inferred = int((declarator[3] or "0")[:18]) // max(known, 1)
        slots.append(Slot(declarator[1], kind[0], (*(int(size or inferred) for size in written), *lanes)))
    return slots


def _quoted(statement: str) -> str:
    return repr(" ".join(statement.split())[:80])
