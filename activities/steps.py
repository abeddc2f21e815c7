"""One step's model call: the notes before it, its admission and its stream."""

from functools import partial

from ..contracts import messages, telemetry
from ..contracts.history import Note, Step
from ..contracts.models import Delta, Reply
from ..db.admission import Admitted, admit
from ..db.deltas import DeltaStream
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..rules import compaction, moves, steps
from ..tools.hook_runner import Verdicts
from .image_supply import record_routes
from .model_calls import LiveCall
from .prompting import Fullness, Prompt, Prompter
from .step_endings import StepEnding
from .titles import begin_title
from .turn import ClaimedTurn


async def call_model(turn: ClaimedTurn, prompter: Prompter) -> None:
    turn.guard.doing = f"step {turn.progress.steps + 1}: preparing the request"
    fullness = await prompter.fullness()
    await _tell_model(turn, fullness)
    if not isinstance(turn.work, moves.CallModel):
        return
    prompt = await prompter.prompt()
    with telemetry.span("admission"):
        admitted = await turn.write("admission", partial(_admit, turn, prompt))
    if not admitted:
        return
    begin_title(turn)
    turn.guard.doing = f"step {turn.progress.steps + 1}: calling model {turn.model.name}"
    with LiveCall(turn, admitted, prompt.request) as call:
        stream = turn.services.deltas.open(turn.fence, call.id, turn.guard.refuse_deltas)
        try:
            if prompt.is_probe:
                await call.send()
                verdicts = Verdicts()
            else:
                verdicts = await _stream(turn, call, stream)
        finally:
            stream.close()
        await StepEnding(turn, call, prompt, fullness, stream, verdicts).commit()


async def _tell_model(turn: ClaimedTurn, fullness: Fullness) -> None:
    """Add to the tail of history whatever the model should know before this call."""
    progress, state, hooks = turn.progress, turn.session.context, turn.runtime.hooks
    verdicts = await hooks.run("before_model", turn.info)
    said = [
        e.item.text
        for e in compaction.unanswered(turn.context, turn.row.id)
        if isinstance(e.item, Note)
    ]
    verdicts.guidance = [text for text in verdicts.guidance if text not in said]
    news, connections = turn.toolbox.news(state.connections)
    passed = turn.frozen.agent.context_guidance and compaction.guidance(
        fullness.size.tokens, fullness.window, state.guided_percent
    )
    wraps_up = progress.steps >= turn.frozen.plan.max_steps and not progress.wrapping_up
    is_changed = (connections, turn.toolbox.owners) != (state.connections, state.tool_owners)
    if not (
        progress.notes or is_changed or passed or wraps_up or verdicts.guidance or verdicts.stop
    ):
        return

    async def write(tx: Transaction, row: TurnRow) -> None:
        verdicts.apply(row.progress)
        notes, row.progress.notes = [*row.progress.notes, *news], []
        state = tx.session_of(row).context
        state.connections, state.tool_owners = connections, dict(turn.toolbox.owners)
        if passed:
            state.guided_percent = passed[0]
            notes.append(passed[1])
        if wraps_up:
            row.progress.wrapping_up = True
            notes.append(steps.WRAP_UP)
        for text in notes:
            tx.append(row, Note(text))

    await turn.write("notes", write)


async def _admit(
    turn: ClaimedTurn, prompt: Prompt, tx: Transaction, row: TurnRow
) -> Admitted | None:
    # Input or a request to compact may have come since the prompt was made.
    is_current = tx.session_of(row).last_position == prompt.ask.shown.end
    if not is_current or moves.next_move(row.progress, tx.now) != moves.CallModel():
        return None
    admitted = await admit(tx, row, prompt.ask, turn.runtime.config.turns)
    if admitted and not prompt.is_probe:
        record_routes(tx, row, prompt.routes)
    return admitted


async def _stream(turn: ClaimedTurn, call: LiveCall, stream: DeltaStream) -> Verdicts:
    verdicts, hooks = Verdicts(), turn.runtime.hooks
    async with hooks.watching(turn.info, verdicts) as watch:

        def emit(delta: Delta) -> None:
            if watch:
                watch(delta.text)
            stream.add(delta)

        await call.send(emit if watch else stream.add, stream.rest)
    if hooks and isinstance(call.result, Reply):
        step = Step(call.id, "", call.result.blocks)
        calls = [messages.tool_call(tool_call) for tool_call in step.calls]
        await hooks.run("after_model", turn.info, step.text, calls, into=verdicts)
    return verdicts
