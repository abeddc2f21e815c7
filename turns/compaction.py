"""Compacting a turn's context: what to ask for, and what follows from each reply.

History is given up without a summary only when the turn could not go on otherwise, every model has
been asked, and the cause is not one that may pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..contracts import pb, telemetry
from ..contracts.history import Compaction, Entry
from ..contracts.models import FailureClass, Finish, Model, ProviderFailure, Reply
from ..contracts.progress import Compacting, ContextState, Losses, Progress, Retries, SummaryTries
from ..contracts.text import byte_size, head_and_tail
from ..contracts.turns import End, Trigger, TurnTerms
from ..db.effects import Measure
from ..db.rows import TurnRow
from ..rules import compaction, retries, sizes
from ..rules.compaction import Fullness
from ..rules.pricing import BYTES_PER_TOKEN
from .drafts import TurnDraft

_LEAST_PART_BYTES = 256


@dataclass(frozen=True, slots=True)
class SummaryRequest:
    """It has all of the transcript, unless the model cannot read that at once."""

    model: Model
    instructions: str
    prompt: str
    output_cap: int
    # Where in the transcript it ends.
    end: int
    is_last: bool
    is_transcript_cut: bool
    # The longest beginning of a summary that a request for its rest has room for.
    beginning_room: int


class Compactor:
    """One try at compacting a context. The methods that take a draft are decisions."""

    def __init__(
        self,
        turn: TurnRow,
        terms: TurnTerms,
        context: Sequence[Entry],
        fullness: Fullness,
        trigger: Trigger,
    ) -> None:
        self._terms, self._context, self._fullness, self._trigger = (
            terms,
            context,
            fullness,
            trigger,
        )
        self._model = terms.models[turn.progress.steps.model_index]
        in_order = filter(None, (terms.summary_model, self._model, *terms.models))
        # Those that are asked for the summary, one after another.
        self._models = list({model.name: model for model in in_order}.values())
        self.summary_model = self._models[
            min(turn.progress.summary.model_index, len(self._models) - 1)
        ]
        room = fullness.limit
        if trigger != "threshold":
            # After an overflow the window is evidently smaller than was thought.
            room = min(room, fullness.size.tokens) >> max(turn.progress.retries.overflows - 1, 0)
        # The provider's count of the context over our estimate of it.
        self._density = fullness.size.tokens / (fullness.fixed + self._tokens(context))
        self._split = compaction.split_context(
            context,
            turn.id,
            room - fullness.fixed,
            fullness.max_images,
            self._density,
            fullness.files,
        )
        self._can_shrink = terms.may_compact and compaction.can_help(context, turn.id, fullness)
        self.can_help = self._can_shrink and bool(self._split.dropped)

    def next_request(self, progress: Progress, state: ContextState, window: int) -> SummaryRequest:
        """`window` is that of `summary_model`."""
        model, tries, split = self.summary_model, progress.summary, self._split
        # A model that gave nothing usable may have spent its cap on thinking.
        wanted = window if tries.failures else split.summary_tokens
        cap = min(model.max_output_tokens, max(wanted, compaction.LEAST_SUMMARY_CAP), window // 4)
        instructions = compaction.instructions(min(split.summary_tokens, cap))
        text, is_cut = compaction.transcript(
            self._context, split, state.withheld, self._fullness.window
        )
        # In our estimated tokens, of which fewer fit where the provider counts more for a text.
        room = int(0.95 * (window - cap) / max(self._density, 1))
        tokens, shrinks = room - sizes.tokens(len(instructions)), tries.shrinks
        accepted = retries.accepted_tokens(state, self._model)
        if shrinks and progress.retries.overflow_guess == "open" and accepted:
            # The rejection may have another cause, so at first the part is only as small as is known to fit.
            known = int(0.95 * accepted / self._density) - sizes.tokens(len(instructions))
            tokens, shrinks = min(tokens, known), shrinks - 1
        size = tokens * BYTES_PER_TOKEN
        size = min(size, len(text)) >> shrinks if shrinks else size
        size = max(size - byte_size(tries.so_far), size // 2, _LEAST_PART_BYTES)
        part = compaction.next_part(text, tries.done_bytes, size)
        end = tries.done_bytes + byte_size(part)
        beginning_room = room * BYTES_PER_TOKEN - byte_size(instructions + tries.so_far + part)
        prompt = compaction.summary_prompt(tries.so_far, part, tries.beginning)
        return SummaryRequest(
            model, instructions, prompt, cap, end, end >= len(text), is_cut, beginning_room
        )

    def replied(self, turn: TurnDraft, request: SummaryRequest, reply: Reply) -> None:
        tries, said = turn.summary, compaction.summary_in(reply)
        summary = compaction.continued(tries.beginning, said or "")
        is_cut_off = reply.finish is Finish.LENGTH or said is None
        can_go_on = (
            tries.continuations < compaction.MAX_CONTINUATIONS and summary != tries.beginning
        )
        has_room = byte_size(summary) <= request.beginning_room and self._is_smaller(summary)
        # A reply without a summary was paid for, so its model gets only one more try.
        if not summary and tries.failures:
            self._ask_next_model(turn)
        elif not summary:
            turn.summary = replace(tries, failures=1)
        elif is_cut_off and can_go_on and has_room:
            turn.summary = replace(tries, beginning=summary, continuations=tries.continuations + 1)
        else:
            is_truncated = tries.is_truncated or is_cut_off or request.is_transcript_cut
            turn.summary = replace(tries, is_truncated=is_truncated)
            self._finish_part(turn, request, summary)

    def _finish_part(self, turn: TurnDraft, request: SummaryRequest, summary: str) -> None:
        tries = turn.summary
        if not request.is_last:
            tries = replace(tries, beginning="", continuations=0, failures=0, resends=0)
            turn.summary = replace(tries, done_bytes=request.end, so_far=summary)
            return
        if not self._is_smaller(summary) and tries.is_truncated:
            summary = head_and_tail(summary, self._split.summary_tokens * BYTES_PER_TOKEN)
        if self._is_smaller(summary):
            self._install(turn, summary, is_truncated=tries.is_truncated)
        else:
            self._ask_next_model(turn)

    def failed(
        self, turn: TurnDraft, failure: ProviderFailure, prompt_tokens: int, retry_seconds: float
    ) -> None:
        """`prompt_tokens` is our estimate for the request that failed."""
        tokens = int(prompt_tokens * self._density)
        is_larger = retries.outgrew(turn.session.context, self._model, tokens, self._context)
        clock = retries.Clock(turn.now, retry_seconds, turn.draft.jitter())
        if again := retries.after_summary_failure(
            turn.progress, failure, clock, is_larger=is_larger
        ):
            turn.progress = again
            return
        if (
            self.summary_model.name == self._model.name
            and failure.kind is not FailureClass.OVERFLOW
        ):
            message = f"the context is too long, and its summary failed: {failure.message}"
            fault = End.failed(retries.POLICIES[failure.kind].code, message)
            turn.summary = replace(turn.summary, fault=fault)
        self._ask_next_model(turn)

    def _ask_next_model(self, turn: TurnDraft) -> None:
        """Parts that have been summarised stay so."""
        if (index := turn.summary.model_index + 1) >= len(self._models):
            self._do_without_summary(turn)
        else:
            tries = replace(turn.summary, failures=0, resends=0, shrinks=0)
            turn.summary = replace(tries, model_index=index, beginning="", continuations=0)

    def _do_without_summary(self, turn: TurnDraft) -> None:
        state, fault = turn.session.context, turn.summary.fault
        turn.compacting = replace(turn.compacting, missed_summary=True)
        has_overflowed = self._trigger == "overflow" and turn.retries.overflow_guess != "open"
        # After an error, our own estimate is not reason enough: the provider may yet take it all.
        is_needed = has_overflowed or (self._fullness.is_overfull and not fault)
        elision = compaction.elision(self._context, self._split)
        if not is_needed or not self._is_smaller(elision):
            self.give_up(turn)
        elif fault and compaction.may_pass(fault, state, turn.now):
            turn.compacting, turn.summary = replace(turn.compacting, trigger=None), SummaryTries()
            turn.progress = retries.fall_back_or_fail(turn.progress, len(self._terms.models), fault)
            since = state.first_failed_summary_time if state.failed_summaries else turn.now
            count = state.failed_summaries + (turn.progress.ending is fault)
            turn.session.context = replace(
                state, failed_summaries=count, first_failed_summary_time=since
            )
        else:
            self._install(turn, elision, elided=True)

    def give_up(self, turn: TurnDraft) -> None:
        """Nothing is taken out. The model may still be able to read what there is."""
        turn.compacting = replace(turn.compacting, trigger=None, just_compacted=True)
        turn.summary = SummaryTries()
        if self._trigger == "overflow":
            turn.progress = retries.after_hopeless_overflow(
                turn.progress, len(self._terms.models), can_shrink=self._can_shrink
            )

    def _tokens(self, entries: Sequence[Entry]) -> int:
        return sizes.estimate_tokens(entries, self._fullness.max_images, self._fullness.files)

    def _tokens_with(self, summary: str) -> int:
        return self._tokens([Entry(0, "", Compaction(summary, ())), *self._split.kept])

    def _is_smaller(self, summary: str) -> bool:
        return self._tokens_with(summary) < self._tokens(self._context)

    def _install(
        self, turn: TurnDraft, summary: str, *, elided: bool = False, is_truncated: bool = False
    ) -> None:
        kept, state = tuple(entry.position for entry in self._split.kept), turn.session.context
        turn.session.context = replace(
            state,
            start=turn.append(Compaction(summary, kept)),
            withheld=tuple(position for position in state.withheld if position in kept),
            guided_percent=0,
            failed_summaries=0,
            unanswered=(0, 0),
            skipped=(),
        )
        turn.compacting, turn.summary = Compacting(just_compacted=True), SummaryTries()
        turn.retries, turn.losses = Retries(overflows=turn.retries.overflows), Losses()
        # Both figures are on the scale of the provider's last count.
        before, fixed = self._fullness.size.tokens, self._fullness.fixed
        after = (
            before * (fixed + self._tokens_with(summary)) // (fixed + self._tokens(self._context))
        )
        compacted = pb.ContextCompacted(
            trigger=self._trigger,
            tokens_before=before,
            tokens_after=after,
            elided=elided,
            truncated=is_truncated,
        )
        turn.emit(pb.Event(context_compacted=compacted))
        labels = {"trigger": self._trigger, "elided": str(elided).lower()}
        turn.draft.after_commit(Measure(telemetry.compactions.add, labels))
