"""Takes from a kernel the integer arithmetic that decides its offsets and branches, for the prover."""

from collections import defaultdict

from arax_server.ptx import opcodes
from arax_server.ptx.facts import Access, Edge, Node, Slice, SliceBlock, SliceLoop, Sum, Test
from arax_server.ptx.flow import Flow, Loop
from arax_server.ptx.ir import REPORT, WIDTHS, Block, Const, Instruction, Operand, Region, Value

OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}
_UNSIGNED_RELATIONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_PLAIN = {"pred", *(kind + str(bits) for kind in "bus" for bits in (8, 16, 32, 64))}
_DIRECT = ("add", "sub", "and", "or", "xor", "shl", "shr", "div", "rem", "min", "max")
_MODELLED = (*_DIRECT, "mov", "cvt", "neg", "not", "abs", "mul", "mad", "selp", "setp", "bfe")
_VARYING = ("tid", "ctaid", "any", "address", "phi")
# What these become where the numbers are small. A compiler vectorises far better if nothing can wrap around.
WITHOUT_WRAPPING = {
    **{f"{op}.{sign}32": f"{op}.exact.s32" for op in ("add", "sub", "mul.lo", "mad.lo") for sign in "su"},
    "shl.b32": "shl.exact.s32",
    "cvt.u64.u32": "cvt.s64.s32",
    "mul.wide.u32": "mul.wide.s32",
}
_MOST_NODES = 20_000
_MOST_TERMS = 64


def _is_modelled(instruction: Instruction) -> bool:
    extras = {
        "mul": ("lo", "hi", "wide"),
        "mad": ("lo", "hi", "wide"),
        "setp": (*OPPOSITE, *_UNSIGNED_RELATIONS),
    }
    others = [each for each in instruction.modifiers if each not in _PLAIN]
    return instruction.op == "phi" or (
        instruction.op in _MODELLED
        and len(instruction.results) == 1
        and len(instruction.types) == (2 if instruction.op == "cvt" else 1)
        and len(others) == (instruction.op in extras)
        and all(each in extras[instruction.op] for each in others)
        and len(instruction.sources) == _arity(instruction.op)
    )


def _arity(op: str) -> int:
    return 1 if op in ("mov", "cvt", "neg", "not", "abs") else 3 if op in ("mad", "selp", "bfe") else 2


class _Slicer:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.nodes: list[Node] = []
        self.home: list[Block | None] = []  # None for what is the same throughout a launch
        self.parts: dict[Instruction, list[int]] = {}
        self.of: dict[Value, int] = {}
        self.block = flow.order[0]
        self._shared: dict[Node, int] = {}
        self._regions: dict[Region, int] = {}

    def add(self, op: str, width: int, signed: bool = False, *operands: int, number: int = 0) -> int:
        node = Node(op, width, signed, operands, number)
        fixed = op not in _VARYING and all(self.home[each] is None for each in operands)
        if (fixed or op == "address") and self._shared.setdefault(node, len(self.nodes)) < len(self.nodes):
            return self._shared[node]
        self.nodes.append(node)
        self.home.append(None if fixed else self.flow.order[0] if op == "address" else self.block)
        return len(self.nodes) - 1

    def number(self, number: int, width: int) -> int:
        return self.add("const", width, number=number & ((1 << min(width, 64)) - 1))

    def read(self, operand: Operand, kind: str) -> int:
        width = WIDTHS[kind]
        if isinstance(operand, Const):
            return self.number(operand.as_type(kind), width)
        return self.resized(self.of[operand], width, False)

    def resized(self, node: int, width: int, signed: bool) -> int:
        old = self.nodes[node].width
        return (
            node
            if old == width
            else self.add("extend" if old < width else "cut", width, signed, node, number=old)
        )

    def define(self, instruction: Instruction) -> None:
        op, first = instruction.op, instruction.results[0]
        if op == "phi":
            self.of[first] = self.add("phi", first.width)
        elif instruction.input:
            kind, number, width = instruction.input
            self.of[first] = self.resized(self.add(kind, WIDTHS[width], number=number), first.width, False)
        elif op == "address" and instruction.region:
            number = self._regions.setdefault(instruction.region, len(self._regions))
            start = self.add("address", 64, number=number)
            place = self.add("add", 64, False, start, self.read(instruction.sources[0], "b64"))
            self.of[first] = self.resized(place, first.width, False)
        elif _is_modelled(instruction):
            (kind,), kinds = opcodes.operand_types(instruction)
            sources = list(map(self.read, instruction.sources, kinds))
            node = self._compute(instruction, WIDTHS[kind], kinds[0][0] == "s", sources)
            self.of[first] = self.resized(node, first.width, kind[0] == "s")
            if instruction.name in WITHOUT_WRAPPING and self.home[node]:
                self.parts[instruction] = _parts(self.nodes, node, sources)
        else:
            kind = instruction.types[0] if op == "ld" else ""
            for result in instruction.results:
                bits = 7 if op in ("popc", "clz") else WIDTHS[kind] if kind in _PLAIN else result.width
                signed = kind[:1] == "s" or bits == result.width
                self.of[result] = self.add("any", result.width, signed, number=bits)

    def _compute(self, instruction: Instruction, width: int, signed: bool, sources: list[int]) -> int:
        op, first = instruction.op, sources[0]
        if op in _DIRECT:
            return self.add(op, width, signed, *sources)
        if op in ("mov", "cvt"):
            return self.resized(first, width, signed)
        if op == "selp":
            return self.add("select", width, False, *sources)
        if op == "setp":
            relation = instruction.pick(*OPPOSITE, *_UNSIGNED_RELATIONS)
            signed &= relation in OPPOSITE
            relation = _UNSIGNED_RELATIONS.get(relation, relation)
            return self.add(relation, 1, signed, *sources, number=self.nodes[first].width)
        if op == "not":
            return self.add("xor" if width == 1 else "sub", width, False, self.number(-1, width), first)
        if op in ("neg", "abs"):
            negated = self.add("sub", width, False, self.number(0, width), first)
            return negated if op == "neg" else self.add("max", width, True, first, negated)
        if op == "bfe":
            start, length = (self.nodes[each] for each in sources[1:])
            if signed or start.op != "const" or length.op != "const" or start.number + length.number > width:
                return self.add("any", width, True, number=width)
            shifted = self.add("shr", width, False, first, sources[1])
            return self.add("and", width, False, shifted, self.number((1 << length.number) - 1, width))
        full = width if instruction.pick("lo", "wide") else 2 * width
        product = self.add("mul", full, False, *(self.resized(each, full, signed) for each in sources[:2]))
        if full > width:
            product = self.resized(
                self.add("shr", full, signed, product, self.number(width, 32)), width, False
            )
        return self.add("add", width, False, product, sources[2]) if op == "mad" else product

    def edge(self, source: Block, target: Block) -> Edge:
        position = self.flow.position[source]
        if source.condition is None:
            return Edge(position)
        return Edge(position, self.of[source.condition], target is source.successors[0])


