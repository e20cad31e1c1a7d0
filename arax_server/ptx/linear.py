"""Linear forms over unknown integers, and bounds on them that follow from linear inequalities.

A form maps each unknown to its factor, with the constant under 0. A fact is a form that is never negative.
It is filed under its newest unknown, and a bound is found by replacing unknowns, newest first, with what
facts say of them. Every step can only loosen a bound, so giving up early is safe.
"""

import math

Form = dict[int, int]
Known = dict[int, tuple[Form, ...]]

_EFFORT = 60  # steps for one bound
_MOST_FACTS = 12  # on one unknown


def fixed(number: int) -> Form:
    return {0: number}


def value_of(form: Form) -> int | None:
    return form[0] if len(form) == 1 else None


def scaled(form: Form, factor: int) -> Form:
    return {unknown: each * factor for unknown, each in form.items()} if factor else {0: 0}


def plus(form: Form, other: Form | int, factor: int = 1) -> Form:
    """form + factor * other"""
    total = form.copy()
    if isinstance(other, int):
        total[0] += other * factor
        return total
    for unknown, each in other.items():
        if (coefficient := total.get(unknown, 0) + each * factor) or not unknown:
            total[unknown] = coefficient
        else:
            total.pop(unknown, None)
    return total


def wrapped(form: Form, width: int) -> Form:
    """The same modulo 2**width, with the smallest factors."""
    half = 1 << width - 1
    if -half <= min(form.values()) and max(form.values()) < half:
        return form
    small = {unknown: (each + half) % (2 * half) - half for unknown, each in form.items()}
    return {unknown: each for unknown, each in small.items() if each or not unknown}


class Unknowns:
    def __init__(self) -> None:
        self.lows, self.highs = [1], [1]
        self._definitions: list[tuple[Form, ...]] = [()]  # facts that hold wherever the unknown exists
        self._effort = 0

    def new(self, low: int, high: int) -> Form:
        if low == high:
            return fixed(low)
        self.lows.append(low)
        self.highs.append(high)
        self._definitions.append(())
        return {0: 0, len(self.lows) - 1: 1}

    def define(self, unknown: Form, *facts: Form) -> None:
        if len(unknown) > 1:
            self._definitions[max(unknown)] += facts

    def span(self, form: Form) -> tuple[int, int]:
        """Bounds that use no facts."""
        low = high = 0
        for unknown, factor in form.items():
            a, b = factor * self.lows[unknown], factor * self.highs[unknown]
            low, high = (low + a, high + b) if factor > 0 else (low + b, high + a)
        return low, high

    def upper(self, form: Form, known: Known, enough: float = -math.inf) -> int:
        """It stops looking once it has a bound of `enough` or less."""
        high = self.span(form)[1]
        if high <= enough or len(form) == 1:
            return high
        self._effort = _EFFORT
        return min(high, self._search(form, known, enough))

    def lower(self, form: Form, known: Known, enough: float = math.inf) -> int:
        return -self.upper(scaled(form, -1), known, -enough)

    def bounds(self, form: Form, known: Known) -> tuple[int, int]:
        return self.lower(form, known), self.upper(form, known)

    def is_within(self, form: Form, low: int, high: int, known: Known) -> bool:
        return self.upper(form, known, high) <= high and self.lower(form, known, low) >= low

    def _range_fact(self, unknown: int, sign: int) -> Form:
        """Its upper bound as a fact, or for a negative sign its lower one."""
        return {0: self.highs[unknown], unknown: -1} if sign > 0 else {0: -self.lows[unknown], unknown: 1}

    def _search(self, form: Form, known: Known, enough: float) -> int:
        newest = max(form)
        self._effort -= 1
        if not newest or self._effort < 0:
            return self.span(form)[1]
        factor, best = form[newest], None
        step = math.gcd(*[each for unknown, each in form.items() if unknown])
        for fact in (*known.get(newest, ()), *self._definitions[newest], self._range_fact(newest, factor)):
            if (fact[newest] < 0) == (factor > 0):
                common = math.gcd(fact[newest], factor)
                times = abs(fact[newest]) // common
                rest = plus(scaled(form, times) if times > 1 else form, fact, abs(factor) // common)
                bound = self._search(rest, known, enough * times) // times
                bound -= (bound - form[0]) % step
                best = bound if best is None else min(best, bound)
                if best <= enough:
                    break
        assert best is not None
        return best

    def learn(self, fact: Form, known: Known, depth: int = 2) -> Known | None:
        """What is known with this fact too; None if it cannot hold."""
        if self.span(fact)[0] >= 0:
            return known
        if self.upper(fact, known, -1) < 0:
            return None
        step, newest = math.gcd(*[each for unknown, each in fact.items() if unknown]), max(fact)
        fact = {unknown: each // step for unknown, each in fact.items()}
        more: Known | None = known | {newest: (fact, *known.get(newest, ())[:_MOST_FACTS])}
        # What it says of a defined unknown also says something of the older ones in the definition.
        for definition in (
            (*self._definitions[newest], self._range_fact(newest, fact[newest])) if depth else ()
        ):
            if more is not None and (definition[newest] < 0) != (fact[newest] < 0):
                combined = plus(scaled(fact, abs(definition[newest])), definition, abs(fact[newest]))
                more = self.learn(combined, more, depth - 1)
        return more
