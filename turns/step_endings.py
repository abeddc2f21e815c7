"""The ways in which a step's model call ends. Each method is one decision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..billing.admission import Admitted
from ..billing.settlement import estimate
from ..contracts import pb
from ..contracts.history import Entry, Message, Step
from ..contracts.models import Model, ProviderFailure, Reply
from ..contracts.money import Report
from ..contracts.turns import TurnTerms
from ..rules import caution, retries, steps
from ..rules.compaction import Fullness
from ..rules.prompts import View
from .deltas import Unstored
from .drafts import TurnDraft
from .history import discard_output, record_step
from .steps import wait_for_more_budget


@dataclass(frozen=True, slots=True)
class StepEnding:
    terms: TurnTerms
    model: Model
    context: Sequence[Entry]
    fullness: Fullness
    admitted: Admitted
    # A checksum of the whole prompt.
    prefix: int
    unstored: Unstored

    def _discard(self, turn: TurnDraft, reason: str) -> None:
        """Whether or not a delta has been stored yet, so that the events do not depend on timing."""
        if self.unstored.has_begun:
            discard_output(turn, self.admitted.call, reason)

    def failed(self, turn: TurnDraft, failure: ProviderFailure, retry_seconds: float) -> None:
        self._discard(turn, f"provider_{failure.kind}")
        state = turn.session.context
        turn.progress = retries.after_step_failure(
            turn.progress,
            failure,
            retries.Clock(turn.now, retry_seconds, turn.draft.jitter()),
            models=len(self.terms.models),
            more_caution=caution.more_caution(state, turn.retries.caution, self.context, turn.id),
            is_larger=retries.outgrew(state, self.model, self.fullness.size.tokens, self.context),
        )

    def probe_accepted(self, turn: TurnDraft) -> None:
        search = caution.after_accepted_probe(
            turn.session.context, turn.retries, self.context, turn.id
        )
        turn.retries = replace(turn.retries, search=search)

    def cut_by_hook(self, turn: TurnDraft, reason: str | None) -> None:
        """Without a reason, the hook has stopped the whole turn."""
        self._discard(turn, "hook")
        if reason:
            turn.progress = steps.after_cut(turn.progress, reason)

    def cut_by_budget(self, turn: TurnDraft) -> None:
        self._discard(turn, "budget")
        wait_for_more_budget(turn, self.admitted)

    def replied(
        self, turn: TurnDraft, reply: Reply, report: Report, misfit: steps.Misfit | None
    ) -> None:
        call, view = self.admitted.call, self.admitted.call.shown.view
        assert view
        self._accept_prompt(turn, view)
        # Provider-run tools make the count a sum over several passes, and no measure of the context.
        has_count = not report.estimated and report.usage.prompt_tokens > 0
        is_measured = has_count and not steps.ran_provider_tools(reply, report)
        used = (report if is_measured else estimate(call, reply.output_bytes)).usage
        if misfit and turn.progress.needs.live_answer:
            said = (block.text for block in reply.blocks if isinstance(block, Message))
            if any(steps.is_shown_live(text, wants_json=True) for text in said):
                misfit = replace(misfit, can_be_repaired=False)
        situation = steps.Situation(
            wants_json=bool(self.terms.output_schema_json),
            misfit=misfit,
            context_is_full=used.prompt_tokens >= self.fullness.limit,
            is_delegate=turn.row.parent_turn_id is not None,
            tools_off=steps.tool_choice(self.terms, turn.steps) == "none",
            one_call=self.terms.one_call_per_step,
        )
        conclusion = steps.conclude(turn.progress, reply, situation)
        turn.progress = conclusion.progress
        if conclusion.blocks:
            self.unstored.emit(turn)
            step = Step(
                call.id,
                self.model.name,
                conclusion.blocks,
                origin=self.model.origin,
                tokens=used.tokens if is_measured else 0,
                cached=used.prompt_tokens > used.input_tokens,
                base=view.base,
                prefix=self.prefix,
            )
            record_step(turn, step)
        else:
            self._discard(turn, "empty")
        if conclusion.guidance:
            turn.append(conclusion.guidance)
        measured = pb.ContextMeasured(
            used_tokens=used.tokens, context_window=self.fullness.window, estimated=not is_measured
        )
        turn.emit(pb.Event(context_measured=measured))

    def _accept_prompt(self, turn: TurnDraft, view: View) -> None:
        """The provider has taken this prompt, so later ones withhold what it did."""
        state = turn.session.context
        if positions := sorted(set(view.withheld) - set(state.withheld)):
            withheld = pb.HistoryWithheld(positions=positions, reason="rejected")
            turn.emit(pb.Event(history_withheld=withheld))
        turn.session.context = replace(
            state,
            failed_summaries=0,
            plain_before=view.plain_before,
            withheld=view.withheld,
            accepted=(self.model.origin, self.fullness.size.tokens),
        )
