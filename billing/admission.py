"""Admitting a call to a model or a priced tool: hold the most that it can cost, or say what it must wait for.

The turn that has waited longest in an account goes first: every other call must leave free what
that turn needs. So a large call is not starved by small ones that keep overlapping.
"""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from fractions import Fraction
from functools import partial

from ..contracts.config import ProviderConfig
from ..contracts.ids import new_id
from ..contracts.models import Model
from ..contracts.money import Bound, Shortfall, Usage, dollars
from ..contracts.turns import Purpose, WaitReason
from ..db.changes import Draft
from ..db.effects import WakeProvider
from ..db.queries import accounts, model_calls
from ..db.queries import lines as waiting
from ..db.queries.limits import Limit, add_spend
from ..db.queries.model_calls import CallTerms, ModelCall
from ..db.rows import SessionRow, TurnRow, subjects_of
from ..rules import admission, lines, pricing
from ..rules.admission import Allowance, Budget, Meter, Shortage, Waiter
from ..rules.credit import NEVER
from ..rules.funds import Room, with_hold
from ..rules.prompts import PromptRecord
from . import credit, ledger, limits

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
    # The stored agent that it is billed under.
    agent: str = ""
    id: str = field(default_factory=lambda: new_id("mc"))

    @property
    def provider_cap(self) -> int | None:
        """It divides the operator's quota, which a customer's own key does not use."""
        return None if self.model.has_customer_key else self.provider.max_concurrent_calls

    @property
    def terms(self) -> CallTerms:
        model = self.model
        return CallTerms(
            *(self.purpose, model.name, model.tariff, self.expected, self.service_tier),
            *(bool(self.provider_cap), model.has_customer_key, self.agent),
        )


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
    # If only more budget can help: what is lacking, and the limit, if it is one.
    shortfall: Shortfall | None = None
    limit: Limit | None = None


def admit(
    draft: Draft, turn: TurnRow, session: SessionRow, call: ProposedCall, *, is_aside: bool = False
) -> Admitted | Refused:
    """A call aside from the turn's own, such as for a title, must leave a slot and budget to spare."""
    provider, cap = call.model.provider, call.provider_cap
    # The provider's lock comes before the account's.
    has_slot, free_slots = _provider_slots(draft, turn, call, is_aside) if cap else (True, 0)
    terms, most = call.terms, call.max_output_tokens
    verdict = _check_account(draft, turn, session, terms, call.bound, most, is_aside=is_aside)
    if isinstance(verdict, Allowance) and not has_slot:
        detail = f"one of provider {provider}'s {cap} concurrent model calls"
        verdict = Refused(WaitReason.CAPACITY, lines.for_provider(provider), detail)
    if free_slots > isinstance(verdict, Allowance):
        draft.after_commit(WakeProvider(provider))
    if isinstance(verdict, Refused):
        return verdict
    lease = timedelta(seconds=call.provider.total_seconds + _LEASE_MARGIN_SECONDS)
    opened = _call(draft, turn, session, terms, verdict)._replace(
        id=call.id, provider=provider, shown=call.record, expire_time=draft.now + lease
    )
    _hold(draft, turn, opened)
    return Admitted(opened, verdict.output_tokens, call.bound.prompt_tokens, verdict.capped_by)


def admit_tool(
    draft: Draft, turn: TurnRow, session: SessionRow, terms: CallTerms, bound: Bound
) -> ModelCall | Refused:
    verdict = _check_account(draft, turn, session, terms, bound, 0)
    if isinstance(verdict, Refused):
        return verdict
    opened = _call(draft, turn, session, terms, verdict)._replace(id=draft.new_id("tc"))
    _hold(draft, turn, opened)
    return opened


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
    draft: Draft,
    turn: TurnRow,
    session: SessionRow,
    terms: CallTerms,
    bound: Bound,
    output_tokens: int,
    *,
    is_aside: bool = False,
) -> Allowance | Refused:
    account = credit.current_funds(draft, turn.account_id)
    subjects, day = subjects_of(turn, session), draft.now.date()
    needs = _needs(turn, terms, bound)
    if account.has_limits and not (draft.is_locked or is_aside):
        # Most calls fit under their limits with room to spare, which the commit can verify.
        most = {meter: need.at(output_tokens) for meter, need in needs.items()}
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
    budgets = [credit.balance_budget(draft, turn.account_id), *map(limits.budget, applying)]
    if ahead := _waiter_ahead(draft, turn, budgets) if account.is_contended else None:
        budgets = [admission.with_room_for(ahead, budget) for budget in budgets]
    least = max(admission.LEAST_OUTPUT_TOKENS, turn.progress.retries.least_output_tokens)
    if is_aside:
        budgets, least = [admission.with_spare_room(b) for b in budgets], output_tokens
    verdict = admission.admit(budgets, needs, output_tokens, least)
    cap = account.max_concurrent_calls * terms.slots
    is_full = cap and account.open_calls + is_aside + bool(ahead) >= cap
    if isinstance(verdict, Shortage) or verdict.output_tokens < output_tokens or is_full:
        # The account may have more than its worst case.
        draft.require_locks()
    if isinstance(verdict, Shortage):
        return _short_of(draft, turn, verdict, applying)
    if is_full:
        detail = f"one of the account's {cap} concurrent model calls"
        return Refused(WaitReason.CAPACITY, lines.for_holds(), detail, verdict)
    return verdict


