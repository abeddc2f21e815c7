"""Rows as a table, JSON or CSV."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..contracts.money import dollars
from .terminal import printable

Row = Mapping[str, object]


def _as_text(value: object) -> object:
    """A spreadsheet would take a caller's `=1+1` for a formula."""
    is_risky = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r", "\n", "'"))
    )
    return f"'{value}" if is_risky else value


def _cell(name: str, value: object) -> Text:
    is_money = name.endswith("_micros") and isinstance(value, int)
    return Text(dollars(value) if is_money else printable(str(value)))  # type: ignore[arg-type]


def print_rows(columns: Sequence[str], rows: Sequence[Row], output: str) -> None:
    """Only the table shows micros as dollars."""
    if output == "json":
        print(json.dumps([{name: row[name] for name in columns} for row in rows], indent=2))
    elif output == "csv":
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([columns, *([_as_text(row[name]) for name in columns] for row in rows)])
    else:
        table = Table(box=None, pad_edge=False)
        for name in columns:
            is_number = bool(rows) and isinstance(rows[0][name], int)
            table.add_column(name.removesuffix("_micros"), justify="right" if is_number else "left")
        for row in rows:
            table.add_row(*(_cell(name, row[name]) for name in columns))
        Console(width=10_000).print(table)
