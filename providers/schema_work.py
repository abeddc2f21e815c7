"""Keeping the work of fitting large schemas to a vendor off the event loop."""

from collections.abc import Callable
from typing import TypeVar

from ..contracts import limits
from ..contracts.errors import TooCostly
from ..contracts.models import FailureClass, ModelRequest, ProviderFailure
from ..isolation import helpers
from .protocol import encode

T = TypeVar("T")

# Fitting takes linear time, and for this much a few milliseconds.
_SMALL_BYTES = 4 * limits.KIB


async def with_schemas_of(request: ModelRequest, work: Callable[..., T], *arguments: object) -> T:
    """Do work that fits the request's schemas. Raises ProviderFailure."""
    schemas = [request.output_schema, *(tool.parameters for tool in request.tools)]
    if len(encode(schemas)) <= _SMALL_BYTES:
        return work(*arguments)
    try:
        return await helpers.run(work, *arguments, cpu_seconds=limits.SCHEMA_CHECK_SECONDS)
    except TooCostly as error:
        message = f"the agent's schemas cannot be fitted to the provider: {error}"
        raise ProviderFailure(FailureClass.REJECTED, message, refused=True) from None
