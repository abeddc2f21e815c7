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
from .finding import Finding
from .paging import Page
from .sessions import Sessions
from .stored_agents import StoredAgents
from .turns import Turns
from .users import Users
from .watching import Encode, Watching


@dataclass(frozen=True, slots=True)
class Operation:
    descriptor: MethodDescriptor
    _handle: Callable[..., Any]

    def authorise(self, caller: Caller) -> None:
        """A transport may ask this early, so as not to read a request that it would refuse."""
        caller.require_service(self.descriptor.containing_service.name)

    async def call(self, request: Message, caller: Caller) -> Message:
        self._check(request, caller)
        result, kind = await self._handle(request, caller), self.descriptor.output_type
        if isinstance(result, Message) and result.DESCRIPTOR is kind:
            return result
        response = GetMessageClass(kind)
        if result is None:
            return response()
        [field] = [field.name for field in kind.fields if field.message_type]
        if isinstance(result, Page):
            return response(**{field: result.entries, "next_page_token": result.next_token})
        return response(**{field: result})

    def stream(
        self, request: Message, caller: Caller, encode: Encode
    ) -> AsyncGenerator[bytes, None]:
        self._check(request, caller)
        responses: AsyncGenerator[bytes, None] = self._handle(request, caller, encode)
        return responses

    def _check(self, request: Message, caller: Caller) -> None:
        self.authorise(caller)
        checks.plain_fields(request)


def operations(node: Node, authenticator: Authenticator) -> dict[str, Operation]:
    """By the names of their RPCs."""
    groups = (Sessions, Turns, Finding, StoredAgents, Users, Actions, Watching, Billing, Admin)
    owners = [group(node, authenticator) for group in groups]
    found = {}
    for module in (turn_service_pb2, billing_service_pb2, admin_service_pb2):
        [service] = module.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
            [handle] = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
            found[method.name] = Operation(method, handle)
    return found
