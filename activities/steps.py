"""One step's model call: from the notes before it to the commit of its reply."""

from dataclasses import replace
from functools import partial

from ..contracts import messages, pb, telemetry
from ..contracts.history import Block, Note, Step
from ..contracts.history import Call as ToolCall
from ..contracts.models import Delta, ProviderFailure, Reply
from ..db.admission import Admitted, admit
from ..db.deltas import DeltaStream
from ..db.history import record_step
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..rules import compaction, moves, prompts, retries, steps
from ..rules.tools import with_usable_ids
from ..tools.hook_runner import Verdicts
from .image_supply import record_routes
from .model_calls import Call
from .prompting import Fullness, Prompt, Prompter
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
    with Call(turn, admitted, prompt.request) as call:
        stream = turn.services.deltas.open(turn.fence, call.id, turn.guard.refuse_deltas)
        try:
            verdicts = await _stream(turn, call, stream)
        finally:
            stream.close()
        await _Ending(turn, call, prompt, fullness, stream, verdicts).commit()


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
    if admitted := await admit(tx, row, prompt.ask, turn.runtime.config.turns):
        record_routes(tx, row, prompt.routes)
    return admitted


async def _stream(turn: ClaimedTurn, call: Call, stream: DeltaStream) -> Verdicts:
    verdicts, hooks = Verdicts(), turn.runtime.hooks
    async with hooks.watching(turn.info, verdicts) as watch:

        def emit(delta: Delta) -> None:
            if watch:
                watch(delta.text)
            stream.add(delta)

        await call.send(emit if watch else stream.add)
    if hooks and isinstance(call.result, Reply):
        step = Step(call.id, "", call.result.blocks)
        calls = [messages.tool_call(tool_call) for tool_call in step.calls]
        await hooks.run("after_model", turn.info, step.text, calls, into=verdicts)
    return verdicts


class _Ending:
    """The ways in which a step's call ends. Each is one transaction."""

    def __init__(
        self,
        turn: ClaimedTurn,
        call: Call,
        prompt: Prompt,
        fullness: Fullness,
        stream: DeltaStream,
        verdicts: Verdicts,
    ) -> None:
        self._turn = turn
        self._call = call
        self._prompt = prompt
        self._fullness = fullness
        self._stream = stream
        self._verdicts = verdicts

    async def commit(self) -> None:
        call, result = self._call, self._call.result
        if isinstance(result, ProviderFailure):
            await call.commit("failed", partial(self._failed, result))
        elif result is None or self._verdicts.cut or self._verdicts.stop:
            await call.commit("cut", self._cut_by_hook)
        elif call.is_cut_by_budget:
            await call.commit("cut", self._cut_by_budget)
        else:
            reply = replace(result, blocks=await self._blocks(result))
            await call.commit("completed", partial(self._replied, reply))

    async def _blocks(self, reply: Reply) -> tuple[Block, ...]:
        turn = self._turn

        def named(block: Block) -> Block:
            if isinstance(block, ToolCall) and (tool := turn.toolbox.tools.get(block.name)):
                return replace(block, display_name=tool.rules.display_name or "")
            return block

        images = [await turn.store.put_image(image) for image in reply.images]
        return (*map(named, with_usable_ids(reply.blocks, turn.context)), *images)

    def _discard(self, tx: Transaction, row: TurnRow, reason: str) -> None:
        if tx.session_of(row).delta_count:
            discarded = pb.OutputDiscarded(model_call_id=self._call.id, reason=reason)
            tx.emit(row, pb.Event(output_discarded=discarded))

    def _failed(self, failure: ProviderFailure, tx: Transaction, row: TurnRow) -> None:
        turn, progress = self._turn, row.progress
        self._discard(tx, row, f"provider_{failure.kind}")
        state = tx.session_of(row).context
        more = prompts.more_caution(state, progress.retries.caution, turn.context, row.id)
        models, clock = len(turn.frozen.plan.models), self._call.clock(tx)
        retries.after_step_failure(progress, failure, clock, models=models, more_caution=more)
        self._verdicts.apply(progress)

    def _cut_by_hook(self, tx: Transaction, row: TurnRow) -> None:
        self._discard(tx, row, "hook")
        if self._verdicts.cut:
            steps.after_cut(row.progress, self._verdicts.cut)
        self._verdicts.apply(row.progress)

    def _cut_by_budget(self, tx: Transaction, row: TurnRow) -> None:
        self._discard(tx, row, "budget")
        self._call.wait_for_more_budget(row.progress)

    def _replied(self, reply: Reply, tx: Transaction, row: TurnRow) -> None:
        turn, prompt, report = self._turn, self._prompt, self._call.report
        state = tx.session_of(row).context
        state.plain_before, state.withheld = prompt.state.plain_before, prompt.state.withheld
        # Provider-run tools make the count a sum over several passes, and no measure of the context.
        is_measured = bool(
            reply.report and report.usage.prompt_tokens
        ) and not steps.ran_provider_tools(reply)
        used = (
            report.usage
            if is_measured
            else self._call.admitted.call.estimate(reply.output_bytes).usage
        )
        situation = steps.Situation(
            turn.frozen.plan.output_schema_json,
            context_is_full=used.prompt_tokens >= self._fullness.limit,
            is_delegate=row.parent_turn_id is not None,
        )
        conclusion = steps.conclude(row.progress, reply, situation)
        if conclusion.blocks:
            self._stream.drain(tx, row)
            step = Step(
                self._call.id,
                turn.model.name,
                conclusion.blocks,
                origin=turn.model.origin,
                tokens=used.tokens if is_measured else 0,
                cached=used.prompt_tokens > used.input_tokens,
                base=prompt.base,
                prefix=prompt.prefix,
            )
            record_step(tx, row, step)
        else:
            self._discard(tx, row, "empty")
        if conclusion.note:
            tx.append(row, conclusion.note)
        measured = pb.ContextMeasured(
            used_tokens=used.tokens, context_window=self._fullness.window, estimated=not is_measured
        )
        tx.emit(row, pb.Event(context_measured=measured))
        self._verdicts.apply(row.progress)
