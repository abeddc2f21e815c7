"""Putting, listing and deleting credentials. Nothing here returns or quotes a secret."""

import asyncio
from contextlib import suppress

from ..contracts import limits, pb
from ..contracts.config import McpConfig, ToolSource
from ..contracts.errors import AlreadyExists, Denied, Invalid, NotFound, WrongState
from ..contracts.ids import new_id
from ..credentials.oauth import TOKEN
from ..credentials.refreshing import MARGIN
from ..credentials.sealing import Contents, Unreadable
from ..db.queries import credentials
from ..db.queries.credentials import CredentialRow, Kind, Slot
from ..process.runtime import Runtime
from ..rules.access import Access
from ..turns.credentials import announce
from . import checks
from .access import Caller
from .handlers import Handlers
from .paging import Page, Paging

# How long PutCredential waits for the turns that waited for it to be woken.
_ANNOUNCE_SECONDS = 5


class Credentials(Handlers):
    async def put_credential(
        self, request: pb.PutCredentialRequest, caller: Caller
    ) -> pb.Credential:
        if not (keys := self.node.vault.keys).ids:
            raise WrongState(
                "credentials cannot be stored, because the operator has not set TURNGATE_SECRET_KEYS"
            )
        checks.required(request, "name")
        source = _source(self.node.runtime, caller.own.access, request.name)
        _check_owner(request, source)
        kind, contents = _contents(request, source)
        slot = Slot(caller.account_id, request.user, request.name)
        expires = checks.moment(request.oauth, "expire_time")
        if expires and expires.year < 1970:
            raise Invalid("oauth.expire_time", "is not a valid time")
        row = await credentials.put(
            *(self.node.database, slot, new_id("cred"), request.request_id),
            *(kind, keys.seal(slot, contents), expires, expires and expires - MARGIN),
        )
        # Once its tokens have been refreshed, there is nothing left to compare a repeat with.
        with suppress(Unreadable):
            if not row.version and keys.open(slot, row.sealed) != contents:
                raise AlreadyExists(
                    f"request_id {request.request_id!r} was used for another secret"
                )

        # If this process dies first, a worker finishes it.
        waking = self.node.database.background.spawn(
            "announce a credential", announce(self.writer, slot), account_id=slot.account_id
        )
        await asyncio.wait([waking], timeout=_ANNOUNCE_SECONDS)
        return _message(row)

    async def list_credentials(
        self, request: pb.ListCredentialsRequest, caller: Caller
    ) -> Page[pb.Credential]:
        paging = Paging(request, "credentials", "")
        after = Slot(caller.account_id, request.user, paging.after)
        rows = await credentials.of_user(self.pool, after, paging.size + 1)
        return paging.page([(row.slot.name, _message(row)) for row in rows])

    async def delete_credential(self, request: pb.DeleteCredentialRequest, caller: Caller) -> None:
        checks.required(request, "name")
        if not await credentials.delete(
            self.pool, Slot(caller.account_id, request.user, request.name)
        ):
            raise NotFound("credential", request.name)


def _message(row: CredentialRow) -> pb.Credential:
    message = pb.Credential(
        name=row.slot.name, user=row.slot.user, kind=row.kind, revoked=row.is_revoked
    )
    message.create_time.FromDatetime(row.create_time)
    if row.expire_time:
        message.expire_time.FromDatetime(row.expire_time)
    return message


def _source(runtime: Runtime, access: Access, name: str) -> ToolSource | None:
    """None for a provider. An error lists only what the account may use."""
    config, catalog = runtime.config, runtime.catalog
    if source := config.credential_source(name):
        if not access.allows_tool(config, name):
            raise Denied(f"name: the account has no access to tool {name!r}")
        return source
    models = filter(None, [*catalog.names, catalog.default, config.title_model])
    used = {catalog.find(model).provider for model in models if access.allows_model(config, model)}
    providers = [
        each
        for each, provider in catalog.providers.items()
        if provider.takes_customer_keys and (each in used or not config.models)
    ]
    if name in providers:
        return None
    tools = filter(config.credential_source, [*config.tools, *config.mcp])
    choices = ", ".join([*(tool for tool in tools if access.allows_tool(config, tool)), *providers])
    raise Invalid(
        "name",
        f"{name!r} is no MCP server, tool or provider that takes a credential; "
        + (f"use {choices}" if choices else "none is configured to"),
    )


def _check_owner(request: pb.PutCredentialRequest, source: ToolSource | None) -> None:
    if source and source.credential == "user" and not request.user:
        raise Invalid(
            "user", f"is required, because {request.name} takes each user's own credential"
        )
    if request.user and not (source and source.credential == "user"):
        raise Invalid(
            "user", f"must be empty, because {request.name} takes the account's credential"
        )


def _contents(request: pb.PutCredentialRequest, source: ToolSource | None) -> tuple[Kind, Contents]:
    is_http_server = isinstance(source, McpConfig) and bool(source.url)
    if not request.HasField("oauth"):
        if not (secret := request.secret.strip()):
            raise Invalid("secret", "is required, or else `oauth`")
        if not source or is_http_server:
            _token("secret", secret)
        return "secret" if source else "provider_key", Contents(secret)
    if not source:
        raise Invalid("oauth", "a provider takes only a `secret`")
    given = request.oauth
    if given.refresh_token and not (source.token_url or is_http_server):
        raise Invalid("oauth.refresh_token", f"cannot be used: {request.name} has no `token_url`")
    optional = {
        field: _token(f"oauth.{field}", value)
        for field in ("refresh_token", "client_id", "client_secret")
        if (value := getattr(given, field))
    }
    return "oauth", Contents(_token("oauth.access_token", given.access_token), **optional)


def _token(field: str, given: str) -> str:
    if not TOKEN.fullmatch(token := given.strip()):
        raise Invalid(
            field, f"must be 1 to {limits.SECRET_BYTES} printable ASCII characters on one line"
        )
    return token
