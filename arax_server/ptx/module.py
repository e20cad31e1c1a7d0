"""A parsed PTX module: its variables, and its functions with their bodies still as text."""

import re
from dataclasses import dataclass, field

from arax_server.ptx.ir import WIDTHS, Const, PtxError, float_bits

IDENTIFIER = r"[A-Za-z_$%][\w$]*+"
MAX_VARIABLE_BYTES = 1 << 40

_COMMENT = re.compile(r'("[^"\n]*+")|//[^\n]*+|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    r"\s*+(?:\.version\s+(?P<version>\d+\.\d+)|\.target\s+sm_(?P<target>\d{2,3}[af]?)[\w, \t]*+"
    r'|\.address_size\s+(?P<bits>\d+)|\.file\s+(?P<file>\d+)\s+"(?P<path>[^"\n]*)"[\d, \t]*+'
    r"|(?P<head>\.[^;{=]*+)(?P<end>;|\{|=[^;]*+;)|(?P<done>\Z))",
    re.ASCII,
)
_FUNCTION = re.compile(
    rf"(?:\.(?:visible|extern|weak)\s++)*+\.(entry|func)\s*+(?:\.attribute\([^)]*+\)+\s*+)?"
    rf"(?:\(([^)]*+)\)\s*+)?({IDENTIFIER})\s*+(?:\(([^)]*+)\))?(.*)",
    re.DOTALL | re.ASCII,
)
_DECLARATION = re.compile(
    rf"\s*+((?:\.(?:attribute\(\.managed\)|align\s++\d++|\w++)\s*+)++)({IDENTIFIER})\s*+((?:\[\d*+\]\s*+)*+)",
    re.ASCII,
)
_POINTER = re.compile(rf"(?:generic\(({IDENTIFIER})\)|({IDENTIFIER}))(?:\+(-?\d{{1,19}}))?", re.ASCII)
_LITERAL = re.compile(
    r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})|(-?)(0[xX][0-9a-fA-F]{1,32}|0[bB][01]{1,64}|\d{1,30})U?"
    r"|(-?(?:\d{1,40}\.\d{0,40}|\.\d{1,40}|\d{1,40})(?:[eE][-+]?\d{1,4})?)",
    re.ASCII,
)
_SPACES = ("global", "const", "shared", "local", "param", "reg")


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    space: str
    type: str
    size: int
    align: int
    extern: bool = False
    initial: bytes = b""  # zeros follow
    pointers: list[tuple[int, str, int]] = field(default_factory=list)  # where, to what, plus how much


@dataclass(eq=False, slots=True)
class Function:
    name: str
    is_entry: bool
    returns: list[Variable]
    parameters: list[Variable]
    tuning: dict[str, list[int]]  # maxntid and its kin
    body: str | None = None
    line: int = 0
    address: int = 0  # what a pointer to it holds


@dataclass(slots=True)
class Module:
    version: str = ""
    target: str = ""
    files: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


def parse_module(text: str) -> Module:
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n") or " ", text)
    module, position, line, counted = Module(), 0, 1, 0
    while (found := _STATEMENT.match(text, position)) is None or found["done"] is None:
        start = found.end() if found else len(text) - len(text[position:].lstrip())
        line, counted = line + text.count("\n", counted, start), start
        try:
            if found is None:
                raise ValueError(f"cannot read {text[start : start + 40].splitlines()[0]!r}")
            position = _read_statement(module, found, line)
        except ValueError as error:
            raise PtxError(f"invalid or truncated PTX at line {line}: {error}; compile it again") from None
    if not module.version or not module.target:
        raise PtxError("this is not PTX: it has no .version and .target")
    return module


