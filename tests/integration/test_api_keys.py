"""Keys' names, scopes and lifetimes, and rotation."""

import json
from datetime import UTC, datetime, timedelta

from support.deployment import ADMIN_KEY
from support.waiting import refused
from turngate.service import watching


async def new_key(app, **terms):
    return app.connect((await app.as_admin("CreateApiKey", account_id="acme", **terms)).secret)


async def keys(app):
    return {key.name: key for key in (await app.as_admin("ListApiKeys", account_id="acme")).keys}


async def test_a_key_opens_only_its_scopes(app):
    turns, billing = [await new_key(app, scopes=[scope]) for scope in ("turns", "billing")]
    session = await turns.create_session()
    await session.run("go")
    assert (await app.call("GetUsage", billing)).totals[0].calls == 1
    for rpc in ("GetUsage", "SetLimit", "ListBillingEvents"):
        with refused("PERMISSION_DENIED", "`billing`"):
            await app.call(rpc, turns)
    with refused("PERMISSION_DENIED", "`turns`"):
        await app.call("ListHistory", billing, session_id=session.id)
    with refused("PERMISSION_DENIED", "`turns`"):
        await anext(billing.watch(session.id))
    with refused("INVALID_ARGUMENT", "scopes: unknown 'admin'"):
        await new_key(app, scopes=["admin"])


async def test_a_key_that_expires_is_refused_and_its_streams_end(app, monkeypatch):
    with refused("INVALID_ARGUMENT", "expire_time"):
        await new_key(app, expire_time=datetime.now(UTC))
    client = await new_key(app, name="brief", expire_time=datetime.now(UTC) + timedelta(days=1))
    session = await client.create_session()
    await session.run("go")
    await anext(stream := client.watch(session.id))
    monkeypatch.setattr(watching, "KEEP_ALIVE_SECONDS", 0)
    await app.sql("UPDATE api_keys SET expire_time = now() WHERE name = 'brief'")
    with refused("UNAUTHENTICATED", "expired"):
        await session.get()
    with refused("UNAUTHENTICATED"):
        async for _ in stream:
            pass


async def test_the_commands_name_a_key_and_show_its_last_use(app):
    options = ["--name", "reports", "--scope", "billing", "--expires", "2100-01-01"]
    _, secret, _ = await app.cli("keys", "create", "acme", *options)
    assert not (await keys(app))["reports"].HasField("last_used_time")
    await app.call("GetUsage", app.connect(secret.strip()))
    _, listing, _ = await app.cli("keys", "list", "acme", "--format", "json")
    [key] = [key for key in json.loads(listing) if key["name"] == "reports"]
    assert (key["scopes"], key["expires"]) == ("billing", "2100-01-01T00:00:00Z")
    assert key["last_used"] and list((await keys(app))[""].scopes) == ["turns", "billing"]


async def test_two_admin_keys_work_during_a_rotation(app):
    new = "the next admin key of the tests"
    node = await app.start_node("api", admin_key=new, previous_admin_key=ADMIN_KEY)
    for key in (new, ADMIN_KEY):
        assert (
            await app.call("ListAccounts", app.connect(key, f"127.0.0.1:{node.api_port}"))
        ).accounts
    with refused("UNAUTHENTICATED"):
        await app.call("ListAccounts", app.connect(new))
