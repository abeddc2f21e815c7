"""TurnService: sessions, and what is stored of them."""

from functools import partial

from google.protobuf.field_mask_pb2 import FieldMask
from google.protobuf.message import Message

from ..artifacts import store
from ..artifacts.bucket import StorageUnavailable, key_of
from ..contracts import limits, messages, pb
from ..contracts.errors import Invalid, NotFound, Refusal, Unavailable, WrongState
from ..contracts.history import Note
from ..db import retention, sessions
from ..db.artifacts import find_artifact
from ..db.history import read_history
from ..db.requests import Result, once, recall
from ..db.transaction import Transaction
from ..rules import plans, pricing
from . import checks, paging
from .access import Caller, request_key
from .agents import check_agent, check_schemas_of, check_session
from .backend import Backend

_UPDATABLE = ("agent", "title", "labels", "muted_notes")


class Sessions:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def create_session(
        self, request: pb.CreateSessionRequest, caller: Caller
    ) -> pb.CreateSessionResponse:
        async def create(tx: Transaction) -> Result:
            return await sessions.create_session(tx, caller.account_id, request)

        key = request_key(caller.account_id, request.request_id, request)
        try:
            check_agent(self._backend, caller.own.access, request.agent)
            check_session(request.labels, request.muted_notes)
            checks.between("max_cost_micros", request.max_cost_micros, 0, limits.MICROS)
            await check_schemas_of(request.agent)
        except Refusal:
            # A repeat gets its first result, even if the same request would now be refused.
            if not (made := await recall(self._backend.pool, key)):
                raise
        else:
            made = await once(self._backend.database, key, create)
        session = await sessions.get_session(
            self._backend.pool, caller.account_id, made["session_id"]
        )
        return pb.CreateSessionResponse(session=session)

    async def get_session(
        self, request: pb.GetSessionRequest, caller: Caller
    ) -> pb.GetSessionResponse:
        checks.required(request, "session_id")
        session = await sessions.get_session(
            self._backend.pool, caller.account_id, request.session_id
        )
        return pb.GetSessionResponse(session=session)

    async def list_sessions(
        self, request: pb.ListSessionsRequest, caller: Caller
    ) -> pb.ListSessionsResponse:
        size = paging.page_size(request.page_size)
        before = paging.position("sessions", request.page_token, "")
        workspace = request.workspace if request.HasField("workspace") else None
        found, has_next = await sessions.list_sessions(
            self._backend.pool, caller.account_id, workspace, before, size
        )
        page, token = paging.page("sessions", [(s.id, s) for s in found], size, has_next)
        return pb.ListSessionsResponse(sessions=page, next_page_token=token)

    async def update_session(
        self, request: pb.UpdateSessionRequest, caller: Caller
    ) -> pb.UpdateSessionResponse:
        checks.required(request, "session_id")
        await check_schemas_of(request.agent)
        change = partial(self._change, request, caller)
        session = await sessions.update_session(
            self._backend.database, caller.account_id, request.session_id, change
        )
        return pb.UpdateSessionResponse(session=session)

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
            check_agent(self._backend, caller.own.access, session.agent)

    async def delete_session(
        self, request: pb.DeleteSessionRequest, caller: Caller
    ) -> pb.DeleteSessionResponse:
        checks.required(request, "session_id")
        database = self._backend.database
        if not await retention.hide_session(database, caller.account_id, request.session_id):
            raise WrongState("a delegate's session is deleted with the session that it works for")
        await retention.purge(database, request.session_id)
        database.background.spawn("delete objects", store.sweep(database, self._backend.bucket))
        return pb.DeleteSessionResponse()

    async def list_history(
        self, request: pb.ListHistoryRequest, caller: Caller
    ) -> pb.ListHistoryResponse:
        checks.required(request, "session_id")
        pool, scope = self._backend.pool, f"history {request.session_id}"
        size = paging.page_size(request.page_size)
        after = paging.position(scope, request.page_token, 0)
        await sessions.log_bounds(pool, caller.account_id, request.session_id)
        entries, has_next = await read_history(pool, request.session_id, after, size)
        page, token = paging.page(
            scope, [(e.position, messages.history_item(e)) for e in entries], size, has_next
        )
        hidden = {e.position for e in entries if isinstance(e.item, Note) and e.item.hidden}
        shown = [item for item in page if item.position not in hidden]
        return pb.ListHistoryResponse(items=shown, next_page_token=token)

    async def get_artifact(
        self, request: pb.GetArtifactRequest, caller: Caller
    ) -> pb.GetArtifactResponse:
        checks.required(request, "artifact_id")
        receipt = await find_artifact(self._backend.pool, caller.account_id, request.artifact_id)
        if receipt is None:
            raise NotFound("artifact", request.artifact_id)
        response = pb.GetArtifactResponse(artifact=messages.artifact(receipt))
        bucket, key = self._backend.bucket, key_of(caller.account_id, receipt.id)
        try:
            if not receipt.unavailable_reason and await bucket.exists(key):
                response.url = await bucket.url(key)
            else:
                response.artifact.unavailable_reason = receipt.unavailable_reason or "missing"
        except StorageUnavailable:
            raise Unavailable("artifact storage is unavailable; try again") from None
        return response

    async def list_models(self, _: pb.ListModelsRequest, caller: Caller) -> pb.ListModelsResponse:
        catalog, response = self._backend.catalog, pb.ListModelsResponse()
        access, config = caller.own.access, self._backend.config
        for name in dict.fromkeys(filter(None, [*catalog.names, catalog.default])):
            if not access.allows_model(config, name):
                continue
            model = plans.marked_up(catalog.find(name), caller.own.markup_percent)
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
