"""Every operation of the API, behind the checks that no transport may leave out."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from ..contracts.v1 import admin_service_pb2, billing_service_pb2, turn_service_pb2
from ..process.node import Node
from . import checks
from .access import Authenticator, Caller
from .actions import Actions
from .admin import Admin
from .billing import Billing
from .sessions import Sessions
from .turns import Turns
from .watching import Watching


@dataclass(frozen=True, slots=True)
class Operation:
    descriptor: MethodDescriptor
    _handle: Callable[..., Any]

    def authorise(self, caller: Caller) -> None:
        """A transport may ask this early, so as not to read a request that it would refuse."""
        caller.require_service(self.descriptor.containing_service.name)

    def __call__(self, request: Message, caller: Caller, *encode: Callable[[Any], bytes]) -> Any:
        """An awaitable response. A stream takes a function that encodes responses, and yields bytes."""
        self.authorise(caller)
        checks.plain_fields(request)
        return self._handle(request, caller, *encode)


def operations(node: Node, authenticator: Authenticator) -> dict[str, Operation]:
    """By the names of their RPCs. `StartTurn` is served by the method `start_turn`."""
    owners = [
        *(Sessions(node), Turns(node), Actions(node), Admin(node)),
        *(Watching(node, authenticator), Billing(node, authenticator)),
    ]
    found = {}
    for module in (turn_service_pb2, billing_service_pb2, admin_service_pb2):
        [service] = module.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
            [handle] = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
            found[method.name] = Operation(method, handle)
    return found