def _needs(turn: TurnRow, terms: CallTerms, bound: Bound) -> dict[Meter, pricing.WorstCase]:
    return {
        "cost": pricing.worst_charge(terms.tariff, bound, terms.service_tier),
        "tokens": pricing.worst_tokens(terms.tariff, bound),
        "turns": pricing.WorstCase(Fraction(not turn.progress.admission.is_counted), Fraction(0)),
    }


def _lacking_beside_tools(draft: Draft, turn: TurnRow, budget: Budget, hold_micros: int) -> int:
    """What a hold would still lack once every model call had ended. A tool's call may last for days."""
    calls = draft.read(model_calls.open_tool_calls, turn.account_id)
    held = sum(call.hold_micros for call in calls if call.subjects[budget.scope] == budget.subject)
    if not held or budget.meter != "cost":
        return 0
    return max(hold_micros + min(held, budget.held) - budget.room, 0)


def _waiter_ahead(draft: Draft, turn: TurnRow, budgets: list[Budget]) -> Waiter | None:
    """Nothing is kept free for a turn that only the end of a tool's call can help."""
    first = draft.read(waiting.first_for_holds, turn.account_id)
    if first is None or first[0].id == turn.id:
        return None
    waiter = Waiter(subjects_of(*first), *first[0].progress.admission.wanted_hold)
    shared = [budget for budget in budgets if waiter.subjects[budget.scope] == budget.subject]
    is_stuck = any(_lacking_beside_tools(draft, turn, each, waiter.hold_micros) for each in shared)
    return None if is_stuck else waiter


def _short_of(draft: Draft, turn: TurnRow, shortage: Shortage, applying: list[Limit]) -> Refused:
    budget = shortage.budget
    lacking = shortage.lacking
    if shortage.only_held and turn.progress.needs.fails_if_over_budget:
        lacking = _lacking_beside_tools(draft, turn, budget, shortage.wanted.hold_micros)
    if not lacking:
        line = lines.for_holds(budget.scope, budget.subject)
        detail = f"calls in flight to release {budget.name}"
        return Refused(WaitReason.BUDGET, line, detail, shortage.wanted)
    limit = next((limit for limit in applying if limit.id == budget.limit_id), None)
    if not limit:
        budget = replace(budget, resets=credit.next_credit_time(draft, turn.account_id))
    amount = dollars(lacking) if budget.meter == "cost" else f"{lacking:,} {budget.meter}"
    detail = f"{budget.name}, which is short by {amount}"
    shortfall = budget.short_by(lacking)
    return Refused(WaitReason.BUDGET, lines.BUDGET, detail, shortfall=shortfall, limit=limit)


def _call(
    draft: Draft, turn: TurnRow, session: SessionRow, terms: CallTerms, allowance: Allowance
) -> ModelCall:
    """All that calls to models and to tools have in common."""
    return ModelCall(
        id="",
        account_id=turn.account_id,
        session_id=session.id,
        turn_id=turn.id,
        root_session_id=session.root_id,
        root_turn_id=turn.root_turn_id,
        workspace=session.workspace,
        user_name=turn.user_name,
        generation=turn.generation,
        worker_id=turn.worker_id,
        provider="",
        terms=terms,
        shown=PromptRecord(),
        hold_micros=allowance.hold_micros,
        hold_tokens=allowance.hold_tokens,
        day=draft.now.date(),
        after_sequence=session.last_sequence,
        admit_time=draft.now,
        expire_time=NEVER,
    )


def _hold(draft: Draft, turn: TurnRow, call: ModelCall) -> None:
    account_id, micros, slots = call.account_id, call.hold_micros, call.terms.slots
    draft.change_funds(account_id, partial(with_hold, micros=micros, calls=slots))
    draft.write(accounts.hold(account_id, micros, slots), model_calls.insert(call))
    if not turn.progress.admission.is_counted:
        draft.write(add_spend(account_id, call.subjects, call.day, turns=1))


def record_refusal(draft: Draft, turn: TurnRow, refused: Refused) -> None:
    """Tell later calls that a turn waits for their holds, or tell the feed that money has run out."""
    if refused.line.startswith(lines.HOLDS):
        draft.write(accounts.mark_contended(turn.account_id, draft.now + admission.LONGEST_RECHECK))
    elif refused.limit:
        limits.report_reached(draft, turn.account_id, refused.limit, turn.id)
    elif refused.line == lines.BUDGET:
        ledger.report_shortage(draft, turn.account_id)
