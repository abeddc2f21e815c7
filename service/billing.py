"""An account's balance, grants, statements, usage, limits and billing events."""

import re
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime
from functools import partial

from ..billing import credit
from ..billing.limits import delete_limit, key_of, limit_message, set_limit
from ..contracts import limits, pb
from ..contracts.errors import Invalid
from ..db.queries import accounts, feed, grants, usage
from ..db.queries.feed import ALL_ACCOUNTS
from ..db.queries.limits import list_limits
from ..rules.credit import next_anniversary
from . import checks, paging
from .access import Caller
from .billing_checks import check_limit
from .checks import moment
from .handlers import Handlers
from .paging import Page, Paging
from .watching import Encode, following, room_for_response

_MONTH = re.compile(r"2[0-9]{3}-(0[1-9]|1[0-2])")
_EVENTS_PER_RESPONSE = 200
# About the most that a billing event takes in memory.
_EVENT_BYTES = 4 * limits.KIB


def _today() -> date:
    return datetime.now(UTC).date()


class Billing(Handlers):
    async def _scope(self, caller: Caller, account_id: str) -> str | None:
        if caller.is_admin and account_id:
            await accounts.get_account(self.pool, account_id)
        return caller.scope(account_id)

    async def get_account(self, request: pb.GetAccountRequest, caller: Caller) -> pb.Account:
        account = await accounts.get_account(self.pool, await self._current(request, caller))
        if not caller.is_admin:
            account.terms.ClearField("markup_percent")
        return account

    async def _current(
        self, request: pb.GetAccountRequest | pb.GetStatementRequest, caller: Caller
    ) -> str:
        """The account's id, once its balance has all that is due."""
        account_id = caller.one_account(request.account_id)
        if await grants.is_due(self.pool, account_id):
            await self.writer.apply(partial(credit.current_funds, account_id=account_id))
        return account_id

    async def list_grants(self, request: pb.ListGrantsRequest, caller: Caller) -> Page[pb.Grant]:
        account_id = caller.one_account(request.account_id)
        pages = Paging(request, f"grants {account_id}", "")
        await self.writer.apply(partial(credit.reckon, account_id=account_id))
        found = await grants.list_grants(self.pool, account_id, pages.after, pages.size + 1)
        return pages.page([(grant.id, credit.grant_message(grant)) for grant in found])

    async def get_statement(self, request: pb.GetStatementRequest, caller: Caller) -> pb.Statement:
        month = request.month or f"{_today():%Y-%m}"
        if not _MONTH.fullmatch(month):
            raise Invalid("month", "must be a year and a month, such as 2026-12")
        start = datetime.fromisoformat(f"{month}-01T00:00Z")
        account_id = await self._current(request, caller)
        statement = await usage.statement(
            self.pool, account_id, start, next_anniversary(start, start)
        )
        statement.account_id, statement.month = account_id, month
        return statement

    async def _read(
        self, caller: Caller, account_id: str | None, cursor: str, count: int
    ) -> tuple[list[pb.BillingEvent], str]:
        scope = f"billing {account_id or ALL_ACCOUNTS}"
        after = paging.position(scope, cursor, 0, "cursor")
        found = await feed.read_billing(self.node.database, account_id, after, count)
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
        with following(self, caller, account_id or ALL_ACCOUNTS) as follower:
            while True:
                with await room_for_response(_EVENTS_PER_RESPONSE * _EVENT_BYTES) as share:
                    events, cursor = await self._read(
                        caller, account_id, cursor, _EVENTS_PER_RESPONSE
                    )
                    count = len(events)
                    response = await encode(
                        pb.WatchBillingEventsResponse(events=events, next_cursor=cursor)
                    )
                    del events
                    share.shrink_to(len(response))
                    if await follower.is_keep_alive_due() or count:
                        yield response
                    del response
                if count < _EVENTS_PER_RESPONSE:
                    await follower.wait()

    async def get_usage(self, request: pb.GetUsageRequest, caller: Caller) -> Page[pb.UsageTotal]:
        group_by = list(dict.fromkeys(request.group_by))
        if unknown := [name for name in group_by if name not in usage.GROUPS]:
            raise Invalid(
                "group_by", f"unknown {unknown[0][:100]!r}; use {', '.join(usage.GROUPS)}"
            )
        this_month = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
        start = moment(request, "start_time") or this_month
        end = moment(request, "end_time") or datetime.max.replace(tzinfo=UTC)
        if end <= start:
            raise Invalid("end_time", f"must be after the start, {start:%Y-%m-%d %H:%M:%S}")
        pages: Paging[list[str]] = Paging(request, f"usage {group_by}", [])
        account_id = await self._scope(caller, request.account_id)
        found = await usage.usage_totals(
            self.pool, account_id, (start, end), group_by, pages.after, pages.size + 1
        )
        for _, total in found if not caller.is_admin else ():
            total.ClearField("cost_micros")
        return pages.page(found)

    async def set_limit(self, request: pb.SetLimitRequest, caller: Caller) -> pb.Limit:
        check_limit("limit", request.limit)
        account_id = caller.one_account(request.account_id)
        given = request.limit
        key = {**key_of(given), "set_by_admin": caller.is_admin}
        put = await self.writer.apply(lambda draft: set_limit(draft, account_id, given.amount, key))
        return limit_message(put.result)

    async def list_limits(self, request: pb.ListLimitsRequest, caller: Caller) -> Page[pb.Limit]:
        await self._scope(caller, account_id := caller.one_account(request.account_id))
        pages = Paging(request, "limits", "")
        found = await list_limits(self.pool, account_id, _today(), pages.after, pages.size + 1)
        return pages.page([(limit.id, limit_message(limit)) for limit in found])

    async def delete_limit(self, request: pb.DeleteLimitRequest, caller: Caller) -> None:
        checks.required(request, "limit_id")
        account_id = caller.one_account(request.account_id)
        which = (account_id, request.limit_id)
        await self.writer.apply(lambda draft: delete_limit(draft, *which, by_admin=caller.is_admin))
