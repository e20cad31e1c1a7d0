"""Turns one statement into instructions whose operands are only registers and numbers."""

from collections import defaultdict
from typing import NamedTuple

from arax_server.ptx import opcodes
from arax_server.ptx.ir import (
    ADDRESSES,
    LOCAL,
    PARAMS,
    REGION_SPAN,
    SHARED,
    WIDTHS,
    Block,
    Builder,
    Const,
    Input,
    Instruction,
    Operand,
    Value,
)
from arax_server.ptx.module import Function, Variable
from arax_server.ptx.statements import Group, Label, Not, Place, Special, Statement, Term

Names = dict[Value | Variable, Value | Variable]  # one call's own registers and variables

_HINTS = ("prefetch", "prefetchu", "pmevent")
_AXES = ("tid", "ntid", "ctaid", "nctaid")
_READ_ANEW = (
    "clock",
    "clock64",
    "clock_hi",
    "globaltimer",
    "globaltimer_lo",
    "globaltimer_hi",
    "smid",
    "nsmid",
)
_WHY_NOT = {
    **dict.fromkeys(("tex", "tld4", "txq"), "textures are not supported; read the buffer through a pointer"),
    **dict.fromkeys(("suld", "sust", "sured", "suq"), "surfaces are not supported"),
}


class Use(NamedTuple):
    address: Instruction  # still without its region
    access: Instruction | None  # if all that is done with the address is one load or store


