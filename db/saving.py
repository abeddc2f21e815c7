"""Writing a session's and a turn's rows back, with the events and items that they have gained."""

from collections.abc import Sequence
from typing import Any

from ..contracts.history import Entry
from .rows import ITEM, SESSION_FIELDS, TURN_FIELDS
from .statement import Statement

# Sequence, turn, generation, whether it is a delta, and body.
EventValues = tuple[int, str, int, bool, bytes]

_SESSION_START = SESSION_FIELDS.index("context")
_TURN_START = TURN_FIELDS.index("progress")


def _update(table: str, names: Sequence[str]) -> str:
    assignments = ", ".join(f"{name} = ${number}" for number, name in enumerate(names, 2))
    return f"UPDATE {table} SET {assignments} FROM allowed WHERE id = $1"


_SESSION = f"session AS ({_update('sessions', SESSION_FIELDS[_SESSION_START:])})"
_TURN = f"turn AS ({_update('turns', TURN_FIELDS[_TURN_START:])} RETURNING turns.xmin)"
_NEW_TURN = f"""turn AS (
    INSERT INTO turns ({", ".join(TURN_FIELDS)}, agent, plan)
    SELECT {", ".join(f"${n}" for n in range(1, len(TURN_FIELDS) + 3))} FROM allowed
    RETURNING xmin)"""
_EVENTS = """events AS (
    INSERT INTO events (session_id, time, sequence, turn_id, generation, is_delta, body)
    SELECT $1, statement_timestamp(), new.*
    FROM allowed, unnest($2::bigint[], $3::text[], $4::bigint[], $5::bool[], $6::bytea[]) AS new)"""
_ITEMS = """items AS (
    INSERT INTO history (session_id, position, turn_id, item)
    SELECT $1, new.* FROM allowed, unnest($2::bigint[], $3::text[], $4::json[]) AS new)"""


def write_session(
    statement: Statement,
    values: Sequence[Any],
    events: Sequence[EventValues],
    entries: Sequence[Entry],
) -> None:
    statement.add(_SESSION, values[0], *values[_SESSION_START:])
    if events:
        statement.add(_EVENTS, values[0], *zip(*events, strict=True))
    if entries:
        items = [(entry.position, entry.turn_id, ITEM.dump(entry.item)) for entry in entries]
        statement.add(_ITEMS, values[0], *zip(*items, strict=True))


def write_turn(
    statement: Statement, values: Sequence[Any], frozen: tuple[bytes, str] | None
) -> None:
    """A new turn comes with its agent and plan. The change is named `turn`, and gives its xmin."""
    if frozen:
        statement.add(_NEW_TURN, *values, *frozen)
    else:
        statement.add(_TURN, values[0], *values[_TURN_START:])
