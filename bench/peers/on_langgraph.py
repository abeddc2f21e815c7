"""LangGraph, checkpointing each step to Postgres before the next."""

import secrets

import uvloop
from driver import MODELS, POSTGRES, PROVIDER, lookup, take_loads
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool


async def main():
    each = {"autocommit": True, "row_factory": dict_row}
    async with AsyncConnectionPool(POSTGRES, max_size=20, kwargs=each) as pool:
        await (checkpoints := AsyncPostgresSaver(pool)).setup()
        provider = {"base_url": PROVIDER, "api_key": "unused", "stream_usage": True}
        agents = {
            m: create_agent(ChatOpenAI(model=m, **provider), [lookup], checkpointer=checkpoints)
            for m in MODELS
        }

        async def turn(model):
            thread = {"configurable": {"thread_id": secrets.token_hex()}}
            options = {"stream_mode": ["messages", "values"], "durability": "sync"}
            async for mode, value in agents[model].astream({"messages": "go"}, thread, **options):
                if mode == "values":
                    last = value["messages"][-1]
            return last.content

        await take_loads(turn)


uvloop.run(main())
