"""Lists of rows that may be large. A page is cut in Postgres, before its rows are read."""

from asyncpg import Record

from ..contracts import limits
from .database import Reader


async def fetch_page(
    reader: Reader, columns: str, rows: str, *values: object, order: str, size: str, count: int
) -> tuple[list[Record], bool]:
    """Up to `count` rows, ending with the first that fills a page, and whether more follow.

    `rows` is what follows FROM, and `size` an expression for a row's bytes. Each row ends with two
    columns of this function's own.
    """
    page = await reader.fetch(
        f"""SELECT * FROM (
                SELECT {columns}, lead(true) OVER listed AS has_next,
                    sum({size}) OVER listed - ({size}) AS bytes_before
                FROM {rows} WINDOW listed AS (ORDER BY {order} ROWS UNBOUNDED PRECEDING)
                ORDER BY {order} LIMIT ${len(values) + 1}
            ) AS page WHERE bytes_before < {limits.PAGE_BYTES}""",
        *values,
        count,
    )
    return page, bool(page and page[-1]["has_next"])
