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
from ..db.effects import WakeLines
from ..db.queries import accounts, api_keys, sinks
from ..rules.access import Access
from . import checks
from .access import Caller
from .checks import moment
from .handlers import Handlers
from .idempotency import once, request_key
from .paging import Page, Paging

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


class Admin(Handlers):
    async def create_account(self, request: pb.CreateAccountRequest, _: Caller) -> pb.Account:
        if not _ACCOUNT_ID.fullmatch(request.account_id):
            raise Invalid("account_id", f"must match {_ACCOUNT_ID.pattern}")
        terms = _terms(request.terms)
        return await accounts.put_account(
            self.node.database, request.account_id, terms, is_new=True
        )

    async def update_account(self, request: pb.UpdateAccountRequest, _: Caller) -> pb.Account:
        checks.required(request, "account_id")
        terms = _terms(request.terms)
        account = await accounts.put_account(
            self.node.database, request.account_id, terms, is_new=False
        )
        self.writer.dispatcher.publish([WakeLines(account.id)])
        return account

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
        decision: Callable[[Draft], None],
    ) -> pb.Account:
        checks.required(request, "account_id", "request_id")
        key = request_key(request.account_id, request.request_id, request)
        await once(self.writer, key, decision)
        return await accounts.get_account(self.pool, request.account_id)

    async def grant_credit(self, request: pb.GrantCreditRequest, _: Caller) -> pb.Account:
        amount = request.amount_micros
        checks.between("amount_micros", amount, 1, limits.MICROS)
        return await self._once(
            request,
            lambda draft: ledger.grant(draft, request.account_id, amount, request.request_id),
        )

    async def adjust_balance(self, request: pb.AdjustBalanceRequest, _: Caller) -> pb.Account:
        checks.required(request, "amount_micros", "reason")
        amount = request.amount_micros
        checks.between("amount_micros", amount, -limits.MICROS, limits.MICROS)
        adjusted = pb.BalanceAdjusted(
            amount_micros=amount, request_id=request.request_id, reason=request.reason
        )
        event = pb.BillingEvent(balance_adjusted=adjusted)
        return await self._once(
            request, lambda draft: ledger.move_money(draft, request.account_id, event, amount)
        )

    async def refund_charge(self, request: pb.RefundChargeRequest, _: Caller) -> pb.Account:
        checks.required(request, "model_call_id", "reason")
        if request.HasField("amount_micros"):
            checks.between("amount_micros", request.amount_micros, 1, limits.MICROS)
        return await self._once(request, partial(ledger.refund, request=request))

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
