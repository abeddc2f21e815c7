"""What only the admin key may do: accounts, keys, credit and sinks."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial

from ..billing import ledger
from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound
from ..db.changes import Draft
from ..db.effects import WakeAccount
from ..db.queries import accounts, api_keys, sinks
from ..process.node import Node
from ..rules.access import Access
from . import checks, paging
from .access import Caller
from .checks import moment
from .idempotency import once, request_key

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
    def __init__(self, node: Node) -> None:
        self._node = node

    async def create_account(
        self, request: pb.CreateAccountRequest, _: Caller
    ) -> pb.CreateAccountResponse:
        if not _ACCOUNT_ID.fullmatch(request.account_id):
            raise Invalid("account_id", f"must match {_ACCOUNT_ID.pattern}")
        terms = _terms(request.terms)
        account = await accounts.put_account(
            self._node.database, request.account_id, terms, is_new=True
        )
        return pb.CreateAccountResponse(account=account)

    async def update_account(
        self, request: pb.UpdateAccountRequest, _: Caller
    ) -> pb.UpdateAccountResponse:
        checks.required(request, "account_id")
        terms = _terms(request.terms)
        account = await accounts.put_account(
            self._node.database, request.account_id, terms, is_new=False
        )
        self._node.writer.dispatcher.publish([WakeAccount(account.id)])
        return pb.UpdateAccountResponse(account=account)

    async def list_accounts(
        self, request: pb.ListAccountsRequest, _: Caller
    ) -> pb.ListAccountsResponse:
        size = paging.page_size(request.page_size)
        after = paging.position("accounts", request.page_token, "")
        found = await accounts.list_accounts(self._node.pool, after, size + 1)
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
            self._node.pool, request.account_id, request.name, scopes, expire_time
        )

    async def list_api_keys(
        self, request: pb.ListApiKeysRequest, _: Caller
    ) -> pb.ListApiKeysResponse:
        checks.required(request, "account_id")
        await accounts.get_account(self._node.pool, request.account_id)
        size = paging.page_size(request.page_size)
        after = paging.position("keys", request.page_token, "")
        found = await api_keys.list_keys(self._node.pool, request.account_id, after, size + 1)
        page, token = paging.page("keys", [(key.id, key) for key in found], size)
        return pb.ListApiKeysResponse(keys=page, next_page_token=token)

    async def revoke_api_key(
        self, request: pb.RevokeApiKeyRequest, _: Caller
    ) -> pb.RevokeApiKeyResponse:
        checks.required(request, "key_id")
        await api_keys.revoke_key(self._node.pool, request.key_id)
        return pb.RevokeApiKeyResponse()

    async def _once(
        self,
        request: pb.GrantCreditRequest | pb.AdjustBalanceRequest | pb.RefundChargeRequest,
        decision: Callable[[Draft], None],
    ) -> pb.Account:
        checks.required(request, "account_id", "request_id")
        key = request_key(request.account_id, request.request_id, request)
        await once(self._node.writer, key, decision)
        return await accounts.get_account(self._node.pool, request.account_id)

    async def grant_credit(
        self, request: pb.GrantCreditRequest, _: Caller
    ) -> pb.GrantCreditResponse:
        amount = request.amount_micros
        checks.between("amount_micros", amount, 1, limits.MICROS)
        account = await self._once(
            request,
            lambda draft: ledger.grant(draft, request.account_id, amount, request.request_id),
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
            request, lambda draft: ledger.move_money(draft, request.account_id, event, amount)
        )
        return pb.AdjustBalanceResponse(account=account)

    async def refund_charge(
        self, request: pb.RefundChargeRequest, _: Caller
    ) -> pb.RefundChargeResponse:
        checks.required(request, "model_call_id", "reason")
        if request.HasField("amount_micros"):
            checks.between("amount_micros", request.amount_micros, 1, limits.MICROS)
        return pb.RefundChargeResponse(
            account=await self._once(request, partial(ledger.refund, request=request))
        )

    async def list_sinks(self, _request: pb.ListSinksRequest, _: Caller) -> pb.ListSinksResponse:
        configured = self._node.config.sinks.items()
        found = [
            await sinks.sink_status(self._node.pool, name, sink.topic) for name, sink in configured
        ]
        return pb.ListSinksResponse(sinks=found)

    async def replay_sink(self, request: pb.ReplaySinkRequest, _: Caller) -> pb.ReplaySinkResponse:
        if not (sink := self._node.config.sinks.get(request.name)):
            raise NotFound("sink", request.name)
        if not request.HasField("from_time"):
            raise Invalid("from_time", "is required")
        await sinks.replay(
            self._node.database, request.name, sink.topic, moment("from_time", request.from_time)
        )
        return pb.ReplaySinkResponse()
