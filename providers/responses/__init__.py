"""OpenAI Responses, whichever transport carries it."""

from ..protocol import Protocol
from .request import body, step_input
from .stream import ResponsesReader

__all__ = ["PROTOCOL", "step_input"]

PROTOCOL = Protocol("/responses", body, ResponsesReader)