class Lowering:
    def __init__(self) -> None:
        self.entry = Block()
        self.uses: defaultdict[Variable, list[Use]] = defaultdict(list)
        self._inputs: dict[Input, Value] = {}
        self._carry = Value("pred")

    def lower(self, statement: Statement, names: Names, build: Builder) -> None:
        op, modifiers, groups, _, place = statement
        instruction = Instruction({"ldu": "ld", "cvta": "mov"}.get(op, op), modifiers, place=place)
        if op in _HINTS:
            return
        if instruction.op not in opcodes.KNOWN and op != "isspacep":
            raise instruction.error(_WHY_NOT.get(op, "this instruction is not supported"))
        if "exact" in modifiers:  # Arax's own, which only a proof may give
            raise instruction.error("this instruction is not supported")
        if op == "cvta":
            instruction.modifiers = tuple(instruction.types)
        if instruction.op in ("ld", "st") and instruction.pick("param", "param::func", "param::entry"):
            self._parameter_access(instruction, groups, names, build)
            return
        self._fill(instruction, groups, names, build)
        if op == "isspacep":
            _test_space(instruction, build)
            return
        instruction.results += [self._carry] * ("cc" in modifiers)
        instruction.sources += [self._carry] * (op in ("addc", "subc", "madc"))
        opcodes.check_operands(instruction)
        build.instructions.append(instruction)

    def _fill(self, instruction: Instruction, groups: list[Group], names: Names, build: Builder) -> None:
        is_access = opcodes.is_access(instruction)
        if is_access:
            has_results = instruction.op == "atom" or not opcodes.writes(instruction)
        else:
            has_results = "red" in instruction.modifiers or not (
                instruction.op in opcodes.BARRIERS or instruction.op in opcodes.ORDERING
            )
        written = []
        for position, (brackets, terms) in enumerate(groups):
            is_result = has_results and not position
            if (brackets == "[") != (is_access and position == has_results) or brackets == "(":
                raise instruction.error("these are not its operands")
            if brackets == "[" and len(terms) != 1:
                raise instruction.error("this is not an address")
            slots = []
            for term in terms:
                if is_result:
                    slots.append(f"{{r[{len(instruction.results)}]}}")
                    instruction.results.append(self.register(term, names, instruction))
                else:
                    slots.append(f"{{s[{len(instruction.sources)}]}}")
                    narrow = instruction.op == "mov" and instruction.types[0].endswith("32")
                    instruction.sources.append(self.operand(term, names, build, instruction, narrow))
            text = ("|" if brackets == "|" else ", ").join(slots)
            written.append({"[": f"[{text}]", "{": f"{{{{{text}}}}}"}.get(brackets, text))
        instruction.form = ", ".join(written)

    def _parameter_access(
        self, whole: Instruction, groups: list[Group], names: Names, build: Builder
    ) -> None:
        """One element at a time, so that each can become a register."""
        data, (_, (where,)) = groups if whole.op == "ld" else groups[::-1]
        base, offset = where if isinstance(where, Place) else (where, 0)
        (element,) = whole.types
        for index, term in enumerate(data.terms):
            access = Instruction(whole.op, ("param", element), place=whole.place)
            place = Place(base, offset + index * WIDTHS[element] // 8)
            access.sources.append(self.operand(place, names, build, whole))
            if isinstance(base, Variable):
                uses = self.uses[self.own(base, names)]
                uses[-1] = Use(uses[-1].address, access)
            if whole.op == "ld":
                access.results.append(self.register(term, names, whole))
            else:
                access.sources.append(self.operand(term, names, build, whole))
            opcodes.check_operands(access)
            build.instructions.append(access)

    def own(self, variable: Variable, names: Names) -> Variable:
        if variable.space in ("local", "param") and variable not in names:
            names[variable] = Variable(variable.name, variable.space, "b8", variable.size, variable.align)
        found = names.get(variable, variable)
        assert isinstance(found, Variable)
        return found

    def register(self, term: Term, names: Names, user: Instruction) -> Value:
        if not isinstance(term, Value):
            raise user.error("a register is needed here, and must be declared")
        if term not in names:
            names[term] = Value(term.type)
        found = names[term]
        assert isinstance(found, Value)
        return found

    def operand(
        self, term: Term, names: Names, build: Builder, user: Instruction, narrow: bool = False
    ) -> Operand:
        base, offset = term if isinstance(term, Place) else (term, 0)
        if isinstance(base, Variable):
            return self.address(self.own(base, names), offset, build, "u32" if narrow else "u64")
        if isinstance(base, Const):
            return Const(base.bits + offset, base.written_as)
        if isinstance(base, Function):
            return Const(base.address)
        if isinstance(base, Not):
            return build("not.pred", self.operand(base.predicate, names, build, user))
        if isinstance(base, Special):
            return self._special(base.name, build, user)
        if isinstance(base, Label):
            raise user.error(f"{base.name} is not declared")
        value = self.register(base, names, user)
        if value.type == "_" or (offset and value.width not in (32, 64)):
            raise user.error("these are not its operands")
        return build(f"add.s{value.width}", value, offset) if offset else value

    def address(self, variable: Variable, offset: int, build: Builder, width: str = "u64") -> Value:
        value = build(f"address.{width}", offset)
        self.uses[variable].append(Use(build.instructions[-1], None))
        return value

    def input(self, kind: str, axis: int = 0) -> Value:
        wanted = Input(kind, axis, "b32")
        if wanted not in self._inputs:
            self._inputs[wanted] = Builder(self.entry.instructions).input(wanted)
        return self._inputs[wanted]

    def _special(self, name: str, build: Builder, user: Instruction) -> Operand:
        stem, _, axis = name.partition(".")
        if stem in _AXES and axis:
            return self.input(stem, "xyz".index(axis))
        if name in _READ_ANEW:
            return build(f"special.{name}.{'u64' if name in ('clock64', 'globaltimer') else 'u32'}")
        if name == "dynamic_smem_size":
            return self.input("dynamic_shared")
        if name.startswith("envreg"):
            return build("mov.u32", 0)  # no launch is cooperative, so a grid-wide sync traps
        row = build("mad.lo.u32", self.input("tid", 2), self.input("ntid", 1), self.input("tid", 1))
        thread = build("mad.lo.u32", row, self.input("ntid"), self.input("tid"))
        lane = build("and.b32", thread, 31)
        if name in ("laneid", "warpid"):
            return lane if name == "laneid" else build("shr.u32", thread, 5)
        relation = name.removeprefix("lanemask_")
        if relation not in ("eq", "lt", "le", "gt", "ge"):
            raise user.error(f"%{name} is not a declared register, or is not supported")
        mask = build("shl.b32", {"eq": 1, "ge": -1, "lt": -1, "gt": -2, "le": -2}[relation], lane)
        return build("not.b32", mask) if relation[0] == "l" else mask


def _test_space(test: Instruction, build: Builder) -> None:
    address, space = build.widened(test.sources[0]), test.modifiers[0].partition("::")[0]
    if space in ("global", "const"):
        build.add("setp.ge.u64", test.results, address, max(ADDRESSES.values()) + REGION_SPAN)
    else:
        start = ADDRESSES[{"shared": SHARED, "local": LOCAL, "param": PARAMS}[space]]
        build.add("setp.lt.u64", test.results, build("sub.u64", address, start), REGION_SPAN)
    opcodes.check_operands(build.instructions[-1])


def expand_copy(statement: Statement) -> list[Statement]:
    """cp.async as a load and a store, which are then fenced like any other."""
    if statement.modifiers[1] in ("commit_group", "wait_group", "wait_all"):
        return []
    if statement.modifiers[1] not in ("ca", "cg"):
        return [statement]
    target, source, size, wanted = [group.terms[0] for group in statement.operands + statement.operands[2:]][
        :4
    ]
    if not isinstance(size, Const) or size.bits not in (4, 8, 16):
        raise ValueError("a copy has 4, 8 or 16 bytes")

    def at(term: Term, shift: int) -> Group:
        base, offset = term if isinstance(term, Place) else (term, 0)
        return Group("[", [Place(base, offset + shift)])

    def made(name: str, *operands: Group | Term, guard: Value | None = None) -> Statement:
        op, *modifiers = name.split(".")
        groups = [each if isinstance(each, Group) else Group("", [each]) for each in operands]
        return Statement(op, tuple(modifiers), groups, guard, statement.place)

    if wanted == size:
        words = Group("{" * (size.bits > 4), [Value("b32") for _ in range(size.bits // 4)])
        kind = {4: "b32", 8: "v2.b32", 16: "v4.b32"}[size.bits]
        return [
            made(f"ld.global.{kind}", words, at(source, 0)),
            made(f"st.shared.{kind}", at(target, 0), words),
        ]
    steps = []
    for index in range(size.bits):
        byte, is_copied = Value("b16"), Value("pred")
        steps += [
            made("mov.b16", byte, Const(0)),
            made("setp.gt.u32", is_copied, wanted, Const(index)),
            made("ld.global.u8", byte, at(source, index), guard=is_copied),
            made("st.shared.u8", at(target, index), byte),
        ]
    return steps
