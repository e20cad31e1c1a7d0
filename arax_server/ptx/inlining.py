"""Builds one graph of a kernel and all that it calls. Recursion becomes jumps and a stack in local memory."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from arax_server.ptx import printf
from arax_server.ptx.ir import Block, Builder, Instruction, Operand, PtxError, Value
from arax_server.ptx.lowering import Lowering, Names, expand_copy
from arax_server.ptx.module import Function, Module, Variable
from arax_server.ptx.statements import Body, Group, Label, Place, Statement, Term, parse_body

MAX_INSTRUCTIONS = 400_000
MAX_RECURSION = 64

_WHY_MISSING = {
    **dict.fromkeys(("malloc", "free"), "allocating inside a kernel is not supported; pass it a buffer"),
    "cuda": "calling the CUDA runtime inside a kernel (dynamic parallelism) is not supported",
}

Argument = Variable | Operand


@dataclass(eq=False, slots=True)
class _Call:
    """One copy of a function."""

    function: Function
    body: Body
    caller: _Call | None
    names: Names
    first: Block = field(default_factory=Block)
    last: Block = field(default_factory=Block)
    after: Block = field(default_factory=Block)
    blocks: list[Block] = field(default_factory=list)
    resumes: list[Block] = field(default_factory=list)  # after each recursive call of it
    resume: Value = field(default_factory=lambda: Value("b32"))  # which of them to go to; 0 for `after`

    def chain(self) -> list[_Call]:
        calls = [self]
        while calls[-1].caller:
            calls.append(calls[-1].caller)
        return calls


class Inliner(Lowering):
    def __init__(self, module: Module, kernel: Function) -> None:
        super().__init__()
        self.module = module
        self.exit = Block()
        self.depth = Value("b64")  # of recursion
        self.stacked: set[Variable] = set()  # each level of recursion has its own
        self._body = functools.cache(self._parse)
        self._size = 0
        self._recursions: list[tuple[list[_Call], Block, Block]] = []  # who, where to save, where to restore
        root = _Call(kernel, self._body(kernel), None, {each: each for each in kernel.parameters})
        self.entry.jump(root.first)
        root.after.jump(self.exit)
        self._calls = [root]
        for call in self._calls:
            self._copy(call)
        for recursion in self._recursions:
            self._preserve(*recursion)
        for call in self._calls:
            block = call.last
            for number, resume in enumerate(call.resumes, 1):
                block = _branch_on(block, call.resume, number, resume)
            block.jump(call.after)

    def _parse(self, function: Function) -> Body:
        is_own = self.module.functions.get(function.name) is function
        return parse_body(self.module if is_own else printf.library(), function)

    def _copy(self, call: _Call) -> None:
        self._size += len(call.body.items) + 1
        if self._size > MAX_INSTRUCTIONS:
            raise PtxError(
                f"with its calls inlined it has over {MAX_INSTRUCTIONS:,} instructions; build without -G"
            )
        labelled: defaultdict[Label, Block] = defaultdict(Block)
        block = call.first
        for item in call.body.items:
            call.blocks.append(block)
            if isinstance(item, Label):
                block.jump(labelled[item])
                block = labelled[item]
                continue
            try:
                block = self._statement(call, item, block, labelled)
            except (ValueError, LookupError) as error:
                name = ".".join((item.op, *item.modifiers))
                raise PtxError(f"{name} at {item.place}: these are not its operands") from error
        call.blocks.append(block)
        block.jump(call.last)

    def _statement(
        self, call: _Call, statement: Statement, block: Block, labelled: dict[Label, Block]
    ) -> Block:
        """Returns the block in which the next one goes."""
        op, build = statement.op, Builder(block.instructions)
        user = Instruction(op, statement.modifiers, place=statement.place)
        terms = [term for group in statement.operands for term in group.terms]
        if statement.guard is not None:
            condition, taken, after = self.operand(statement.guard, call.names, build, user), Block(), Block()
            if not isinstance(condition, Value) or condition.type != "pred":
                raise user.error("its guard is not a predicate")
            block.jump(taken, after, condition=condition)
            call.blocks.append(taken)
            self._statement(call, statement._replace(guard=None), taken, labelled).jump(after)
            return after
        if op == "bra":
            block.jump(labelled[_label(terms[0])])
        elif op == "brx":
            index = self.operand(terms[0], call.names, build, user)
            for number, target in enumerate(_label(terms[1]).targets):
                call.blocks.append(block := _branch_on(block, index, number, labelled[target.resolved()]))
            self._fail(block, "jumped outside a branch table", user)
        elif op in ("ret", "exit"):
            block.jump(call.last if op == "ret" else self.exit)
        elif op in ("trap", "brkpt"):
            self._fail(block, "trapped", user)
        elif op == "call":
            return self._call(call, statement, block, user)
        elif op == "nounroll":
            block.rolled = True
            return block
        elif op == "cp" and (steps := expand_copy(statement)) != [statement]:
            for step in steps:
                call.blocks.append(block := self._statement(call, step, block, labelled))
            return block
        else:
            self.lower(statement, call.names, build)
            return block
        return Block()

    def _fail(self, block: Block, message: str, user: Instruction, *details: Value) -> None:
        block.instructions.append(Instruction("fail", sources=[*details], place=user.place, message=message))
        block.aborts = True
        block.jump(self.exit)

    def _call(self, caller: _Call, statement: Statement, block: Block, user: Instruction) -> Block:
        groups, build = statement.operands, Builder(block.instructions)
        at = int(groups[0].brackets == "(")
        results, arguments = (
            [
                self.own(term, caller.names)
                if isinstance(term, Variable)
                else self.operand(term, caller.names, build, user)
                for group in some
                if group.brackets == "("
                for term in group.terms
            ]
            for some in (groups[:at], groups[at + 1 : at + 2])
        )
        (target,), after = groups[at].terms, Block()
        if isinstance(target, Function):
            self._enter(caller, target, results, arguments, block, user).jump(after)
            return after
        pointer = self.register(target, caller.names, user)
        sizes = [[getattr(each, "size", 0) for each in some] for some in (results, arguments)]
        for function in self._pointed_to:
            if sizes == [[each.size for each in some] for some in (function.returns, function.parameters)]:
                caller.blocks.append(block := _branch_on(block, pointer, function.address, taken := Block()))
                self._enter(caller, function, results, arguments, taken, user).jump(after)
        self._fail(block, "called a pointer that is no function of this module", user)
        return after

    @functools.cached_property
    def _pointed_to(self) -> list[Function]:
        defined = [each for each in self.module.functions.values() if each.body is not None]
        named = {name for variable in self.module.variables.values() for _, name, _ in variable.pointers}
        for function in defined:
            for item in self._body(function).items:
                if isinstance(item, Statement) and item.op != "call":
                    named |= {
                        t.name for group in item.operands for t in group.terms if isinstance(t, Function)
                    }
        return [each for each in defined if each.name in named and not each.is_entry]

    def _enter(
        self,
        caller: _Call,
        function: Function,
        results: list[Argument],
        arguments: list[Argument],
        block: Block,
        user: Instruction,
    ) -> Block:
        """Returns the block that the function comes back to."""
        if function.name == "__assertfail":
            details = [Value(each) for each in ("b64", "b64", "b32")]
            for detail, argument in zip(details, arguments[:3], strict=True):
                self._move(block, "ld", _variable(argument), 0, detail)
            self._fail(block, "failed an assertion", user, *details)
            return Block()
        if function.name == "vprintf":
            function = printf.library().functions[printf.NAME]
        if function.body is None or function.is_entry:
            why = _WHY_MISSING.get(function.name) or _WHY_MISSING.get(function.name.lstrip("_")[:4])
            raise user.error(
                why or f"{function.name} is not defined in this PTX; build it in one file, without -rdc"
            )
        chain = caller.chain()
        for index, running in enumerate(chain):
            if running.function is function:
                return self._recur(chain[: index + 1], results, arguments, block, user)
        call = _Call(function, self._body(function), caller, {})
        self._calls.append(call)
        entering, leaving = Builder(block.instructions), Builder(call.after.instructions)
        entering.add("mov.u32", [call.resume], 0)
        pairs = [
            *zip(call.body.parameters, arguments, strict=True),
            *zip(call.body.returns, results, strict=True),
        ]
        for index, (formal, given) in enumerate(pairs):
            if isinstance(formal, Variable) or isinstance(given, Variable):
                call.names[_variable(formal)] = _variable(given)
                continue
            register = self.register(formal, call.names, user)
            if isinstance(given, Value) and given.width != register.width:
                raise user.error("an argument has the wrong size")
            if index < len(arguments):
                entering.add(f"mov.{register.type}", [register], given)
            else:
                leaving.add(f"mov.{register.type}", [self.register(given, {given: given}, user)], register)  # type: ignore[dict-item]
        block.jump(call.first)
        caller.blocks += (block, call.after)
        return call.after

    def _recur(
        self,
        chain: list[_Call],
        results: list[Argument],
        arguments: list[Argument],
        block: Block,
        user: Instruction,
    ) -> Block:
        """Jumps back to the start of the last call in `chain`, one level deeper."""
        callee, save, descend, ascend, restore = chain[-1], Block(), Block(), Block(), Block()
        overflow = Block()
        _branch_on(block, self.depth, MAX_RECURSION - 1, overflow).jump(save)
        self._fail(overflow, f"recursed more than {MAX_RECURSION} calls deep", user)
        own = [
            [self.own(_variable(e), callee.names) for e in s]
            for s in (callee.body.parameters, callee.body.returns)
        ]
        self.stacked.update(*own)
        self._change_level(descend, 1, [_variable(each) for each in arguments], own[0])
        self._change_level(ascend, -1, own[1], [_variable(each) for each in results])
        callee.resumes.append(ascend)
        Builder(descend.instructions).add("mov.u32", [callee.resume], len(callee.resumes))
        save.jump(descend)
        descend.jump(callee.first)
        ascend.jump(restore)
        self._recursions.append((chain, save, restore))
        after = Block()
        restore.jump(after)
        return after

    def _change_level(
        self, block: Block, step: int, sources: list[Variable], targets: list[Variable]
    ) -> None:
        pieces = []
        for source, target in zip(sources, targets, strict=True):
            unit = min(source.align, target.align, source.size & -source.size or 1, 8)
            for offset in range(0, min(source.size, MAX_INSTRUCTIONS), unit):
                pieces.append((target, offset, Value(f"b{8 * unit}"), unit))
                self._move(block, "ld", source, *pieces[-1][1:])
        Builder(block.instructions).add("add.s64", [self.depth], self.depth, step)
        for piece in pieces:
            self._move(block, "st", *piece)

    def _preserve(self, chain: list[_Call], save: Block, restore: Block) -> None:
        """Of the calls that a recursive one overwrites, keeps each register that outlives a block."""
        spread: Counter[Value] = Counter()
        for block in dict.fromkeys(block for call in chain for block in call.blocks):
            written = set()
            for instruction in block.instructions:
                spread.update(each for each in instruction.uses() if each not in written)
                written.update(instruction.results)
            spread.update([block.condition] if block.condition and block.condition not in written else [])
        kept = [each for each in spread if each is not self.depth] + [call.resume for call in chain]
        area = Variable("", "local", "b8", 8 * len(kept), 8)
        self.stacked.add(area)
        for call in chain:
            self.stacked.update(each for each in call.names.values() if isinstance(each, Variable))
        for index, register in enumerate(kept):
            word = Value("b16") if register.type == "pred" else register
            if word is not register:
                Builder(save.instructions).add("selp.b16", [word], 1, 0, register)
            self._move(save, "st", area, 8 * index, word)
            self._move(restore, "ld", area, 8 * index, word)
            if word is not register:
                Builder(restore.instructions).add("setp.ne.b16", [register], word, 0)

    def _move(
        self, block: Block, op: str, variable: Variable, offset: int, value: Value, nbytes: int = 0
    ) -> None:
        kind = f"b{8 * nbytes or value.width}"
        groups = [Group("", [value]), Group("[", [Place(variable, offset)])][:: 1 if op == "ld" else -1]
        names: Names = {value: value, variable: variable}
        self.lower(Statement(op, ("param", kind), groups, None, ""), names, Builder(block.instructions))


def _branch_on(block: Block, value: Operand, number: int, target: Block) -> Block:
    """Goes to `target` if the value is that number, and otherwise to the new block that it returns."""
    width = value.width if isinstance(value, Value) else 32
    otherwise = Block()
    block.jump(target, otherwise, condition=Builder(block.instructions)(f"setp.eq.b{width}", value, number))
    return otherwise


def _label(term: Term) -> Label:
    if not isinstance(term, Label):
        raise ValueError("not a label")
    return term.resolved()


def _variable(argument: Argument) -> Variable:
    if not isinstance(argument, Variable) or argument.space != "param":
        raise ValueError("not a .param variable")
    return argument
