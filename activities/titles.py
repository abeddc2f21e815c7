"""A session's title, written beside its first turn. Nothing here can delay or fail the turn."""

import asyncio
from contextlib import suppress
from functools import partial

from ..billing.settlement import CallOutcome, correct
from ..contracts.errors import NotFound, Outage
from ..contracts.history import Step, Text, UserMessage
from ..contracts.models import Model, Reply
from ..contracts.money import Report, Usage
from ..contracts.text import head_and_tail, one_line
from ..process.drain import CutShort
from ..turns.claimed import ClaimedTurn, Superseded
from ..turns.sessions import admit_title, end_title
from .model_calls import ModelCaller

_INSTRUCTIONS = (
    "Write a title of at most six words for a conversation that begins as follows. "
    "Write only the title."
)
_MAX_OUTPUT_TOKENS = 512


def begin_title(turn: ClaimedTurn, caller: ModelCaller) -> None:
    model = turn.setup.terms.title_model
    if model and turn.session.wants_title and not turn.progress.steps.count:
        caller.writer.database.background.spawn("title", _write_title(turn, caller, model))


async def _write_title(turn: ClaimedTurn, caller: ModelCaller, model: Model) -> None:
    parts = [p for e in turn.context if isinstance(e.item, UserMessage) for p in e.item.parts]
    opening = head_and_tail("\n".join(part.text for part in parts if isinstance(part, Text)), 1000)
    cap = min(model.max_output_tokens, _MAX_OUTPUT_TOKENS)
    request, proposed = caller.single_prompt(
        "title", model, _INSTRUCTIONS, opening or "An image or a file.", cap
    )

    async def record(outcome: CallOutcome, report: Report, title: str = "") -> None:
        """This may outlast the turn, so it is not the attempt's write. A repeat does nothing."""
        end = partial(end_title, call_id=proposed.id, outcome=outcome, report=report, title=title)
        while True:
            with suppress(Outage):
                with suppress(NotFound):
                    await caller.writer.change_turn(turn.id, end)
                # A deletion or the reconciler may have settled it first, by estimate.
                if admitted and not report.estimated:
                    await caller.writer.apply(partial(correct, call=admitted.call, report=report))
                return
            await asyncio.sleep(1)

    admitted = None
    try:
        admitted = await turn.write("title admission", partial(admit_title, call=proposed))
    except (Superseded, Outage):
        # A try may have committed unacknowledged, and a successor settles only the turn's own call.
        await record("lost", Report(Usage()))
    if not admitted:
        return
    with caller.start(admitted, request) as call:
        with suppress(CutShort, asyncio.CancelledError), caller.drain.in_flight():
            await call.send()
        if isinstance(reply := call.result, Reply):
            title = one_line(Step("", "", reply.blocks).text, 60).strip("\"'*# ")
            await record("completed", call.report, title)
        else:
            await record(call.failed_outcome if reply else "lost", call.report)
