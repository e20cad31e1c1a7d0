"""Decides whether to spin before sleeping."""

SPIN_SECONDS = 150e-6  # a little more than it takes to wake a sleeping peer
YIELD_AFTER_SECONDS = 12e-6  # past this, the peer may be waiting for our core
_MOST_SKIPPED = 64


class SpinHistory:
    """Spins while that pays, and backs off quickly when waits are long."""

    def __init__(self) -> None:
        self._penalty = 0
        self._skip = 0

    def should_spin(self) -> bool:
        if self._skip:
            self._skip -= 1
            return False
        return True

    def hit(self) -> None:
        self._penalty = 0

    def miss(self) -> None:
        self._skip = self._penalty
        self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