def _parts(nodes: list[Node], result: int, sources: list[int]) -> list[int]:
    """The nodes that one instruction has become."""
    found = [] if result in sources else [result]
    for node in found:
        found += [each for each in nodes[node].operands if each not in sources]
    return [each for each in found if nodes[each].width == 32 or nodes[each].op == "extend"]


class _LoopReader:
    """Finds the phis that change by a fixed rule, and what is tested of them before each new round."""

    def __init__(self, slicer: _Slicer, loop: Loop, phis: list[int]) -> None:
        self._slicer, self._nodes, self._loop = slicer, slicer.nodes, loop
        self._leaves = set(phis)
        self.steps: dict[int, Sum] = {}
        self.scalings: dict[int, int] = {}
        self.tests: list[Test] = []
        for phi in phis:
            following = self._nodes[phi].operands[1]
            terms = self._sum(following)
            if terms and terms.pop(phi, 0) == 1 and self._leaves.isdisjoint(terms):
                self.steps[phi] = list(terms.items())
            elif factor := self._factor(phi, self._nodes[following]):
                self.scalings[phi] = factor
        self._leaves = {
            *self.steps,
            *self.scalings,
            *(self._nodes[each].operands[1] for each in self.scalings),
        }
        block = loop.latches[0]
        while block is not loop.header:
            if len(block.predecessors) == 1:
                _, condition, holds = slicer.edge(block.predecessors[0], block)
                self._add_tests(condition, holds)
            block = slicer.flow.dominator[block]

    def _literal(self, node: int) -> int | None:
        return self._nodes[node].number if self._nodes[node].op == "const" else None

    def _sum(self, start: int) -> dict[int, int] | None:
        """The node in terms of the loop's phis and of what the loop does not change."""
        terms: defaultdict[int, int] = defaultdict(int)
        work = [(start, 1)]
        for _ in range(_MOST_TERMS):
            if not work:
                return {node: factor for node, factor in terms.items() if factor}
            node, factor = work.pop()
            op, _, _, operands, _ = self._nodes[node]
            home = self._slicer.home[node]
            if node in self._leaves or home is None or not self._slicer.flow.contains(self._loop, home):
                terms[node] += factor
            elif op in ("add", "sub"):
                work += [(operands[0], factor), (operands[1], factor if op == "add" else -factor)]
            elif op == "cut":
                work.append((operands[0], factor))
            elif op in ("mul", "shl") and (by := self._literal(operands[1])) is not None and by < 32:
                work.append((operands[0], factor * by if op == "mul" else factor << by))
            else:
                return None
            if abs(factor) >> 40:
                return None
        return None

    def _factor(self, phi: int, node: Node) -> int:
        by = self._literal(node.operands[1]) if len(node.operands) == 2 else None
        if by is None or not 0 < by < min(node.width - 1, 32):
            return 0
        source = self._nodes[node.operands[0]]
        if node.op == "shr" and source.op == "add" and source.operands[0] == phi:  # a signed halving
            sign = self._nodes[source.operands[1]]
            if sign[:3] == ("shr", node.width, False) and sign.operands[0] == phi:
                return -2 if self._literal(sign.operands[1]) == node.width - 1 else 0
        factor = {"shl": 1 << by, "mul": by, "shr": -2, "div": -by}.get(node.op, 0)
        return factor if node.operands[0] == phi and abs(factor) > 1 else 0

    def _add_tests(self, condition: int, holds: bool) -> None:
        for node, truth in conjuncts(self._nodes, condition, holds):
            if node.op in OPPOSITE:
                left, right = map(self._sum, node.operands)
                if left is not None and right is not None:
                    relation = node.op if truth else OPPOSITE[node.op]
                    self.tests.append(
                        Test(relation, node.number, node.signed, [*left.items()], [*right.items()])
                    )


