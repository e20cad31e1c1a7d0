"""Random integer programs in PTX, and an interpreter for them."""

import itertools

from arax_client.protocol import FIRST_ADDRESS
from arax_server.ptx.ir import Const
from tests.ptx_model import ANY, evaluate, to_int

TOP = 1 << 31
NEAR_ZERO = [0, 1, 1, 2, 2, 3, 4, 4, 5, 7, 8, 12, 16, 31, -1, -1, -2, -4]
NUMBERS = [*NEAR_ZERO * 3, 32, 33, 255, -256, TOP - 1, TOP - 3, TOP, TOP + 2, 1 << 30, 0x55555556]
BINARY = [
    *["add.s32", "sub.s32", "mul.lo.s32"] * 3,
    *("and.b32", "and.b32", "or.b32", "xor.b32", "shl.b32"),
    *(f"{op}.{sign}32" for op in ("shr", "div", "rem", "min", "max", "mul.hi") for sign in "su"),
]
RELATIONS = [f"{each}.{sign}32" for each in ("lt", "lt", "le", "gt", "ge", "ne", "eq") for sign in "su"]


class Writer:
    """Random PTX, in the shapes that the prover has rules for and in many that only look like them."""

    def __init__(self, random, loads=True):
        self.random, self.loads, self.lines, self.count = random, loads, [], itertools.count()

    def new(self, prefix="%r"):
        return f"{prefix}{next(self.count)}"

    def pick(self, known):
        choose = self.random.choice
        return choose(known[-3:] + known) if self.random.random() < 0.6 else str(choose(NUMBERS))

    def emit(self, name, *sources, prefix="%r"):
        result = self.new(prefix)
        self.lines.append(f"{name} {result}, {', '.join(map(str, sources))};")
        return result

    def test(self, known, left=None):
        choose = self.random.choice
        sides = [left or choose(known), self.pick(known)][:: choose([1, 1, -1])]
        test = self.emit(f"setp.{choose(RELATIONS)}", *sides, prefix="%p")
        if self.random.random() < 0.2:
            return self.emit(choose(["and.pred", "or.pred"]), test, self.test(known), prefix="%p")
        return self.emit("not.pred", test, prefix="%p") if self.random.random() < 0.1 else test

    def value(self, known):
        choose, kind = self.random.choice, self.random.random()
        if kind < 0.7:
            return self.emit(choose(BINARY), choose(known), self.pick(known))
        if kind < 0.8:
            return self.emit("selp.b32", self.pick(known), self.pick(known), self.test(known))
        if kind < 0.9:
            return self.emit(
                choose(["neg.s32", "abs.s32", "not.b32", "cvt.s32.s8", "cvt.u32.u16"]), choose(known)
            )
        if kind < 0.95 or not self.loads:
            return self.emit("bfe.u32", choose(known), choose([0, 1, 30]), choose([0, 2, 3]))
        return self.emit(choose(["ld.global.u8", "ld.global.s8", "ld.global.u32"]), "[%base]")

    def access(self, known):
        choose, index = self.random.choice, self.random.choice(known[-2:] + known)
        size = choose([1, 4, 4])
        offset = self.emit(
            choose(["mul.wide.s32", "mul.wide.u32"]), index, choose([size, size, 2]), prefix="%d"
        )
        address = self.emit("add.s64", "%base", offset, prefix="%d")
        self.lines.append(f"st.global.b{8 * size} [{address}+{choose([0, 0, 0, 4, -4])}], {index};")

    def branch(self, known, depth):
        skip, merged = self.new("L"), self.emit("mov.b32", self.pick(known))
        self.lines.append(f"@{self.random.choice(['', '!'])}{self.test(known)} bra {skip};")
        inner = self.block(known, depth)
        self.lines += [f"mov.b32 {merged}, {self.pick(inner)};", f"{skip}:"]
        return merged

    def loop(self, known, depth):
        choose, again, end = self.random.choice, self.new("L"), self.new("L")
        counter = self.emit("mov.b32", self.pick(known))
        if self.random.random() < 0.5:
            self.lines.append(f"@!{self.test(known, counter)} bra {end};")
        self.lines.append(f"{again}:")
        old = self.emit("mov.b32", counter)
        inner = self.block([*known, old], depth)
        rule = choose([*["add.s32"] * 6, "sub.s32", "shr.u32", "shr.s32", "shl.b32", "mul.lo.s32", "div.s32"])
        self.lines.append(f"{rule} {counter}, {old}, {choose([self.pick(inner), *NEAR_ZERO])};")
        self.lines += [
            f"@{self.test(choose([known, known, inner]), choose([counter, old]))} bra {again};",
            f"{end}:",
        ]
        return counter

    def block(self, known, depth):
        known = list(known)
        for _ in range(self.random.randint(1, 5)):
            kind = self.random.random()
            if kind < 0.3:
                self.access(known)
            elif kind < 0.65 or not depth:
                known.append(self.value(known))
            else:
                known.append((self.branch if kind < 0.82 else self.loop)(known, depth - 1))
        self.access(known)
        return known

    def text(self):
        known = [self.emit("ld.param.u32", f"[{name}]") for name in "mn"]
        known += [self.emit("mov.u32", name) for name in ("%ntid.x", "%tid.y", "%ctaid.x", "%tid.x")]
        self.block([*known, self.emit("mad.lo.s32", known[4], known[2], known[5])], 3)
        return "\n".join(
            [
                ".version 8.0 .target sm_75 .address_size 64",
                ".entry k(.param .u64 p, .param .u32 m, .param .u32 n) {",
                ".reg .pred %p<9999>; .reg .b32 %r<9999>; .reg .b64 %d<9999>, %base;",
                "ld.param.u64 %base, [p];",
                *self.lines,
                "}",
            ]
        )


def run_thread(kernel, inputs, random):
    """Yields instructions as one thread runs them, with their sources' bits."""
    values, block, previous = {}, kernel.flow.order[0], None
    while True:
        if block.phis:
            index = block.predecessors.index(previous)
            values |= {phi.results[0]: values[phi.sources[index]] for phi in block.phis}
        for each in block.instructions:
            sources = [s.bits % (1 << 64) if isinstance(s, Const) else values[s] for s in each.sources]
            yield each, sources
            if each.input:
                result = inputs[each.input[:2]]
            elif each.op == "ld":
                result = to_int(random.choice(NUMBERS), each.types[0])
            elif each.op == "address":
                result = FIRST_ADDRESS + sources[0]
            elif each.name == "setp.eq.and.u64":
                result = sources[0] == sources[1] and sources[2]
            elif each.op != "st":
                result = evaluate(each.name.replace("pred", "b1"), *sources)
            for value in each.results:
                values[value] = (random.choice(NUMBERS) if result is ANY else result) % (1 << value.width)
        if not block.successors:
            return
        previous, block = block, block.successors[not values[block.condition] if block.condition else 0]
