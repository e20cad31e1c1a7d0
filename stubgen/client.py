"""The client's stub: a typed module with a function for each kernel and each variable."""

from arax_client.signature import Parameter
from stubgen import python_text
from stubgen.model import Field, Global, Kernel, Record, Stub
from stubgen.names import IN_A_CALL, Scope
from stubgen.python_text import Group, beside, docstring, quoted, tuple_of

_NUMBERS = {"b": "bool", "i": "int", "u": "int", "f": "float", "c": "complex"}
_STRUCT = "np.void | NDArray[np.void]"
_AMBIGUOUS = ("l", "I", "O")  # to ruff, but they are the names in the source


def files(stub: Stub) -> dict[str, str]:
    lines = [*python_text.heading(stub), "", *_imports(stub), "", "Sizes = int | tuple[int, ...]", ""]
    for unit in stub.units:
        lines += Group(
            f"_module{stub.suffix(unit)} = arax.RawModule(", [beside(stub, unit, "path=")], ")"
        ).lines()
    for record in stub.records:
        lines += ["", *_dtype(record)]
    for kernel in stub.kernels:
        lines += ["", "", *_function(stub, kernel)]
    for variable in stub.variables:
        lines += ["", "", *_accessor(stub, variable)]
    return {f"{stub.name}.py": python_text.module(lines), **python_text.ptx_files(stub)}


def _imports(stub: Stub) -> list[str]:
    parameters = [(each, kernel.entry.typed) for kernel in stub.kernels for each in kernel.entry.parameters]
    annotations = " ".join(_annotation(*pair) for pair in parameters)
    lines = ["from collections.abc import Sequence"] * ("Sequence" in annotations)
    lines += ["from pathlib import Path", ""]
    if stub.records or "np." in annotations:
        lines += ["import numpy as np", *["from numpy.typing import NDArray"] * ("NDArray" in annotations)]
        lines += ["", "# isort: split"]  # the order is then the same, whoever's project this lands in
    return [*lines, "import arax_client as arax"]


def _annotation(parameter: Parameter, typed: bool) -> str:
    if parameter.kind == "buffer":
        return "arax.Buffer | None"
    if parameter.dtype[0] == "V":
        return _STRUCT if typed else f"{_STRUCT} | complex"
    number = _NUMBERS[parameter.dtype[0]]
    if parameter.lanes > 1:
        return f"Sequence[{number}] | np.void" + " | complex" * (number == "float" and parameter.lanes == 2)
    if not typed and parameter.declared.startswith(".b"):  # bits may be of either kind
        number = "float"
    return f"arax.Buffer | {number} | None" if not typed and parameter.dtype == "u8" else number


def _function(stub: Stub, kernel: Kernel) -> list[str]:
    entry = kernel.entry
    scope = Scope(IN_A_CALL)
    names = [scope.take(parameter.name) for parameter in entry.parameters]
    pairs = list(zip(names, entry.parameters, strict=True))
    typed = [f"{name}: {_annotation(parameter, entry.typed)}" for name, parameter in pairs]
    parameters = ["grid: Sizes", "block: Sizes", *typed, "*", "shared_mem: int = 0"]
    signature = Group(f"def {kernel.name}(", parameters, ") -> arax.Task:").lines()
    for index, line in enumerate(signature):
        if any(f" {name}: " in line for name in _AMBIGUOUS):
            signature[index] += "  # noqa: E741, RUF100"
    function, args = scope.take("kernel"), scope.take("args")
    finder = f"{function} = _module{stub.suffix(entry.unit)}.get_function("
    return [
        *signature,
        *docstring([f"{entry.name}({', '.join(f'{each.declared} {name}' for name, each in pairs)})"], 1),
        *Group(finder, [quoted(kernel.lookup)], ")").lines(1),
        *tuple_of(f"{args} = ", names).lines(1),
        f"    return {function}(grid, block, {args}, shared_mem=shared_mem)",
    ]


def _accessor(stub: Stub, found: Global) -> list[str]:
    variable = found.variable
    finder = f"_module{stub.suffix(variable.unit)}.get_global("
    symbol = [quoted(variable.symbol)]
    if found.record:
        what = f"an array of {found.record.name}"
        local = "data" if found.record.name != "data" else "raw"
        body = [
            *Group(f"{local} = {finder}", symbol, ")").lines(1),
            f"    return {local}.view({found.record.name})",
        ]
    else:
        what = f"of type {variable.dtype} and shape {variable.shape}"
        body = Group(f"return {finder}", symbol, ")").lines(1)
    return [
        f"def {found.name}() -> arax.Buffer:",
        *docstring([f"The variable {variable.name}, {what}."], 1),
        *body,
    ]


def _dtype(record: Record) -> list[str]:
    columns = [
        Group('"names": [', [quoted(field.label) for field in record.fields], "]"),
        Group('"formats": [', list(map(_format, record.fields)), "]"),
        Group('"offsets": [', [str(field.offset) for field in record.fields], "]"),
    ]
    layout = Group("{", [*columns, f'"itemsize": {record.size}'], "}")
    return Group(f"{record.name}: np.dtype[np.void] = np.dtype(", [layout], ")").lines()


def _format(field: Field) -> str:
    element = field.type.name if isinstance(field.type, Record) else quoted(field.type)
    return f"({element}, {field.shape})" if field.shape else element
