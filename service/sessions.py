"""Sessions, and what is stored of them."""

from functools import partial

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message

from ..artifacts import store
from ..artifacts.bucket import key_of
from ..contracts import limits, messages, pb
from ..contracts.errors import Invalid, NotFound, StorageUnavailable, Unavailable, WrongState
from ..contracts.ids import new_id
from ..db.queries import retention
from ..db.queries.agents import get_agent
from ..db.queries.artifacts import find_artifact
from ..db.queries.events import log_bounds
from ..db.queries.history import read_backwards, read_history
from ..db.queries.requests import Result, recall
from ..db.queries.sessions import get_session
from ..process.node import Node
from ..rules import pricing
from ..rules.agent_names import AgentName
from ..turns import forks, sessions
from ..turns.drafts import TreeDraft
from . import checks, imports
from .access import Caller
from .agents import check_agent, check_schemas_of, check_session
from .handlers import Handlers
from .idempotency import Decision, once_checked, request_key
from .paging import Page, Paging

_UPDATABLE = ("agent", "agent_name", "title", "labels", "muted_notes")
_WithAgent = pb.CreateSessionRequest | pb.ForkSessionRequest | pb.UpdateSessionRequest


class Sessions(Handlers):
    async def _agent_of(self, request: _WithAgent, caller: Caller) -> pb.Agent:
        """The one that the request gives or names. Only its schemas have been checked."""
        if not request.agent_name:
            await check_schemas_of(request.agent)
            return request.agent
        if request.agent.ByteSize():
            raise Invalid(
                "agent_name", "cannot go with `agent`; put its settings in the stored agent"
            )
        return (
            await get_agent(self.pool, caller.account_id, AgentName.parse(request.agent_name))
        ).agent

    async def create_session(self, request: pb.CreateSessionRequest, caller: Caller) -> pb.Session:
        key = request_key(caller.account_id, request.request_id, request)
        # Nothing is uploaded for a repeat.
        made = await recall(self.pool, key) if request.history else None
        if not made:
            async with self.node.store(caller.account_id, new_id("ses")).provisional() as uploads:
                made = await once_checked(
                    self.writer, key, self._creation(request, caller, uploads)
                )
        return await get_session(self.pool, caller.account_id, made["session_id"])

    async def _creation(
        self, request: pb.CreateSessionRequest, caller: Caller, uploads: store.Store
    ) -> Decision:
        check_session(request.labels, request.muted_notes)
        checks.between("max_cost_micros", request.max_cost_micros, 0, limits.MICROS)
        agent = await self._agent_of(request, caller)
        check_agent(self.node.runtime, caller.own.access, agent)
        given = ("agent_name", "workspace", "user", "title", "labels", "muted_notes")
        new = pb.Session(
            id=uploads.root_session_id,
            agent=agent,
            **{name: getattr(request, name) for name in given},
        )
        history = await imports.read_history(uploads, request.history)
        ceiling = request.max_cost_micros if request.HasField("max_cost_micros") else None

        def create(draft: TreeDraft) -> Result:
            uploads.adopt(draft)
            return sessions.create(
                draft,
                caller.account_id,
                new,
                history,
                wants_title=request.generate_title,
                max_cost_micros=ceiling,
            )

        return create

    async def fork_session(self, request: pb.ForkSessionRequest, caller: Caller) -> pb.Session:
        checks.required(request, "session_id")
        key = request_key(caller.account_id, request.request_id, request)
        made = await once_checked(
            self.writer, key, self._forking(request, caller), request.session_id
        )
        return await get_session(self.pool, caller.account_id, made["session_id"])

    async def _forking(self, request: pb.ForkSessionRequest, caller: Caller) -> Decision:
        check_session(request.labels, ())
        agent = None
        if request.HasField("agent") or request.agent_name:
            check_agent(
                self.node.runtime, caller.own.access, agent := await self._agent_of(request, caller)
            )

        def change(fork: pb.Session) -> None:
            if agent is not None:
                fork.agent.CopyFrom(agent)
                fork.agent_name = request.agent_name
            for name in ("title", "labels"):
                if getattr(request, name):
                    _replace(fork, request, name)

        return lambda draft: forks.fork(
            draft.session(request.session_id), request.before_turn_id, change
        )

    async def get_session(self, request: pb.GetSessionRequest, caller: Caller) -> pb.Session:
        checks.required(request, "session_id")
        return await get_session(self.pool, caller.account_id, request.session_id)

    async def update_session(self, request: pb.UpdateSessionRequest, caller: Caller) -> pb.Session:
        checks.required(request, "session_id")
        change = partial(self._change, request, await self._agent_of(request, caller), caller)
        update = partial(sessions.update, change=change)
        await self.writer.change_session(request.session_id, update, caller.account_id)
        return await get_session(self.pool, caller.account_id, request.session_id)

    def _change(
        self, request: pb.UpdateSessionRequest, agent: pb.Agent, caller: Caller, session: pb.Session
    ) -> None:
        given = [field.name for field, _ in request.ListFields() if field.name in _UPDATABLE]
        paths = dict.fromkeys(request.update_mask.paths or given)
        for path in paths:
            is_known = FieldMask(paths=[path]).IsValidForDescriptor(pb.Session.DESCRIPTOR)
            if not is_known or path.partition(".")[0] not in _UPDATABLE:
                raise Invalid(
                    "update_mask", f"{path[:100]!r} is not within {', '.join(_UPDATABLE)}"
                )
            _replace(session, request, path)
        check_session(session.labels, session.muted_notes)
        if any(path.startswith("agent") for path in paths):
            if "agent_name" in paths and request.agent_name:
                session.agent.CopyFrom(agent)
            else:
                session.agent_name = ""
            check_agent(self.node.runtime, caller.own.access, session.agent)

    async def delete_session(self, request: pb.DeleteSessionRequest, caller: Caller) -> None:
        checks.required(request, "session_id")
        if not await self.writer.change_session(
            request.session_id, sessions.hide, caller.account_id
        ):
            raise WrongState("a delegate's session is deleted with the session that it works for")
        await purge(self.node, request.session_id)

    async def list_history(
        self, request: pb.ListHistoryRequest, caller: Caller
    ) -> Page[pb.HistoryItem]:
        checks.required(request, "session_id")
        session_id = request.session_id
        if request.newest_first:
            paging, read = Paging(request, f"history backwards {session_id}", 2**62), read_backwards
        else:
            paging, read = Paging(request, f"history {session_id}", 0), read_history
        await log_bounds(self.pool, caller.account_id, session_id)
        found, has_next = await read(self.pool, session_id, paging.after, paging.size)
        items, token = paging.page(
            [(e.position, messages.history_item(e)) for e in found], has_next
        )
        hidden = {e.position for e in found if e.is_hidden}
        return Page([item for item in items if item.position not in hidden], token)

    async def get_artifact(
        self, request: pb.GetArtifactRequest, caller: Caller
    ) -> pb.GetArtifactResponse:
        checks.required(request, "artifact_id")
        artifact = await find_artifact(self.pool, caller.account_id, request.artifact_id)
        if artifact is None:
            raise NotFound("artifact", request.artifact_id)
        response = pb.GetArtifactResponse(artifact=messages.artifact(artifact))
        bucket, key = self.node.bucket, key_of(caller.account_id, artifact.id)
        try:
            if not artifact.unavailable_reason and await bucket.exists(key):
                response.url = await bucket.url(key)
            else:
                response.artifact.unavailable_reason = artifact.unavailable_reason or "missing"
        except StorageUnavailable:
            raise Unavailable("artifact storage is unavailable; try again") from None
        return response

    async def list_models(self, _: pb.ListModelsRequest, caller: Caller) -> pb.ListModelsResponse:
        catalog, response = self.node.runtime.catalog, pb.ListModelsResponse()
        access, config = caller.own.access, self.node.config
        for name in dict.fromkeys(filter(None, [*catalog.names, catalog.default])):
            if not access.allows_model(config, name):
                continue
            model = caller.own.payer.version_of(catalog.find(name))
            tariff = model.tariff
            rates = pricing.standard_rates(tariff)
            response.models.add(
                name=name,
                is_default=name == catalog.default,
                context_window=model.context_window,
                max_output_tokens=model.max_output_tokens,
                images=model.images,
                pdfs=model.pdfs,
                rates={meter: pricing.plain(rate) for meter, rate in rates.items()},
                service_tiers=filter(None, tariff.prices),
                provider_tools=[t for t in model.provider_tools if access.allows_tool(config, t)],
                externally_billed=tariff.externally_billed,
            )
        return response


async def purge(node: Node, session_id: str) -> None:
    """Remove a session that has been hidden."""
    await retention.purge(node.database, session_id)
    node.database.background.spawn("delete objects", store.sweep(node.database, node.bucket))


def _replace(target: Message, source: Message, path: str) -> None:
    """Unlike FieldMask's own merge, this clears an optional field that the source lacks."""
    name, _, rest = path.partition(".")
    if rest:
        _replace(getattr(target, name), getattr(source, name), rest)
        return
    target.ClearField(name)
    given = {field.name: value for field, value in source.ListFields() if field.name == name}
    target.MergeFrom(type(target)(**given))
