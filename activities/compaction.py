"""Compacting a turn's context: the calls for a summary, and the transaction that installs it.

History is given up without a summary only when the turn could not go on otherwise, every model has
been asked, and the cause is not one that may pass.
"""

from dataclasses import dataclass
from functools import partial

from ..contracts import pb, telemetry
from ..contracts.history import Compaction, Entry
from ..contracts.models import FailureClass, Finish, Model, ProviderFailure, Reply
from ..contracts.text import byte_size, head_and_tail
from ..contracts.turns import End, Retries, SummaryTries, Trigger
from ..db.admission import admit
from ..db.rows import TurnRow
from ..db.settlement import CallOutcome
from ..db.transaction import Transaction
from ..rules import compaction, retries, sizes
from ..rules.pricing import BYTES_PER_TOKEN
from .model_calls import LiveCall, single_prompt
from .prompting import Fullness, Prompter
from .turn import ClaimedTurn

_LEAST_PART_BYTES = 256


async def compact(turn: ClaimedTurn, prompter: Prompter, trigger: Trigger) -> None:
    turn.guard.doing = f"compacting the context ({trigger})"
    fullness = await prompter.fullness()
    room = fullness.limit
    if trigger != "threshold":
        # After an overflow the window is evidently smaller than was thought.
        room = min(room, fullness.size.tokens) >> max(turn.progress.retries.overflows - 1, 0)
    estimated = fullness.fixed + sizes.estimate_tokens(turn.context, fullness.max_images)
    density = fullness.size.tokens / estimated
    plan = compaction.split(
        turn.context, turn.row.id, room - fullness.fixed, fullness.max_images, density
    )
    job = _Job(turn, trigger, fullness, plan, density)
    if not plan.dropped or not job.has_optional_items():
        await turn.write("compaction", job.give_up)
        return
    model = job.models[min(turn.progress.summary.model_index, len(job.models) - 1)]
    provider = prompter.provider_of(model)
    part = job.next_part(model, await provider.context_window(model))
    request, ask = single_prompt(
        "compaction", model, provider, part.instructions, part.prompt, part.output_cap
    )
    with telemetry.span("admission"):
        admitted = await turn.write(
            "admission", partial(admit, ask=ask, config=turn.runtime.config.turns)
        )
    if admitted:
        with LiveCall(turn, admitted, request) as call:
            await call.send()
            if isinstance(call.result, Reply):
                outcome: CallOutcome = "cut" if call.is_cut_by_budget else "completed"
                await call.commit(outcome, partial(job.replied, part, call, call.result))
            elif call.result:
                await call.commit(call.failed_outcome, partial(job.failed, part, call, call.result))


@dataclass(frozen=True, slots=True)
class _Part:
    """One request for a summary. It has all of the transcript, unless the model cannot read that."""

    model: Model
    instructions: str
    prompt: str
    output_cap: int
    # Where in the transcript it ends.
    end: int
    is_last: bool
    is_transcript_cut: bool
    # The longest beginning of a summary that a request for its rest has room for.
    draft_room: int


