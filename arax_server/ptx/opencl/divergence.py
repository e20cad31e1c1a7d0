"""Finds where a block's threads part ways, and whether they can still be walked through its meetings in step.

OpenCL has only the barrier that every work-item reaches. A *zone* is a stretch of the block order that
threads take differently: all go through it together, each running only its own blocks. That is faithful
unless a thread that passes a meeting by could have met the others at another one.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from arax_server.ptx import opcodes
from arax_server.ptx.flow import Flow, Loop, reach
from arax_server.ptx.ir import LOCAL, PARAMS, Block, Instruction, Value
from arax_server.ptx.opencl.meetings import Scope

SAME, LOADED, DIFFERENT = range(3)  # LOADED: the same in all threads, unless the program has a race


@dataclass(slots=True)
class Plan:
    ahead: dict[Block, None]  # the blocks from which a meeting can be reached
    doomed: set[Block]  # the task has failed, or is about to
    zones: list[range] = field(default_factory=list)
    agreed: set[Block] = field(default_factory=set)  # their branches need a vote, to be sure of LOADED


@dataclass(slots=True)
class _Split:
    """What follows from a branch that threads take differently."""

    last: int  # in the order, of the blocks before they are together again
    joins: list[Block] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)  # that they leave at different times
    is_faithful: bool = True


def plan_walk(flow: Flow, scopes: dict[Block, Scope]) -> Plan | None:
    """None if the threads must be scheduled one by one."""
    if not flow.reducible:
        return None
    return _Analysis(flow, scopes).plan() if scopes else Plan({}, set())


class _Analysis:
    def __init__(self, flow: Flow, scopes: dict[Block, Scope]) -> None:
        self._flow, self._scopes = flow, scopes
        self._ahead = reach(scopes, lambda block: block.predecessors)
        firm = [block for block, scope in scopes.items() if scope != "loose"]
        self._rivals = {  # where a thread may be that could still come to a meeting of each scope
            "block": reach(firm, lambda block: block.predecessors),
            "warp": reach(
                [block for block in firm if scopes[block] == "warp"],
                lambda block: [each for each in block.predecessors if scopes.get(each) != "block"],
            ),
            "loose": {},
        }
        self._levels: dict[Value | Block, int] = defaultdict(int)  # of a block: that of its branch
        self._users: defaultdict[Value, list[tuple[Block, Instruction | None]]] = defaultdict(list)
        self._splits: dict[Block, _Split] = {}
        self._work: list[Value | Block] = []

    def plan(self) -> Plan | None:
        flow = self._flow
        self._find_levels()
        plan = Plan(self._ahead, set())
        for block in reversed(flow.order):
            if block.aborts or (block.successors and plan.doomed.issuperset(block.successors)):
                plan.doomed.add(block)
        spans = []
        for block, split in self._splits.items():
            if split.is_faithful:
                spans.append(range(flow.position[block], split.last + 1))
            elif self._levels[block] == LOADED:
                plan.agreed.add(block)
            else:
                return None
        end = max(map(flow.position.__getitem__, self._ahead)) + 1
        returning = []
        for block in self._ahead:
            at, leaving = flow.position[block], [each for each in block.successors if each not in self._ahead]
            spans += [range(at, at + 1)] * bool(leaving and self._levels[block])
            if not plan.doomed.issuperset(leaving):
                returning.append((at, min([at, *(loop.start for loop in flow.loops_around(block))])))
        while (zones := self._closed(spans)) != plan.zones:
            plan.zones = zones
            # A thread that returns before the others must be walked to the end.
            spans = zones + [
                range(start, end) for at, start in returning if any(at in zone for zone in zones)
            ]
        plan.zones = [zone for zone in zones if any(self._needs_walk(flow.order[at], plan) for at in zone)]
        return plan

    def _needs_walk(self, block: Block, plan: Plan) -> bool:
        leaves = any(each not in self._ahead for each in block.successors)
        return block in self._ahead and (leaves or block in self._scopes or block in plan.agreed)

    def _closed(self, spans: list[range]) -> list[range]:
        """Joins those that overlap. A zone lies within a loop that has meetings, or else holds all of it."""
        meeting_at = [self._flow.position[block] for block in self._scopes]
        loops = [range(loop.start, loop.end) for loop in self._flow.loops]
        solid = {loop for loop in loops if not any(at in loop for at in meeting_at)}
        while True:
            zones: list[range] = []
            for span in sorted(spans, key=lambda each: each.start):
                if zones and span.start < zones[-1].stop:
                    span = range(zones[-1].start, max(zones.pop().stop, span.stop))
                zones.append(span)
            cut = [
                loop
                for loop in loops
                for zone in zones
                if max(loop.start, zone.start) < min(loop.stop, zone.stop)
                and (loop.start < zone.start or zone.stop < loop.stop)
                and (loop in solid or zone.start < loop.start or loop.stop < zone.stop)
            ]
            if not cut:
                return zones
            spans = zones + cut

    def _raise(self, item: Value | Block, level: int) -> None:
        if self._levels[item] < level:
            self._levels[item] = level
            self._work.append(item)

    def _raise_user(self, block: Block, user: Instruction | None, level: int) -> None:
        if user is None:
            self._raise(block, level)
        elif user.op not in opcodes.BARRIERS:
            for result in user.results:
                self._raise(result, level)

    def _find_levels(self) -> None:
        home: dict[Value, Block] = {}
        for block in self._flow.order:
            if block.condition:
                self._users[block.condition].append((block, None))
            for instruction in block.phis + block.instructions:
                for value in instruction.uses():
                    self._users[value].append((block, instruction))
                for result in instruction.results:
                    self._raise(
                        result,
                        DIFFERENT if home.setdefault(result, block) is not block else _level(instruction),
                    )
        while self._work:
            item = self._work.pop()
            level = self._levels[item]
            if isinstance(item, Value):
                for block, user in self._users[item]:
                    self._raise_user(block, user, level)
            elif all(each in self._ahead for each in item.successors):
                split = self._splits[item] = self._splits.get(item) or self._follow(item)
                for join in split.joins:
                    for phi in join.phis:
                        self._raise_user(join, phi, level)
                for loop in split.loops:
                    self._raise_uses_after(loop, level)

    def _raise_uses_after(self, loop: Loop, level: int) -> None:
        for inside in self._flow.order[loop.start : loop.end]:
            for result in [
                each for instruction in inside.phis + inside.instructions for each in instruction.results
            ]:
                for block, user in self._users[result]:
                    if not self._flow.contains(loop, block):
                        self._raise_user(block, user, level)

    def _follow(self, branch: Block) -> _Split:
        """Walks the order as a zone would, with a label on each group of threads, until one group is left."""
        flow, split = self._flow, _Split(self._flow.position[branch])
        waiting: dict[float, tuple[Block, object]] = {}  # by position; a new round comes just after its loop

        def send(source: Block, target: Block, label: object) -> None:
            if target in self._ahead:
                at: float = flow.position[target]
                at = flow.loop_of[target].end - 0.5 if at <= flow.position[source] else at
                if waiting.setdefault(at, (target, label))[1] != label:
                    waiting[at] = target, target
                    split.joins.append(target)

        for target in branch.successors:
            send(branch, target, (branch, target))
        while len({label for _, label in waiting.values()}) > 1:
            at = min(waiting)
            block, label = waiting.pop(at)
            blocks = [block]
            if at != flow.position[block]:
                split.loops.append(loop := flow.loop_of[block])
                blocks = flow.order[loop.start : loop.end]
            others = [each for each, their_label in waiting.values() if their_label != label]
            for each in blocks:
                split.last = max(split.last, flow.position[each])
                if each in self._scopes and any(
                    other in self._rivals[self._scopes[each]] for other in others
                ):
                    split.is_faithful = False
                for target in each.successors:
                    if len(blocks) == 1:
                        send(each, target, label)
                    elif not flow.contains(loop, target):
                        send(each, target, (each, target))
        return split


def _level(instruction: Instruction) -> int:
    """Whatever its sources are."""
    if instruction.op == "ld" and not opcodes.is_volatile(instruction) and instruction.region != LOCAL:
        return SAME if instruction.region == PARAMS else LOADED
    varies = instruction.op in ("ld", "atom", "special", *opcodes.WARP_OPS)
    return DIFFERENT if varies or (instruction.input and instruction.input.kind == "tid") else SAME


def spinning_accesses(flow: Flow) -> set[Instruction]:
    """Those that a loop repeats unchanged, to see whether another thread has written. Before the fence."""
    makers = {
        r: (block, each)
        for block in flow.order
        for each in block.phis + block.instructions
        for r in each.results
    }

    def is_steady(instruction: Instruction, loop: Loop, depth: int) -> bool:
        inside = [makers[each][1] for each in instruction.uses() if flow.contains(loop, makers[each][0])]
        return all(
            depth and each.op in opcodes.SHAPES and is_steady(each, loop, depth - 1) for each in inside
        )

    def watches(each: Instruction) -> bool:
        if each.op == "atom":
            return bool(each.pick("cas", "exch")) or each.sources[1:] == [(0, "")]
        return each.op == "ld" and opcodes.is_volatile(each)

    used = {
        value for block in flow.order for each in block.phis + block.instructions for value in each.uses()
    }
    return {
        each
        for block, loop in flow.loop_of.items()
        for each in block.instructions
        if watches(each) and not used.isdisjoint(each.results) and is_steady(each, loop, 6)
    }
