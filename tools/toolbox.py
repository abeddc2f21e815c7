"""The tools of one turn, under the names that its model is offered."""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from ..contracts import limits, pb
from ..contracts.config import Config, Policy
from ..contracts.models import ToolSpec
from ..contracts.progress import ContextState
from ..contracts.text import head_and_tail, well_formed
from ..credentials.vault import Credential, Lacking, Unusable
from ..rules.tools import offered_name, strictest
from ..turns.claimed import ClaimedTurn
from . import builtins, overflow
from .builtins import Builtins
from .context import CredentialRefused
from .keychain import Keychain
from .mcp_pool import McpPool, Server
from .sandbox.tools import Sandbox
from .tool import ExternalTool, Tool, Unreachable

_POLICIES: dict[int, Policy] = {pb.TOOL_POLICY_ASK: "ask", pb.TOOL_POLICY_DENY: "deny"}
# What is stored for a server whose tools the model has been told are missing.
_DOWN = "unavailable"
# Servers' instructions go into every request, so they are bounded for each server and for all.
_SERVER_INSTRUCTIONS_BYTES = 8 * limits.KIB
_ALL_INSTRUCTIONS_BYTES = 32 * limits.KIB


class Toolbox:
    def __init__(
        self, pool: McpPool, keychain: Keychain, servers: list[Server], owners: Mapping[str, str]
    ) -> None:
        self.keychain = keychain
        self.tools: dict[str, Tool] = {}
        self._pool = pool
        self._servers = {server.name: server for server in servers}
        self.owners = {name: owner for name, owner in owners.items() if owner in self._servers}
        self.unavailable: dict[str, str] = {}
        # The credentials that must be asked for before any tool or model runs.
        self.lacking: list[Lacking] = []
        # By server: the id of the credential with which its tools were listed.
        self._listed_with: dict[str, str] = {}
        self._is_outdated = False
        # What the MCP servers say about using their tools, for the model's prompt.
        self.instructions = ""
        self._always: list[ToolSpec] = []
        self._loadable: list[ToolSpec] = []
        self._paging: list[ToolSpec] = []
        self._offers: dict[tuple[object, ...], tuple[list[ToolSpec], str]] = {}

    def add(self, tool: Tool, source: str, ref: pb.ToolRef | None = None) -> None:
        """An agent's policy can only tighten the operator's."""
        asked = [ref.policy, ref.tool_policies.get(tool.spec.name, 0)] if ref else []
        policy = strictest(tool.rules.policy, *(_POLICIES.get(p, "allow") for p in asked))
        shown = tool.rules.display_name or tool.spec.name
        rules = tool.rules.model_copy(update={"policy": policy, "display_name": shown})
        others = [name for name, owner in self.owners.items() if owner != source]
        name = offered_name(
            tool.spec.name,
            source,
            {*self.tools, *others} if source in self._servers else self.tools,
        )
        if source in self._servers and len(self._servers) > 1:
            self.owners[name] = source
        self.tools[name] = replace(tool, spec=replace(tool.spec, name=name), rules=rules)

    def plan_offer(self, provider_tools: int) -> None:
        """Once all are added: choose what each request offers, beside the provider's own tools."""
        specs = [tool.spec for tool in self.tools.values() if tool.rules.policy != "deny"]
        self._paging = [spec for spec in specs if spec.name == "read_artifact"]
        specs = [spec for spec in specs if spec not in self._paging]
        self._always, self._loadable = overflow.split(specs, provider_tools + 1)
        if self._loadable:
            name = offered_name("load_tools", "turngate", self.tools)
            self.tools[name] = overflow.loader(name, self._loadable)
            self._always.append(self.tools[name].spec)

    def is_loadable(self, name: str) -> bool:
        return any(spec.name == name for spec in self._loadable)

    def offer(self, state: ContextState) -> tuple[list[ToolSpec], str]:
        """What the model is offered, and the same as JSON."""
        key = (state.has_stored_output, *state.loaded_tools)
        if key not in self._offers:
            loaded = [spec for spec in self._loadable if spec.name in state.loaded_tools]
            specs = [*self._always, *loaded, *self._paging * state.has_stored_output]
            text = json.dumps([(s.name, s.description, s.parameters) for s in specs])
            self._offers = {key: (specs, text)}
        return self._offers[key]

    def collect_instructions(self) -> None:
        """From each server that has a tool which the model may call, in the order of their names."""
        allowed = {
            tool.server
            for tool in self.tools.values()
            if isinstance(tool, ExternalTool) and tool.rules.policy != "deny"
        }
        said = {
            name: well_formed(text)
            for name, server in sorted(self._servers.items())
            if name in allowed and (text := self._pool.instructions(server).strip())
        }
        share = min(_SERVER_INSTRUCTIONS_BYTES, _ALL_INSTRUCTIONS_BYTES // max(len(said), 1))
        self.instructions = "\n\n".join(
            f"## Instructions from tool server {name}\n\n{head_and_tail(text, share)}"
            for name, text in said.items()
        )

    def _connection_id(self, server: str) -> str | None:
        return self._pool.connection_id(self._servers[server])

    def after_use(self, server: str, connections: Mapping[str, str]) -> Mapping[str, str]:
        """The session's connections, once it may have state on this server's current one."""
        if connections.get(server, _DOWN) == _DOWN and (current := self._connection_id(server)):
            return {**connections, server: current}
        return connections

    def news(self, connections: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
        """What the model has yet to be told of its servers, and what to remember after that."""
        news, known = [], {}
        for name in self._servers:
            before, now = connections.get(name), self._connection_id(name)
            if name in self.unavailable:
                known[name] = _DOWN
                if before != _DOWN:
                    news.append(
                        f"Tool server {name} is unavailable ({self.unavailable[name]}), so its "
                        "tools are missing, and any state that it kept for you may be lost."
                    )
            elif before == now and now:
                known[name] = now
            elif before not in (None, _DOWN):
                news.append(
                    f"The connection to tool server {name} was restarted. Any state that it kept "
                    "for you, such as open pages, may be lost."
                )
        return news, known

    async def list_tools(self, server: Server) -> list[ExternalTool]:
        while True:
            credential = None
            try:
                if server.config.credential:
                    credential = await self.keychain.get(server.name)
                tools = await self._pool.tools(server, credential)
            except CredentialRefused:
                assert credential
                self.keychain.note_refusal(credential)
                continue
            except Lacking as lacking:
                self.lacking.append(lacking)
                return []
            except (Unreachable, Unusable) as error:
                self.unavailable[server.name] = str(error)
                return []
            if credential:
                self._listed_with[server.name] = credential.id
            return tools

    async def credential_for(self, tool: ExternalTool) -> Credential | None:
        """Raises Lacking or Unusable."""
        if not tool.credential_name:
            return None
        credential = await self.keychain.get(tool.credential_name)
        self._is_outdated |= self._listed_with.get(tool.server, credential.id) != credential.id
        return credential

    @property
    def is_outdated(self) -> bool:
        """Whether it has tools that were listed with a credential which the turn no longer uses."""
        return self._is_outdated or any(map(self.keychain.why_closed, self._listed_with))


@asynccontextmanager
async def open_toolbox(
    config: Config,
    turn: ClaimedTurn,
    own: Builtins,
    functions: Mapping[str, ExternalTool],
    pool: McpPool,
    keychain: Keychain,
    sandboxes: Mapping[str, Sandbox],
) -> AsyncIterator[Toolbox]:
    """Built-in and caller's tools keep their names. Where others collide, the later is mapped."""
    agent, session, user = own.setup.agent, turn.session, turn.row.user_name
    refs = {ref.name: ref for ref in agent.tools}
    servers = [
        Server(session.id, n, config.mcp[n], config.folder, user) for n in refs if n in config.mcp
    ]
    box = Toolbox(pool, keychain, servers, session.context.tool_owners)
    implied = {
        "delegate": agent.sub_agents,
        "ask_parent": session.delegate_name,
        "read_artifact": True,
    }
    for name in sorted(builtins.NAMES):
        if implied.get(name, name in refs):
            box.add(own.tool(name), "", refs.get(name))
    for caller_tool in agent.caller_tools:
        box.add(own.caller_tool(caller_tool), "caller", pb.ToolRef(policy=caller_tool.policy))
    for name, sandbox in sandboxes.items():
        for tool in sandbox.tools():
            box.add(tool, name, refs[name])
    for name, ref in refs.items():
        if name in functions:
            box.add(functions[name], "python", ref)
    async with AsyncExitStack() as stack:
        # All turns take their places in one order, so that no two wait for each other.
        for server in sorted(servers, key=lambda server: server.name):
            await stack.enter_async_context(pool.using(server))
        listings = await asyncio.gather(*map(box.list_tools, servers))
        for server, listed in zip(servers, listings, strict=True):
            for tool in listed:
                box.add(tool, server.name, refs[server.name])
        box.collect_instructions()
        models = own.setup.terms.models
        box.plan_offer(max(len(refs.keys() & model.provider_tools) for model in models))
        yield box
