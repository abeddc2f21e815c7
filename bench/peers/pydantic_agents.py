"""A pydantic-ai agent for each model, which streams from it and stores no deltas."""

from driver import MODELS, PROVIDER, lookup, read_all
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def agents_with(durability):
    provider = OpenAIProvider(base_url=PROVIDER, api_key="unused")
    return {
        name: Agent(
            OpenAIChatModel(name, provider=provider),
            name=name,
            tools=[lookup],
            capabilities=[durability(event_stream_handler=read_all)],
        )
        for name in MODELS
    }
