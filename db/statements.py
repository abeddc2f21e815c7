"""SQLAlchemy Core statements, compiled once and run on asyncpg, and the writes made of them."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.dialects.postgresql.asyncpg import dialect

_DIALECT = dialect()  # type: ignore[no-untyped-call]


class Statement:
    """Use as in `await reader.fetch(*statement(id=...))`. Values reach the driver unconverted."""

    def __init__(self, core: Any) -> None:
        self.core = core

    @cached_property
    def _compiled(self) -> tuple[str, list[str], dict[str, object]]:
        compiled = self.core.compile(dialect=_DIALECT)
        given = {name: bind.value for name, bind in compiled.binds.items() if not bind.required}
        return compiled.string, compiled.positiontup, given

    @property
    def text(self) -> str:
        return self._compiled[0]

    @property
    def parameters(self) -> list[str]:
        return self._compiled[1]

    def arguments(self, values: Mapping[str, object]) -> list[object]:
        _, names, given = self._compiled
        return [values[name] if name in values else given[name] for name in names]

    def __call__(self, **values: object) -> list[Any]:
        return [self.text, *self.arguments(values)]


class Write:
    """A change for `commit` to make: INSERT ... SELECT, UPDATE or DELETE statements, and values.

    A later statement can read what an earlier one returns, as `written(table)`.
    """

    def __init__(self, *statements: Any, **values: object) -> None:
        self.statements = statements
        self.values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Write) and vars(self) == vars(other)


def written(table: sa.Table) -> sa.TableClause:
    return sa.table(f"written_{table.name}", *(sa.column(column.name) for column in table.c))


def parameter(column: sa.Column[Any]) -> sa.BindParameter[Any]:
    return sa.bindparam(column.name, type_=column.type)


def insert_into(
    table: sa.Table, given: Sequence[str], arrays: Sequence[str] = (), **computed: Any
) -> postgresql.Insert:
    """Columns in `given` take a parameter of their name. With `arrays`, a row for each element."""
    values = {name: parameter(table.c[name]) for name in given} | computed
    if arrays:
        lists = [sa.bindparam(name, type_=sa.ARRAY(table.c[name].type)) for name in arrays]
        values |= dict(sa.func.unnest(*lists).table_valued(*arrays).render_derived().c.items())
    rows = sa.select(*(value.label(name) for name, value in values.items()))
    return postgresql.insert(table).from_select(list(values), rows)


def _matching(table: sa.Table, names: Sequence[str]) -> list[sa.ColumnElement[bool]]:
    return [table.c[name] == parameter(table.c[name]) for name in names]


@cache
def _insert(table: sa.Table, names: tuple[str, ...], key: tuple[str, ...] = ()) -> sa.Insert:
    statement = insert_into(table, key + names)
    replaced = {name: statement.excluded[name] for name in names if name != "id"}
    return statement.on_conflict_do_update(index_elements=key, set_=replaced) if key else statement


@cache
def _insert_if_missing(table: sa.Table, names: tuple[str, ...]) -> sa.Insert:
    return insert_into(table, names).on_conflict_do_nothing()


@cache
def _update(table: sa.Table, names: tuple[str, ...]) -> sa.Update:
    values = {name: parameter(table.c[name]) for name in names}
    return sa.update(table).where(*_matching(table, ["id"])).values(values)


@cache
def _delete(table: sa.Table, names: tuple[str, ...]) -> sa.Delete:
    return sa.delete(table).where(*_matching(table, names))


def insert(table: sa.Table, /, **values: object) -> Write:
    return Write(_insert(table, tuple(values)), **values)


def insert_if_missing(table: sa.Table, /, **values: object) -> Write:
    return Write(_insert_if_missing(table, tuple(values)), **values)


def upsert(table: sa.Table, key: Mapping[str, object], /, **values: object) -> Write:
    """A row that has this unique key already gets the values, but keeps its id."""
    return Write(_insert(table, tuple(values), tuple(key)), **key, **values)


def update(table: sa.Table, row_id: str, /, **values: object) -> Write:
    return Write(_update(table, tuple(values)), id=row_id, **values)


def delete(table: sa.Table, /, **key: object) -> Write:
    return Write(_delete(table, tuple(key)), **key)
