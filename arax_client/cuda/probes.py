"""Asks the compiler for the types that PTX does not keep.

A probe is an empty kernel template, instantiated after the source with the type in question, which then
shows in the probe's mangled name.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from arax_client.cuda import cxx

_TEMPLATES = """

#line 1 "__arax_probes"
template <class __T, bool = __is_enum(__T)> struct __arax_plain { typedef __T __type; };
template <class __T> struct __arax_plain<__T, true> { typedef __underlying_type(__T) __type; };
template <class... __A> struct __arax_plain<void(__A...), false> {
    typedef void __type(typename __arax_plain<__A>::__type...);
};
template <class __T> struct __arax_target { typedef __T __type; };
template <class __T> struct __arax_target<__T*> { typedef __T __type; };
template <int, class __T, class = typename __arax_plain<__T>::__type> __global__ void __arax_probe() {}
"""
_PROBE = re.compile(
    r"^(?:\.\w+ )?\.entry \w*__arax_probe.*?^\}\n|^[ \t]*(?://|\.file)[^\n]*__arax_probe[^\n]*\n",
    re.MULTILINE | re.DOTALL,
)


class Answer(NamedTuple):
    declared: str
    plain: str  # with each enum replaced by its integer

    def parameters(self) -> list[tuple[str, str]] | None:
        declared, plain = (cxx.split_function(each)[1] for each in self)
        return None if declared is None or plain is None else list(zip(declared, plain, strict=False))


def source(names: Sequence[str]) -> str:
    """What to append to learn the type of each kernel, variable or name expression."""
    lines = [
        f'#line 1 "__arax_probe_{index}"\n'
        f"template __global__ void __arax_probe<{index}, "
        f"__arax_target<decltype({_address(name)})>::__type>();\n"
        for index, name in enumerate(names)
    ]
    return _TEMPLATES + "".join(lines) if names else ""


def _address(name: str) -> str:
    return name if name.lstrip().startswith(("&", "(", "static_cast")) else f"&{name}"


def survivors(names: Sequence[str], log: str) -> list[str] | None:
    """The names to try again after a failure, or None if the probes had no part in it."""
    if not names or not re.search(r"__arax_p", log):
        return None
    blamed = set(map(int, re.findall(r"__arax_probe_(\d+)", log)))
    return [name for index, name in enumerate(names) if blamed and index not in blamed]


def answers(names: Sequence[str], ptx: str) -> dict[str, Answer]:
    found = {}
    for symbol in re.findall(r"\.entry (\w*__arax_probe[\w$]*)", ptx):
        if arguments := re.fullmatch(r"void __arax_probe<(.*)>\(\)", cxx.demangle(symbol)):
            index, *types = cxx.split_list(arguments[1])
            if len(types) == 2:
                found[names[int(index)]] = Answer(*types)
    return found


def removed(ptx: str) -> str:
    return _PROBE.sub("", ptx)
