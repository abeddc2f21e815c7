"""The work of the commands in `billing_commands`."""

import sys
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from google.protobuf.message import Message

from ..client import AsyncClient
from ..contracts import pb
from ..contracts.money import dollars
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


def _account(account: pb.Account) -> Row:
    terms = {
        field.name: getattr(account.terms, field.name) for field in account.terms.DESCRIPTOR.fields
    }
    access = terms.pop("access")
    terms |= {"models": ",".join(access.models), "tools": ",".join(access.tools)}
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
        "set_by": "admin" if limit.set_by_admin else "account",
    }


def _key(key: pb.ApiKey) -> Row:
    def when(field: Any) -> str:
        return str(getattr(key, field).ToJsonString()) if key.HasField(field) else ""

    return {
        "id": key.id,
        "created": when("create_time"),
        "revoked": when("revoke_time"),
        "name": key.name,
        "scopes": ",".join(key.scopes),
        "expires": when("expire_time"),
        "last_used": when("last_used_time"),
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


def grant(account: str, micros: int, request_id: str) -> None:
    _change_account(
        pb.GrantCreditRequest(account_id=account, amount_micros=micros, request_id=request_id)
    )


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
