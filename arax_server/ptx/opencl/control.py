"""Lays out a kernel's blocks as C, so that every work-item reaches every barrier."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from arax_server.ptx.flow import Flow, Loop, reach
from arax_server.ptx.ir import Block
from arax_server.ptx.opencl.divergence import Plan
from arax_server.ptx.opencl.meetings import Meeting

BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
END = "return;"
_GONE = "-1"  # as the `next` block of a thread that has ended


def _vote(holds: str, choice: str = "0") -> str:
    """A stamp is never cleared: it goes out of date."""
    return f"round++; if ({holds}) stamps[round & 1][{choice}] = round; {BARRIER}"


def _was_voted(choice: int = 0) -> str:
    return f"stamps[round & 1][{choice}] == round"


class Control:
    """A block in `meetings` has that meeting first, and then its statements."""

    def __init__(
        self,
        flow: Flow,
        statements: dict[Block, list[str]],
        conditions: dict[Block, str],
        meetings: dict[Block, Meeting],
        report_deadlock: Callable[[], str],
    ) -> None:
        self._flow, self._at = flow, flow.position
        self._statements, self._conditions, self._meetings = statements, conditions, meetings
        self._report_deadlock = report_deadlock
        self._exit = next(block for block in flow.order if not block.successors)
        self._new_prefix = (f"s{number}_" for number in itertools.count()).__next__
        self.arrays = {array for meeting in meetings.values() for array in meeting.posts}

    def _block(
        self, block: Block, prefix: str, jump: Callable[[Block], str], start: Sequence[str] = ()
    ) -> list[str]:
        ways = [jump(each) for each in block.successors]
        if block.condition:
            ways = [f"if ({self._conditions[block]}) {{ {ways[0]} }} else {{ {ways[1]} }}"]
        return [f"{prefix}{self._at[block]}:;", *start, *self._statements[block], *ways]

    def _meet(self, block: Block, present: str) -> list[str]:
        posts = self._meetings[block].posts
        stores = [f"{array}[turn][thread] = {present} ? {text} : 0;" for array, text in posts.items()]
        return [*["turn ^= 1;"] * bool(posts), *stores, BARRIER]

    def in_step(self, plan: Plan) -> list[str]:
        order = self._flow.order
        zone_of = {order[at]: zone for zone in plan.zones for at in zone if order[at] in plan.ahead}

        def jump(target: Block) -> str:
            if target in zone_of:
                return f"next = {self._at[target]}; goto zone{zone_of[target].start};"
            return f"goto b{self._at[target]};"

        lines = [jump(order[0])]
        for zone in plan.zones:
            lines += _Zone(self, plan, zone).lines(jump)
        for block in [each for each in order if each not in zone_of]:
            meeting = self._meetings.get(block)
            start = [*self._meet(block, "true"), *meeting.collect] if meeting else []
            lines += self._block(block, "b", jump, [*start, *self._agree(block, plan, "true")])
            lines += [END] * (not block.successors)
        return lines

    def _agree(self, block: Block, plan: Plan, present: str) -> list[str]:
        """Such a block has nothing but its branch."""
        if block not in plan.agreed:
            return []
        both = f"{_was_voted(0)} && {_was_voted(1)}"
        return [_vote(present, self._conditions[block]), f"if ({both}) {{ {self._report_deadlock()} {END} }}"]

    def one_by_one(self) -> tuple[list[str], list[str]]:
        """The bodies of a function that runs a thread to its next meeting, and of the kernel that calls it.

        A thread waits over rounds until its partners have come. Its `tag` names what it waits for, or is 0
        once it has ended.
        """
        posted, kinds = sorted(self.arrays), {"block": 1, "loose": 2}
        self.arrays.add("tags")
        advance = [
            f"if (own->resume == {self._at[each]}) goto met{self._at[each]};" for each in self._meetings
        ]
        for block in self._flow.order:
            start, at = [], self._at[block]
            if meeting := self._meetings.get(block):
                kind = kinds.setdefault(meeting.name or meeting.scope, len(kinds) + 1)
                tag = f"upsample({kind}u, (uint){at if meeting.scope == 'loose' else meeting.mask})"
                start += [f"own->{array} = {meeting.posts.get(array, 0)};" for array in posted]
                start += [f"own->tag = {tag}; own->resume = {at}; return;", f"met{at}:;", *meeting.collect]
            advance += self._block(block, "b", lambda target: f"goto b{self._at[target]};", start)
            advance += ["own->tag = 0; return;"] * (not block.successors)
        return advance, [
            "for (bool moves = true;;) {",
            "if (moves) ADVANCE;",
            "ulong tag = own->tag;",
            "turn ^= 1; round++; tags[turn][thread] = tag;",
            *(f"{array}[turn][thread] = tag ? own->{array} : 0;" for array in posted),
            "if (tag) stamps[turn][0] = round;",
            "if (tag >> 32 > 1) stamps[turn][1] = round;",
            "if (moves) stamps[turn][2] = round;",
            BARRIER,
            "if (stamps[turn][0] != round || stamps[turn][2] != round) break;",
            "moves = may_move(&tags[turn][thread & ~31ul], own->tag, stamps[turn][1] != round);",
            "}",
            f"if (own->tag) {{ {self._report_deadlock()} }}",
        ]


def resumable(lines: list[str]) -> tuple[list[str], list[str]]:
    """Code that runs in step, as a function that returns at each barrier, and a kernel with just one."""
    first, *parts = "\n".join(lines).replace(END, "{ own->resume = -1; return; }").split(BARRIER)
    advance = [f"if (own->resume == {number}) goto met{number};" for number in range(1, len(parts) + 1)]
    advance += [first, *(f"own->resume = {n}; return; met{n}:; {part}" for n, part in enumerate(parts, 1))]
    names = ("next", "turn", "round")
    return (
        [*(f"#undef {n}\n#define {n} own->{n}_" for n in names), *advance, *(f"#undef {n}" for n in names)],
        [f"do {{ ADVANCE; {BARRIER} }} while (own->resume >= 0);"],
    )


class _Zone:
    """A run of segments with meetings between them. In each, a thread runs the blocks that are its `next`."""

    def __init__(self, control: Control, plan: Plan, span: range) -> None:
        self._control, self._plan, self._span = control, plan, span
        self._flow = flow = control._flow
        self._blocks = [flow.order[at] for at in span if flow.order[at] in plan.ahead]
        waits = [
            flow.position[each] for each in self._blocks if each in control._meetings or each in plan.agreed
        ]
        self._loops: dict[Block, Loop] = {  # those that all threads go round together
            loop.header: loop
            for loop in flow.loops
            if loop.start in span
            and loop.end <= span.stop
            and any(loop.start <= at < loop.end for at in waits)
        }

    def lines(self, jump: Callable[[Block], str]) -> Iterator[str]:
        control, position = self._control, self._flow.position
        yield f"zone{self._span.start}:;"
        latches = {loop.latches[0]: loop for loop in self._loops.values()}
        segment: list[Block] = []
        for block in self._blocks:
            here = f"next == {position[block]}"
            if block in self._loops or block in control._meetings or block in self._plan.agreed:
                yield from self._segment(segment)
                segment = []
            yield from ["do {"] * (block in self._loops)
            yield from control._meet(block, here) if block in control._meetings else ()
            yield from control._agree(block, self._plan, here)
            segment.append(block)
            if block in latches:
                yield from self._segment(segment)
                yield _vote(f"next == {latches[block].start}")
                yield f"}} while ({_was_voted()});"
                segment = []
        yield from self._segment(segment)
        members = set(self._blocks)
        targets = {each: None for block in self._blocks for each in block.successors if each not in members}
        onward = [each for each in targets if each in self._plan.ahead]
        leave = f"goto b{position[control._exit]};"
        if onward and len(onward) < len(targets):
            yield _vote(f"next == {_GONE}")
            yield f"if ({_was_voted()}) {leave}"
        yield from (f"if (next == {position[each]}) {{ {jump(each)} }}" for each in onward[1:])
        yield jump(onward[0]) if onward else leave

    def _segment(self, blocks: list[Block]) -> Iterator[str]:
        """A thread that is past its last meeting runs to its end at once, as the others may wait for that."""
        if not blocks:
            return
        control, position, prefix = self._control, self._flow.position, self._control._new_prefix()

        def tail(block: Block) -> list[Block]:
            return [
                each
                for each in block.successors
                if each not in self._plan.ahead and each is not control._exit
            ]

        members = reach(blocks, tail)

        def jump(target: Block) -> str:
            if target in members and target not in self._loops and not self._waits_at(target):
                return f"goto {prefix}{position[target]};"
            return f"next = {_GONE if target is control._exit else position[target]}; goto {prefix}end;"

        for block in blocks:
            if block is blocks[0] or not all(each in members for each in block.predecessors):
                yield f"if (next == {position[block]}) goto {prefix}{position[block]};"
        yield f"goto {prefix}end;"
        for block in members:
            collect = control._meetings[block].collect if block in control._meetings else ()
            yield from control._block(block, prefix, jump, collect)
        yield f"{prefix}end:;"

    def _waits_at(self, block: Block) -> bool:
        return block in self._control._meetings or block in self._plan.agreed
