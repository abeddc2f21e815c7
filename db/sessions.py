"""Creating, reading and changing sessions."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from asyncpg import Record

from ..contracts import pb
from ..contracts.errors import NotFound
from ..contracts.ids import new_id
from .database import Database, Reader
from .limits import set_ceiling
from .pages import fetch_page
from .requests import Result
from .rows import TurnRow
from .transaction import Transaction, transaction

_COLUMNS = """id, agent, workspace, title, active_turn_id, queue, last_sequence, labels, create_time,
    parent_id, muted_notes, charged_micros,
    (SELECT end_time IS NOT NULL FROM turns t WHERE t.id = active_turn_id) AS is_stopping"""
_VISIBLE = "sessions WHERE account_id = $1 AND delete_time IS NULL"
_SIZE = "octet_length(agent) + octet_length(labels::text) + octet_length(muted_notes::text)"


def _message(row: Record) -> pb.Session:
    # A cancelled turn holds the session until its attempt has stopped, but is no longer active.
    active = next(iter(row["queue"]), None) if row["is_stopping"] else row["active_turn_id"]
    return pb.Session(
        id=row["id"],
        agent=pb.Agent.FromString(row["agent"]),
        workspace=row["workspace"],
        title=row["title"],
        active_turn_id=active or "",
        last_sequence=row["last_sequence"],
        labels=json.loads(row["labels"]),
        create_time=row["create_time"],
        parent_session_id=row["parent_id"] or "",
        muted_notes=row["muted_notes"],
        charged_micros=row["charged_micros"],
    )


async def create_session(tx: Transaction, account_id: str, new: pb.CreateSessionRequest) -> Result:
    session_id = new_id("ses")
    await tx.change(
        """new AS (
            INSERT INTO sessions (id, root_id, account_id, workspace, agent, title, wants_title,
                labels, muted_notes) SELECT $1, $1, $2, $3, $4, $5, $6, $7, $8 FROM allowed)""",
        *(session_id, account_id, new.workspace, new.agent.SerializeToString(), new.title),
        *(new.generate_title and not new.title, json.dumps(dict(new.labels)), [*new.muted_notes]),
    )
    if new.HasField("max_cost_micros"):
        await set_ceiling(tx.connection, account_id, "session", session_id, new.max_cost_micros)
    return {"session_id": session_id}


async def get_session(reader: Reader, account_id: str, session_id: str) -> pb.Session:
    query = f"SELECT {_COLUMNS} FROM {_VISIBLE} AND id = $2"
    if row := await reader.fetchrow(query, account_id, session_id):
        return _message(row)
    raise NotFound("session", session_id)


async def list_sessions(
    reader: Reader, account_id: str, workspace: str | None, before: str | None, count: int
) -> tuple[list[pb.Session], bool]:
    """A page, and whether more follow."""
    narrowed = "$2::text IS NULL" if workspace is None else "workspace = $2"
    rows, has_next = await fetch_page(
        reader,
        _COLUMNS,
        f"{_VISIBLE} AND parent_id IS NULL AND {narrowed} AND id < $3",
        # Every id sorts before this, in any collation.
        *(account_id, workspace, before or "sez"),
        order="id DESC",
        size=_SIZE,
        count=count,
    )
    return [_message(row) for row in rows], has_next


async def update_session(
    database: Database, account_id: str, session_id: str, change: Callable[[pb.Session], None]
) -> pb.Session:
    async with transaction(database) as tx:
        row = await tx.session(session_id, account_id)
        session = await get_session(tx.connection, account_id, session_id)
        change(session)
        row.wants_title &= not session.title
        await tx.connection.execute(
            "UPDATE sessions SET agent = $2, title = $3, labels = $4, muted_notes = $5 WHERE id = $1",
            *(session_id, session.agent.SerializeToString(), session.title),
            *(json.dumps(dict(session.labels)), [*session.muted_notes]),
        )
    return session


async def offer_title(tx: Transaction, turn: TurnRow, title: str) -> None:
    """Set a generated title, unless the caller has set one meanwhile."""
    if await tx.connection.fetchval(
        "UPDATE sessions SET title = $2 WHERE id = $1 AND title = '' RETURNING true",
        *(turn.session_id, title),
    ):
        tx.emit(turn, pb.Event(title_generated=pb.TitleGenerated(title=title)), of_turn=False)


@dataclass(frozen=True, slots=True)
class LogBounds:
    last_sequence: int
    deltas_pruned_through: int
    # Of the turn that was asked for, if any.
    first_sequence: int | None
    end_sequence: int | None


async def log_bounds(
    reader: Reader, account_id: str, session_id: str, turn_id: str = ""
) -> LogBounds:
    row = await reader.fetchrow(
        """SELECT last_sequence, deltas_pruned_through, first_sequence, end_sequence
           FROM sessions s LEFT JOIN turns t ON t.id = $3 AND t.session_id = s.id
           WHERE s.id = $2 AND s.account_id = $1 AND delete_time IS NULL""",
        *(account_id, session_id, turn_id),
    )
    if row is None:
        raise NotFound("session", session_id)
    if turn_id and row["first_sequence"] is None:
        raise NotFound("turn", turn_id)
    return LogBounds(*row)
