"""Admitting a model call: take a hold, or park the turn under the lock that found the shortage."""

from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction
from functools import partial

from ..contracts import pb, telemetry
from ..contracts.config import ProviderConfig, TurnsConfig
from ..contracts.ids import new_id
from ..contracts.models import Model
from ..contracts.money import Bound, Usage
from ..contracts.turns import Purpose, WaitReason
from ..rules import admission, pricing
from ..rules.admission import Budget, Grant, Meter, Shortage
from ..rules.prompts import View
from . import ledger, limits, lines, waiters
from .advance import settle
from .rows import Json, TurnRow
from .settlement import TERMS, ModelCall, Terms
from .transaction import Transaction

# A call's hold outlives its deadline by this much before the reconciler settles it.
_LEASE_MARGIN_SECONDS = 300

# After waiting for the lock, only the locked row is read anew. Its version then differs from the
# subquery's if a limit has been set that the statement cannot see.
_HAS_ROOM = f"""
    SELECT FROM accounts WHERE id = $1
        AND (limits_version = 0 OR limits_version = (
            SELECT limits_version FROM accounts WHERE id = $1 AND NOT EXISTS (
                SELECT FROM unnest($3::text[], $4::text[]) AS w (scope, subject)
                JOIN limits l ON l.scope = w.scope AND l.subject IN (w.subject, '{limits.EACH}')
                WHERE account_id = $1)))
        AND contended_until <= now()
        AND balance_micros + credit_line_micros - held_micros >= $2
        AND (max_concurrent_calls = 0 OR open_calls < max_concurrent_calls)
    FOR NO KEY UPDATE"""
_HOLD = f"""
    account AS (
        UPDATE accounts SET held_micros = held_micros + $14, open_calls = open_calls + 1,
            last_admit_time = clock_timestamp()
        FROM allowed WHERE id = $2 RETURNING id
    ), counted AS ({
    limits.ADD_SPEND.format(workspace="$7", user="$8", day="$16", amounts="0, 0, 1", when="$20")
}), call AS (
        INSERT INTO model_calls (id, account_id, session_id, turn_id, root_session_id, root_turn_id,
            workspace, user_name, generation, worker_id, provider, terms, shown, hold_micros,
            hold_tokens, day, after_sequence, admit_time, expire_time)
        SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19
        FROM allowed)"""


@dataclass(frozen=True, slots=True)
class Shown:
    """Enough to rebuild a step's prompt from history. It holds no content."""

    start: int = 0
    end: int = 0
    view: View | None = None
    tools: tuple[str, ...] = ()
    server_instruction_bytes: int = 0
    skipped: tuple[tuple[int, int], ...] = ()


SHOWN = Json[Shown](Shown)


@dataclass(frozen=True, slots=True)
class Ask:
    purpose: Purpose
    model: Model
    provider: ProviderConfig
    # The prompt as it is expected to be billed, and the most that it and provider tools can be.
    expected: Usage
    bound: Bound
    max_output_tokens: int
    service_tier: str = ""
    shown: Shown = Shown()


@dataclass(frozen=True, slots=True)
class Admitted:
    call: ModelCall
    output_tokens: int
    # The most tokens that its prompt can have.
    bound_tokens: int


@dataclass(frozen=True, slots=True)
class _Refused:
    reason: WaitReason
    line: str
    detail: str
    # The budget that stands in the way, if it is one.
    budget: Budget | None = None
    wanted: Grant = admission.NO_GRANT


async def admit(tx: Transaction, turn: TurnRow, ask: Ask, config: TurnsConfig) -> Admitted | None:
    """Open the turn's next call. Otherwise the turn waits, or has waited too long and ends."""
    progress, session = turn.progress, tx.session_of(turn)
    least = max(admission.LEAST_OUTPUT_TOKENS, progress.retries.least_output_tokens)
    verdict = _assume_room(tx, turn, ask) or await _decide(tx, turn, ask, least, slots=1)
    if isinstance(verdict, _Refused):
        await _refuse(tx, turn, verdict, config)
        return None
    admitted = await _hold(tx, turn, ask, verdict)
    session.open_call_id, session.delta_count = admitted.call.id, 0
    progress.calling, progress.refused, progress.admitted = ask.purpose, None, True
    lines.leave_line(tx, turn)
    return admitted


async def admit_aside(tx: Transaction, turn: TurnRow, ask: Ask) -> Admitted | None:
    """Open a call beside the turn's own, if that leaves a slot and budget to spare."""
    verdict = await _decide(tx, turn, ask, ask.max_output_tokens, slots=2)
    return None if isinstance(verdict, _Refused) else await _hold(tx, turn, ask, verdict)


def _assume_room(tx: Transaction, turn: TurnRow, ask: Ask) -> Grant | None:
    """The whole of what is asked, if the commit will check that nothing stands in its way."""
    if ask.provider.max_concurrent_calls:
        return None
    grant = admission.grant(_needs(turn, ask), ask.max_output_tokens)
    scopes = limits.subjects_of(turn, tx.session_of(turn))
    values = (turn.account_id, grant.hold_micros, [*scopes], [*scopes.values()])
    return grant if tx.assumes(_HAS_ROOM, *values) else None


def _needs(turn: TurnRow, ask: Ask) -> dict[Meter, pricing.WorstCase]:
    tariff = ask.model.tariff
    return {
        "cost": pricing.worst_charge(tariff, ask.bound, ask.service_tier),
        "tokens": pricing.worst_tokens(tariff, ask.bound),
        "turns": pricing.WorstCase(Fraction(not turn.progress.admitted), Fraction(0)),
    }