def conjuncts(nodes: list[Node], condition: int, holds: bool) -> list[tuple[Node, bool]]:
    """Simple conditions, each with the value that it must have for `condition` to be `holds`."""
    found, work = [], [(condition, holds)] * (condition >= 0)
    for _ in range(_MOST_TERMS):
        if not work:
            break
        condition, holds = work.pop()
        node = nodes[condition]
        if node.op == ("and" if holds else "or"):
            work += [(each, holds) for each in node.operands]
        elif node.op == "xor" and "const" in (ops := [nodes[each].op for each in node.operands]):
            at = ops.index("const")
            work.append((node.operands[1 - at], holds != bool(nodes[node.operands[at]].number)))
        else:
            found.append((node, holds))
    return found


def _provable(block: Block) -> list[Instruction]:
    return [
        each
        for each in block.instructions
        if each.region not in (None, REPORT) and each.op in opcodes.ACCESSES
    ]


def _needed(flow: Flow) -> set[Instruction]:
    makers = {
        r: each for block in flow.order for each in block.phis + block.instructions for r in each.results
    }
    work: list[Operand | None] = [block.condition for block in flow.order]
    work += [access.sources[0] for block in flow.order for access in _provable(block)]
    needed = set()
    while work:
        value = work.pop()
        if isinstance(value, Value) and (maker := makers[value]) not in needed:
            needed.add(maker)
            work += maker.sources if _is_modelled(maker) else ()
    return needed


def take_slice(flow: Flow) -> tuple[Slice | None, dict[Instruction, list[int]]]:
    needed = _needed(flow)
    if not flow.reducible or len(needed) + len(flow.order) > _MOST_NODES:
        return None, {}
    slicer, accesses = _Slicer(flow), defaultdict(list)
    for slicer.block in flow.order:
        for instruction in slicer.block.phis + slicer.block.instructions:
            if instruction in needed:
                slicer.define(instruction)
        for access in _provable(slicer.block):
            assert access.region
            offset, nbytes = slicer.read(access.sources[0], "b64"), opcodes.access_bytes(access)
            accesses[slicer.block].append(
                Access(access.site, access.region, offset, nbytes, opcodes.writes(access))
            )
    phis = defaultdict(list)
    for block in flow.order:
        for phi in filter(needed.__contains__, block.phis):
            node = slicer.of[phi.results[0]]
            operands = tuple(slicer.read(each, phi.results[0].type) for each in phi.sources)
            slicer.nodes[node] = slicer.nodes[node]._replace(operands=operands)
            phis[block].append(node)
    homed: defaultdict[Block | None, list[int]] = defaultdict(list)
    for node, home in enumerate(slicer.home):
        homed[home].append(node)
    numbers = {None: -1} | {loop: number for number, loop in enumerate(flow.loops)}
    blocks = [
        SliceBlock(
            flow.position[flow.dominator[block]],
            [slicer.edge(each, block) for each in block.predecessors],
            homed[block],
            accesses[block],
            len(block.instructions) + 1,
            numbers[flow.loop_of.get(block)],
        )
        for block in flow.order
    ]
    readers = [(loop, _LoopReader(slicer, loop, phis[loop.header])) for loop in flow.loops]
    loops = [SliceLoop(loop.start, numbers[loop.outer], r.steps, r.scalings, r.tests) for loop, r in readers]
    return Slice(slicer.nodes, homed[None], blocks, loops), slicer.parts
