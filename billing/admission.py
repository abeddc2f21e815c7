"""Admitting a model call: hold the most that it can cost, or say what it must wait for.

The turn that has waited longest in an account goes first: every other call must leave free what
that turn needs. So a large call is not starved by small ones that keep overlapping.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fractions import Fraction

from ..contracts.config import ProviderConfig
from ..contracts.ids import new_id
from ..contracts.models import Model
from ..contracts.money import Bound, Usage
from ..contracts.turns import Purpose, WaitReason
from ..db.changes import Draft
from ..db.effects import WakeProvider
from ..db.queries import accounts, model_calls
from ..db.queries import lines as waiting
from ..db.queries.limits import Limit, add_spend
from ..db.queries.model_calls import CallTerms, ModelCall
from ..db.rows import SessionRow, TurnRow, subjects_of
from ..rules import admission, lines, pricing
from ..rules.admission import Allowance, Meter, Shortage, Waiter
from ..rules.funds import Room
from ..rules.prompts import PromptRecord
from . import ledger, limits

# A call's hold outlives its deadline by this much before the reconciler settles it.
_LEASE_MARGIN_SECONDS = 300


@dataclass(frozen=True, slots=True)
class ProposedCall:
    purpose: Purpose
    model: Model
    provider: ProviderConfig
    # The prompt as it is expected to be billed, and the most that it and provider tools can be.
    expected: Usage
    bound: Bound
    max_output_tokens: int
    service_tier: str = ""
    record: PromptRecord = field(default_factory=PromptRecord)
    id: str = field(default_factory=lambda: new_id("mc"))

    @property
    def provider_cap(self) -> int | None:
        """It divides the operator's quota, which a customer's own key does not use."""
        return None if self.model.has_customer_key else self.provider.max_concurrent_calls


@dataclass(frozen=True, slots=True)
class Admitted:
    call: ModelCall
    output_tokens: int
    # The most tokens that its prompt can have.
    bound_tokens: int
    # The budget that lowered its output cap, if any did.
    capped_by: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    reason: WaitReason
    line: str
    detail: str
    # What the call will hold once other calls have ended.
    wanted: Allowance = admission.NO_ALLOWANCE
    # If a limit stands in the way: that limit, and when its period ends.
    limit: Limit | None = None
    resets: datetime | None = None


def admit(
    draft: Draft, turn: TurnRow, session: SessionRow, call: ProposedCall, *, is_aside: bool = False
) -> Admitted | Refused:
    """A call aside from the turn's own, such as for a title, must leave a slot and budget to spare."""
    provider, cap = call.model.provider, call.provider_cap
    # The provider's lock comes before the account's.
    has_slot, free_slots = _provider_slots(draft, turn, call, is_aside) if cap else (True, 0)
    verdict = _check_account(draft, turn, session, call, is_aside)
    if isinstance(verdict, Allowance) and not has_slot:
        detail = f"one of provider {provider}'s {cap} concurrent model calls"
        verdict = Refused(WaitReason.CAPACITY, lines.for_provider(provider), detail)
    if free_slots > isinstance(verdict, Allowance):
        draft.after_commit(WakeProvider(provider))
    if isinstance(verdict, Refused) or verdict.output_tokens < call.max_output_tokens:
        # The account may have more than its worst case.
        draft.require_locks()
    return verdict if isinstance(verdict, Refused) else _hold(draft, turn, session, call, verdict)


def _provider_slots(
    draft: Draft, turn: TurnRow, call: ProposedCall, is_aside: bool
) -> tuple[bool, int]:
    """Whether the call may have a slot, and how many are free."""
    provider, account_id = call.model.provider, turn.account_id
    contenders, in_use = draft.read(waiting.lock_provider, provider, account_id)
    first = draft.read(waiting.first_in, account_id, lines.for_provider(provider))
    free = (call.provider.max_concurrent_calls or 0) - in_use
    kept_free = is_aside + (first not in (None, turn.id))
    return admission.has_slot(account_id, contenders, free - kept_free), free


