"""The work of the commands in `billing_commands`."""

import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from ..client import AsyncClient
from ..contracts import pb
from ..contracts.money import dollars, timestamp
from .plan_files import read_plan
from .remote import with_client
from .tables import Row, print_rows
from .terminal import printable, word

_ADMIN = ("TURNGATE_ADMIN_KEY",)
_EITHER = ("TURNGATE_ADMIN_KEY", "TURNGATE_API_KEY")
_TOKENS = [field.name for field in pb.Usage.DESCRIPTOR.fields]


def _method(client: AsyncClient, request: Message) -> Any:
    name = type(request).__name__.removesuffix("Request")
    return getattr(client.admin, name, None) or getattr(client.billing, name)


def _call(request: Message, keys: tuple[str, ...] = _ADMIN) -> Any:
    return with_client(lambda client: client.call(_method(client, request), request), *keys)


def _all(request: Any, field: str, keys: tuple[str, ...] = _ADMIN) -> list[Any]:
    return with_client(
        lambda client: client.list_all(_method(client, request), request, field), *keys
    )


def _print(
    blank: Any, messages: list[Any], as_row: Callable[[Any], Row], output: str = "table"
) -> None:
    print_rows(list(as_row(blank)), [as_row(message) for message in messages], output)


def _when(message: Any, field: str) -> str:
    return str(getattr(message, field).ToJsonString()) if message.HasField(field) else ""


def _account(account: pb.Account) -> Row:
    terms = {
        field.name: getattr(account.terms, field.name) for field in account.terms.DESCRIPTOR.fields
    }
    access, plan, _ = map(terms.pop, ("access", "plan", "anniversary"))
    terms |= {"models": ",".join(access.models), "tools": ",".join(access.tools)}
    terms |= {"plan": plan, "renews": _when(account, "renew_time")}
    return {
        "account": account.id,
        "balance_micros": account.balance_micros,
        "held_micros": account.held_micros,
        **terms,
    }


def _limit(limit: pb.Limit, *, as_dollars: bool = True) -> Row:
    figures = {"amount": limit.amount, "used": limit.used, "held": limit.held}
    is_money = as_dollars and limit.meter == pb.LIMIT_METER_COST
    return {
        "id": limit.id,
        "scope": word(pb.LimitScope.Name(limit.scope), "LIMIT_SCOPE_"),
        "subject": limit.subject,
        "meter": word(pb.LimitMeter.Name(limit.meter), "LIMIT_METER_"),
        "period": word(pb.LimitPeriod.Name(limit.period), "LIMIT_PERIOD_") if limit.period else "",
        **{name: dollars(figure) if is_money else figure for name, figure in figures.items()},
        "set_by": "plan" if limit.plan else "admin" if limit.set_by_admin else "account",
    }


def _key(key: pb.ApiKey) -> Row:
    return {
        "id": key.id,
        "created": _when(key, "create_time"),
        "revoked": _when(key, "revoke_time"),
        "name": key.name,
        "scopes": ",".join(key.scopes),
        "expires": _when(key, "expire_time"),
        "last_used": _when(key, "last_used_time"),
    }


def _grant(grant: pb.Grant) -> Row:
    return {
        **{name: getattr(grant, name) for name in ("id", "amount_micros", "remaining_micros")},
        "state": "voided"
        if grant.state == "expired" and grant.HasField("void_time")
        else grant.state,
        "effective": _when(grant, "effective_time"),
        "expires": _when(grant, "expire_time"),
        **{name: getattr(grant, name) for name in ("priority", "source", "request_id")},
    }


def _plan(plan: pb.Plan) -> Row:
    return {
        "plan": plan.name,
        "monthly_credit_micros": plan.monthly_credit_micros,
        "markup_percent": plan.markup_percent or "0",
        "rates": ",".join(sorted(plan.rates)),
        "tool_prices": ",".join(sorted(plan.tool_prices)),
        "limits": len(plan.limits),
    }


def _change_account(request: Message) -> None:
    _print(pb.Account(), [_call(request).account], _account)


def put_account(
    account: str, terms: Mapping[str, Any], access: Mapping[str, list[str]], *, is_new: bool
) -> None:
    """A list that `access` lacks stays as it is."""
    if access:
        old = pb.Account() if is_new else _call(pb.GetAccountRequest(account_id=account)).account
        kept = {"models": old.terms.access.models, "tools": old.terms.access.tools}
        terms = {**terms, "access": pb.Access(**{**kept, **access})}
    kind = pb.CreateAccountRequest if is_new else pb.UpdateAccountRequest
    _change_account(kind(account_id=account, terms=pb.AccountTerms(**terms)))


def list_accounts(output: str) -> None:
    _print(pb.Account(), _all(pb.ListAccountsRequest(), "accounts"), _account, output)


def grant(
    account: str,
    micros: int,
    effective: datetime | None,
    expires: datetime | None,
    priority: int,
    request_id: str,
) -> None:
    request = pb.GrantCreditRequest(
        account_id=account,
        amount_micros=micros,
        effective_time=timestamp(effective),
        expire_time=timestamp(expires),
        priority=priority,
        request_id=request_id,
    )
    _change_account(request)


