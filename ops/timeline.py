"""Turns as an operator sees them. These need only Postgres, and see every account."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.models import PromptItem
from ..db.database import Database
from ..db.pool import Reader
from ..db.queries import events, feed, history, model_calls, turns
from ..db.queries.model_calls import ModelCall
from ..dispatch.dispatcher import Dispatcher
from ..rules import prompts
from ..turns import control, views
from ..turns.writer import Writer


@dataclass(frozen=True, slots=True)
class Timeline:
    account_id: str
    turn: pb.Turn
    events: list[pb.Event]
    calls: list[ModelCall]
    records: list[pb.BillingEvent]
    # The time, generation, name and worker of each write that the fence refused.
    refusals: list[tuple[datetime, int, str, str]]

    @property
    def steps(self) -> list[ModelCall]:
        return [call for call in self.calls if call.terms.purpose == "step"]


async def read_timeline(reader: Reader, turn_id: str) -> Timeline:
    turn = await turns.find_turn(reader, None, turn_id)
    return Timeline(
        turn.account_id,
        await views.with_actions(reader, turn),
        await events.events_of_turn(reader, turn.session_id, turn_id),
        await model_calls.of_turn(reader, turn_id),
        await feed.records_of_turn(reader, turn_id),
        await turns.refused_writes(reader, turn),
    )


async def rebuild_prompt(
    reader: Reader, timeline: Timeline, step: int
) -> tuple[prompts.PromptRecord, str, list[PromptItem]]:
    """What the model was shown in a step: its record, its instructions and its items."""
    if not 1 <= step <= len(timeline.steps):
        raise SetupError(f"--step: the turn has {len(timeline.steps)} steps")
    shown, turn = timeline.steps[step - 1].shown, timeline.turn
    assert shown.view
    setup = await turns.read_setup(reader, turn.id)
    context = await history.read_context(
        reader, turn.session_id, shown.start, shown.end, shown.skipped
    )
    instructions = prompts.instructions(setup.agent.instructions, setup.terms.output_schema_json)
    return shown, instructions, prompts.build(context, shown.view)[0]


async def cancel(database: Database, turn_id: str) -> pb.Turn:
    """A worker's reconciler passes the news on to Temporal."""
    writer = Writer(database, Dispatcher(database, workflows=None))
    return await writer.change_turn(turn_id, partial(control.cancel_turn, reason="by an operator"))
