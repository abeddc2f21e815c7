"""Taking a message or a tool call out of a session's history."""

from dataclasses import replace

from ..contracts.errors import NotFound
from ..contracts.history import REMOVED, Call, Entry, Message, Step, ToolOutput
from ..db.queries import history
from .drafts import SessionDraft


def remove(session: SessionDraft, position: int, part_id: str) -> None:
    """The item at this position, or of a step the message or call with this id.

    A call takes its result along. Every position stays filled, because readers take a gap for a
    result that has yet to come.
    """
    draft = session.draft
    entry = _entry_at(session, position)
    if not isinstance(step := entry.item, Step):
        draft.write(history.replace_item(session.id, position, REMOVED))
    else:
        kept = tuple(b for b in step.blocks if getattr(b, "id", "") != part_id)
        # Its provider would refuse its own reasoning beside other content.
        rest = replace(step, blocks=kept, origin="", tokens=0)
        is_empty = not any(isinstance(block, Message | Call) for block in kept)
        draft.write(history.replace_item(session.id, position, REMOVED if is_empty else rest))
        if any(call.id == part_id for call in step.calls):
            draft.write(
                history.replace_item(session.id, _result_of(session, entry, part_id), REMOVED)
            )
    session.row = session.row._replace(idle_since=draft.now)


def _entry_at(session: SessionDraft, position: int) -> Entry:
    entries, _ = session.draft.read(history.read_history, session.id, position - 1, 1)
    if not entries:
        raise NotFound("item at position", str(position))
    return entries[0]


def _result_of(session: SessionDraft, step: Entry, call_id: str) -> int:
    position = step.position + 1
    while not (
        isinstance(item := _entry_at(session, position).item, ToolOutput)
        and item.call_id == call_id
    ):
        position += 1
    return position
