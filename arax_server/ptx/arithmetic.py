"""A slice's nodes as linear forms. A node of width w equals its form modulo 2**w."""

import math
import operator

from arax_server.ptx.facts import Node
from arax_server.ptx.linear import Form, Known, Unknowns, fixed, plus, scaled, value_of, wrapped
from arax_server.ptx.slicing import OPPOSITE, conjuncts

_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def limits(width: int, signed: bool) -> tuple[int, int]:
    low = -(1 << width - 1) if signed else 0
    return low, low + (1 << width) - 1


class Arithmetic(Unknowns):
    def __init__(self, nodes: list[Node]) -> None:
        super().__init__()
        self.nodes = nodes
        self.forms: dict[int, Form] = {}
        self.known: Known = {}  # in the block that is being read
        self._quotients: dict[tuple[object, ...], Form] = {}

    def anything(self, width: int) -> Form:
        return self.new(*limits(width, True))

    def exactly(self, form: Form, width: int, signed: bool, known: Known) -> Form | None:
        """The integer that its bits stand for, if it provably does not wrap around."""
        low, high = limits(width, signed)
        if self.is_within(form, low, high, known):
            return form
        form = plus(form, (self.lower(form, known) - low) >> width << width, -1)
        return form if self.is_within(form, low, high, known) else None

    def integer(self, node: int, signed: bool) -> Form:
        width = self.nodes[node].width
        return self.exactly(self.forms[node], width, signed, self.known) or self.new(*limits(width, signed))

    def merged(self, choices: list[tuple[Form, Known]], width: int) -> Form:
        """A value that is one of these, each with what is known when it is."""
        if choices and all(form == choices[0][0] for form, _ in choices):
            return choices[0][0]
        spans = [self.bounds(form, known) for form, known in choices]
        if not spans or max(max(-low, high) for low, high in spans) >> width:
            return self.anything(width)
        low, high = min(spans)[0], max(high for _, high in spans)
        step = math.gcd(*[each for form, _ in choices for each in form.values()]) or 1  # keeps the alignment
        return scaled(self.new(-(-low // step), high // step), step)

    def compute(self, node: Node) -> Form:
        op, width, signed, operands, number = node
        if op == "const":
            return fixed(number)
        if op == "any":
            return self.new(*limits(number, signed))
        if op == "extend":
            return self.integer(operands[0], signed)
        if op == "select":
            arms = [
                (arm, self.assume(operands[2], not index, self.known))
                for index, arm in enumerate(operands[:2])
            ]
            return self.merged([(self.forms[arm], known) for arm, known in arms if known is not None], width)
        left = self.forms[operands[0]]
        if op == "cut":
            return left
        right = self.forms[operands[1]]
        if op in ("add", "sub"):
            return plus(left, right, 1 if op == "add" else -1)
        if op == "mul":
            return self._product(left, right, width)
        if op in _BITWISE:
            simpler, other = sorted((left, right), key=len)
            return self._bitwise(op, simpler, other, width)
        if op in ("min", "max"):
            return self._extreme(1 if op == "min" else -1, *(self.integer(each, signed) for each in operands))
        if op in ("shl", "shr"):
            return self._shift(node, value_of(right))
        return self._divide(op, self.integer(operands[0], signed), self.integer(operands[1], signed), width)

    def _product(self, left: Form, right: Form, width: int) -> Form:
        if len(left) == 1 or len(right) == 1:
            return scaled(right, left[0]) if len(left) == 1 else scaled(left, right[0])
        corners = [a * b for a in self.bounds(left, self.known) for b in self.bounds(right, self.known)]
        return (
            self.anything(width) if max(map(abs, corners)) >> width else self.new(min(corners), max(corners))
        )

    def _quotient(self, form: Form, divisor: int) -> Form:
        """Rounded down. Equal ones share an unknown, so that x & 3 and x >> 2 are seen to be related."""
        if all(each % divisor == 0 for unknown, each in form.items() if unknown):
            return {unknown: each // divisor for unknown, each in form.items()}
        key = (divisor, *sorted(form.items()))
        if key not in self._quotients:
            low, high = self.span(form)
            quotient = self._quotients[key] = self.new(low // divisor, high // divisor)
            rest = plus(form, quotient, -divisor)
            self.define(quotient, rest, plus(fixed(divisor - 1), rest, -1))
        quotient, (low, high) = self._quotients[key], self.bounds(form, self.known)
        for fact in (plus(quotient, low // divisor, -1), plus(fixed(high // divisor), quotient, -1)):
            self.known = self.learn(fact, self.known, 0) or self.known
        return quotient

    def _shift(self, node: Node, amount: int | None) -> Form:
        if amount is None:
            if node.op == "shl":
                return self.anything(node.width)
            low, high = self.bounds(self.integer(node.operands[0], node.signed), self.known)
            return self.new(min(low, 0), max(high, 0))
        power = 1 << min(amount & 0xFFFFFFFF, node.width)
        if node.op == "shl":
            return scaled(self.forms[node.operands[0]], power)
        return self._quotient(self.integer(node.operands[0], node.signed), power)

    def _bitwise(self, op: str, simpler: Form, other: Form, width: int) -> Form:
        mask = value_of(simpler)
        if mask is not None and len(other) == 1:
            return fixed(_BITWISE[op](mask, other[0]))
        if op == "and" and mask:
            unit = mask & -mask
            top = mask + unit  # zero or a power of two, if its ones are together
            if top >= 0 and top & (top - 1) == 0:
                kept = scaled(self._quotient(other, unit), unit)
                return plus(kept, self._quotient(other, top), -top) if top else kept
        for small, large in ((simpler, other), (other, simpler)) if op != "and" else ():
            step = math.gcd(*large.values(), 1 << width)
            if self.is_within(small, 0, step - 1, self.known):  # no bit is in both
                return plus(small, large)
        spans = [self.bounds(each, self.known) for each in (simpler, other)]
        highs = [high for low, high in spans if low >= 0 and not high >> width]
        if op == "and" and highs:
            return self.new(0, min(highs))
        return self.new(0, (1 << max(highs).bit_length()) - 1) if len(highs) == 2 else self.anything(width)

    def _extreme(self, sign: int, left: Form, right: Form) -> Form:
        """The smaller of the two, or with a sign of -1 the larger."""
        left, right = scaled(left, sign), scaled(right, sign)
        least, most = self.bounds(plus(left, right, -1), self.known)
        if most <= 0 or least >= 0:
            return scaled(left if most <= 0 else right, sign)
        smaller = self.new(*map(min, self.bounds(left, self.known), self.bounds(right, self.known)))
        self.define(smaller, plus(left, smaller, -1), plus(right, smaller, -1))
        return scaled(smaller, sign)

    def _divide(self, op: str, dividend: Form, divisor: Form, width: int) -> Form:
        (low, high), (least, most) = self.bounds(dividend, self.known), self.bounds(divisor, self.known)
        if least < 1:
            return self.anything(width)
        if low >= 0 and least == most:
            quotient = self._quotient(dividend, least)
            return quotient if op == "div" else plus(dividend, quotient, -least)
        if op == "div":
            return self.new(min(low, 0) // least, max(high, 0) // least)
        return self.new(max(min(low, 0), 1 - most), min(max(high, 0), most - 1))

    def assume(self, condition: int, holds: bool, known: Known) -> Known | None:
        """What is known if the condition has that value; None if it cannot."""
        more: Known | None = known
        for node, truth in conjuncts(self.nodes, condition, holds):
            if more is None or (node.op == "const" and bool(node.number) != truth):
                return None
            if node.op in OPPOSITE:
                for fact in self._facts(node, node.op if truth else OPPOSITE[node.op], more):
                    more = None if more is None else self.learn(fact, more)
        return more

    def _facts(self, node: Node, relation: str, known: Known) -> list[Form]:
        width, signed = node.number, node.signed
        ordered = node.operands[::-1] if relation in ("gt", "ge") else node.operands
        small, large = (self.forms[each] for each in ordered)
        if relation in ("eq", "ne"):
            gap = wrapped(plus(small, large, -1), width)
            low, high = self.bounds(gap, known)
            if relation == "ne":
                return [plus(gap, -1)] * (low == 0) + [plus(fixed(-1), gap, -1)] * (high == 0)
            return [gap, scaled(gap, -1)] if not max(-low, high) >> width else []
        strict, either = relation in ("lt", "gt"), self.nodes[ordered[1]]
        if either.op == "or" and signed and len(small) == 1 and small[0] + strict == 0:  # (a | b) >= 0
            parts = [self.exactly(self.forms[each], width, True, known) for each in either.operands]
            return [each for each in parts if each]
        bound, exact = (self.exactly(each, width, signed, known) for each in (large, small))
        if bound and exact:
            return [plus(plus(bound, exact, -1), -strict)]
        # One unsigned comparison often tests both ends: what wraps around from below is too large.
        low, high = self.bounds(small, known)
        if bound and not signed and not high >> width and low + (1 << width) > self.upper(bound, known):
            return [small, plus(plus(bound, small, -1), -strict)]
        return []
