"""pydantic-ai, made durable by Temporal. Without the workflow sandbox it is at its cheapest."""

import secrets

import uvloop
from driver import QUEUE, TEMPORAL, take_loads
from pydantic_agents import agents_with
from pydantic_ai.durable_exec.temporal import (
    PydanticAIPlugin,
    PydanticAIWorkflow,
    TemporalDurability,
)
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

agents = agents_with(TemporalDurability)


@workflow.defn
class AgentRun(PydanticAIWorkflow):
    __pydantic_ai_agents__ = tuple(agents.values())

    @workflow.run
    async def run(self, model: str) -> str:
        return (await agents[model].run("go")).output


async def main():
    temporal = await Client.connect(TEMPORAL, plugins=[PydanticAIPlugin()])

    def turn(model):
        return temporal.execute_workflow(
            AgentRun.run, model, id=secrets.token_hex(), task_queue=QUEUE
        )

    async with Worker(
        temporal,
        task_queue=QUEUE,
        workflows=[AgentRun],
        workflow_runner=UnsandboxedWorkflowRunner(),
    ):
        await take_loads(turn)


uvloop.run(main())
