"""Turngate's shape without the product: one workflow, one activity and eleven fenced writes."""

import json
import secrets
from datetime import timedelta

import aiohttp
import asyncpg
import uvloop
from driver import POSTGRES, PROVIDER, QUEUE, TEMPORAL, take_loads
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

SCHEMA = """CREATE TABLE turns (id text PRIMARY KEY, generation int, last int);
    CREATE TABLE events (turn text, sequence int, body text, PRIMARY KEY (turn, sequence))"""
APPEND = """WITH fenced AS (
        UPDATE turns SET last = last + 1 WHERE (id, generation) = ($1, 1) RETURNING id, last)
    INSERT INTO events SELECT *, $2 FROM fenced"""


@workflow.defn
class Floor:
    @workflow.run
    async def run(self, turn_id: str, model: str) -> str:
        limit = timedelta(minutes=5)
        return await workflow.execute_activity(
            "attempt", args=[turn_id, model], start_to_close_timeout=limit
        )


async def main():
    async def keep(_):
        pass

    pool = await asyncpg.create_pool(POSTGRES, max_size=20, reset=keep)
    await pool.execute(SCHEMA)
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    temporal = await Client.connect(TEMPORAL)

    async def answer(body):
        async with http.post(f"{PROVIDER}/chat/completions", json=body) as response:
            frames = [json.loads(line[5:]) async for line in response.content if b"{" in line]
        return "".join(c["delta"].get("content", "") for frame in frames for c in frame["choices"])

    @activity.defn
    async def attempt(turn_id: str, model: str) -> str:
        body = {
            "model": model,
            "messages": [{"role": "user"}],
            "tools": [{"function": {"name": "lookup"}}],
        }
        await pool.execute(APPEND, turn_id, "claim")
        for _ in range(3):
            await pool.execute(APPEND, turn_id, "admit")
            await pool.execute(APPEND, turn_id, text := await answer(body))
            await pool.execute(APPEND, turn_id, "settle")
            body["messages"] += [{"role": "assistant", "content": text}, {"role": "tool"}]
        await pool.execute(APPEND, turn_id, "end")
        return text

    async def turn(model):
        await pool.execute("INSERT INTO turns VALUES ($1, 1, 0)", turn_id := secrets.token_hex())
        return await temporal.execute_workflow(
            Floor.run, args=[turn_id, model], id=turn_id, task_queue=QUEUE
        )

    options = {"workflow_runner": UnsandboxedWorkflowRunner(), "max_concurrent_activities": 1000}
    async with Worker(
        temporal, task_queue=QUEUE, workflows=[Floor], activities=[attempt], **options
    ):
        await take_loads(turn)


uvloop.run(main())
