"""The places where a thread stops for others, and the registers that it must keep there."""

import functools
import operator

from arax_server.ptx.flow import Flow
from arax_server.ptx.ir import SHARED, Block, Instruction, Value
from arax_server.ptx.opencl.divergence import Plan
from arax_server.ptx.opencl.meetings import Scope, scope_of


def isolate_meetings(flow: Flow, spinning: set[int]) -> dict[Block, Scope]:
    """Makes each meeting the first instruction of a block, and each branch a block of its own.

    Code that relies on a warp running in step says so with `volatile`, so threads pause around such stores.
    """
    scopes: dict[Block, Scope] = {}
    for block in flow.order:
        paced = []
        for each in block.instructions:
            in_step = each.op == "st" and each.region == SHARED and each.pick("volatile")
            waits = in_step or (each.site and each.site in spinning)
            paced += [*[Instruction("pause")] * bool(in_step), each, *[Instruction("pause")] * bool(waits)]
        block.instructions = paced
        if block.condition:
            block.jump(block.split(len(paced)))
        for index in reversed(range(len(paced))):
            if scope := scope_of(paced[index]):
                rest = block.split(index)
                block.jump(rest)
                scopes[rest] = scope
    return scopes


def has_plain_barriers(flow: Flow, scopes: dict[Block, Scope], plan: Plan) -> bool:
    """Whether they lie in a row, perhaps some in one loop with one way out. PoCL miscompiles other shapes."""
    if not scopes:
        return True
    last = next(block for block in flow.order if not block.successors)
    loops = {loop for block in scopes for loop in flow.loops_around(block)}
    if plan.agreed or plan.doomed or len(loops) > 1:
        return False
    for loop in loops:
        inside = flow.order[loop.start : loop.end]
        ways_out = [each for block in inside for each in block.successors if not flow.contains(loop, each)]
        if len(ways_out) > 1 or any(loop.start in zone for zone in plan.zones):
            return False
    for block in scopes:
        first = next((flow.order[zone.start] for zone in plan.zones if flow.position[block] in zone), block)
        if not flow.dominates(first, flow.loop_of[block].latches[0] if block in flow.loop_of else last):
            return False
    return True


def lasting_registers(flow: Flow, scopes: dict[Block, Scope], plan: Plan | None) -> set[Value]:
    """Those that are set before the first block, or are live where a thread can stop or be passed by."""
    stops = {*scopes, *(plan.agreed if plan else ())}
    for block in [flow.order[at] for zone in (plan.zones if plan else ()) for at in zone]:
        stops.update((block, *block.successors))
    bits: dict[Value, int] = {}
    needs, sets = dict.fromkeys(flow.order, 0), dict.fromkeys(flow.order, 0)
    for block in flow.order if stops else ():
        for each in block.instructions:
            for value in each.uses():
                needs[block] |= bits.setdefault(value, 1 << len(bits)) & ~sets[block]
            for value in () if each.guard else each.results:
                sets[block] |= bits.setdefault(value, 1 << len(bits))
        if block.condition:
            needs[block] |= bits.setdefault(block.condition, 1 << len(bits)) & ~sets[block]
    changed = True
    while changed:
        changed = False
        for block in reversed(flow.order):
            before = needs[block]
            for successor in block.successors:
                needs[block] |= needs[successor] & ~sets[block]
            changed |= needs[block] != before
    live = functools.reduce(operator.or_, map(needs.__getitem__, stops), 0)
    first = {value for each in flow.order[0].instructions for value in each.results}
    return first | {value for value, bit in bits.items() if live & bit}
