"""The arithmetic of prices and holds."""

import math
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from turngate.contracts.money import TOKEN_METERS, Bound, Pass, Price, Report, Tariff, Usage
from turngate.rules import admission, pricing

TOOL_METERS = ("web_searches", "x_search_uses")
METERS = (*TOKEN_METERS, *TOOL_METERS)
rates = st.fixed_dictionaries({meter: st.decimals(0, 500, places=6) for meter in METERS})
prices = st.builds(Price, rates, st.dictionaries(st.integers(1, 10**6), rates, max_size=2))
tariffs = st.builds(
    Tariff,
    st.fixed_dictionaries({"": prices, "priority": prices}),
    st.decimals(0, 300, places=3),
    regions=st.sampled_from([{}, {"us": Decimal("1.1")}]),
)
plans = st.dictionaries(st.sampled_from(METERS), st.decimals(0, 500, places=6))
usages = st.builds(Usage, **{meter: st.integers(0, 400_000) for meter in TOKEN_METERS})
tiers = st.sampled_from(["", "priority"])
reports = st.builds(
    Report,
    usages,
    service_tier=tiers,
    uses=st.fixed_dictionaries({meter: st.integers(0, 50) for meter in TOOL_METERS}),
    region=st.sampled_from(["", "us"]),
)


@given(tariffs, reports, st.none() | st.decimals(0, 9, places=10))
def test_a_charge_is_its_line_items_rounded_up_once(tariff, report, stated):
    bill = pricing.bill(
        replace(tariff, takes_stated_cost=True), replace(report, stated_cost=stated)
    )
    exact = sum(
        quantity * Fraction(Decimal(pricing.plain(rate))) for _, quantity, rate in bill.lines
    )
    assert bill.charge_micros == math.ceil(exact)
    assert bill.cost_micros == math.ceil(exact / (1 + Fraction(tariff.markup_percent) / 100))
    used = {meter: getattr(report.usage, meter) for meter in TOKEN_METERS} | report.uses
    used["stated_cost"] = stated is not None
    assert {meter: quantity for meter, quantity, _ in bill.lines} == {
        meter: quantity for meter, quantity in used.items() if quantity
    }


@given(tariffs, plans.filter(bool), reports, st.none() | st.decimals(0, 9, places=10))
def test_a_plans_rate_replaces_the_charge_and_leaves_the_cost(tariff, plan, report, stated):
    tariff, report = replace(tariff, takes_stated_cost=True), replace(report, stated_cost=stated)
    bill = pricing.bill(replace(tariff, plan_rates=plan), report)
    usual = {
        meter: rate
        for meter, _, rate in pricing.bill(tariff, replace(report, stated_cost=None)).lines
    }
    assert bill.cost_micros == pricing.bill(tariff, report).cost_micros
    assert bill.charge_micros == math.ceil(sum(n * Fraction(rate) for _, n, rate in bill.lines))
    for meter, _, rate in bill.lines:
        own = plan.get(meter, usual[meter])
        assert rate == (max(own, usual[meter]) if report.service_tier else own)


@given(
    st.builds(replace, tariffs, plan_rates=plans),
    reports,
    tiers,
    st.lists(st.builds(Pass, usages, price=st.none() | prices), max_size=2),
    st.integers(0, 10**5),
    st.integers(0, 10**5),
)
def test_no_call_within_its_bounds_costs_more_than_its_hold(
    tariff, report, tier, advice, more_in, more_out
):
    usage = report.usage
    bound = Bound(usage.prompt_tokens + more_in, report.uses, tuple(advice))
    hold = pricing.worst_charge(tariff, bound, tier).at(usage.output_tokens + more_out)
    # The call may be served at the tier that it asked for, or at the standard one.
    served = replace(
        report, service_tier=min(tier, report.service_tier), passes=(Pass(usage), *advice)
    )
    assert pricing.bill(tariff, served).charge_micros <= hold


budgets = st.builds(
    admission.Budget,
    st.just("b"),
    st.sampled_from(["cost", "tokens"]),
    st.integers(-10, 10**7),
    st.integers(0, 10**6),
)


@given(
    tariffs, st.integers(0, 10**4), st.lists(budgets, min_size=1, max_size=3), st.integers(1, 10**4)
)
def test_a_grant_is_the_most_that_every_budget_covers(tariff, prompt, budgets, most):
    needs = {
        "cost": pricing.worst_charge(tariff, Bound(prompt)),
        "tokens": pricing.worst_tokens(tariff, Bound(prompt)),
    }

    def is_covered(cap):
        return all(needs[budget.meter].at(cap) <= max(budget.room, 0) for budget in budgets)

    verdict = admission.admit(budgets, needs, most, 256)
    if isinstance(verdict, admission.Shortage):
        assert is_covered(min(256, most)) == verdict.only_held
        return
    holds = {"cost": verdict.hold_micros, "tokens": verdict.hold_tokens}
    assert all(holds[budget.meter] <= max(budget.room - budget.held, 0) for budget in budgets)
    assert min(256, most) <= verdict.output_tokens <= most
    assert verdict.output_tokens == most or not is_covered(verdict.output_tokens + 1)
