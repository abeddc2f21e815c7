"""Every operation of the API, behind the checks that no transport may leave out."""

import re
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from ..contracts.v1 import admin_service_pb2, billing_service_pb2, turn_service_pb2
from ..process.node import Node
from . import checks
from .access import Authenticator, Caller
from .actions import Actions
from .admin import Admin
from .billing import Billing
from .chats import Chats
from .conversations import Conversations
from .credentials import Credentials
from .files import Files
from .finding import Finding
from .paging import Page
from .polling import Polling
from .refused_tries import RefusedTries
from .responses import Responses
from .schedules import Schedules
from .session_tokens import ALLOWED_RPCS, SessionTokens, confine, redacted
from .sessions import Sessions
from .stored_agents import StoredAgents
from .turns import Turns
from .users import Users
from .watching import Encode, Watching

_GROUPS = (
    Sessions,
    SessionTokens,
    Turns,
    Finding,
    Files,
    Schedules,
    StoredAgents,
    Users,
    Credentials,
    Actions,
    Polling,
    Watching,
    Billing,
    Admin,
)


@dataclass(frozen=True, slots=True)
class Operation:
    descriptor: MethodDescriptor
    _handle: Callable[..., Any]
    _node: Node

    def authorise(self, caller: Caller) -> None:
        """A transport may ask this early, so as not to read a request that it would refuse."""
        if not (caller.token and self.descriptor.name in ALLOWED_RPCS):
            caller.require_service(self.descriptor.containing_service.name)

    async def call(self, request: Message, caller: Caller) -> Message:
        await self._check(request, caller)
        response = self._wrapped(await self._handle(request, caller))
        return redacted(response) if caller.token else response

    def _wrapped(self, result: object) -> Message:
        kind = self.descriptor.output_type
        if isinstance(result, Message) and result.DESCRIPTOR is kind:
            return result
        response = GetMessageClass(kind)
        if result is None:
            return response()
        [field] = [field.name for field in kind.fields if field.message_type]
        if isinstance(result, Page):
            return response(**{field: result.entries, "next_page_token": result.next_token})
        return response(**{field: result})

    async def stream(
        self, request: Message, caller: Caller, encode: Encode
    ) -> AsyncGenerator[bytes, None]:
        await self._check(request, caller)
        shown: Encode = (lambda response: encode(redacted(response))) if caller.token else encode
        responses: AsyncGenerator[bytes, None] = self._handle(request, caller, shown)
        return responses

    async def _check(self, request: Message, caller: Caller) -> None:
        self.authorise(caller)
        checks.plain_fields(request)
        if caller.token:
            await confine(self._node.pool, request, caller.account_id, caller.token)


class Service:
    """All that the transports of one process can ask for."""

    def __init__(self, node: Node) -> None:
        self.authenticator = authenticator = Authenticator(node)
        # By the names of their RPCs.
        self.operations: dict[str, Operation] = {}
        # These have no RPC. A transport must see that their caller has the scope for turns.
        self.responses = Responses(node, authenticator)
        self.conversations = Conversations(node, authenticator)
        self.chats = Chats(node, authenticator)
        self.refused_tries = RefusedTries(node.database)
        owners = [group(node, authenticator) for group in _GROUPS]
        for module in (turn_service_pb2, billing_service_pb2, admin_service_pb2):
            [service] = module.DESCRIPTOR.services_by_name.values()
            for method in service.methods:
                name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
                [handle] = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
                self.operations[method.name] = Operation(method, handle, node)
