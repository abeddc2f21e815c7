"""Seeded properties of holds and settlement."""

from dataclasses import replace
from datetime import UTC, datetime

from hypothesis import given, settings
from hypothesis import strategies as st

from support.memory import Memory, funds, proposed
from turngate.billing import admission, credit, settlement
from turngate.contracts.money import Report, Usage
from turngate.contracts.progress import Progress
from turngate.db.rows import SessionRow, TurnRow
from turngate.db.snapshots import Snapshot
from turngate.rules.funds import worst_case
from turngate.turns.drafts import Decided, decide

NOW = datetime(2027, 1, 1, tzinfo=UTC)
SESSION = SessionRow("session", "acme", "session", "")
TURN = TurnRow("turn", "acme", "session", "turn", None, "", "model", "", NOW, 1, Progress(), NOW)
AMOUNTS = st.integers(0, 8000)


def admitting(call):
    return lambda draft: admission.admit(draft, TURN, SESSION, call)


def settling(call, tokens, outcome="completed"):
    return lambda draft: settlement.settle(draft, call, outcome, Report(Usage(tokens)))


def locked():
    return Snapshot(NOW, is_locked=True)


@st.composite
def accounts(draw):
    line, free, held = draw(AMOUNTS), draw(AMOUNTS), draw(AMOUNTS)
    threshold, max_calls = draw(st.integers(-8000, 8000)), draw(st.sampled_from([0, 0, 1, 4]))
    return funds(free + held - line, held, draw(st.integers(0, 4)), line, threshold, max_calls)


@settings(max_examples=400)
@given(accounts(), st.data(), st.booleans())
def test_a_decision_on_the_worst_case_is_the_one_that_the_real_account_would_get(
    seen, data, admits
):
    """Whatever account the commit would accept, locks would have given the very same changes."""
    bounds, call = worst_case(seen), proposed(data.draw(st.integers(1, 2000)), 300)
    highest = min(bounds.highest_balance_micros, bounds.balance_micros + 20_000)
    balance = data.draw(st.integers(bounds.balance_micros, highest))
    real = seen._replace(
        balance_micros=balance,
        highest_balance_micros=balance,
        held_micros=data.draw(st.integers(0, bounds.held_micros)),
        open_calls=data.draw(st.integers(0, min(bounds.open_calls, 9))),
    )
    held = Memory(funds(10**9)).decide(locked(), admitting(call)).result.call
    decision = admitting(call) if admits else settling(held, data.draw(st.integers(0, 2500)))
    cached = Snapshot(NOW, funds=seen)
    if isinstance(fast := decide(cached, decision), Decided):
        exact = Memory(real).decide(replace(cached, is_locked=True), decision)
        assert (fast.result, fast.changes.writes) == (exact.result, exact.changes.writes)
        assert fast.changes.assumed_funds == bounds


@given(accounts())
def test_an_account_that_has_not_changed_is_within_its_own_bounds(seen):
    bounds = worst_case(seen)
    assert bounds.balance_micros <= seen.balance_micros <= bounds.highest_balance_micros
    assert seen.held_micros <= bounds.held_micros and seen.open_calls <= bounds.open_calls


def test_an_account_with_room_needs_no_lock_above_or_below_its_threshold():
    for seen in (funds(10**6), funds(-(10**6), credit_line=10**7), funds(10**6, max_calls=9)):
        admitted = decide(Snapshot(NOW, funds=seen), admitting(proposed())).result
        assert decide(Snapshot(NOW, funds=seen), settling(admitted.call, 500)).result == 500


OPERATIONS = st.lists(
    st.tuples(st.sampled_from(["grant", "admit", "settle", "fail"]), AMOUNTS), max_size=25
)


@given(AMOUNTS, AMOUNTS, OPERATIONS)
def test_no_order_of_grants_holds_and_settlements_overspends(credit_line, threshold, operations):
    memory = Memory(funds(0, credit_line=credit_line, threshold=threshold))
    balance, calls, crossings = 0, [], 0
    for kind, amount in operations:
        if kind == "grant":
            memory.apply(
                locked(), lambda draft, amount=amount: credit.grant(draft, "acme", amount, "")
            )
            balance += amount
        elif kind == "admit":
            verdict = memory.apply(locked(), admitting(proposed(amount // 4)))
            calls += [verdict.call] if isinstance(verdict, admission.Admitted) else []
        elif calls:
            call = calls.pop(amount % len(calls))
            free = balance + credit_line - sum(other.hold_micros for other in calls)
            outcome = "failed" if kind == "fail" else "completed"
            charged = memory.apply(locked(), settling(call, amount, outcome))
            assert charged == (0 if kind == "fail" else min(amount, free))
            crossings += balance - charged <= threshold < balance
            balance -= charged
        account = memory.account
        assert (account.balance_micros, account.open_calls) == (balance, len(calls))
        assert (
            account.held_micros == sum(call.hold_micros for call in calls) <= balance + credit_line
        )
    assert sum(each.HasField("low_balance") for each in memory.ledger) == crossings
