"""OpenAI Completions, for servers and base models that take only a raw prompt."""

from ..protocol import Protocol
from .request import body
from .stream import CompletionsReader

PROTOCOL = Protocol("/completions", body, CompletionsReader)
