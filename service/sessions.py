"""Sessions, and what is stored of them."""

from functools import partial

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message

from ..artifacts import store
from ..artifacts.bucket import StorageUnavailable, key_of
from ..contracts import limits, messages, pb
from ..contracts.errors import Invalid, NotFound, Refusal, Unavailable, WrongState
from ..contracts.history import Guidance
from ..db.queries import retention
from ..db.queries.artifacts import find_artifact
from ..db.queries.events import log_bounds
from ..db.queries.history import read_history
from ..db.queries.requests import recall
from ..db.queries.sessions import get_session, list_sessions
from ..rules import pricing
from ..rules.terms import marked_up
from ..turns import sessions
from . import checks
from .access import Caller
from .agents import check_agent, check_schemas_of, check_session
from .handlers import Handlers
from .idempotency import once, request_key
from .paging import Page, Paging

_UPDATABLE = ("agent", "title", "labels", "muted_notes")


class Sessions(Handlers):
    async def create_session(self, request: pb.CreateSessionRequest, caller: Caller) -> pb.Session:
        key = request_key(caller.account_id, request.request_id, request)
        try:
            check_agent(self.node.runtime, caller.own.access, request.agent)
            check_session(request.labels, request.muted_notes)
            checks.between("max_cost_micros", request.max_cost_micros, 0, limits.MICROS)
            await check_schemas_of(request.agent)
        except Refusal:
            # A repeat gets its first result, even if the same request would now be refused.
            if not (made := await recall(self.pool, key)):
                raise
        else:
            create = partial(sessions.create, account_id=caller.account_id, new=request)
            made = await once(self.writer, key, create)
        return await get_session(self.pool, caller.account_id, made["session_id"])

    async def get_session(self, request: pb.GetSessionRequest, caller: Caller) -> pb.Session:
        checks.required(request, "session_id")
        return await get_session(self.pool, caller.account_id, request.session_id)

    async def list_sessions(
        self, request: pb.ListSessionsRequest, caller: Caller
    ) -> Page[pb.Session]:
        paging = Paging(request, "sessions", "")
        workspace = request.workspace if request.HasField("workspace") else None
        found, has_next = await list_sessions(
            self.pool, caller.account_id, workspace, paging.after, paging.size
        )
        return paging.page([(session.id, session) for session in found], has_next)

    async def update_session(self, request: pb.UpdateSessionRequest, caller: Caller) -> pb.Session:
        checks.required(request, "session_id")
        await check_schemas_of(request.agent)
        update = partial(sessions.update, change=partial(self._change, request, caller))
        return await self.writer.change_session(request.session_id, update, caller.account_id)

    def _change(
        self, request: pb.UpdateSessionRequest, caller: Caller, session: pb.Session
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
            check_agent(self.node.runtime, caller.own.access, session.agent)

    async def delete_session(self, request: pb.DeleteSessionRequest, caller: Caller) -> None:
        checks.required(request, "session_id")
        database = self.node.database
        if not await self.writer.change_session(
            request.session_id, sessions.hide, caller.account_id
        ):
            raise WrongState("a delegate's session is deleted with the session that it works for")
        await retention.purge(database, request.session_id)
        database.background.spawn("delete objects", store.sweep(database, self.node.bucket))

    async def list_history(
        self, request: pb.ListHistoryRequest, caller: Caller
    ) -> Page[pb.HistoryItem]:
        checks.required(request, "session_id")
        paging = Paging(request, f"history {request.session_id}", 0)
        await log_bounds(self.pool, caller.account_id, request.session_id)
        found, has_next = await read_history(
            self.pool, request.session_id, paging.after, paging.size
        )
        items, token = paging.page(
            [(e.position, messages.history_item(e)) for e in found], has_next
        )
        hidden = {e.position for e in found if isinstance(e.item, Guidance) and e.item.hidden}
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
            model = marked_up(catalog.find(name), caller.own.markup_percent)
            tariff = model.tariff
            rates = tariff.prices[""].rates
            response.models.add(
                name=name,
                is_default=name == catalog.default,
                context_window=model.context_window,
                max_output_tokens=model.max_output_tokens,
                images=model.images,
                rates={
                    m: pricing.plain(pricing.with_markup(rate, tariff)) for m, rate in rates.items()
                },
                service_tiers=filter(None, tariff.prices),
                provider_tools=[t for t in model.provider_tools if access.allows_tool(config, t)],
                externally_billed=tariff.externally_billed,
            )
        return response


def _replace(target: Message, source: Message, path: str) -> None:
    """Unlike FieldMask's own merge, this clears an optional field that the source lacks."""
    name, _, rest = path.partition(".")
    if rest:
        _replace(getattr(target, name), getattr(source, name), rest)
        return
    target.ClearField(name)
    given = {field.name: value for field, value in source.ListFields() if field.name == name}
    target.MergeFrom(type(target)(**given))
