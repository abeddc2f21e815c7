"""Several changes as one SQL statement, which makes them only if all of its premises hold."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Self

from asyncpg import Record

from .database import Reader

_PARAMETER = re.compile(r"\$(\d+)")


class Statement:
    """Each piece of SQL numbers its own parameters from $1."""

    def __init__(self) -> None:
        self._premises: list[str] = []
        self._changes: list[str] = []
        self._premise_values: list[object] = []
        self._change_values: list[object] = []

    def assume(self, query: str, *values: object) -> None:
        """The query must find a row. Premises run in order, and so take their locks in order."""
        self._premises.append(query)
        self._premise_values += values

    def add(self, change: str, *values: object) -> Self:
        """A change is one or more named queries of a WITH clause, drawing on the row `allowed`."""
        self._changes.append(change)
        self._change_values += values
        return self

    def has(self, change: str) -> bool:
        return change in self._changes

    async def run(self, reader: Reader, result: str = "SELECT FROM allowed") -> Record | None:
        text = _text(tuple(self._premises), tuple(self._changes), result)
        return await reader.fetchrow(text, *self._premise_values, *self._change_values)


@cache
def _text(premises: Sequence[str], changes: Sequence[str], result: str) -> str:
    pieces, taken = [], 0
    for piece in chain(premises, changes):
        pieces.append(_shifted(piece, taken))
        taken += max(map(int, _PARAMETER.findall(piece)), default=0)
    # Unlike AND, CASE promises an order.
    condition = "true"
    for premise in reversed(pieces[: len(premises)]):
        condition = f"CASE WHEN EXISTS ({premise}) THEN {condition} END"
    allowed = f"allowed AS MATERIALIZED (SELECT WHERE {condition})"
    return f"WITH {', '.join([allowed, *pieces[len(premises) :]])} {result}"


def _shifted(sql: str, by: int) -> str:
    return _PARAMETER.sub(lambda number: f"${int(number[1]) + by}", sql)
