"""What only the admin key may do: accounts, keys, credit, plans and sinks."""

import re
from datetime import UTC, datetime
from functools import partial

from ..billing import credit
from ..billing.plans import put_plan, set_terms
from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound
from ..db.changes import Draft
from ..db.pool import Connection
from ..db.queries import accounts, api_keys, grants, plans, sinks
from ..db.queries.requests import Result
from ..db.snapshots import Snapshot, lock_nothing
from . import checks
from .access import Caller
from .billing_checks import account_terms, check_plan
from .checks import moment
from .handlers import Handlers
from .idempotency import Decision, once, request_key
from .paging import Page, Paging

# Account ids appear in S3 keys, Temporal queries and notifications.
_ACCOUNT_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@+|-]{0,127}")


def _setting_terms(request: pb.CreateAccountRequest | pb.UpdateAccountRequest) -> Decision:
    terms, is_new = account_terms(request.terms), isinstance(request, pb.CreateAccountRequest)
    return partial(set_terms, account_id=request.account_id, terms=terms, is_new=is_new)


async def _create(account_id: str, connection: Connection) -> Snapshot:
    """The new row is the lock, so nobody sees the account before it has its terms."""
    await accounts.create_account(connection, account_id)
    return await lock_nothing(connection)


class Admin(Handlers):
    async def create_account(self, request: pb.CreateAccountRequest, _: Caller) -> pb.Account:
        if not _ACCOUNT_ID.fullmatch(request.account_id):
            raise Invalid("account_id", f"must match {_ACCOUNT_ID.pattern}")
        await self.writer.apply(_setting_terms(request), partial(_create, request.account_id))
        return await accounts.get_account(self.pool, request.account_id)

    async def update_account(self, request: pb.UpdateAccountRequest, _: Caller) -> pb.Account:
        checks.required(request, "account_id")
        await self.writer.apply(_setting_terms(request))
        return await accounts.get_account(self.pool, request.account_id)

    async def list_accounts(self, request: pb.ListAccountsRequest, _: Caller) -> Page[pb.Account]:
        paging = Paging(request, "accounts", "")
        found = await accounts.list_accounts(self.pool, paging.after, paging.size + 1)
        return paging.page([(account.id, account) for account in found])

    async def create_api_key(
        self, request: pb.CreateApiKeyRequest, _: Caller
    ) -> pb.CreateApiKeyResponse:
        checks.required(request, "account_id")
        if unknown := set(request.scopes) - set(api_keys.SCOPES):
            known = " or ".join(api_keys.SCOPES)
            raise Invalid("scopes", f"unknown {min(unknown)[:100]!r}; use {known}")
        scopes = [name for name in api_keys.SCOPES if name in request.scopes] or api_keys.SCOPES
        if (expire_time := moment(request, "expire_time")) and expire_time <= datetime.now(UTC):
            raise Invalid("expire_time", "must be in the future")
        return await api_keys.create_key(
            self.pool, request.account_id, request.name, scopes, expire_time
        )

    async def list_api_keys(self, request: pb.ListApiKeysRequest, _: Caller) -> Page[pb.ApiKey]:
        checks.required(request, "account_id")
        await accounts.get_account(self.pool, request.account_id)
        paging = Paging(request, "keys", "")
        found = await api_keys.list_keys(
            self.pool, request.account_id, paging.after, paging.size + 1
        )
        return paging.page([(key.id, key) for key in found])

    async def revoke_api_key(self, request: pb.RevokeApiKeyRequest, _: Caller) -> None:
        checks.required(request, "key_id")
        await api_keys.revoke_key(self.pool, request.key_id)

    async def _once(
        self,
        request: pb.GrantCreditRequest | pb.AdjustBalanceRequest | pb.RefundChargeRequest,
        decision: Decision,
    ) -> Result:
        checks.required(request, "account_id", "request_id")
        key = request_key(request.account_id, request.request_id, request)
        return await once(self.writer, key, decision)

    async def _grant(self, account_id: str, grant_id: str) -> pb.Grant:
        await self.writer.apply(partial(credit.reckon, account_id=account_id))
        return credit.grant_message(await grants.find_grant(self.pool, grant_id))

    async def grant_credit(
        self, request: pb.GrantCreditRequest, _: Caller
    ) -> pb.GrantCreditResponse:
        account_id, amount = request.account_id, request.amount_micros
        checks.between("amount_micros", amount, 1, limits.MICROS)
        starts = checks.stored_moment(request, "effective_time")
        terms = (starts, checks.stored_moment(request, "expire_time"), request.priority)

        def decision(draft: Draft) -> Result:
            return {"grant_id": credit.grant(draft, account_id, amount, request.request_id, *terms)}

        # A request that was served before there were grants has none.
        grant_id = (await self._once(request, decision)).get("grant_id")
        grant = await self._grant(account_id, grant_id) if grant_id else None
        account = await accounts.get_account(self.pool, account_id)
        return pb.GrantCreditResponse(account=account, grant=grant)

    async def void_grant(self, request: pb.VoidGrantRequest, _: Caller) -> pb.VoidGrantResponse:
        checks.required(request, "grant_id")
        grant_id = request.grant_id
        account_id = (await grants.find_grant(self.pool, grant_id)).account_id
        if request.account_id not in ("", account_id):
            raise NotFound("grant", grant_id)
        await self.writer.apply(partial(credit.void, account_id=account_id, grant_id=grant_id))
        grant = await self._grant(account_id, grant_id)
        account = await accounts.get_account(self.pool, account_id)
        return pb.VoidGrantResponse(account=account, grant=grant)

    async def adjust_balance(self, request: pb.AdjustBalanceRequest, _: Caller) -> pb.Account:
        checks.required(request, "amount_micros", "reason")
        account_id, amount = request.account_id, request.amount_micros
        checks.between("amount_micros", amount, -limits.MICROS, limits.MICROS)
        adjusted = pb.BalanceAdjusted(
            amount_micros=amount, request_id=request.request_id, reason=request.reason
        )
        await self._once(request, partial(credit.adjust, account_id=account_id, adjusted=adjusted))
        return await accounts.get_account(self.pool, account_id)

    async def refund_charge(self, request: pb.RefundChargeRequest, _: Caller) -> pb.Account:
        checks.required(request, "model_call_id", "reason")
        if request.HasField("amount_micros"):
            checks.between("amount_micros", request.amount_micros, 1, limits.MICROS)
        await self._once(request, partial(credit.refund, request=request))
        return await accounts.get_account(self.pool, request.account_id)

    async def put_plan(self, request: pb.PutPlanRequest, _: Caller) -> pb.Plan:
        check_plan(self.node.runtime, request.plan)
        # A renewal that is late must still be of the credit that the plan had then.
        for account_id in await grants.due_to_renew(self.pool, request.plan.name):
            await self.writer.apply(partial(credit.reckon, account_id=account_id))
        await self.writer.apply(partial(put_plan, plan=request.plan))
        return request.plan

    async def get_plan(self, request: pb.GetPlanRequest, _: Caller) -> pb.Plan:
        checks.required(request, "name")
        return await plans.get_plan(self.pool, request.name)

    async def list_plans(self, request: pb.ListPlansRequest, _: Caller) -> Page[pb.Plan]:
        paging = Paging(request, "plans", "")
        found = await plans.list_plans(self.pool, paging.after, paging.size + 1)
        return paging.page([(plan.name, plan) for plan in found])

    async def list_sinks(self, _request: pb.ListSinksRequest, _: Caller) -> pb.ListSinksResponse:
        configured = self.node.config.sinks.items()
        found = [await sinks.sink_status(self.pool, name, sink.topic) for name, sink in configured]
        return pb.ListSinksResponse(sinks=found)

    async def replay_sink(self, request: pb.ReplaySinkRequest, _: Caller) -> None:
        if not (sink := self.node.config.sinks.get(request.name)):
            raise NotFound("sink", request.name)
        if not (since := moment(request, "from_time")):
            raise Invalid("from_time", "is required")
        await sinks.replay(self.node.database, request.name, sink.topic, since)
