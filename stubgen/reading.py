"""Turns an input file into a Stub."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from arax_client.cuda import Entry, Image, read_file
from arax_client.cuda.build import Build
from arax_client.cuda.headers import Headers
from arax_client.cuda.inputs import Inputs, decode
from arax_client.cuda.loading import SOURCE_SUFFIXES
from arax_client.cuda.options import Options
from arax_client.cuda.signatures import annotated
from arax_client.errors import CompileError
from stubgen.layouts import Layouts
from stubgen.model import Global, Kernel, Stub
from stubgen.names import MODULE_LEVEL, Scope


def is_source(path: str) -> bool:
    return path.lower().endswith(SOURCE_SUFFIXES) and os.path.isfile(path)


def mentions(path: str, options: Sequence[str], template: str) -> bool:
    """Whether a source, or one of its headers, has the word that names this template."""
    word = re.escape(template.partition("<")[0].rpartition("::")[2].strip("& "))
    texts = Headers(decode(Path(path).read_bytes()), Options(options, path), Inputs()).texts
    return any(re.search(rf"\b{word}\b", text) for text in texts)


def read_stub(path: str, name: str, options: Sequence[str], templates: Sequence[str]) -> Stub:
    image = read_file(path, options, templates)
    if not image.entries:
        raise CompileError(f"{path} has no kernels. For a template, name an instance: -t 'scale<float>'")
    layouts = Layouts("")
    if is_source(path) and _debugger_knows_more(image):
        code = decode(Path(path).read_bytes())
        layouts = Layouts(Build(code, [*options, "-G"], templates, path, True, Inputs()).ptx())
    entries = [_named(entry, layouts.visit_kernel(entry.symbol)) for entry in _without_copies(image.entries)]
    image = replace(image, entries=entries)

    scope = Scope(MODULE_LEVEL)
    uses = collections.Counter(name for name, _ in {(entry.name, entry.symbol) for entry in entries})
    kernels = []
    for entry in entries:
        function = scope.take(str(entry) if uses[entry.name] > 1 else entry.name)
        is_plain = uses[entry.name] == 1 and entry.name.isascii() and entry.name.isidentifier()
        kernels.append(Kernel(function, function, entry, entry.name if is_plain else entry.symbol))
    variables = [
        Global(scope.take(each.name), each, layouts.visit_variable(each.symbol)) for each in image.variables
    ]
    for record in layouts.records:
        record.name = scope.take(record.name)
    used = sorted({entry.unit for entry in entries} | {variable.unit for variable in image.variables})
    units = {unit: annotated(image, unit) for unit in used}
    return Stub(name, os.path.basename(path), image.log, units, kernels, variables, layouts.records)


def _debugger_knows_more(image: Image) -> bool:
    parameters = [pair for entry in image.entries for pair in enumerate(entry.parameters)]
    return any(
        each.dtype[:1] in ("", "V") or each.name == f"arg{index}" for index, each in parameters
    ) or any(variable.dtype == "u1" for variable in image.variables)


def _without_copies(entries: list[Entry]) -> list[Entry]:
    """Every unit that uses a template holds a copy. Static kernels of the same name may differ."""
    unique: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        unique.setdefault((entry.symbol, 0 if "<" in entry.name else entry.unit), entry)
    return list(unique.values())


def _named(entry: Entry, names: list[str]) -> Entry:
    if len(names) != len(entry.parameters):
        return entry
    pairs = zip(entry.parameters, names, strict=True)
    return replace(entry, parameters=tuple(replace(each, name=name or each.name) for each, name in pairs))