def _check_account(
    draft: Draft, turn: TurnRow, session: SessionRow, call: ProposedCall, is_aside: bool
) -> Allowance | Refused:
    account, subjects, day = (
        draft.funds(turn.account_id),
        subjects_of(turn, session),
        draft.now.date(),
    )
    needs = _needs(turn, call)
    if account.has_limits and not (draft.is_locked or is_aside):
        # Most calls fit under their limits with room to spare, which the commit can verify.
        most = {meter: need.at(call.max_output_tokens) for meter, need in needs.items()}
        draft.assume_room(
            Room(
                turn.account_id,
                day,
                (*subjects,),
                (*subjects.values(),),
                most["cost"],
                most["tokens"],
                most["turns"],
            )
        )
        applying = []
    else:
        applying = limits.applying(draft, account, subjects, day)
    budgets = limits.budgets(account, applying)
    if ahead := _waiter_ahead(draft, turn) if account.is_contended else None:
        budgets = [admission.with_room_for(ahead, budget) for budget in budgets]
    least = max(admission.LEAST_OUTPUT_TOKENS, turn.progress.retries.least_output_tokens)
    if is_aside:
        budgets, least = [admission.with_spare_room(b) for b in budgets], call.max_output_tokens
    verdict = admission.admit(budgets, needs, call.max_output_tokens, least)
    if isinstance(verdict, Shortage):
        return _short_of(verdict, applying)
    cap = account.max_concurrent_calls
    if cap and account.open_calls + is_aside + bool(ahead) >= cap:
        detail = f"one of the account's {cap} concurrent model calls"
        return Refused(WaitReason.CAPACITY, lines.for_holds(), detail, verdict)
    return verdict


def _needs(turn: TurnRow, call: ProposedCall) -> dict[Meter, pricing.WorstCase]:
    tariff = call.model.tariff
    return {
        "cost": pricing.worst_charge(tariff, call.bound, call.service_tier),
        "tokens": pricing.worst_tokens(tariff, call.bound),
        "turns": pricing.WorstCase(Fraction(not turn.progress.admission.is_counted), Fraction(0)),
    }


def _waiter_ahead(draft: Draft, turn: TurnRow) -> Waiter | None:
    first = draft.read(waiting.first_for_holds, turn.account_id)
    if first is None or first[0].id == turn.id:
        return None
    return Waiter(subjects_of(*first), *first[0].progress.admission.wanted_hold)


def _short_of(shortage: Shortage, applying: list[Limit]) -> Refused:
    budget = shortage.budget
    if shortage.only_held:
        line = lines.for_holds(budget.scope, budget.subject)
        detail = f"calls in flight to release {budget.name}"
    else:
        unit = "micros" if budget.meter == "cost" else budget.meter
        line, detail = lines.BUDGET, f"{budget.name}, short of {unit} by {shortage.lacking}"
    limit = next((limit for limit in applying if limit.id == budget.limit_id), None)
    return Refused(WaitReason.BUDGET, line, detail, shortage.wanted, limit, budget.resets)


def _hold(
    draft: Draft, turn: TurnRow, session: SessionRow, proposed: ProposedCall, allowance: Allowance
) -> Admitted:
    model, provider = proposed.model, proposed.provider
    call = ModelCall(
        id=proposed.id,
        account_id=turn.account_id,
        session_id=session.id,
        turn_id=turn.id,
        root_session_id=session.root_id,
        root_turn_id=turn.root_turn_id,
        workspace=session.workspace,
        user_name=turn.user_name,
        generation=turn.generation,
        worker_id=turn.worker_id,
        provider=model.provider,
        terms=CallTerms(
            *(proposed.purpose, model.name, model.tariff, proposed.expected),
            *(proposed.service_tier, bool(proposed.provider_cap), model.has_customer_key),
        ),
        shown=proposed.record,
        hold_micros=allowance.hold_micros,
        hold_tokens=allowance.hold_tokens,
        day=draft.now.date(),
        after_sequence=session.last_sequence,
        admit_time=draft.now,
        expire_time=draft.now + timedelta(seconds=provider.total_seconds + _LEASE_MARGIN_SECONDS),
    )
    draft.move_funds(call.account_id, 0, call.hold_micros, calls=1)
    draft.write(accounts.hold(call.account_id, call.hold_micros), model_calls.insert(call))
    if not turn.progress.admission.is_counted:
        draft.write(add_spend(call.account_id, call.subjects, call.day, turns=1))
    return Admitted(
        call, allowance.output_tokens, proposed.bound.prompt_tokens, allowance.capped_by
    )


def record_refusal(draft: Draft, turn: TurnRow, refused: Refused) -> None:
    """Tell later calls that a turn waits for their holds, or tell the feed that money has run out."""
    if refused.line.startswith(lines.HOLDS):
        draft.write(accounts.mark_contended(turn.account_id, draft.now + admission.LONGEST_RECHECK))
    elif refused.limit:
        limits.report_reached(draft, turn.account_id, refused.limit, turn.id)
    elif refused.line == lines.BUDGET:
        ledger.report_shortage(draft, turn.account_id)
