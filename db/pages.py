"""Lists of rows that may be large. A page is cut in Postgres, before its rows are read."""

from typing import Any

import sqlalchemy as sa
from asyncpg import Record

from ..contracts import limits
from .pool import Reader
from .statements import Statement


def byte_size(*columns: Any) -> Any:
    """Of `bytea` columns as they are, and of others as text."""
    stored = [c if isinstance(c.type, sa.LargeBinary) else c.cast(sa.Text) for c in columns]
    return sum(map(sa.func.octet_length, stored[1:]), sa.func.octet_length(stored[0]))


class PagedQuery:
    """`order` is an expression or a list of them, and `size` one for the bytes of a row."""

    def __init__(self, rows: Any, order: Any, size: Any) -> None:
        order = order if isinstance(order, list) else [order]
        has_next = sa.func.lead(sa.true()).over(order_by=order, rows=(None, 0))
        bytes_before = sa.func.sum(size).over(order_by=order, rows=(None, 0)) - size
        rows = rows.add_columns(has_next.label("has_next"), bytes_before.label("bytes_before"))
        page = rows.order_by(*order).limit(sa.bindparam("count")).subquery()
        self._statement = Statement(sa.select(page).where(page.c.bytes_before < limits.PAGE_BYTES))

    async def fetch(
        self, reader: Reader, count: int, **values: object
    ) -> tuple[list[Record], bool]:
        """Up to `count` rows, ending with the first that fills a page, and whether more follow."""
        rows = await reader.fetch(*self._statement(count=count, **values))
        return rows, bool(rows and rows[-1]["has_next"])
