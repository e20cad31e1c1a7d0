"""Remembers the failures that a program has not seen yet."""

from arax_client.errors import BY_WIRE_NAME, AraxError
from arax_client.protocol import Failed

_MOST_KEPT = 1000
_MOST_LISTED = 10


def to_error(failure: Failed) -> AraxError:
    return BY_WIRE_NAME.get(failure.kind, AraxError)(failure.message)


class Failures:
    """A failure and all that it drags down share an origin, and count as one."""

    def __init__(self) -> None:
        self._unseen: dict[int, tuple[Failed, set[int | None]]] = {}
        self._seen_at: dict[int, int] = {}  # origin -> the first id issued after it was raised

    def add(self, failure: Failed, queue: int | None) -> None:
        if failure.id >= self._seen_at.get(failure.origin, 0) and len(self._unseen) < _MOST_KEPT:
            self._unseen.setdefault(failure.origin, (failure, set()))[1].add(queue)

    def see(self, failure: Failed, next_id: int) -> AraxError:
        self._unseen.pop(failure.origin, None)
        self._seen_at[failure.origin] = next_id
        if len(self._seen_at) > 100 * _MOST_KEPT:
            self._seen_at.clear()
        return to_error(failure)

    def take_unseen(self, next_id: int, queue: int | None = None) -> AraxError | None:
        """The first unseen failure, of one queue or of all. The others become notes on it."""
        if not self._unseen:
            return None
        errors = [
            self.see(failure, next_id)
            for failure, queues in list(self._unseen.values())
            if queue is None or queue in queues
        ]
        for other in errors[1:_MOST_LISTED]:
            errors[0].add_note(f"also: {other}")
        if len(errors) > _MOST_LISTED:
            errors[0].add_note(f"and at least {len(errors) - _MOST_LISTED} more")
        return errors[0] if errors else None
