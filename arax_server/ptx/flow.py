"""The shape of a control-flow graph: an order of its blocks, dominators and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from arax_server.ptx.ir import Block


@dataclass(eq=False, slots=True)
class Loop:
    header: Block
    latches: list[Block]
    outer: Loop | None = None
    start: int = 0  # its blocks are order[start:end]
    end: int = 0


def reach(starts: Iterable[Block], step: Callable[[Block], Iterable[Block]]) -> dict[Block, None]:
    """The starts, and every block that steps lead to from them."""
    seen = dict.fromkeys(starts)
    work = list(seen)
    while work:
        for block in step(work.pop()):
            if block not in seen:
                seen[block] = None
                work.append(block)
    return seen


class Flow:
    """In `order` every edge but a `retreating` one goes forward, and each loop's blocks are together."""

    def __init__(self, entry: Block) -> None:
        self.order = _reverse_postorder(entry)
        self.position = {block: index for index, block in enumerate(self.order)}
        self.dominator = self._dominators()
        self.children: dict[Block, list[Block]] = {block: [] for block in self.order}
        for block in self.order[1:]:
            self.children[self.dominator[block]].append(block)
        self._span = self._number_tree()
        self.retreating = [
            (block, target)
            for block in self.order
            for target in block.successors
            if self.position[target] <= self.position[block]
        ]
        self.reducible = all(self.dominates(target, block) for block, target in self.retreating)
        self.loops: list[Loop] = []  # outer ones first; none if the graph is not reducible
        self.loop_of: dict[Block, Loop] = {}  # the innermost
        if self.reducible:
            self._find_loops()

    def dominates(self, above: Block, below: Block) -> bool:
        first, last = self._span[above]
        return first <= self._span[below][0] < last

    def contains(self, loop: Loop, block: Block) -> bool:
        return loop.start <= self.position[block] < loop.end

    def loops_around(self, block: Block) -> list[Loop]:
        """From the innermost outwards."""
        loops, loop = [], self.loop_of.get(block)
        while loop:
            loops.append(loop)
            loop = loop.outer
        return loops

    def _dominators(self) -> dict[Block, Block]:
        position, dominator = self.position, {self.order[0]: self.order[0]}
        changed = True
        while changed:
            changed = False
            for block in self.order[1:]:
                common, *others = sorted(
                    (each for each in block.predecessors if each in dominator), key=position.__getitem__
                )[::-1]
                for other in others:
                    while common is not other:
                        if position[common] > position[other]:
                            common = dominator[common]
                        else:
                            other = dominator[other]
                changed |= dominator.get(block) is not common
                dominator[block] = common
        return dominator

    def _number_tree(self) -> dict[Block, tuple[int, int]]:
        sizes = dict.fromkeys(self.order, 1)
        for block in self.order[:0:-1]:
            sizes[self.dominator[block]] += sizes[block]
        span = {self.order[0]: (0, len(self.order))}
        for block in self.order:
            start = span[block][0] + 1
            for child in self.children[block]:
                span[child] = start, start + sizes[child]
                start += sizes[child]
        return span

    def _find_loops(self) -> None:
        by_header: dict[Block, Loop] = {}
        for latch, header in self.retreating:
            by_header.setdefault(header, Loop(header, [])).latches.append(latch)
        sizes = {}
        for loop in sorted(by_header.values(), key=lambda each: self.position[each.header]):
            loop.outer = self.loop_of.get(loop.header)
            body = reach(loop.latches, lambda b, top=loop.header: () if b is top else b.predecessors)  # type: ignore[misc]
            self.loop_of |= dict.fromkeys(body, loop)
            sizes[loop] = len(body)
        position = self.position
        self.order.sort(
            key=lambda block: [
                *(position[loop.header] for loop in self.loops_around(block)[::-1]),
                position[block],
            ]
        )
        self.position = {block: index for index, block in enumerate(self.order)}
        for loop, size in sizes.items():
            loop.start = self.position[loop.header]
            loop.end = loop.start + size
        self.loops = sorted(sizes, key=lambda loop: loop.start)


def _reverse_postorder(entry: Block) -> list[Block]:
    """A branch's fall-through comes before its target, as the compiler laid them out."""
    order, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        successors = stack[-1][1]
        following = next((each for each in successors if each not in seen), None)
        if following is None:
            order.append(stack.pop()[0])
        else:
            seen.add(following)
            stack.append((following, iter(following.successors)))
    return order[::-1]
