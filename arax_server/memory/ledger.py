"""The table of homes that outlives the engine. The supervisor holds it, and no client can reach it.

A row is marked current only while its home holds the result of every task submitted so far: the engine clears
the mark when it accepts a writer, and sets it when the last one has ended and the data is home.
"""

import mmap
from collections.abc import Iterator
from typing import NamedTuple

MAX_ROWS = 1 << 24
_WORDS = 6
SIZE = 8 * _WORDS * MAX_ROWS  # sparse


class Row(NamedTuple):
    current: int
    client: int
    buffer: int  # the client's id for it
    arena: int  # 0 in an unused row
    offset: int
    nbytes: int


class Ledger:
    """Rows are named by the index of their first word. Word 0 of the table is where the used rows end."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.words = memoryview(memory).cast("q")
        self._unused: list[int] = []

    def add(self, client: int, buffer: int, arena: int, offset: int, nbytes: int) -> int:
        words = self.words
        if self._unused:
            row = self._unused.pop()
        elif (row := words[0] or _WORDS) < len(words):
            words[0] = row + _WORDS
        else:
            raise MemoryError(f"the server already holds {MAX_ROWS - 1:,} buffers")
        words[row + 1], words[row + 2], words[row + 4], words[row + 5] = client, buffer, offset, nbytes
        words[row + 3] = arena
        return row

    def remove(self, row: int) -> None:
        self.words[row] = self.words[row + 3] = 0
        self._unused.append(row)

    def rows(self) -> Iterator[Row]:
        for start in range(_WORDS, self.words[0], _WORDS):
            if self.words[start + 3]:
                yield Row(*self.words[start : start + _WORDS])
