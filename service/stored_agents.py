"""Agents that are kept under a name, in versions."""

from ..contracts import pb
from ..contracts.errors import Invalid, NotFound
from ..db.queries import agents
from ..db.queries.requests import Result
from ..rules.agent_names import AgentName
from ..turns.drafts import TreeDraft
from .access import Caller
from .agents import check_agent, check_schemas_of
from .handlers import Handlers
from .idempotency import once, request_key
from .paging import Page, Paging


def _bare_name(given: str) -> str:
    if AgentName.parse(given, "name").version:
        raise Invalid("name", "may not name a version here")
    return given


class StoredAgents(Handlers):
    async def put_agent(self, request: pb.PutAgentRequest, caller: Caller) -> pb.StoredAgent:
        account_id, name = caller.account_id, _bare_name(request.name)
        check_agent(self.node.runtime, caller.own.access, request.agent)
        await check_schemas_of(request.agent)

        def put(draft: TreeDraft) -> Result:
            version, latest = draft.read(agents.lock_latest, account_id, name)
            if latest != request.agent:
                draft.write(agents.insert(account_id, name, version := version + 1, request.agent))
            return {"version": version}

        made = await once(self.writer, request_key(account_id, request.request_id, request), put)
        return await agents.get_agent(self.pool, account_id, AgentName(name, made["version"]))

    async def get_agent(self, request: pb.GetAgentRequest, caller: Caller) -> pb.StoredAgent:
        return await agents.get_agent(
            self.pool, caller.account_id, AgentName.parse(request.name, "name")
        )

    async def list_agents(
        self, request: pb.ListAgentsRequest, caller: Caller
    ) -> Page[pb.StoredAgent]:
        paging = Paging(request, "agents", "")
        found, has_next = await agents.list_agents(
            self.pool, caller.account_id, paging.after, paging.size
        )
        return paging.page([(stored.name, stored) for stored in found], has_next)

    async def delete_agent(self, request: pb.DeleteAgentRequest, caller: Caller) -> None:
        account_id, name = caller.account_id, _bare_name(request.name)

        def delete(draft: TreeDraft) -> None:
            if draft.read(agents.lock_latest, account_id, name)[1] is None:
                raise NotFound("agent", name)
            draft.write(agents.delete(account_id, name))

        await self.writer.apply(delete)