@dataclass(frozen=True, slots=True)
class _Job:
    turn: ClaimedTurn
    trigger: Trigger
    fullness: Fullness
    plan: compaction.Split
    # The provider's count of the context over our estimate of it.
    density: float

    @property
    def models(self) -> list[Model]:
        """Those that are asked for the summary, in order."""
        plan = self.turn.frozen.plan
        in_order = filter(None, (plan.summary_model, self.turn.model, *plan.models))
        return list({model.name: model for model in in_order}.values())

    def next_part(self, model: Model, window: int) -> _Part:
        turn, tries = self.turn, self.turn.progress.summary
        # A model that gave nothing usable may have spent its cap on thinking.
        wanted = window if tries.failures else self.plan.summary_tokens
        cap = min(model.max_output_tokens, max(wanted, compaction.LEAST_SUMMARY_CAP), window // 4)
        instructions = compaction.instructions(min(self.plan.summary_tokens, cap))
        text, is_cut = compaction.transcript(
            turn.context, self.plan, turn.session.context.withheld, self.fullness.window
        )
        # In our estimated tokens, of which fewer fit where the provider counts more for a text.
        room = int(0.95 * (window - cap) / max(self.density, 1))
        tokens, shrinks = room - sizes.tokens(len(instructions)), tries.shrinks
        accepted = retries.accepted_tokens(turn.session.context, turn.model)
        if shrinks and turn.progress.retries.overflow_guess == "open" and accepted:
            # The rejection may have another cause, so at first the part is only as small as is known to fit.
            known = int(0.95 * accepted / self.density) - sizes.tokens(len(instructions))
            tokens, shrinks = min(tokens, known), shrinks - 1
        size = tokens * BYTES_PER_TOKEN
        size = min(size, len(text)) >> shrinks if shrinks else size
        size = max(size - byte_size(tries.so_far), size // 2, _LEAST_PART_BYTES)
        part = compaction.next_part(text, tries.done_bytes, size)
        end = tries.done_bytes + byte_size(part)
        used = byte_size(instructions + tries.so_far + part)
        draft_room = room * BYTES_PER_TOKEN - used
        prompt = compaction.summary_prompt(tries.so_far, part, tries.draft)
        return _Part(model, instructions, prompt, cap, end, end >= len(text), is_cut, draft_room)

    def replied(
        self, part: _Part, call: LiveCall, reply: Reply, tx: Transaction, row: TurnRow
    ) -> None:
        tries = row.progress.summary
        if call.is_cut_by_budget:
            call.wait_for_more_budget(row.progress)
            return
        said = compaction.summary_in(reply)
        summary = compaction.continued(tries.draft, said or "")
        is_cut_off = reply.finish is Finish.LENGTH or said is None
        can_go_on = tries.continuations < compaction.MAX_CONTINUATIONS and summary != tries.draft
        has_room = byte_size(summary) <= part.draft_room and self._is_smaller(summary)
        if not summary:
            if not retries.ask_for_summary_again(row.progress):
                self._ask_next_model(tx, row)
        elif is_cut_off and can_go_on and has_room:
            tries.draft, tries.continuations = summary, tries.continuations + 1
        else:
            tries.is_truncated |= is_cut_off or part.is_transcript_cut
            self._finish_part(part, summary, tx, row)

    def _finish_part(self, part: _Part, summary: str, tx: Transaction, row: TurnRow) -> None:
        tries = row.progress.summary
        if not part.is_last:
            tries.done_bytes, tries.so_far = part.end, summary
            tries.draft, tries.continuations, tries.failures, tries.resends = "", 0, 0, 0
            return
        if not self._is_smaller(summary) and tries.is_truncated:
            summary = head_and_tail(summary, self.plan.summary_tokens * BYTES_PER_TOKEN)
        if self._is_smaller(summary):
            self._install(tx, row, summary, is_truncated=tries.is_truncated)
        else:
            self._ask_next_model(tx, row)

    def failed(
        self, part: _Part, call: LiveCall, failure: ProviderFailure, tx: Transaction, row: TurnRow
    ) -> None:
        turn, progress = self.turn, row.progress
        tokens = int(call.admitted.call.terms.expected.prompt_tokens * self.density)
        is_larger = retries.outgrew(tx.session_of(row).context, turn.model, tokens, turn.context)
        if retries.after_summary_failure(progress, failure, call.clock(tx), is_larger=is_larger):
            return
        if part.model.name == turn.model.name and failure.kind is not FailureClass.OVERFLOW:
            code = retries.POLICIES[failure.kind].code
            message = f"the context is too long, and its summary failed: {failure.message}"
            progress.summary.fault = End.failed(code, message)
        self._ask_next_model(tx, row)

    def _ask_next_model(self, tx: Transaction, row: TurnRow) -> None:
        """Parts that have been summarised stay so."""
        tries = row.progress.summary
        if tries.model_index + 1 >= len(self.models):
            self._do_without_summary(tx, row)
            return
        row.progress.summary = SummaryTries(
            model_index=tries.model_index + 1,
            fault=tries.fault,
            done_bytes=tries.done_bytes,
            so_far=tries.so_far,
            is_truncated=tries.is_truncated,
        )

    def _do_without_summary(self, tx: Transaction, row: TurnRow) -> None:
        progress, state = row.progress, tx.session_of(row).context
        fault, progress.missed_summary = progress.summary.fault, True
        has_overflowed = self.trigger == "overflow" and progress.retries.overflow_guess != "open"
        # After an error, our own estimate is not reason enough: the provider may yet take it all.
        is_needed = has_overflowed or (self.fullness.is_overfull and not fault)
        elision = compaction.elision(self.turn.context, self.plan)
        if not is_needed or not self._is_smaller(elision):
            self._leave(tx, row)
        elif fault and compaction.may_pass(fault, state, tx.now):
            progress.compaction, progress.summary = None, SummaryTries()
            retries.fall_back_or_fail(progress, len(self.turn.frozen.plan.models), fault)
            if not state.failed_summaries:
                state.first_failed_summary_time = tx.now
            state.failed_summaries += progress.ending is fault
        else:
            self._install(tx, row, elision, elided=True)

    async def give_up(self, tx: Transaction, row: TurnRow) -> None:
        self._leave(tx, row)

    def _leave(self, tx: Transaction, row: TurnRow) -> None:
        """Nothing is taken out. The model may still be able to read what there is."""
        progress = row.progress
        progress.compaction, progress.just_compacted, progress.summary = None, True, SummaryTries()
        if self.trigger == "overflow":
            models = len(self.turn.frozen.plan.models)
            retries.after_hopeless_overflow(progress, models, can_shrink=self.has_optional_items())

    def has_optional_items(self) -> bool:
        turn, fullness = self.turn, self.fullness
        room = fullness.window - fullness.fixed
        return compaction.can_help(turn.context, turn.row.id, room, fullness.max_images)

    def _tokens(self, entries: list[Entry]) -> int:
        return sizes.estimate_tokens(entries, self.fullness.max_images)

    def _tokens_with(self, summary: str) -> int:
        return self._tokens([Entry(0, "", Compaction(summary, ())), *self.plan.kept])

    def _is_smaller(self, summary: str) -> bool:
        return self._tokens_with(summary) < self._tokens(self.turn.context)

    def _install(
        self,
        tx: Transaction,
        row: TurnRow,
        summary: str,
        *,
        elided: bool = False,
        is_truncated: bool = False,
    ) -> None:
        kept = tuple(entry.position for entry in self.plan.kept)
        state, progress = tx.session_of(row).context, row.progress
        state.start = tx.append(row, Compaction(summary, kept))
        state.withheld = [position for position in state.withheld if position in kept]
        state.guided_percent, state.failed_summaries = 0, 0
        state.unanswered, state.skipped = (0, 0), []
        progress.compaction, progress.just_compacted = None, True
        progress.missed_summary, progress.summary = False, SummaryTries()
        progress.retries = Retries(overflows=progress.retries.overflows)
        progress.forget_losses()
        # Both figures are on the scale of the provider's last count.
        before, fixed = self.fullness.size.tokens, self.fullness.fixed
        after = (
            before
            * (fixed + self._tokens_with(summary))
            // (fixed + self._tokens(self.turn.context))
        )
        compacted = pb.ContextCompacted(
            trigger=self.trigger,
            tokens_before=before,
            tokens_after=after,
            elided=elided,
            truncated=is_truncated,
        )
        tx.emit(row, pb.Event(context_compacted=compacted))
        labels = {"trigger": self.trigger, "elided": str(elided).lower()}
        tx.after_commit(partial(telemetry.compactions.add, 1, labels))