def list_grants(account: str, output: str) -> None:
    found = _all(pb.ListGrantsRequest(account_id=account), "grants", _EITHER)
    _print(pb.Grant(), found, _grant, output)


def void_grant(grant_id: str) -> None:
    _print(pb.Grant(), [_call(pb.VoidGrantRequest(grant_id=grant_id)).grant], _grant)


def statement(account: str, month: str, output: str) -> None:
    found = _call(pb.GetStatementRequest(account_id=account, month=month), _EITHER).statement
    lines = [
        ("opening balance", "", 0, found.opening_balance_micros),
        *((line.kind, line.name, line.count, line.amount_micros) for line in found.lines),
        ("closing balance", "", 0, found.closing_balance_micros),
    ]
    columns = ("line", "name", "count", "amount_micros")
    print_rows(columns, [dict(zip(columns, line, strict=True)) for line in lines], output)


def put_plan(file: Path) -> None:
    _print(pb.Plan(), [_call(pb.PutPlanRequest(plan=read_plan(file))).plan], _plan)


def show_plan(name: str) -> None:
    plan = _call(pb.GetPlanRequest(name=name)).plan
    print(MessageToJson(plan, preserving_proto_field_name=True, sort_keys=True))


def list_plans(output: str) -> None:
    _print(pb.Plan(), _all(pb.ListPlansRequest(), "plans"), _plan, output)


def adjust(account: str, micros: int, reason: str, request_id: str) -> None:
    _change_account(
        pb.AdjustBalanceRequest(
            account_id=account, amount_micros=micros, reason=reason, request_id=request_id
        )
    )


def refund(account: str, call_id: str, micros: int | None, reason: str, request_id: str) -> None:
    _change_account(
        pb.RefundChargeRequest(
            account_id=account,
            model_call_id=call_id,
            amount_micros=micros,
            reason=reason,
            request_id=request_id,
        )
    )


def create_key(account: str, name: str, expires: datetime | None, scopes: list[str]) -> None:
    request = pb.CreateApiKeyRequest(account_id=account, name=name, scopes=scopes)
    if expires:
        request.expire_time.FromDatetime(expires)
    key = _call(request)
    print(f"Key {key.key_id} is shown only this once:", file=sys.stderr)
    print(key.secret)


def list_keys(account: str, output: str) -> None:
    _print(pb.ApiKey(), _all(pb.ListApiKeysRequest(account_id=account), "keys"), _key, output)


def revoke_key(key_id: str) -> None:
    _call(pb.RevokeApiKeyRequest(key_id=key_id))
    print(f"Revoked {key_id}.")


def set_limit(
    account: str, scope: str, subject: str, meter: str, per: str | None, amount: int
) -> None:
    limit = pb.Limit(
        scope=pb.LimitScope.Value(f"LIMIT_SCOPE_{scope.upper()}"),
        subject=subject,
        meter=pb.LimitMeter.Value(f"LIMIT_METER_{meter.upper()}"),
        period=pb.LimitPeriod.Value(f"LIMIT_PERIOD_{(per or 'unspecified').upper()}"),
        amount=amount,
    )
    _print(
        limit, [_call(pb.SetLimitRequest(account_id=account, limit=limit), _EITHER).limit], _limit
    )


def list_limits(account: str, output: str) -> None:
    found = _all(pb.ListLimitsRequest(account_id=account), "limits", _EITHER)
    _print(pb.Limit(), found, lambda limit: _limit(limit, as_dollars=output == "table"), output)


def delete_limit(account: str, limit_id: str) -> None:
    _call(pb.DeleteLimitRequest(account_id=account, limit_id=limit_id), _EITHER)
    print(f"Deleted {limit_id}.")


def list_sinks() -> None:
    sinks = _call(pb.ListSinksRequest()).sinks
    for sink in sinks:
        state = f"{sink.lag_seconds:.0f} s behind, {sink.parked_count} parked"
        error = f"; failing with {sink.last_error}" if sink.last_error else ""
        print(printable(f"{sink.name} ({sink.topic}): {state}{error}"))
        for parked in sink.parked:
            print(
                printable(
                    f"  {parked.event_time.ToJsonString()} {parked.event_id}: {parked.reason}"
                )
            )
    if not sinks:
        print("No sinks are configured.")


def replay(name: str, since: datetime) -> None:
    request = pb.ReplaySinkRequest(name=name)
    request.from_time.FromDatetime(since)
    _call(request)
    print(f"Sink {name} is being sent everything since {since.isoformat()}.")


def usage(
    account: str, by: list[str], since: datetime | None, until: datetime | None, output: str
) -> None:
    request = pb.GetUsageRequest(account_id=account, group_by=by)
    for field, moment in ((request.start_time, since), (request.end_time, until)):
        if moment:
            field.FromDatetime(moment)
    totals: list[pb.UsageTotal] = _all(request, "totals", _EITHER)
    shows_cost = any(total.HasField("cost_micros") for total in totals)

    def as_row(total: pb.UsageTotal) -> Row:
        return {
            **{name: total.group[name] for name in by},
            "calls": total.calls,
            **{name: getattr(total.usage, name) for name in _TOKENS},
            "charged_micros": total.charged_micros,
            **({"cost_micros": total.cost_micros} if shows_cost else {}),
        }

    _print(pb.UsageTotal(), totals, as_row, output)
