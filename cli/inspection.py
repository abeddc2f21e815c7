"""`turngate turns`, `cancel` and `inspect`."""

import asyncio
from collections.abc import Iterator
from datetime import UTC, datetime

from ..contracts import pb
from ..contracts.history import Call, Message, Reasoning, Step, Text, ToolOutput
from ..contracts.models import PromptItem
from ..contracts.money import dollars
from ..contracts.settings import load_settings
from ..db.database import open_database
from ..db.queries.turns import stillest
from ..ops import timeline as turns
from ..ops.timeline import Timeline
from ..rules.prompts import PromptRecord
from ..turns.views import turn_message
from .tables import print_rows
from .terminal import describe, printable, status, tokens, word, workflow_link


def list_active(session_id: str | None, count: int) -> None:
    async def rows() -> list[dict[str, object]]:
        async with open_database(load_settings()) as database:
            found = await stillest(database.pool, session_id, count)
        values = [(t.id, t.account_id, t.session_id, s, status(turn_message(t))) for t, s in found]
        return [dict(zip(columns, row, strict=True)) for row in values]

    columns = ("turn", "account", "session", "still_seconds", "status")
    print_rows(columns, asyncio.run(rows()), "table")


def cancel(turn_id: str) -> None:
    async def cancelled() -> pb.Turn:
        async with open_database(load_settings()) as database:
            return await turns.cancel(database, turn_id)

    print(f"{turn_id}: {status(asyncio.run(cancelled()))}")


def inspect(turn_id: str, step: int | None) -> None:
    async def lines() -> list[str]:
        async with open_database(load_settings()) as database:
            timeline = await turns.read_timeline(database.pool, turn_id)
            if step is None:
                return list(_overview(timeline))
            return _prompt(*await turns.rebuild_prompt(database.pool, timeline, step))

    print(printable("\n".join(asyncio.run(lines()))))


def _overview(timeline: Timeline) -> Iterator[str]:
    turn = timeline.turn
    start = turn.create_time.ToDatetime(UTC)
    yield f"{turn.id}: {status(turn)}"
    yield f"account {timeline.account_id}, session {turn.session_id}, model {turn.model}"
    yield f"accepted {start:%Y-%m-%d %H:%M:%S} UTC; {workflow_link(turn)}\n"
    for time, text in sorted(_happenings(timeline), key=lambda happening: happening[0]):
        yield f"{(time - start).total_seconds():9.3f} s  {text}"
    for action in turn.pending_actions:
        kind = word(pb.ActionKind.Name(action.kind), "ACTION_KIND_")
        until = action.expire_time.ToJsonString()
        subject = action.credential_name or action.call.name
        yield f"\npending: {action.id}, {kind} for {subject}, until {until}"
    if turn.state == pb.TURN_STATE_QUEUED:
        yield f"\nfor what is ahead of it: turngate turns --session {turn.session_id}"
    cost = sum(event.usage_recorded.cost_micros for event in timeline.records)
    yield f"\n{tokens(turn.usage)}; charged {dollars(turn.charged_micros)}"
    yield f"its own calls cost the operator {dollars(cost)}"


def _happenings(timeline: Timeline) -> Iterator[tuple[datetime, str]]:
    for event in timeline.events:
        text = describe(event)
        if event.HasField("turn_changed"):
            text = f"{status(event.turn_changed)}, generation {event.execution_generation}"
        elif event.HasField("input_taken"):
            text = f"took input {event.input_taken.input_id}"
        elif event.HasField("output_discarded"):
            void = event.output_discarded
            text = f"discarded the output of {void.model_call_id} ({void.reason})"
        if text:
            yield event.time.ToDatetime(UTC), text
    names = {call.id: f"step {number}" for number, call in enumerate(timeline.steps, 1)}
    for call in timeline.calls:
        name = names.setdefault(call.id, call.terms.purpose)
        yield (
            call.admit_time,
            f"{name}: admitted {call.id} to {call.terms.model or call.terms.tool}, "
            f"holding {dollars(call.hold_micros)}, on worker {call.worker_id}",
        )
    for billed in timeline.records:
        if billed.HasField("usage_recorded"):
            used = billed.usage_recorded
            text = f"{names[used.model_call_id]}: {used.outcome}, {tokens(used.usage)}"
            text += f"{' by estimate' * used.estimated}, charged {dollars(used.charged_micros)}"
        else:
            fixed = billed.usage_corrected
            text = f"{names[fixed.model_call_id]}: corrected to {tokens(fixed.usage)}"
        yield billed.time.ToDatetime(UTC), text
    for time, generation, name, worker in timeline.refusals:
        yield (
            time,
            f"refused a late write ({name}) of generation {generation}, from worker {worker}",
        )


def _prompt(shown: PromptRecord, instructions: str, items: list[PromptItem]) -> list[str]:
    assert shown.view
    tools = ", ".join(shown.tools) or "none"
    lines = [f"model: {shown.view.origin}", f"tools: {tools}", "\n--- instructions", instructions]
    if size := shown.server_instruction_bytes:
        lines.append(f"[and {size} bytes from its MCP servers, which are not stored]")
    for item in items:
        if isinstance(item, Step):
            lines.append("\n--- assistant")
            for block in item.blocks:
                if isinstance(block, Call):
                    lines.append(f"[call {block.wire_id}] {block.name} {block.arguments}")
                elif isinstance(block, Message | Reasoning):
                    lines.append(
                        block.text if isinstance(block, Message) else f"[reasoning] {block.text}"
                    )
        else:
            lines.append(
                f"\n--- result of {item.call_id}" if isinstance(item, ToolOutput) else "\n--- user"
            )
            lines += [
                part.text
                if isinstance(part, Text)
                else f"[{'PDF' if part.is_file else 'image'} {part.id}]"
                for part in item.parts
            ]
    return lines
