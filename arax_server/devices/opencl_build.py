"""Builds OpenCL C, and reads a kernel's signature from the compiler."""

import contextlib
import os
import re
from typing import Any

import numpy as np
import pyopencl as cl

from arax_client.signature import Parameter, Signature
from arax_server.devices.backend import LaunchError
from arax_server.devices.commands import Source

_TYPES = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4",
    "long": "i8", "ulong": "u8", "half": "f2", "float": "f4", "double": "f8",
}  # fmt: skip
_GENERIC_NAMES = {dtype: name for name, dtype in _TYPES.items()} | {"c8": "float2", "c16": "double2"}
_BUILT_IN = [name + lanes for name in _TYPES for lanes in ("", "2", "3", "4", "8", "16") if name != "half"]
_PYOPENCL_REMARKS = ("clBuildProgram", "Build on", "(options", "(source")
_ENABLE_DOUBLES = "#ifdef cl_khr_fp64\n#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n#endif\n"


def build(context: Any, source: Source) -> Any:
    text = source.text
    if source.generic:
        real = {"c8": "f4", "c16": "f8"}.get(source.generic, source.generic)
        types = f"typedef {_GENERIC_NAMES[source.generic]} T; typedef {_GENERIC_NAMES[real]} REAL;"
        text = f"{_ENABLE_DOUBLES}{types}\n#line 1\n{text}"
    with contextlib.ExitStack() as folders:
        options = [_without_spaces(option, folders) for option in source.options]
        try:
            return cl.Program(context, text or " ").build([*options, "-cl-kernel-arg-info"])
        except cl.Error as error:
            lines = [line for line in str(error).splitlines() if line.strip()]
    log = "\n".join(line for line in lines if not line.startswith(_PYOPENCL_REMARKS))
    for used, given in zip(options, source.options, strict=True):
        log = log.replace(used[2:] + "/", given[2:] + "/")
    raise LaunchError(log or f"{lines[0]} (options: {' '.join(source.options)})")


def _without_spaces(option: str, folders: contextlib.ExitStack) -> str:
    """Runtimes split their options at spaces, and disagree on quoting."""
    if not option.startswith("-I") or re.fullmatch(r"[\w/.-]*", option) or not os.path.isdir(option[2:]):
        return option
    descriptor = os.open(option[2:], os.O_PATH)
    folders.callback(os.close, descriptor)
    return f"-I/proc/{os.getpid()}/fd/{descriptor}"


def describe(context: Any, program: Any, source: Source) -> Signature:
    names = [name for name in program.kernel_names.split(";") if name]
    if source.describe not in names:
        raise LaunchError(
            f"the source has no kernel named {source.describe!r}; it has: {', '.join(names) or 'none'}"
        )
    kernel = cl.Kernel(program, source.describe)
    info, spaces = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
    declared = [kernel.get_arg_info(index, info.TYPE_NAME).strip() for index in range(kernel.num_args)]
    parameters = []
    for index, spelled in enumerate(declared):
        name, space = (
            kernel.get_arg_info(index, info.NAME),
            kernel.get_arg_info(index, info.ADDRESS_QUALIFIER),
        )
        is_pointer = spelled.endswith("*")
        if not is_pointer and (space != spaces.PRIVATE or spelled in ("sampler_t", "queue_t")):
            raise LaunchError(f"argument '{name}' is a {spelled}; only pointers and values can be passed")
        if space == spaces.LOCAL:
            parameters.append(Parameter(name, "local", "", declared=spelled))
            continue
        dtype, lanes = _element(context, source, spelled.removesuffix("*").strip())
        if not is_pointer:
            if not dtype:
                raise LaunchError(f"cannot find the size of argument '{name}', a {spelled}")
            parameters.append(Parameter(name, "scalar", dtype, lanes, spelled))
            continue
        is_const = kernel.get_arg_info(index, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
        read_only = is_const or space == spaces.CONSTANT
        dtype = "" if dtype.startswith("V") else dtype
        parameters.append(Parameter(name, "buffer", dtype, lanes, spelled, "read" if read_only else "update"))
    return Signature(source.describe, tuple(parameters), max_block=context.devices[0].max_work_group_size)


def _element(context: Any, source: Source, name: str) -> tuple[str, int]:
    """The element type and the number of lanes in memory. The type is empty if it has no size."""
    found = re.fullmatch(r"([a-z]+?)(2|3|4|8|16|)", name.replace("unsigned ", "u"))
    if found and found[1] in _TYPES:
        return _TYPES[found[1]], 4 if found[2] == "3" else int(found[2] or 1)
    return ("", 1) if name == "void" else _resolve_typedef(context, source, name)


def _resolve_typedef(context: Any, source: Source, name: str) -> tuple[str, int]:
    """The runtime reports a typedef by its own name, so we have the compiler say what it stands for."""
    doubles = bool(context.devices[0].double_fp_config)
    tests = "".join(
        f"__builtin_types_compatible_p({name}, {built_in}) ? {number} : "
        for number, built_in in enumerate(_BUILT_IN)
        if doubles or not built_in.startswith("double")
    )
    probe = f"kernel void arax_probe(global long *arax) {{ arax[0] = sizeof({name}); arax[1] = {tests} -1; }}"
    try:
        program = build(context, Source(f"{source.text}\n{probe}", source.options))
    except LaunchError:
        return "", 1
    queue, answer = cl.CommandQueue(context), np.zeros(2, np.int64)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, answer.nbytes)
    cl.Kernel(program, "arax_probe")(queue, (1,), None, buffer)
    cl.enqueue_copy(queue, answer, buffer)
    return (f"V{answer[0]}", 1) if answer[1] < 0 else _element(context, source, _BUILT_IN[answer[1]])
