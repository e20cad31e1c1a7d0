"""Skims C++ for the names that the compiler does not report: of parameters, and of what is worth probing.

It expands no macro and may miss or misread a declaration, so nothing that it finds decides a type.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from arax_client.cuda.cxx import split_list

_LITERAL = r""""(?:[^"\\\n]|\\.)*+"?|(?<!\w)'(?:[^'\\\n]|\\.)*+'?"""
_COMMENT = re.compile(rf"({_LITERAL})|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*+#.*+", re.MULTILINE)
_TOKEN = re.compile(rf"{_LITERAL}|[{{}};]")
_ATTRIBUTE = re.compile(
    r"\b(?:__launch_bounds__|__attribute__|__align__|alignas|__cluster_dims__|__maxnreg__)\s*+"
    r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|\[\[[^][]*+\]\]"
)
_QUALIFIERS = re.compile(
    r"\b(?:const|volatile|register|struct|class|union|enum|typename|__restrict(?:__)?|__grid_constant__)\b"
)
_TYPE_WORDS = ("void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned")


class Function(NamedTuple):
    name: str  # with its namespaces
    parameters: list[str]  # as written
    defined: bool
    is_c_kernel: bool  # __global__ and extern "C"


class Declarations:
    def __init__(self, texts: Sequence[str]) -> None:
        self.functions: dict[str, list[Function]] = {}  # by the name without namespaces
        self.variables: list[str] = []
        for text in texts:
            self._skim(_DIRECTIVE.sub("", text))

    def _skim(self, text: str) -> None:
        scopes: list[str] = []  # "name::" for a namespace, "" for a nameless one, '"C"' for a linkage
        depth = start = 0
        for token in _TOKEN.finditer(text):
            if (mark := token[0]) not in "{};":
                continue
            head, start = text[start : token.start()], token.end()
            if depth:
                depth += (mark == "{") - (mark == "}")
            elif mark == "}":
                del scopes[-1:]
            elif mark == "{" and (
                opened := re.search(r'\bnamespace\b([\w:\s]*+)$|extern\s*+("\S+")\s*+$', head)
            ):
                name = "".join((opened[1] or "").split())
                scopes.append(opened[2] or (name and f"{name}::"))
            else:
                depth = int(mark == "{")
                self._note(_ATTRIBUTE.sub(" ", head), scopes, defined=bool(depth))

    def _note(self, head: str, scopes: list[str], *, defined: bool) -> None:
        prefix = "".join(scope for scope in scopes if scope.endswith("::"))
        if function := re.search(r"\bvoid\b[\w\s]*?([\w:]++)\s*+(?:<[^()]*>\s*+)?\((.*)\)", head, re.DOTALL):
            is_c_kernel = "__global__" in head and ('"C"' in head or '"C"' in scopes)
            found = Function(prefix + function[1], split_list(function[2]), defined, is_c_kernel)
            self.functions.setdefault(function[1].rpartition("::")[2], []).append(found)
        elif re.search(r"\b__(?:device|constant|managed)__\b", head) and not re.search(r"\btemplate\b", head):
            for declarator in split_list(head):
                if "(" in re.split(r"[=[]", declarator)[0]:
                    break
                if name := re.search(r"(\w++)\s*+(?:[=[]|$)", declarator):
                    self.variables.append(prefix + name[1])

    def parameter_names(self, name: str, types: Sequence[str]) -> list[str]:
        """For the kernel with this name and these parameter types. "" stands for a name that is not known."""
        name = name.partition("<")[0]

        def likeness(function: Function) -> tuple[bool, int, bool]:
            pairs = zip(function.parameters, types, strict=True)
            shared = sum(len(_words(written) & _words(actual)) for written, actual in pairs)
            return function.name == name, shared, function.defined

        candidates = [
            function
            for function in self.functions.get(name.rpartition("::")[2], [])
            if len(function.parameters) == len(types)
        ]
        if not candidates:
            return [""] * len(types)
        return [_parameter_name(written) for written in max(candidates, key=likeness).parameters]


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", ""))


def _words(declaration: str) -> set[str]:
    return {*re.findall(r"\w+", declaration), "*" if "*" in declaration or "[" in declaration else ""}


def _parameter_name(written: str) -> str:
    if nested := re.search(r"\(\s*+[*&][\w\s]*?(\w++)\s*+\)", written):  # float (*rows)[4]
        return nested[1]
    declarator = _QUALIFIERS.sub(" ", re.split(r"[=[]", written)[0]).strip()
    name = re.search(r"[\s*&>](\w++)$", declarator)
    return name[1] if name and name[1] not in _TYPE_WORDS else ""
