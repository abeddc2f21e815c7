"""An account's balance, usage, limits and billing events."""

from collections.abc import AsyncIterator
from datetime import UTC, date, datetime

from ..billing.limits import delete_limit, limit_message, set_limit
from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound
from ..db.queries import accounts, feed, usage
from ..db.queries import limits as stored_limits
from ..db.queries.feed import ALL_ACCOUNTS
from ..process.node import Node
from . import checks, paging
from .access import Authenticator, Caller
from .checks import moment
from .watching import Encode, following, room_for_response

_CEILINGS = (pb.LIMIT_SCOPE_SESSION, pb.LIMIT_SCOPE_TURN)
_PERIODS: dict[int, str] = {0: "", pb.LIMIT_PERIOD_DAY: "day", pb.LIMIT_PERIOD_MONTH: "month"}
_EVENTS_PER_RESPONSE = 200
# About the most that a billing event takes in memory.
_EVENT_BYTES = 4 * limits.KIB


def _today() -> date:
    return datetime.now(UTC).date()


class Billing:
    def __init__(self, node: Node, authenticator: Authenticator) -> None:
        self._node = node
        self._authenticator = authenticator

    async def _scope(self, caller: Caller, account_id: str) -> str | None:
        if caller.is_admin and account_id:
            await accounts.get_account(self._node.pool, account_id)
        return caller.scope(account_id)

    async def get_account(
        self, request: pb.GetAccountRequest, caller: Caller
    ) -> pb.GetAccountResponse:
        account = await accounts.get_account(
            self._node.pool, caller.one_account(request.account_id)
        )
        if not caller.is_admin:
            account.terms.ClearField("markup_percent")
        return pb.GetAccountResponse(account=account)

    async def _read(
        self, caller: Caller, account_id: str | None, cursor: str, count: int
    ) -> tuple[list[pb.BillingEvent], str]:
        scope = f"billing {account_id or ALL_ACCOUNTS}"
        after = paging.position(scope, cursor, 0, "cursor")
        found = await feed.read_billing(self._node.database, account_id, after, count)
        for _, event in found if not caller.is_admin else ():
            if event.HasField("usage_recorded"):
                event.usage_recorded.ClearField("cost_micros")
            elif event.HasField("usage_corrected"):
                event.usage_corrected.ClearField("cost_micros")
        return [event for _, event in found], paging.token(scope, found[-1][0] if found else after)

    async def list_billing_events(
        self, request: pb.ListBillingEventsRequest, caller: Caller
    ) -> pb.ListBillingEventsResponse:
        account_id = await self._scope(caller, request.account_id)
        size = paging.page_size(request.page_size)
        events, cursor = await self._read(caller, account_id, request.cursor, size)
        return pb.ListBillingEventsResponse(events=events, next_cursor=cursor)

    async def watch_billing_events(
        self, request: pb.WatchBillingEventsRequest, caller: Caller, encode: Encode
    ) -> AsyncIterator[bytes]:
        account_id, cursor = await self._scope(caller, request.account_id), request.cursor
        with following(
            self._node, self._authenticator, caller, account_id or ALL_ACCOUNTS
        ) as follower:
            while True:
                with await room_for_response(_EVENTS_PER_RESPONSE * _EVENT_BYTES) as share:
                    events, cursor = await self._read(
                        caller, account_id, cursor, _EVENTS_PER_RESPONSE
                    )
                    count = len(events)
                    response = encode(
                        pb.WatchBillingEventsResponse(events=events, next_cursor=cursor)
                    )
                    del events
                    share.shrink_to(len(response))
                    if await follower.is_keep_alive_due() or count:
                        yield response
                    del response
                if count < _EVENTS_PER_RESPONSE:
                    await follower.wait()

    async def get_usage(self, request: pb.GetUsageRequest, caller: Caller) -> pb.GetUsageResponse:
        group_by = list(dict.fromkeys(request.group_by))
        if unknown := [name for name in group_by if name not in usage.GROUPS]:
            raise Invalid(
                "group_by", f"unknown {unknown[0][:100]!r}; use {', '.join(usage.GROUPS)}"
            )
        start = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        start = (
            moment("start_time", request.start_time) if request.HasField("start_time") else start
        )
        end = (
            moment("end_time", request.end_time)
            if request.HasField("end_time")
            else datetime.max.replace(tzinfo=UTC)
        )
        if end <= start:
            raise Invalid("end_time", f"must be after the start, {start:%Y-%m-%d %H:%M:%S}")
        scope, size = f"usage {group_by}", paging.page_size(request.page_size)
        after: list[str] = paging.position(scope, request.page_token, [])
        account_id = await self._scope(caller, request.account_id)
        found = await usage.usage_totals(
            self._node.pool, account_id, (start, end), group_by, after, size + 1
        )
        totals, token = paging.page(scope, found, size)
        for total in totals if not caller.is_admin else ():
            total.ClearField("cost_micros")
        return pb.GetUsageResponse(totals=totals, next_page_token=token)

    async def set_limit(self, request: pb.SetLimitRequest, caller: Caller) -> pb.SetLimitResponse:
        _check_limit(request.limit)
        account_id = caller.one_account(request.account_id)
        given, pool = request.limit, self._node.pool
        key = {
            "scope": pb.LimitScope.Name(given.scope).removeprefix("LIMIT_SCOPE_").lower(),
            "subject": given.subject,
            "meter": pb.LimitMeter.Name(given.meter).removeprefix("LIMIT_METER_").lower(),
            "period": _PERIODS[given.period],
            "set_by_admin": caller.is_admin,
        }
        await self._node.writer.apply(lambda draft: set_limit(draft, account_id, given.amount, key))
        if not (limit := await stored_limits.find(pool, account_id, _today(), key)):
            raise NotFound("limit", given.subject)
        return pb.SetLimitResponse(limit=limit_message(limit))

    async def list_limits(
        self, request: pb.ListLimitsRequest, caller: Caller
    ) -> pb.ListLimitsResponse:
        await self._scope(caller, account_id := caller.one_account(request.account_id))
        size = paging.page_size(request.page_size)
        after = paging.position("limits", request.page_token, "")
        found = await stored_limits.list_limits(
            self._node.pool, account_id, _today(), after, size + 1
        )
        page, token = paging.page(
            "limits", [(limit.id, limit_message(limit)) for limit in found], size
        )
        return pb.ListLimitsResponse(limits=page, next_page_token=token)

    async def delete_limit(
        self, request: pb.DeleteLimitRequest, caller: Caller
    ) -> pb.DeleteLimitResponse:
        checks.required(request, "limit_id")
        account_id = caller.one_account(request.account_id)
        await self._node.writer.apply(
            lambda draft: delete_limit(
                draft, account_id, request.limit_id, by_admin=caller.is_admin
            )
        )
        return pb.DeleteLimitResponse()


def _check_limit(limit: pb.Limit) -> None:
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
        raise Invalid(f"limit.{error.field}", error.problem) from None
