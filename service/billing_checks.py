"""Checking limits, accounts' terms and plans."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from ..billing.limits import key_of
from ..contracts import limits, pb
from ..contracts.config import Config
from ..contracts.errors import Invalid
from ..contracts.money import REQUESTS
from ..process.runtime import Runtime
from ..rules.access import Access
from . import checks

_CEILINGS = (pb.LIMIT_SCOPE_SESSION, pb.LIMIT_SCOPE_TURN)
_NAMES_IN_ACCESS = 1_000
_PLAN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_PERCENT = re.compile(r"[0-9]{1,5}(\.[0-9]{1,6})?")
# The largest are a million dollars for a tool's call, or for one use of a meter.
_DOLLARS = re.compile(r"[0-9]{1,6}(\.[0-9]{1,12})?")
_RATE = re.compile(r"[0-9]{1,12}(\.[0-9]{1,12})?")


def check_limit(path: str, limit: pb.Limit) -> None:
    try:
        checks.plain_fields(limit)
        checks.required(limit, "scope", "meter")
        checks.between("amount", limit.amount, 0, limits.MICROS)
        if bool(limit.subject) == (limit.scope == pb.LIMIT_SCOPE_ACCOUNT):
            raise Invalid("subject", "must be empty for the account, and set for any other scope")
        if bool(limit.period) == (limit.scope in _CEILINGS):
            raise Invalid(
                "period", "must be unset for a turn or a session, and set for any other scope"
            )
        if limit.scope in _CEILINGS and limit.meter != pb.LIMIT_METER_COST:
            raise Invalid("meter", "a turn or a session can be limited only in cost")
    except Invalid as error:
        raise Invalid(f"{path}.{error.field}", error.problem) from None


def account_terms(given: pb.AccountTerms) -> dict[str, object]:
    """The fields that are set, as Python values."""
    terms: dict[str, object] = {}
    for field, value in given.ListFields():
        path = f"terms.{field.name}"
        if field.name == "access":
            value = _access(path, value)
        elif field.name == "markup_percent":
            value = _decimal(path, value, _PERCENT) if value else None
        elif field.name == "plan":
            checks.name(path, value)
        elif field.name == "anniversary":
            value = checks.stored_moment(given, field.name)
        else:
            least = -limits.MICROS if field.name == "low_balance_micros" else 0
            checks.between(path, value, least, limits.MICROS)
        terms[field.name] = value
    return terms


def _decimal(path: str, text: str, form: re.Pattern[str]) -> Decimal:
    if not form.fullmatch(text):
        raise Invalid(path, "must be a decimal such as 12.5")
    return Decimal(text)


def _access(path: str, given: pb.Access) -> Access:
    return Access(_names(f"{path}.models", given.models), _names(f"{path}.tools", given.tools))


def _names(path: str, names: Sequence[str]) -> tuple[str, ...]:
    """They need not be configured yet, so that access can be given before a model is added."""
    checks.at_most(path, names, _NAMES_IN_ACCESS)
    for name in names:
        checks.name(path, name)
        if not name:
            raise Invalid(path, "may not have an empty name")
    return tuple(dict.fromkeys(names))


def check_plan(runtime: Runtime, plan: pb.Plan) -> None:
    """A price for a misspelt name would never apply, so every priced name must be configured."""
    if not _PLAN_NAME.fullmatch(plan.name):
        raise Invalid("plan.name", "must be up to 64 letters, digits, dots, dashes and underscores")
    if plan.ByteSize() > limits.PLAN_BYTES:
        raise Invalid("plan", f"may have {limits.PLAN_BYTES} bytes at most")
    checks.between("plan.monthly_credit_micros", plan.monthly_credit_micros, 0, limits.MICROS)
    _decimal("plan.markup_percent", plan.markup_percent or "0", _PERCENT)
    _access("plan.access", plan.access)
    for model, given in plan.rates.items():
        _check_rates(runtime, model, given.rates)
    for tool, price in plan.tool_prices.items():
        _check_tool_price(runtime.config, tool, price)
    checks.at_most("plan.limits", plan.limits, limits.PLAN_LIMITS)
    for index, limit in enumerate(plan.limits):
        path = f"plan.limits[{index}]"
        if limit.scope in _CEILINGS:
            raise Invalid(f"{path}.scope", "must be the account, a workspace or a user")
        check_limit(path, limit)
        if key_of(limit) in map(key_of, plan.limits[:index]):
            raise Invalid(path, "has the scope, subject, meter and period of an earlier one")


def _check_rates(runtime: Runtime, model: str, rates: Mapping[str, str]) -> None:
    checks.name("plan.rates", model)
    path = f"plan.rates[{model}]"
    if not model:
        raise Invalid("plan.rates", "may not have an empty name")
    try:
        meters = [*runtime.catalog.find(model).tariff.prices[""].rates, REQUESTS]
    except LookupError as error:
        names = ", ".join(runtime.catalog.names)
        raise Invalid(path, f"{error}; use {names}" if names else str(error)) from None
    for meter, rate in rates.items():
        if meter not in meters:
            raise Invalid(
                path, f"unknown meter {meter[:100]!r}; use {', '.join(sorted({*meters}))}"
            )
        _decimal(f"{path}.{meter}", rate, _RATE)


def _check_tool_price(config: Config, tool: str, price: str) -> None:
    checks.name("plan.tool_prices", tool)
    path = f"plan.tool_prices[{tool}]"
    of_server = any(tool.startswith(f"{name}.") and tool != f"{name}." for name in config.mcp)
    known = [*config.tools, *config.mcp, *config.sandboxes]
    if not (tool in known or of_server):
        if any(tool in model.provider_tools for model in config.models.values()):
            raise Invalid(
                path, "the provider runs this tool, so its price is among the model's rates"
            )
        names = ", ".join(known)
        raise Invalid(path, f"unknown tool; use {names}" if names else "no tools are configured")
    _decimal(path, price, _DOLLARS)
