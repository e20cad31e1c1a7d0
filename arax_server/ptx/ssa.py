"""Gives a graph a regular shape and each register one definition, and undoes the latter."""

from collections import defaultdict

from arax_server.ptx.flow import Flow, reach
from arax_server.ptx.ir import Block, Builder, Const, Instruction, Value
from arax_server.ptx.opcodes import has_effect


def normalise(entry: Block, last: Block) -> Flow:
    """Every block then leads to `last`, a branch's targets have no other way in, and a loop's header has
    two: first from outside, then from its one latch."""
    _prune(entry, last)
    ending = reach([last], lambda block: block.predecessors)
    for block, target in Flow(entry).retreating:
        if block not in ending:
            way_out = _insert_before(target, [block])
            target.predecessors.remove(way_out)
            way_out.jump(last, target, condition=Builder(way_out.instructions)("mov.pred", 0))
    for loop in Flow(entry).loops:
        outside = [each for each in loop.header.predecessors if each not in loop.latches]
        _insert_before(loop.header, outside)
        _insert_before(loop.header, loop.latches)
    for block in reach([entry], lambda each: each.successors):
        for target in block.successors[:] if block.condition else ():
            if len(target.predecessors) > 1:
                _insert_before(target, [block])
    return Flow(entry)


def _prune(entry: Block, last: Block) -> None:
    """Drops what cannot be reached, and joins straight runs of blocks."""
    live = reach([entry], lambda block: block.successors)
    for block in live:
        if len(block.successors) == 2 and block.successors[0] is block.successors[1]:
            block.successors.pop().predecessors.remove(block)
            block.condition = None
    for block in (*live, last):
        block.predecessors = [each for each in block.predecessors if each in live]
    for block in live:
        while len(block.successors) == 1 and block is not entry:
            following = block.successors[0]
            if len(following.predecessors) > 1 or following is last:
                break
            block.instructions += following.instructions
            block.successors, block.condition = following.successors, following.condition
            block.aborts, block.rolled = following.aborts, block.rolled or following.rolled
            following.successors = []
            for successor in block.successors:
                successor.predecessors[successor.predecessors.index(following)] = block


def _insert_before(target: Block, sources: list[Block]) -> Block:
    block = Block()
    for source in sources:
        target.predecessors.remove(source)
        source.successors[source.successors.index(target)] = block
        block.predecessors.append(source)
    block.jump(target)
    return block


def construct(flow: Flow) -> None:
    """A register that is read before it is written holds zero."""
    merged = _place_phis(flow)
    current: defaultdict[Value, list[Value]] = defaultdict(list)
    zeros: dict[str, Value] = {}
    prologue = Builder([])

    def read(register: Value) -> Value:
        if current[register]:
            return current[register][-1]
        if register.type not in zeros:
            zeros[register.type] = prologue(f"mov.{register.type}", 0)
        return zeros[register.type]

    work: list[Block | list[Value]] = [flow.order[0]]
    while work:
        block = work.pop()
        if isinstance(block, list):
            for register in block:
                current[register].pop()
            continue
        written = []
        for instruction in block.phis + block.instructions:
            if instruction.op != "phi":
                instruction.sources = [read(s) if isinstance(s, Value) else s for s in instruction.sources]
            registers, copied = instruction.results, _copied(instruction)
            instruction.results = [Value(each.type) for each in registers]
            for register, value in zip(registers, instruction.results, strict=True):
                current[register].append(copied or value)
            written += registers
        block.condition = block.condition and read(block.condition)
        for successor in block.successors:
            index = successor.predecessors.index(block) if successor.phis else 0
            for phi in successor.phis:
                phi.sources[index] = read(merged[phi])
        work += [written, *flow.children[block]]
    flow.order[0].instructions[:0] = prologue.instructions


def _copied(instruction: Instruction) -> Value | None:
    if instruction.op == "mov" and len(instruction.results) == len(instruction.sources) == 1:
        source, result = instruction.sources[0], instruction.results[0]
        if isinstance(source, Value) and source.type == result.type and instruction.name[-1] != "8":
            return source if instruction.types[0].endswith(result.type[1:]) else None
    return None


def _place_phis(flow: Flow) -> dict[Instruction, Value]:
    """Returns the register that each merges."""
    frontier: defaultdict[Block, dict[Block, None]] = defaultdict(dict)
    writers: defaultdict[Value, dict[Block, None]] = defaultdict(dict)
    readers: defaultdict[Value, dict[Block, None]] = defaultdict(dict)  # that have not written it yet
    for block in flow.order:
        for runner in block.predecessors:
            while runner is not flow.dominator[block] and block not in frontier[runner]:
                frontier[runner][block] = None
                runner = flow.dominator[runner]
        for instruction in block.instructions:
            for register in instruction.uses():
                if block not in writers[register]:
                    readers[register][block] = None
            for register in instruction.results:
                writers[register][block] = None
        if block.condition and block not in writers[block.condition]:
            readers[block.condition][block] = None
    merged = {}
    for register, blocks in readers.items():
        first, *others = list(writers[register]) or [flow.order[0]]
        if not others and all(first is not each and flow.dominates(first, each) for each in blocks):
            continue
        starts = [join for block in (first, *others) for join in frontier[block]]
        for join in reach(starts, frontier.__getitem__):
            join.phis.append(Instruction("phi", (), [register], [Const(0)] * len(join.predecessors)))
            merged[join.phis[-1]] = register
    return merged


def definitions(flow: Flow) -> dict[Value, Instruction]:
    return {
        result: instruction
        for block in flow.order
        for instruction in block.phis + block.instructions
        for result in instruction.results
    }


def insert_after(flow: Flow, added: dict[Instruction, list[Instruction]]) -> None:
    """Puts new instructions, phis too, straight after the old ones that they are filed under."""
    for block in flow.order:
        following = [new for phi in block.phis for new in added.get(phi, ())]
        block.phis += [each for each in following if each.op == "phi"]
        block.instructions = [each for each in following if each.op != "phi"] + [
            each for old in block.instructions for each in (old, *added.get(old, ()))
        ]


def remove_unused(flow: Flow) -> None:
    """Registers may have several definitions here."""
    writers = defaultdict(list)
    work = [block.condition for block in flow.order if block.condition]
    kept = set()
    for block in flow.order:
        for instruction in block.phis + block.instructions:
            for result in instruction.results:
                writers[result].append(instruction)
            if has_effect(instruction):
                kept.add(instruction)
                work += instruction.uses()
    while work:
        for instruction in writers.pop(work.pop(), ()):
            kept.add(instruction)
            work += instruction.uses()
    for block in flow.order:
        block.phis = [each for each in block.phis if each in kept]
        block.instructions = [each for each in block.instructions if each in kept]


def destruct(flow: Flow) -> None:
    for block in flow.order:
        for index, predecessor in enumerate(block.predecessors if block.phis else ()):
            build = Builder(predecessor.instructions)
            staged = [build(f"mov.{phi.results[0].type}", phi.sources[index]) for phi in block.phis]
            for phi, value in zip(block.phis, staged, strict=True):
                build.add(f"mov.{value.type}", phi.results, value)
        block.phis = []
