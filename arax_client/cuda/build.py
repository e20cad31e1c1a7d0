"""Compiles one source: picks the compiler and the architecture, and gathers the types and names."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from arax_client.cuda import probes, signatures
from arax_client.cuda.declarations import Declarations
from arax_client.cuda.headers import Headers
from arax_client.cuda.image import Entry, Image
from arax_client.cuda.inputs import Inputs
from arax_client.cuda.nvcc import Nvcc, find_nvcc
from arax_client.cuda.nvrtc import Nvrtc, Output
from arax_client.cuda.options import Options
from arax_client.cuda.ptx import Unit, read_unit
from arax_client.errors import CompileError

_HOST_CODE = re.compile(r"\bint\s+main\s*\(|<<<|\bcuda(?:Malloc|Memcpy)")
_HOST_ERROR = re.compile(r"[Hh]ost (?:function|variable)|__host__ function|undefined in device code")
_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "([^"]*)"')


class Build:
    def __init__(
        self,
        code: str,
        options: Sequence[str],
        expressions: Sequence[str],
        filename: str,
        is_file: bool,
        inputs: Inputs,
    ) -> None:
        if "\0" in "".join([code, filename, *options, *expressions]):
            raise CompileError(f"{filename} or its options hold a NUL character: is it really source?")
        self._code = code
        self._options = Options(options, filename)
        self._expressions = list(dict.fromkeys(expressions))
        self._filename = filename
        self._is_file = is_file
        self._inputs = inputs
        self._headers = Headers(code, self._options, inputs)
        self._declarations = Declarations(self._headers.texts)
        self._answers: dict[str, probes.Answer] = {}
        self._asked: set[str] = set()
        self._compiler: Nvrtc | Nvcc
        self._architecture: str

    def ptx(self) -> str:
        """As the compiler wrote it, with any debugging sections."""
        return self._compile([]).ptx or ""

    def image(self) -> Image:
        functions = [each for overloads in self._declarations.functions.values() for each in overloads]
        likely = [function.name for function in functions if function.is_c_kernel]
        output = self._compile([*likely, *self._declarations.variables, *self._expressions])
        unit = read_unit(probes.removed(output.ptx or ""))
        image = self._describe(unit, output)
        # A macro made it, or its symbol does not tell enough: ask again, now that its name is known.
        unsure = [entry.name for entry in image.entries if self._is_unsure(entry, unit, output)]
        unsure += [variable.name for variable in image.variables]
        if unasked := [name for name in unsure if name not in self._asked]:
            self._run(unasked)
            image = self._describe(unit, output)
        return image

    def _compile(self, names: list[str]) -> Output:
        has_host_code = any(map(_HOST_CODE.search, self._headers.texts))
        if has_host_code and "-rdc=true" not in self._options.others and (nvcc := find_nvcc()):
            output = self._compile_with(Nvcc(nvcc, self._filename, self._options, self._inputs), names)
        else:
            output = self._compile_with_nvrtc_first(names, has_host_code)
        if output.ptx is None:
            raise CompileError(f"{self._filename} did not compile:\n{output.log}")
        return output

    def _compile_with_nvrtc_first(self, names: list[str], has_host_code: bool) -> Output:
        parts = self._filename, self._options, self._headers, self._inputs
        output = self._compile_with(Nvrtc(*parts), names)
        if output.ptx is None and not self._is_file and _HOST_ERROR.search(output.log):
            # As in CuPy, __device__ may be left out. Not at first, as every constant then becomes a variable.
            output = self._compile_with(Nvrtc(*parts, ["--device-as-default-execution-space"]), names)
        if output.ptx is not None:
            return output
        missing = _MISSING_HEADER.search(output.log)
        if missing and missing[1].startswith("cupy/"):
            hint = f"<{missing[1]}> comes with CuPy: install it, or name the header's folder with -I."
            return output._replace(log=f"{output.log}\n{hint}")
        has_host_code = has_host_code or bool(_HOST_ERROR.search(output.log))
        if (has_host_code or self._is_file) and (nvcc := find_nvcc()):
            second = self._compile_with(Nvcc(nvcc, self._filename, self._options, self._inputs), names)
            return second if has_host_code or missing or second.ptx is not None else output
        if has_host_code:
            hint = (
                "It has host code, which only nvcc compiles, and no nvcc was found: "
                "run pip install nvidia-cuda-nvcc (it needs g++), or move the kernels to a file of their own."
            )
            return output._replace(log=f"{output.log}\n{hint}")
        return output

    def _compile_with(self, compiler: Nvrtc | Nvcc, names: list[str]) -> Output:
        self._compiler = compiler
        failures = []
        for architecture in self._options.architectures:
            self._architecture = architecture
            output = self._run(names)
            if output.ptx is not None:
                return output
            failures.append(output)
        # The shortest list has the source's real faults, without those of too old an architecture.
        return min(failures, key=lambda failure: failure.log.count("error"))

    def _run(self, names: list[str]) -> Output:
        """Probes that do not compile are dropped, so the errors that remain are the source's own."""
        self._asked.update(names)
        names = list(dict.fromkeys(names))
        while True:
            code = self._code + probes.source(names)
            output = self._compiler.run(code, self._architecture, self._expressions)
            if output.ptx is not None:
                self._answers |= probes.answers(names, output.ptx)
                return output
            survivors = probes.survivors(names, output.log)
            if survivors is None:
                return output
            names = survivors if len(survivors) < len(names) else []

    def _describe(self, unit: Unit, output: Output) -> Image:
        image = Image([unit.text], [], [], output.log, output.symbols)
        for symbol, slots in unit.entries.items():
            entry = signatures.entry_of(symbol, 0, slots)
            if answer := self._answer(symbol, entry.name, output):
                entry = signatures.entry_of(symbol, 0, slots, answer.parameters())
            names = self._declarations.parameter_names(entry.name, [p.declared for p in entry.parameters])
            named = (replace(p, name=name or p.name) for p, name in zip(entry.parameters, names, strict=True))
            image.entries.append(replace(entry, parameters=tuple(named)))
        for slot in filter(signatures.is_users, unit.variables):
            answer = self._answer(slot.symbol, signatures.variable_of(slot, 0).name, output)
            image.variables.append(signatures.variable_of(slot, 0, answer.plain if answer else ""))
        return image

    def _answer(self, symbol: str, name: str, output: Output) -> probes.Answer | None:
        names = [expression for expression, lowered in output.symbols.items() if lowered == symbol]
        if symbol == name:  # an extern "C" kernel's symbol leaves out its namespace
            names += [each.name for each in self._declarations.functions.get(name, []) if each.is_c_kernel]
        return next((self._answers[each] for each in [*names, name] if each in self._answers), None)

    def _is_unsure(self, entry: Entry, unit: Unit, output: Output) -> bool:
        pairs = zip(entry.parameters, unit.entries[entry.symbol], strict=True)
        has_enum = any(signatures.is_opaque(each.declared) and not slot.shape for each, slot in pairs)
        return (has_enum or not entry.typed) and not self._answer(entry.symbol, entry.name, output)
