"""Chat Completions. Every dialect's frames are understood; the dialect shapes only the request."""

from ..protocol import Protocol
from .request import body
from .stream import ChatReader

PROTOCOL = Protocol("/chat/completions", body, ChatReader)
