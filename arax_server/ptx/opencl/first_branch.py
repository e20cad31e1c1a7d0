"""Intel's CPU runtime turns a kernel's first branches into loop bounds, which saves masking accesses, and
gets some wrong: `if (i <= k) return` runs the wrong threads when k is 0. A decoy hides a branch from it.
"""

from arax_server.ptx.facts import Node, Slice

DECOY = "if (get_global_offset(0)) FENCE();"
_EARLY_NODES = 24


def is_usual_guard(sliced: Slice | None) -> bool:
    """Whether no branch tests the thread's index, but for the usual `if (i >= n) return`."""
    if sliced is None:
        return False
    nodes = sliced.nodes
    varying: set[int] = set()
    for index, node in enumerate(nodes):
        if node.op in ("tid", "phi") or not varying.isdisjoint(node.operands):
            varying.add(index)
    taken = [
        (at, edge.condition)
        for at, block in enumerate(sliced.blocks)
        for edge in block.edges
        if edge.holds and edge.condition in varying
    ]
    if len(taken) != 1:
        return not taken

    def spelled(node: Node) -> str:
        if node.op not in ("add", "mul", "extend"):
            return f"{node.op}({node.number})"
        parts = sorted(spelled(nodes[each]) for each in node.operands)
        return parts[0] if node.op == "extend" else f"{node.op}({' '.join(parts)})"

    beyond, test = taken[0][0], nodes[taken[0][1]]
    return (
        test.op == "ge"
        and test.operands[1] in sliced.constants
        and test.operands[0] < _EARLY_NODES
        and spelled(nodes[test.operands[0]]) == "add(mul(ctaid(0) ntid(0)) tid(0))"
        and all(each.size == 1 for at, each in enumerate(sliced.blocks) if beyond in (at, each.dominator))
    )
