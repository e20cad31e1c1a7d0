"""The server's stub: files for a kernel folder."""

from collections.abc import Sequence

from arax_server.registry.folders import SHIPPED, read_file
from stubgen import python_text
from stubgen.model import Stub
from stubgen.names import MODULE_LEVEL, Scope
from stubgen.python_text import Group, beside, quoted

FOLDER = "server"


def choose_names(stubs: Sequence[Stub]) -> None:
    """A server refuses two kernels of one name, so a name that is taken gets its module's in front."""
    taken = {name for file in SHIPPED.glob("[!_.]*.py") for name in read_file(str(file))}
    scope = Scope([*MODULE_LEVEL, *taken])
    for stub in stubs:
        for kernel in stub.kernels:
            wanted = f"{stub.name}_{kernel.name}" if kernel.name in taken else kernel.name
            kernel.installed_name = scope.take(wanted)
            taken.add(kernel.installed_name)


def files(stub: Stub) -> dict[str, str]:
    lines = [*python_text.heading(stub), "", "from pathlib import Path", ""]
    lines += ["from arax_server.registry import PtxKernel", ""]
    for kernel in stub.kernels:
        name, entry = kernel.installed_name, kernel.entry
        arguments: list[str | Group] = [quoted(name), beside(stub, entry.unit), quoted(entry.symbol)]
        lines += Group(f"{name} = PtxKernel(", arguments, ")").lines()
    texts = {f"{stub.name}.py": python_text.module(lines), **python_text.ptx_files(stub)}
    return {f"{FOLDER}/{name}": text for name, text in texts.items()}
