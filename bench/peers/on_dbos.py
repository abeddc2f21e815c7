"""pydantic-ai, made durable by DBOS on Postgres."""

import uvloop
from dbos import DBOS
from driver import POSTGRES, take_loads
from pydantic_agents import agents_with
from pydantic_ai.durable_exec.dbos import DBOSDurability

DBOS(
    config={
        "name": "bench",
        "system_database_url": POSTGRES,
        "run_admin_server": False,
        "log_level": "ERROR",
    }
)
agents = agents_with(DBOSDurability)


@DBOS.workflow()
async def turn(model: str) -> str:
    return (await agents[model].run("go")).output


async def main():
    DBOS.launch()
    await take_loads(turn)


uvloop.run(main())
