"""Reading a session's items, and recording what the model and its users said."""

from asyncpg import Record

from ..contracts import messages, pb
from ..contracts.history import Compaction, Entry, Step, UserMessage
from ..contracts.turns import Receipt
from ..rules import moves
from ..rules.tools import digest
from .database import Reader
from .rows import ITEM, TurnRow
from .transaction import Transaction

_SELECT = "SELECT position, turn_id, item FROM history WHERE session_id = $1"


def _entry(row: Record) -> Entry:
    return Entry(row["position"], row["turn_id"], ITEM.load(row["item"]))


async def read_history(reader: Reader, session_id: str, after: int, count: int) -> list[Entry]:
    """Stops before a result that has not come yet, so that paging never skips it."""
    query = f"{_SELECT} AND position > $2 ORDER BY position LIMIT $3"
    rows = await reader.fetch(query, session_id, after, count)
    return [_entry(row) for n, row in enumerate(rows, after + 1) if row["position"] == n]


async def read_context(reader: Reader, session_id: str, start: int, end: int) -> list[Entry]:
    """What the model sees, in order: the compaction at `start`, what it kept, and all since."""
    query = f"{_SELECT} AND position BETWEEN $2 AND $3 ORDER BY position"
    entries = [_entry(row) for row in await reader.fetch(query, session_id, start, end)]
    if entries and isinstance(first := entries[0].item, Compaction):
        query = f"{_SELECT} AND position = ANY($2) ORDER BY position"
        entries[1:1] = map(_entry, await reader.fetch(query, session_id, first.kept))
    return entries


async def last_text(tx: Transaction, turn: TurnRow) -> str:
    """The newest thing that the model said in this turn."""
    position = turn.progress.last_text
    items = [entry.item for entry in tx.appended[turn.session_id] if entry.position == position]
    if position and not items:
        items = [
            e.item for e in await read_history(tx.connection, turn.session_id, position - 1, 1)
        ]
    return items[0].text if items and isinstance(items[0], Step) else ""


def record_step(tx: Transaction, turn: TurnRow, step: Step) -> None:
    """Append a step and publish it. Each of its calls gets a receipt and a place for its result."""
    position = tx.append(turn, step)
    if step.text.strip():
        turn.progress.last_text = position
    turn.progress.receipts = [Receipt(c.id, tx.reserve(turn), digest(c)) for c in step.calls]
    shown = messages.model_step(step)
    for used in shown.provider_tools:
        tx.emit(turn, pb.Event(provider_tool_used=used))
    for message in shown.messages:
        tx.emit(turn, pb.Event(message_completed=message))
    for call in shown.tool_calls:
        tx.emit(turn, pb.Event(tool_called=call))


async def store_input(tx: Transaction, session_id: str, message: UserMessage) -> None:
    change = "input AS (INSERT INTO inputs SELECT $1, $2, $3 FROM allowed)"
    await tx.change(change, session_id, message.input_id, ITEM.dump(message))


async def remove_inputs(tx: Transaction, session_id: str, ids: list[str]) -> list[UserMessage]:
    rows = await tx.connection.fetch(
        "DELETE FROM inputs WHERE session_id = $1 AND id = ANY($2) RETURNING id, item",
        *(session_id, ids),
    )
    items = {row["id"]: ITEM.load(row["item"]) for row in rows}
    return [item for input_id in ids if isinstance(item := items[input_id], UserMessage)]


async def take_input(tx: Transaction, turn: TurnRow) -> None:
    progress = turn.progress
    taken = moves.takeable(progress)
    for message in await remove_inputs(tx, turn.session_id, [pending.id for pending in taken]):
        tx.append(turn, message)
        tx.emit(turn, pb.Event(input_taken=messages.input_taken(message)))
    progress.inbox = [pending for pending in progress.inbox if pending not in taken]
    progress.ending = None
    progress.just_compacted = False
