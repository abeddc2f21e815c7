"""Work that stays in flight while a test disturbs its worker."""

from turngate.testing import Call, Reply

from .waiting import until


async def in_a_tool(app, *later):
    """A turn whose tool runs until the file `go` exists, with further calls behind it."""
    log = app.folder / "effects"
    slow = Call("effect", {"log": str(log), "wait_for": str(app.folder / "go")})
    app.sim.script(Reply(calls=[slow, *later]), "Done")
    run = await (await app.session("effect")).start("go")
    await until(log.exists)
    return run


async def leases_pass(app, count):
    """Until every worker has been seen this many leases from now."""
    [[start]] = await until(lambda: app.sql("SELECT now()"), ignoring=Exception)
    query = "SELECT FROM workers HAVING bool_and(seen_time > $1::timestamptz + $2 * lease)"
    await until(lambda: app.sql(query, start, count), ignoring=Exception)
