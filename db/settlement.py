"""Settling a model call: usage, debit, the hold's release and the billing event, together."""

from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Literal

from ..contracts import pb
from ..contracts.money import Report, Tariff, Usage
from ..contracts.turns import Purpose
from ..rules import pricing
from ..rules.admission import collectable
from . import ledger, limits, waiters
from .database import Database, Reader
from .lines import lines_of
from .rows import Json, TurnRow
from .transaction import Transaction, transaction

# The account pays for a call whose result it got, and for one that was cut short on its behalf.
CallOutcome = Literal["completed", "cut", "failed", "lost"]
_CHARGED = ("completed", "cut")
_IS_OPEN = "SELECT settle_time IS NULL FROM model_calls WHERE id = $1"
_CLOSE_CALL = """closed AS (
    UPDATE model_calls SET settle_time = $2, awaits_correction = $3 FROM allowed WHERE id = $1)"""


@dataclass(frozen=True, slots=True)
class Terms:
    """All that whoever settles a call needs to know of it."""

    purpose: Purpose
    model: str
    tariff: Tariff
    expected: Usage
    service_tier: str
    takes_provider_slot: bool


TERMS = Json[Terms](Terms)


@dataclass(frozen=True, slots=True)
class ModelCall:
    id: str
    account_id: str
    provider: str
    terms: Terms
    hold_micros: int
    day: date
    after_sequence: int

    def estimate(
        self, output_bytes: int, response_id: str = "", prompt: Usage | None = None
    ) -> Report:
        usage = pricing.estimate(prompt or self.terms.expected, output_bytes)
        return Report(usage, True, response_id, service_tier=self.terms.service_tier)


async def find_call(reader: Reader, call_id: str) -> ModelCall:
    [row] = await reader.fetch("SELECT * FROM model_calls WHERE id = $1", call_id)
    return ModelCall(
        *(row["id"], row["account_id"], row["provider"], TERMS.load(row["terms"])),
        *(row["hold_micros"], row["day"], row["after_sequence"]),
    )


async def settle(
    tx: Transaction, turn: TurnRow, call: ModelCall, outcome: CallOutcome, report: Report
) -> bool:
    """Returns False if the call is not open: it has been settled, or was never committed."""
    session, terms = tx.session_of(turn), call.terms
    if session.open_call_id == call.id:
        session.open_call_id = turn.progress.calling = None
    elif not await tx.connection.fetchval(_IS_OPEN, call.id):
        return False
    await tx.change(_CLOSE_CALL, call.id, tx.now, report.estimated)
    bill = pricing.bill(terms.tariff, report)
    price = bill.charge_micros if outcome in _CHARGED else 0
    if report.estimated:
        price = min(price, call.hold_micros)
    charged = price if price <= call.hold_micros else await _collect(tx, turn, call, price)
    await _roll_up(tx, turn, report.usage, charged)
    record = pb.UsageRecorded(
        model_call_id=call.id,
        session_id=session.id,
        turn_id=turn.id,
        root_turn_id=turn.root_turn_id,
        workspace=session.workspace,
        user=turn.user_name,
        model=terms.model,
        purpose=terms.purpose,
        outcome=outcome,
        usage=report.usage.message(),
        estimated=report.estimated,
        cost_micros=bill.cost_micros,
        charged_micros=charged,
        uncollected_micros=price - charged,
        line_items=[
            pb.LineItem(meter=meter, quantity=quantity, rate=pricing.plain(rate))
            for meter, quantity, rate in bill.lines
        ],
        provider_response_id=report.response_id,
        served_model=report.served_model,
        service_tier=report.service_tier,
        externally_billed=terms.tariff.externally_billed,
    )
    counts = terms.tariff.counts_tokens and outcome in _CHARGED
    release = ledger.Release(call.hold_micros, call.day, report.usage.tokens if counts else 0)
    event = pb.BillingEvent(usage_recorded=record)
    if await ledger.post(tx, call.account_id, event, -charged, release):
        tx.after_commit(partial(waiters.wake_next_for_holds, tx.database, *lines_of(tx, turn)))
    if terms.takes_provider_slot:
        tx.after_commit(partial(waiters.wake_next_for_provider, tx.database, call.provider))
    return True


async def _collect(tx: Transaction, turn: TurnRow, call: ModelCall, price: int) -> int:
    """The provider reported more than was held: take what the budgets allow."""
    [account] = await tx.connection.fetch(
        """SELECT id, limits_version, balance_micros, credit_line_micros,
               held_micros - $2 AS held_micros
           FROM accounts WHERE id = $1 FOR NO KEY UPDATE""",
        *(call.account_id, call.hold_micros),
    )
    budgets = await limits.budgets_of(tx, turn, account, call.day)
    return collectable(budgets, call.hold_micros, price)


async def _roll_up(tx: Transaction, turn: TurnRow, usage: Usage, charged: int) -> None:
    turn.progress.usage += usage
    turn.charged_micros += charged
    tx.session_of(turn).charged_micros += charged
    if turn.parent_turn_id:
        await _roll_up(tx, await tx.turn(turn.parent_turn_id), usage, charged)


async def correct(database: Database, call: ModelCall, report: Report) -> None:
    """Record the provider's figures for a call that someone has settled by estimate."""
    async with transaction(database) as tx:
        if await tx.connection.fetchval(
            """UPDATE model_calls SET awaits_correction = false
               WHERE id = $1 AND awaits_correction RETURNING true""",
            call.id,
        ):
            bill = pricing.bill(call.terms.tariff, report)
            correction = pb.UsageCorrected(
                model_call_id=call.id,
                usage=report.usage.message(),
                cost_micros=bill.cost_micros,
                provider_response_id=report.response_id,
                served_model=report.served_model,
            )
            await ledger.post(tx, call.account_id, pb.BillingEvent(usage_corrected=correction))