async def _decide(
    tx: Transaction, turn: TurnRow, ask: Ask, least: int, slots: int
) -> Grant | _Refused:
    provider, free_slots, has_slot = ask.model.provider, 0, True
    if cap := ask.provider.max_concurrent_calls:
        contenders, in_use = await waiters.lock_provider(tx.connection, provider, turn.account_id)
        free_slots = cap - in_use
        kept_free = slots - 1 + await lines.is_behind_for_provider(tx, turn, provider)
        has_slot = admission.has_slot(turn.account_id, contenders, free_slots - kept_free)
    [account] = await tx.connection.fetch(
        """SELECT id, balance_micros, credit_line_micros, held_micros, limits_version, open_calls,
               max_concurrent_calls, contended_until > now() AS is_contended
           FROM accounts WHERE id = $1 FOR NO KEY UPDATE""",
        turn.account_id,
    )
    budgets = await limits.budgets_of(tx, turn, account, tx.now.date())
    if ahead := await lines.first_in_line(tx, turn) if account["is_contended"] else None:
        budgets = [admission.with_room_for(ahead, budget) for budget in budgets]
    if slots > 1:
        budgets = [admission.with_spare_room(budget) for budget in budgets]
    verdict = _within_budgets(budgets, _needs(turn, ask), ask.max_output_tokens, least)
    account_cap = account["max_concurrent_calls"]
    is_at_cap = account_cap and account["open_calls"] + slots + bool(ahead) > account_cap
    if isinstance(verdict, Grant) and is_at_cap:
        detail = f"one of the account's {account_cap} concurrent model calls"
        verdict = _Refused(WaitReason.CAPACITY, waiters.holds_line(), detail, wanted=verdict)
    elif isinstance(verdict, Grant) and not has_slot:
        detail = f"one of provider {provider}'s {cap} concurrent model calls"
        verdict = _Refused(WaitReason.CAPACITY, waiters.provider_line(provider), detail)
    if cap and free_slots > isinstance(verdict, Grant):
        tx.after_commit(partial(waiters.wake_next_for_provider, tx.database, provider))
    return verdict


def _within_budgets(
    budgets: list[Budget], needs: dict[Meter, pricing.WorstCase], most: int, least: int
) -> Grant | _Refused:
    verdict = admission.admit(budgets, needs, most, least)
    if not isinstance(verdict, Shortage):
        return verdict
    budget = verdict.budget
    if verdict.only_held:
        detail = f"calls in flight to release {budget.name}"
        line = waiters.holds_line(budget.scope, budget.subject)
        return _Refused(WaitReason.BUDGET, line, detail, budget, verdict.wanted)
    unit = "micros" if budget.meter == "cost" else budget.meter
    detail = f"{budget.name}, short of {unit} by {verdict.lacking}"
    return _Refused(WaitReason.BUDGET, waiters.BUDGET, detail, budget)


async def _hold(tx: Transaction, turn: TurnRow, ask: Ask, grant: Grant) -> Admitted:
    session = tx.session_of(turn)
    is_capped = bool(ask.provider.max_concurrent_calls)
    call = ModelCall(
        id=new_id("mc"),
        account_id=turn.account_id,
        provider=ask.model.provider,
        terms=Terms(
            ask.purpose, ask.model.name, ask.model.tariff, ask.expected, ask.service_tier, is_capped
        ),
        hold_micros=grant.hold_micros,
        day=tx.now.date(),
        after_sequence=session.last_sequence,
    )
    expires = tx.now + timedelta(seconds=ask.provider.total_seconds + _LEASE_MARGIN_SECONDS)
    await tx.change(
        _HOLD,
        *(call.id, turn.account_id, session.id, turn.id, session.root_id, turn.root_turn_id),
        *(session.workspace, turn.user_name, turn.generation, turn.worker_id, call.provider),
        *(TERMS.dump(call.terms), SHOWN.dump(ask.shown), grant.hold_micros, grant.hold_tokens),
        *(call.day, call.after_sequence, tx.now, expires, not turn.progress.admitted),
    )
    return Admitted(call, grant.output_tokens, ask.bound.prompt_tokens)


async def _refuse(tx: Transaction, turn: TurnRow, refused: _Refused, config: TurnsConfig) -> None:
    progress = turn.progress
    if not progress.refused or progress.refused[0] is not refused.reason:
        progress.refused = (refused.reason, tx.now)
    tx.after_commit(partial(telemetry.refusals.add, 1, {"reason": refused.reason}))
    if waiters.is_for_holds(refused.line):
        await tx.connection.execute(
            "UPDATE accounts SET contended_until = $2 WHERE id = $1",
            *(turn.account_id, tx.now + admission.LONGEST_RECHECK),
        )
    budget, wanted = refused.budget, refused.wanted
    if budget and refused.line == waiters.BUDGET:
        await _report_shortage(tx, turn, budget)
    lines.join_line(tx, turn, refused.line, (wanted.hold_micros, wanted.hold_tokens))
    resets = budget.resets if budget else None
    outcome = admission.wait_or_give_up(
        refused.reason, refused.detail, progress.refused[1], tx.now, resets, config
    )
    await settle(tx, turn, outcome)


async def _report_shortage(tx: Transaction, turn: TurnRow, budget: Budget) -> None:
    if not budget.limit_id:
        await ledger.note_shortage(tx, turn.account_id)
    elif limit := await limits.mark_reached(tx.connection, turn.account_id, budget, tx.now.date()):
        reached = pb.LimitReached(limit=limit, turn_id=turn.id)
        await ledger.post(tx, turn.account_id, pb.BillingEvent(limit_reached=reached))
