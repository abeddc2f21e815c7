"""AdminService."""

import re
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound, WrongState
from ..db import accounts, api_keys, sinks
from ..db.requests import Result, once
from ..db.transaction import Transaction
from ..rules.access import Access
from . import checks, paging
from .access import Caller, request_key
from .backend import Backend
from .billing import moment

# Account ids appear in S3 keys, Temporal queries and notifications.
_ACCOUNT_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@+|-]{0,127}")
_NAMES_IN_ACCESS = 1_000
_PERCENT = re.compile(r"[0-9]{1,5}(\.[0-9]{1,6})?")


def _terms(given: pb.AccountTerms) -> dict[str, object]:
    terms: dict[str, object] = {}
    for field, value in given.ListFields():
        if field.name == "access":
            value = Access(_names("models", value.models), _names("tools", value.tools))
        elif field.name == "markup_percent":
            if not _PERCENT.fullmatch(value):
                raise Invalid("terms.markup_percent", "must be a decimal such as 12.5")
            value = Decimal(value)
        else:
            least = -limits.MICROS if field.name == "low_balance_micros" else 0
            checks.between(f"terms.{field.name}", value, least, limits.MICROS)
        terms[field.name] = value
    return terms


def _names(kind: str, names: Sequence[str]) -> tuple[str, ...]:
    """They need not be configured yet, so that access can be given before a model is added."""
    checks.at_most(field := f"terms.access.{kind}", names, _NAMES_IN_ACCESS)
    for name in names:
        checks.name(field, name)
        if not name:
            raise Invalid(field, "may not have an empty name")
    return tuple(dict.fromkeys(names))


