"""Which of the operator's models and tools an account may use."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..contracts import pb
from ..contracts.config import Config


@dataclass(frozen=True, slots=True)
class Access:
    """An empty list allows all that are not restricted. Any other allows exactly what it names."""

    models: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()

    def allows_model(self, config: Config, name: str) -> bool:
        if self.models:
            return name in self.models
        if (model := config.models.get(name)) is None:
            return True
        return not (model.externally_billed if model.restricted is None else model.restricted)

    def allows_tool(self, config: Config, name: str) -> bool:
        """Names that the configuration does not have, such as the built-in tools', are allowed."""
        sources = [
            each[name] for each in (config.tools, config.mcp, config.sandboxes) if name in each
        ]
        is_providers = any(name in model.provider_tools for model in config.models.values())
        if self.tools and (sources or is_providers):
            return name in self.tools
        return not any(source.restricted for source in sources)

    def first_denial(self, config: Config, default_model: str, agent: pb.Agent) -> str | None:
        """What the agent or any of its sub-agents names that is not allowed, with its field."""
        for path, member in agent_tree(agent):
            models = [("model", member.model or default_model)]
            models += [
                ("fallback_models", name or default_model) for name in member.fallback_models
            ]
            models += [("summary_model", member.summary_model)] if member.summary_model else []
            for field, name in models:
                if name and not self.allows_model(config, name):
                    return f"{path}.{field}: the account has no access to model {name[:100]!r}"
            for index, ref in enumerate(member.tools):
                if not self.allows_tool(config, ref.name):
                    return f"{path}.tools[{index}]: the account has no access to tool {ref.name!r}"
        return None


def agent_tree(agent: pb.Agent, path: str = "agent") -> Iterator[tuple[str, pb.Agent]]:
    """An agent and its sub-agents at every level, each with the path of its field."""
    yield path, agent
    for index, sub in enumerate(agent.sub_agents):
        yield from agent_tree(sub.agent, f"{path}.sub_agents[{index}].agent")
