"""Compacting a turn's context: one summary call, and one transaction that installs it."""

from dataclasses import dataclass
from functools import partial

from ..contracts import pb, telemetry
from ..contracts.history import Compaction, Entry
from ..contracts.models import FailureClass, ProviderFailure, Reply
from ..contracts.turns import Retries, Trigger
from ..db.admission import admit
from ..db.rows import TurnRow
from ..db.settlement import CallOutcome
from ..db.transaction import Transaction
from ..rules import compaction, retries, sizes
from .model_calls import LiveCall, single_prompt
from .prompting import Fullness, Prompter
from .turn import ClaimedTurn


async def compact(turn: ClaimedTurn, prompter: Prompter, trigger: Trigger) -> None:
    turn.guard.doing = f"compacting the context ({trigger})"
    fullness = await prompter.fullness()
    tries = turn.progress.retries
    room = fullness.limit
    if trigger != "threshold":
        # After an overflow the window is evidently smaller than was thought.
        room = min(room, fullness.size.tokens) >> max(tries.overflows - 1, 0)
    estimated = fullness.fixed + sizes.estimate_tokens(turn.context, fullness.max_images)
    density = fullness.size.tokens / estimated
    plan = compaction.split(
        turn.context, turn.row.id, room - fullness.fixed, fullness.max_images, density
    )
    job = _Job(turn, trigger, fullness, plan, density)
    can_help = compaction.can_help(
        turn.context, turn.row.id, fullness.window - fullness.fixed, fullness.max_images
    )
    if not plan.dropped or not can_help:
        await turn.write("compaction", job.give_up)
        return
    model = (None if turn.progress.missed_summary else turn.frozen.plan.summary_model) or turn.model
    provider = prompter.provider_of(model)
    window = await provider.context_window(model)
    cap = min(
        model.max_output_tokens, max(plan.summary_tokens, compaction.LEAST_SUMMARY_CAP), window // 4
    )
    instructions = compaction.instructions(min(plan.summary_tokens, cap))
    text_room, shrinks = int(0.8 * (window - cap)), tries.summary_shrinks
    accepted = retries.accepted_tokens(turn.session.context, turn.model)
    if shrinks and tries.overflow_guess == "open" and accepted:
        # The rejection may have another cause, so at first only what is not known to fit is cut.
        known_room = int(0.95 * accepted / density) - sizes.tokens(len(instructions))
        text_room, shrinks = min(text_room, known_room), shrinks - 1
    text = compaction.transcript(turn.context, plan, text_room, shrinks)
    request, ask = single_prompt("compaction", model, provider, instructions, text, cap)
    with telemetry.span("admission"):
        admitted = await turn.write(
            "admission", partial(admit, ask=ask, config=turn.runtime.config.turns)
        )
    if admitted:
        with LiveCall(turn, admitted, request) as call:
            await call.send()
            if isinstance(call.result, Reply):
                outcome: CallOutcome = "cut" if call.is_cut_by_budget else "completed"
                await call.commit(outcome, partial(job.replied, call, call.result))
            elif call.result:
                await call.commit(call.failed_outcome, partial(job.failed, call, call.result))


@dataclass(frozen=True, slots=True)
class _Job:
    turn: ClaimedTurn
    trigger: Trigger
    fullness: Fullness
    plan: compaction.Split
    # The provider's count of the context over our estimate of it.
    density: float

    def replied(self, call: LiveCall, reply: Reply, tx: Transaction, row: TurnRow) -> None:
        summary = compaction.usable_summary(reply)
        if call.is_cut_by_budget:
            call.wait_for_more_budget(row.progress)
        elif summary and self._is_smaller(summary):
            self._install(tx, row, summary, elided=False)
        elif summary or not retries.ask_for_summary_again(row.progress):
            self._elide(tx, row)

    def failed(
        self, call: LiveCall, failure: ProviderFailure, tx: Transaction, row: TurnRow
    ) -> None:
        turn, progress = self.turn, row.progress
        tokens = int(call.admitted.call.terms.expected.prompt_tokens * self.density)
        is_larger = retries.outgrew(tx.session_of(row).context, turn.model, tokens, turn.context)
        if retries.after_summary_failure(progress, failure, call.clock(tx), is_larger=is_larger):
            return
        is_outage = failure.kind not in (FailureClass.OVERFLOW, FailureClass.REJECTED)
        if is_outage and self.trigger != "overflow" and not progress.missed_summary:
            # If the whole provider is down, the step fails too, and should leave its history whole.
            progress.missed_summary, progress.retries = True, Retries()
            self._leave(tx, row)
        else:
            self._elide(tx, row)

    async def give_up(self, tx: Transaction, row: TurnRow) -> None:
        self._leave(tx, row)

    def _leave(self, tx: Transaction, row: TurnRow) -> None:
        """Nothing can be taken out. The model may still be able to read what there is."""
        progress = row.progress
        progress.compaction, progress.just_compacted = None, True
        if self.trigger == "overflow":
            models = len(self.turn.frozen.plan.models)
            retries.after_hopeless_overflow(progress, models, can_shrink=self._has_optional_items())

    def _has_optional_items(self) -> bool:
        turn, fullness = self.turn, self.fullness
        room = fullness.window - fullness.fixed
        return compaction.can_help(turn.context, turn.row.id, room, fullness.max_images)

    def _tokens(self, entries: list[Entry]) -> int:
        return sizes.estimate_tokens(entries, self.fullness.max_images)

    def _tokens_with(self, summary: str) -> int:
        return self._tokens([Entry(0, "", Compaction(summary, ())), *self.plan.kept])

    def _is_smaller(self, summary: str) -> bool:
        return self._tokens_with(summary) < self._tokens(self.turn.context)

    def _elide(self, tx: Transaction, row: TurnRow) -> None:
        summary = compaction.elision(self.turn.context, self.plan)
        # Steps are given up without a summary only to make room that is known to be needed.
        is_optional = self.trigger == "request" or row.progress.retries.overflow_guess == "open"
        if self._is_smaller(summary) and (not is_optional or self.fullness.is_full):
            self._install(tx, row, summary, elided=True)
        else:
            self._leave(tx, row)

    def _install(self, tx: Transaction, row: TurnRow, summary: str, *, elided: bool) -> None:
        kept = tuple(entry.position for entry in self.plan.kept)
        state, progress = tx.session_of(row).context, row.progress
        state.start = tx.append(row, Compaction(summary, kept))
        state.withheld = [position for position in state.withheld if position in kept]
        state.guided_percent = 0
        progress.compaction, progress.just_compacted, progress.lost_attempts = None, True, 0
        progress.missed_summary = False
        progress.retries = Retries(overflows=progress.retries.overflows)
        # Both figures are on the scale of the provider's last count.
        before, fixed = self.fullness.size.tokens, self.fullness.fixed
        after = (
            before
            * (fixed + self._tokens_with(summary))
            // (fixed + self._tokens(self.turn.context))
        )
        compacted = pb.ContextCompacted(
            trigger=self.trigger, tokens_before=before, tokens_after=after, elided=elided
        )
        tx.emit(row, pb.Event(context_compacted=compacted))
        labels = {"trigger": self.trigger, "elided": str(elided).lower()}
        tx.after_commit(partial(telemetry.compactions.add, 1, labels))