def _read_statement(module: Module, found: re.Match[str], line: int) -> int:
    """Returns where the next one starts."""
    module.version, module.target = found["version"] or module.version, found["target"] or module.target
    head, end = found["head"] or "", found.end()
    if found["bits"] not in (None, "64"):
        raise ValueError("addresses must have 64 bits")
    if found["file"]:
        module.files[found["file"]] = found["path"].rpartition("/")[2]
    if found["end"] == "{":
        end = _closing_brace(found.string, end)
    if header := _FUNCTION.fullmatch(head):
        function = _function(header)
        earlier = module.functions.get(function.name)
        function.address = earlier.address if earlier else 16 * (len(module.functions) + 1)
        if found["end"] == "{":
            function.body, function.line = found.string[found.end() : end - 1], line
        if earlier is None or earlier.body is None:
            module.functions[function.name] = function
    elif head and not head.startswith((".section", ".pragma")):
        variable = parse_variable(head)
        if variable.space not in ("global", "const", "shared"):
            raise ValueError(f"{variable.name} cannot be .{variable.space} outside a function")
        if found["end"].startswith("="):
            _initialise(variable, found["end"][1:-1])
        module.variables[variable.name] = variable
    return end


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.end()
    raise ValueError("a { is never closed")


def _function(header: re.Match[str]) -> Function:
    kind, returns, name, parameters, rest = header.groups("")
    tuning = {
        key: [int(number) for number in re.findall(r"\d{1,9}", numbers)]
        for key, numbers in re.findall(r"\.(\w++)([\d,\s]*+)", rest)
    }
    lists = [
        [parse_variable(each) for each in text.split(",") if each.strip()] for text in (returns, parameters)
    ]
    return Function(name, kind == "entry", lists[0], lists[1], tuning)


def parse_variable(text: str) -> Variable:
    found = _DECLARATION.fullmatch(text)
    words = re.findall(r"\w+", found[1]) if found else []
    space = next((word for word in words if word in _SPACES), "")
    element = next((word for word in words if word in WIDTHS), "")
    if not found or not space or not element:
        raise ValueError(f"cannot read the declaration {' '.join(text.split())[:80]!r}")
    size = align = max(WIDTHS[element] // 8, 1) * (4 if "v4" in words else 2 if "v2" in words else 1)
    if "align" in words and "ptr" not in words:
        align = max(align, int(words[words.index("align") + 1]))
    for count in re.findall(r"\[(\d*)\]", found[3]):
        size = min(size * int(count or 0), MAX_VARIABLE_BYTES)
    if align & (align - 1) or align > 4096 or size >= MAX_VARIABLE_BYTES:
        raise ValueError(f"{found[2]} is too large, or wrongly aligned")
    return Variable(found[2], space, element, size, align, "extern" in words)


def _initialise(variable: Variable, text: str) -> None:
    items = re.sub(r"[\s{}]+", "", text).split(",")
    step, data = max(WIDTHS[variable.type] // 8, 1), bytearray()
    for item in filter(None, items):
        literal = parse_literal(item)
        if literal is None:
            pointer = _POINTER.fullmatch(item)
            if pointer is None or step != 8:
                raise ValueError(f"cannot read {item[:40]!r} in the value of {variable.name}")
            variable.pointers.append((len(data), pointer[1] or pointer[2], int(pointer[3] or 0)))
        data += (literal or Const(0)).as_type(variable.type).to_bytes(step, "little")
    variable.size = variable.size or len(data)
    if len(data) > variable.size or (text.count("{") > 1 and len(data) != variable.size):
        raise ValueError(f"the value of {variable.name} does not match its size")
    variable.initial = bytes(data)


def parse_literal(text: str) -> Const | None:
    found = _LITERAL.fullmatch(text)
    if found is None:
        return None
    single, double, sign, digits, decimal = found.groups()
    if digits:
        return Const(int(sign + digits, 8 if digits.isdigit() and digits[0] == "0" else 0))
    if decimal:
        return Const(float_bits(float(decimal), "f64"), "f64")
    return Const(int(single or double, 16), "f32" if single else "f64")