class Admin:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._database = backend.database

    async def create_account(
        self, request: pb.CreateAccountRequest, _: Caller
    ) -> pb.CreateAccountResponse:
        if not _ACCOUNT_ID.fullmatch(request.account_id):
            raise Invalid("account_id", f"must match {_ACCOUNT_ID.pattern}")
        account = await accounts.create_account(
            self._database, request.account_id, _terms(request.terms)
        )
        return pb.CreateAccountResponse(account=account)

    async def update_account(
        self, request: pb.UpdateAccountRequest, _: Caller
    ) -> pb.UpdateAccountResponse:
        checks.required(request, "account_id")
        account = await accounts.update_account(
            self._database, request.account_id, _terms(request.terms)
        )
        return pb.UpdateAccountResponse(account=account)

    async def list_accounts(
        self, request: pb.ListAccountsRequest, _: Caller
    ) -> pb.ListAccountsResponse:
        size = paging.page_size(request.page_size)
        after = paging.position("accounts", request.page_token, "")
        found = await accounts.list_accounts(self._backend.pool, after, size + 1)
        page, token = paging.page("accounts", [(account.id, account) for account in found], size)
        return pb.ListAccountsResponse(accounts=page, next_page_token=token)

    async def create_api_key(
        self, request: pb.CreateApiKeyRequest, _: Caller
    ) -> pb.CreateApiKeyResponse:
        checks.required(request, "account_id")
        if unknown := set(request.scopes) - set(api_keys.SCOPES):
            known = " or ".join(api_keys.SCOPES)
            raise Invalid("scopes", f"unknown {min(unknown)[:100]!r}; use {known}")
        scopes = [name for name in api_keys.SCOPES if name in request.scopes] or api_keys.SCOPES
        expire_time = None
        if request.HasField("expire_time"):
            expire_time = moment("expire_time", request.expire_time)
            if expire_time <= datetime.now(UTC):
                raise Invalid("expire_time", "must be in the future")
        return await api_keys.create_key(
            self._backend.pool, request.account_id, request.name, scopes, expire_time
        )

    async def list_api_keys(
        self, request: pb.ListApiKeysRequest, _: Caller
    ) -> pb.ListApiKeysResponse:
        checks.required(request, "account_id")
        await accounts.get_account(self._backend.pool, request.account_id)
        size = paging.page_size(request.page_size)
        after = paging.position("keys", request.page_token, "")
        found = await api_keys.list_keys(self._backend.pool, request.account_id, after, size + 1)
        page, token = paging.page("keys", [(key.id, key) for key in found], size)
        return pb.ListApiKeysResponse(keys=page, next_page_token=token)

    async def revoke_api_key(
        self, request: pb.RevokeApiKeyRequest, _: Caller
    ) -> pb.RevokeApiKeyResponse:
        checks.required(request, "key_id")
        await api_keys.revoke_key(self._backend.pool, request.key_id)
        return pb.RevokeApiKeyResponse()

    async def _once(
        self,
        request: pb.GrantCreditRequest | pb.AdjustBalanceRequest | pb.RefundChargeRequest,
        work: Callable[[Transaction], Awaitable[None]],
    ) -> pb.Account:
        checks.required(request, "account_id", "request_id")

        async def without_result(tx: Transaction) -> Result:
            await work(tx)
            return {}

        await once(
            self._database,
            request_key(request.account_id, request.request_id, request),
            without_result,
        )
        return await accounts.get_account(self._backend.pool, request.account_id)

    async def grant_credit(
        self, request: pb.GrantCreditRequest, _: Caller
    ) -> pb.GrantCreditResponse:
        amount = request.amount_micros
        checks.between("amount_micros", amount, 1, limits.MICROS)
        event = pb.BillingEvent(
            credit_granted=pb.CreditGranted(amount_micros=amount, request_id=request.request_id)
        )
        account = await self._once(
            request, lambda tx: accounts.move_money(tx, request.account_id, event, amount)
        )
        return pb.GrantCreditResponse(account=account)

    async def adjust_balance(
        self, request: pb.AdjustBalanceRequest, _: Caller
    ) -> pb.AdjustBalanceResponse:
        checks.required(request, "amount_micros", "reason")
        amount = request.amount_micros
        checks.between("amount_micros", amount, -limits.MICROS, limits.MICROS)
        adjusted = pb.BalanceAdjusted(
            amount_micros=amount, request_id=request.request_id, reason=request.reason
        )
        event = pb.BillingEvent(balance_adjusted=adjusted)
        account = await self._once(
            request, lambda tx: accounts.move_money(tx, request.account_id, event, amount)
        )
        return pb.AdjustBalanceResponse(account=account)

    async def refund_charge(
        self, request: pb.RefundChargeRequest, _: Caller
    ) -> pb.RefundChargeResponse:
        checks.required(request, "model_call_id", "reason")
        if request.HasField("amount_micros"):
            checks.between("amount_micros", request.amount_micros, 1, limits.MICROS)
        return pb.RefundChargeResponse(account=await self._once(request, partial(_refund, request)))

    async def list_sinks(self, _request: pb.ListSinksRequest, _: Caller) -> pb.ListSinksResponse:
        configured = self._backend.config.sinks.items()
        found = [
            await sinks.sink_status(self._backend.pool, name, sink.topic)
            for name, sink in configured
        ]
        return pb.ListSinksResponse(sinks=found)

    async def replay_sink(self, request: pb.ReplaySinkRequest, _: Caller) -> pb.ReplaySinkResponse:
        if not (sink := self._backend.config.sinks.get(request.name)):
            raise NotFound("sink", request.name)
        if not request.HasField("from_time"):
            raise Invalid("from_time", "is required")
        await sinks.replay(
            self._database, request.name, sink.topic, moment("from_time", request.from_time)
        )
        return pb.ReplaySinkResponse()


async def _refund(request: pb.RefundChargeRequest, tx: Transaction) -> None:
    left = await accounts.refundable(tx, request.account_id, request.model_call_id)
    amount = request.amount_micros or left
    if not 0 < amount <= left:
        raise WrongState(f"{left} micros of that call are left to refund")
    refunded = pb.ChargeRefunded(
        amount_micros=amount,
        request_id=request.request_id,
        reason=request.reason,
        model_call_id=request.model_call_id,
    )
    await accounts.move_money(
        tx, request.account_id, pb.BillingEvent(charge_refunded=refunded), amount
    )
