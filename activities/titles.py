"""A session's title, written beside its first turn. Nothing here can delay or fail the turn."""

import asyncio
from contextlib import suppress

from ..contracts.errors import NotFound
from ..contracts.history import Step, Text, UserMessage
from ..contracts.models import Model, Reply
from ..contracts.money import Report, Usage
from ..contracts.text import head_and_tail, one_line
from ..db.admission import Admitted, Ask, admit_aside
from ..db.database import OUTAGES
from ..db.fence import Superseded
from ..db.rows import TurnRow
from ..db.sessions import offer_title
from ..db.settlement import CallOutcome, ModelCall, correct, settle
from ..db.transaction import Transaction, transaction
from .model_calls import LiveCall, single_prompt
from .turn import ClaimedTurn

_INSTRUCTIONS = (
    "Write a title of at most six words for a conversation that begins as follows. "
    "Write only the title."
)
_MAX_OUTPUT_TOKENS = 512


def begin_title(turn: ClaimedTurn) -> None:
    model = turn.frozen.plan.title_model
    if model and turn.session.wants_title and not turn.progress.steps:
        turn.services.database.background.spawn("title", _write_title(turn, model))


async def _write_title(turn: ClaimedTurn, model: Model) -> None:
    parts = [p for e in turn.context if isinstance(e.item, UserMessage) for p in e.item.parts]
    opening = head_and_tail("\n".join(part.text for part in parts if isinstance(part, Text)), 1000)
    provider = turn.runtime.provider(model.provider)
    cap = min(model.max_output_tokens, _MAX_OUTPUT_TOKENS)
    request, ask = single_prompt(
        "title", model, provider, _INSTRUCTIONS, opening or "An image.", cap
    )
    if not (admitted := await _admit(turn, ask)):
        return
    with LiveCall(turn, admitted, request) as call:
        with suppress(asyncio.CancelledError):
            await call.send()
        reply = call.result if isinstance(call.result, Reply) else None
        title = one_line(Step("", "", reply.blocks).text if reply else "", 60).strip("\"'*# ")
        outcome: CallOutcome = "completed" if reply else "lost"
        if call.result and not reply:
            outcome = call.failed_outcome
        await _record(turn, admitted.call, outcome, call.report, title)


async def _admit(turn: ClaimedTurn, ask: Ask) -> Admitted | None:
    tried: list[ModelCall] = []

    async def admit(tx: Transaction, row: TurnRow) -> Admitted | None:
        session = tx.session_of(row)
        admitted = await admit_aside(tx, row, ask) if session.wants_title else None
        if admitted:
            session.wants_title = False
            tried.append(admitted.call)
        return admitted

    with suppress(Superseded, *OUTAGES):
        return await turn.write("title admission", admit)
    # A try may have committed unacknowledged, and a successor settles only the turn's own call.
    for call in tried:
        await _record(turn, call, "lost", Report(Usage()))
    return None


async def _record(
    turn: ClaimedTurn, call: ModelCall, outcome: CallOutcome, report: Report, title: str = ""
) -> None:
    """This may outlast the turn, so it is not the attempt's write. A repeat does nothing."""
    database = turn.services.database
    while True:
        with suppress(*OUTAGES):
            with suppress(NotFound):
                async with transaction(database) as tx:
                    row = await tx.turn(turn.row.id)
                    if await settle(tx, row, call, outcome, report) and title:
                        await offer_title(tx, row, title)
            # A deletion or the reconciler may have settled it first, by estimate.
            if not report.estimated:
                await correct(database, call, report)
            return
        await asyncio.sleep(1)
