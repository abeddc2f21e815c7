"""Anthropic Messages."""

from ..protocol import Protocol
from .request import API_VERSION, beta_headers, body, headers
from .stream import MessagesReader

__all__ = ["API_VERSION", "PROTOCOL"]

PROTOCOL = Protocol("/messages", body, MessagesReader, headers, beta_headers)
