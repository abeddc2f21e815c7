"""Settling a call: its usage record, its debit and the release of its hold, together."""

from typing import Literal

from ..contracts import pb
from ..contracts.money import Report, Usage
from ..db.changes import Draft
from ..db.effects import WakeLines, WakeProvider
from ..db.queries import model_calls
from ..db.queries.limits import add_spend
from ..db.queries.model_calls import ModelCall
from ..rules import lines, pricing
from ..rules.admission import collectable
from . import credit, ledger, limits

# The account pays for a call whose result it got, and for one that was cut short on its behalf.
CallOutcome = Literal["completed", "cut", "failed", "lost"]
_CHARGED = ("completed", "cut")


def estimate(
    call: ModelCall, output_bytes: int, response_id: str = "", prompt: Usage | None = None
) -> Report:
    """What stands in for the provider's figures, where it gave none."""
    usage = pricing.estimate(prompt or call.terms.expected, output_bytes)
    return Report(usage, True, response_id, service_tier=call.terms.service_tier)


def settle(draft: Draft, call: ModelCall, outcome: CallOutcome, report: Report) -> int:
    """The call must be open. Returns what the account was charged."""
    terms, account = call.terms, draft.funds(call.account_id)
    bill = pricing.bill(terms.tariff, report)
    price = bill.charge_micros if outcome in _CHARGED else 0
    charged = price = min(price, call.hold_micros) if report.estimated else price
    if price > call.hold_micros:
        # The provider reported more than was held: take what the budgets allow.
        draft.require_locks()
        applying = limits.applying(draft, account, call.subjects, call.day)
        balance = credit.balance_budget(draft, call.account_id, overrun=(call.id, price))
        charged = collectable([balance, *map(limits.budget, applying)], call.hold_micros, price)
    record = pb.UsageRecorded(
        model_call_id=call.id,
        session_id=call.session_id,
        turn_id=call.turn_id,
        root_turn_id=call.root_turn_id,
        workspace=call.workspace,
        user=call.user_name,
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
        tool=terms.tool,
        tool_call_id=terms.tool_call_id,
        agent=terms.agent,
    )
    tokens = report.usage.tokens if terms.tariff.counts_tokens and outcome in _CHARGED else 0
    draft.write(
        model_calls.close(call.id, draft.now, is_estimate=report.estimated),
        add_spend(call.account_id, call.subjects, call.day, cost=charged, tokens=tokens),
    )
    credit.charge(draft, call, record)
    if account.is_contended:
        draft.after_commit(WakeLines(call.account_id, lines.for_all_holds(call.subjects)))
    if terms.takes_provider_slot:
        draft.after_commit(WakeProvider(call.provider))
    return charged


def correct(draft: Draft, call: ModelCall, report: Report) -> None:
    """Record the provider's figures for a call, if someone has settled it by estimate."""
    # Under the account's lock, only one of two such decisions finds the call uncorrected.
    draft.lock_account(call.account_id)
    if draft.read(model_calls.awaits_correction, call.id):
        correction = pb.UsageCorrected(
            model_call_id=call.id,
            usage=report.usage.message(),
            cost_micros=pricing.bill(call.terms.tariff, report).cost_micros,
            provider_response_id=report.response_id,
            served_model=report.served_model,
        )
        draft.write(model_calls.mark_corrected(call.id))
        ledger.post(draft, call.account_id, pb.BillingEvent(usage_corrected=correction))
