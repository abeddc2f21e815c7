"""Making a history that every provider will take out of one that a caller has brought."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from ..contracts.errors import Invalid
from ..contracts.history import Call, Compaction, Entry, Item, Step, ToolOutput, UserMessage
from ..contracts.ids import new_id
from ..contracts.progress import ContextState
from .sizes import artifacts_in, text_bytes

_USABLE_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")


class Given(NamedTuple):
    """An item that is valid by itself, with the caller's own position and turn id, if any."""

    item: Item
    position: int = 0
    turn_id: str = ""
    time: datetime | None = None


def arrange(given: Sequence[Given], taken_ids: Iterable[str] = ()) -> list[Entry]:
    """Number the items, with each step's results after it in call order. Raises Invalid.

    `taken_ids` are those of the calls in a history that the items will follow.
    """
    entries: list[Entry] = []
    call_ids = set(taken_ids)
    # By the caller's position of any item: the positions here of its unit, a step with its results.
    units: dict[int, range] = {}
    index, turn_id = 0, ""
    while index < len(given):
        first, start = given[index], len(entries) + 1
        members = [first, *_results_of(given, index)]
        is_new_turn = isinstance(first.item, UserMessage) or not turn_id
        turn_id = first.turn_id or (new_id("turn") if is_new_turn else turn_id)
        items = _with_usable_ids([member.item for member in members], call_ids)
        if isinstance(summary := first.item, Compaction):
            # A listed history has gaps where notes are hidden, and a summary may keep those too.
            kept = [each for each in summary.kept if each in units or not 0 < each < first.position]
            items = [replace(summary, kept=_kept(kept, units, entries, index))]
        for position, (item, member) in enumerate(zip(items, members, strict=True), start):
            entries.append(Entry(position, turn_id, item, member.time))
            units[member.position or position] = range(start, start + len(members))
        index += len(members)
    return entries


def _results_of(given: Sequence[Given], index: int) -> list[Given]:
    item = given[index].item
    if isinstance(item, ToolOutput):
        raise _answers_nothing(index, item)
    results: dict[str, Given | None] = dict.fromkeys(c.id for c in _calls(item))
    if len(results) < len(_calls(item)):
        raise Invalid(f"history[{index}].model_step.tool_calls", "two calls have the same id")
    for place, following in enumerate(given[index + 1 : index + 1 + len(results)], index + 1):
        if not isinstance(output := following.item, ToolOutput):
            break
        if results.get(output.call_id, following):
            raise _answers_nothing(place, output)
        results[output.call_id] = following
    for call_id, result in results.items():
        if not result:
            problem = f"the call {call_id!r} has no result directly after its step"
            raise Invalid(f"history[{index}].model_step", problem)
    return [*filter(None, results.values())]


def _calls(item: Item) -> list[Call]:
    return item.calls if isinstance(item, Step) else []


def _answers_nothing(index: int, output: ToolOutput) -> Invalid:
    problem = f"{output.call_id!r} is no unanswered call of the step just before it"
    return Invalid(f"history[{index}].tool_result", problem)


def _with_usable_ids(unit: list[Item], taken: set[str]) -> list[Item]:
    """Logs often repeat a call's id from step to step, or have one that another vendor refuses."""
    step, *results = unit
    if not isinstance(step, Step):
        return unit
    ids = {}
    for call in step.calls:
        is_usable = _USABLE_ID.fullmatch(call.id) and call.id not in taken
        ids[call.id] = call.id if is_usable else new_id("call")
    taken.update(ids.values())
    blocks = [
        replace(b, id=ids[b.id], wire_id=ids[b.id]) if isinstance(b, Call) else b
        for b in step.blocks
    ]
    outputs = [replace(r, call_id=ids[r.call_id]) for r in results if isinstance(r, ToolOutput)]
    return [replace(step, blocks=tuple(blocks)), *outputs]


def _kept(
    positions: Sequence[int], units: dict[int, range], entries: Sequence[Entry], index: int
) -> tuple[int, ...]:
    kept: set[int] = set()
    for position in positions:
        unit = units.get(position)
        if not unit or isinstance(entries[unit[0] - 1].item, Compaction):
            problem = f"{position} is not the position of an earlier item other than a summary"
            raise Invalid(f"history[{index}].kept_positions", problem)
        kept.update(unit)
    return tuple(sorted(kept))


def context_after(entries: Sequence[Entry], before: ContextState) -> ContextState:
    """The state that a session would be in if it had added these items itself."""
    start, (first, size) = before.start, before.unanswered
    for entry in entries:
        if isinstance(entry.item, UserMessage):
            first, size = first or entry.position, size + text_bytes(entry.item)
        elif isinstance(entry.item, Step | Compaction):
            first = size = 0
        if isinstance(entry.item, Compaction):
            start = entry.position
    can_page = any(each.can_be_paged for entry in entries for each in artifacts_in(entry.item))
    has_stored_output = before.has_stored_output or can_page
    return replace(
        before, start=start, unanswered=(first, size), has_stored_output=has_stored_output
    )
