"""Reading a session's items, and recording what the model and its users said."""

from collections.abc import Sequence

from asyncpg import Record

from ..contracts import limits, messages, pb
from ..contracts.history import Compaction, Entry, Step, UserMessage
from ..contracts.turns import Receipt
from ..rules import moves
from ..rules.sizes import text_bytes
from ..rules.tools import digest
from .database import Reader
from .pages import fetch_page
from .rows import ITEM, TurnRow
from .transaction import Transaction

_SELECT = "SELECT position, turn_id, item FROM history WHERE session_id = $1"


def _entry(row: Record) -> Entry:
    return Entry(row["position"], row["turn_id"], ITEM.load(row["item"]))


async def read_history(
    reader: Reader, session_id: str, after: int, count: int
) -> tuple[list[Entry], bool]:
    """A page, and whether more follow.

    It stops before a result that has not come yet, so that paging never skips that.
    """
    rows, has_next = await fetch_page(
        reader,
        "position, turn_id, item, lead(position) OVER listed AS next_position",
        "history WHERE session_id = $1 AND position > $2",
        *(session_id, after),
        order="position",
        size="octet_length(item::text)",
        count=count,
    )
    rows = [row for n, row in enumerate(rows, after + 1) if row["position"] == n]
    goes_on = has_next and bool(rows) and rows[-1]["next_position"] == rows[-1]["position"] + 1
    return [_entry(row) for row in rows], goes_on


async def read_context(
    reader: Reader, session_id: str, start: int, end: int, skipped: Sequence[tuple[int, int]] = ()
) -> list[Entry]:
    """What the model sees, in order: the compaction at `start`, what it kept, and all since."""
    query = f"{_SELECT} AND position BETWEEN $2 AND $3 ORDER BY position"
    entries: list[Entry] = []
    for first, last in [*skipped, (end + 1, end + 1)]:
        entries += map(_entry, await reader.fetch(query, session_id, start, first - 1))
        start = last + 1
    if entries and isinstance(summary := entries[0].item, Compaction):
        query = f"{_SELECT} AND position = ANY($2) ORDER BY position"
        entries[1:1] = map(_entry, await reader.fetch(query, session_id, summary.kept))
    return entries


async def last_text(tx: Transaction, turn: TurnRow) -> str:
    """The newest thing that the model said in this turn."""
    position = turn.progress.last_text
    items = [entry.item for entry in tx.appended[turn.session_id] if entry.position == position]
    if position and not items:
        entries, _ = await read_history(tx.connection, turn.session_id, position - 1, 1)
        items = [entry.item for entry in entries]
    return items[0].text if items and isinstance(items[0], Step) else ""


def record_step(tx: Transaction, turn: TurnRow, step: Step) -> None:
    """Append a step and publish it. Each of its calls gets a receipt and a place for its result."""
    position = tx.append(turn, step)
    tx.session_of(turn).context.unanswered = (0, 0)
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
    _skip_unanswerable_input(tx, turn)
    state = tx.session_of(turn).context
    for message in await remove_inputs(tx, turn.session_id, [pending.id for pending in taken]):
        position = tx.append(turn, message)
        first, size = state.unanswered
        state.unanswered = (first or position, size + text_bytes(message))
        progress.has_other_user |= message.user not in ("", turn.user_name)
        tx.emit(turn, pb.Event(input_taken=messages.input_taken(message)))
    progress.inbox = [pending for pending in progress.inbox if pending not in taken]
    progress.ending = None
    progress.just_compacted = False


def _skip_unanswerable_input(tx: Transaction, turn: TurnRow) -> None:
    """Input of turns that fail or are cancelled piles up, and every attempt would load all of it."""
    session = tx.session_of(turn)
    first, size = session.context.unanswered
    if size > limits.UNANSWERED_BYTES:
        skipped, last = session.context.skipped, session.last_position
        adjoins = bool(skipped) and skipped[-1][1] == first - 1
        skipped.append((skipped.pop()[0] if adjoins else first, last))
        session.context.unanswered = (0, 0)
        withheld = pb.HistoryWithheld(positions=range(first, last + 1), reason="too_large")
        tx.emit(turn, pb.Event(history_withheld=withheld))
