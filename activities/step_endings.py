"""The ways in which a step's model call ends. Each is one transaction."""

from dataclasses import dataclass, replace
from functools import partial

from ..contracts import limits, pb
from ..contracts.errors import TooCostly
from ..contracts.history import Block, Call, Step
from ..contracts.models import ProviderFailure, Reply
from ..db.deltas import DeltaStream
from ..db.history import record_step
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..isolation import helpers
from ..rules import caution, retries, steps
from ..rules.schemas import text_violation
from ..rules.tools import with_usable_ids
from ..tools.hook_runner import Verdicts
from .model_calls import LiveCall
from .prompting import Fullness, Prompt
from .turn import ClaimedTurn


@dataclass(frozen=True, slots=True)
class StepEnding:
    turn: ClaimedTurn
    call: LiveCall
    prompt: Prompt
    fullness: Fullness
    stream: DeltaStream
    verdicts: Verdicts

    async def commit(self) -> None:
        call, result = self.call, self.call.result
        if isinstance(result, ProviderFailure):
            await call.commit(call.failed_outcome, partial(self._failed, result))
        elif result is None or self.verdicts.cut or self.verdicts.stop:
            await call.commit("cut", self._cut_by_hook)
        elif self.prompt.is_probe:
            await call.commit("completed", self._probe_accepted)
        elif call.is_cut_by_budget:
            await call.commit("cut", self._cut_by_budget)
        else:
            reply = replace(result, blocks=await self._blocks(result))
            misfit = await self._misfit(reply)
            await call.commit("completed", partial(self._replied, reply, misfit))

    async def _misfit(self, reply: Reply) -> steps.Misfit | None:
        schema_json = self.turn.frozen.plan.output_schema_json
        if not schema_json or (answer := steps.json_answer(reply)) is None:
            return None
        try:
            problem = await helpers.run(
                text_violation, schema_json, answer, cpu_seconds=limits.VALIDATION_SECONDS
            )
        except TooCostly as error:
            return steps.Misfit(f"it cannot be checked against the schema: {error}", False)
        return steps.Misfit(problem) if problem else None

    async def _blocks(self, reply: Reply) -> tuple[Block, ...]:
        turn = self.turn

        def named(block: Block) -> Block:
            if isinstance(block, Call) and (tool := turn.toolbox.tools.get(block.name)):
                return replace(block, display_name=tool.rules.display_name or "")
            return block

        images = [await turn.store.put_image(image) for image in reply.images]
        return (*map(named, with_usable_ids(reply.blocks, turn.context)), *images)

    def _discard(self, tx: Transaction, row: TurnRow, reason: str) -> None:
        """Whether or not a delta has been stored yet, so that the events do not depend on timing."""
        if self.stream.has_begun:
            discarded = pb.OutputDiscarded(model_call_id=self.call.id, reason=reason)
            tx.emit(row, pb.Event(output_discarded=discarded))

    def _failed(self, failure: ProviderFailure, tx: Transaction, row: TurnRow) -> None:
        turn, progress = self.turn, row.progress
        self._discard(tx, row, f"provider_{failure.kind}")
        state = tx.session_of(row).context
        more = caution.more_caution(state, progress.retries.caution, turn.context, row.id)
        models, clock = len(turn.frozen.plan.models), self.call.clock(tx)
        is_larger = retries.outgrew(state, turn.model, self.fullness.size.tokens, turn.context)
        retries.after_step_failure(
            progress, failure, clock, models=models, more_caution=more, is_larger=is_larger
        )
        self.verdicts.apply(progress)

    def _probe_accepted(self, tx: Transaction, row: TurnRow) -> None:
        state, tries = tx.session_of(row).context, row.progress.retries
        tries.search = caution.after_accepted_probe(state, tries, self.turn.context, row.id)

    def _cut_by_hook(self, tx: Transaction, row: TurnRow) -> None:
        self._discard(tx, row, "hook")
        if self.verdicts.cut:
            steps.after_cut(row.progress, self.verdicts.cut)
        self.verdicts.apply(row.progress)

    def _cut_by_budget(self, tx: Transaction, row: TurnRow) -> None:
        self._discard(tx, row, "budget")
        self.call.wait_for_more_budget(row.progress)

    def _replied(
        self, reply: Reply, misfit: steps.Misfit | None, tx: Transaction, row: TurnRow
    ) -> None:
        turn, prompt, report = self.turn, self.prompt, self.call.report
        state = tx.session_of(row).context
        if positions := sorted(set(prompt.state.withheld) - set(state.withheld)):
            withheld = pb.HistoryWithheld(positions=positions, reason="rejected")
            tx.emit(row, pb.Event(history_withheld=withheld))
        state.failed_summaries = 0
        state.plain_before, state.withheld = prompt.state.plain_before, prompt.state.withheld
        state.accepted = (turn.model.origin, self.fullness.size.tokens)
        # Provider-run tools make the count a sum over several passes, and no measure of the context.
        has_count = not report.estimated and report.usage.prompt_tokens > 0
        is_measured = has_count and not steps.ran_provider_tools(reply, report)
        used = (
            report if is_measured else self.call.admitted.call.estimate(reply.output_bytes)
        ).usage
        situation = steps.Situation(
            bool(turn.frozen.plan.output_schema_json),
            misfit,
            context_is_full=used.prompt_tokens >= self.fullness.limit,
            is_delegate=row.parent_turn_id is not None,
        )
        conclusion = steps.conclude(row.progress, reply, situation)
        if conclusion.blocks:
            self.stream.drain(tx, row)
            step = Step(
                self.call.id,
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
            used_tokens=used.tokens, context_window=self.fullness.window, estimated=not is_measured
        )
        tx.emit(row, pb.Event(context_measured=measured))
        self.verdicts.apply(row.progress)
