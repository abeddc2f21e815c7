"""What each group of operations starts from."""

from ..process.node import Node
from .access import Authenticator


class Handlers:
    """A method serves the RPC of its name. It may return just the resource or `Page` to respond with."""

    def __init__(self, node: Node, authenticator: Authenticator) -> None:
        self.node, self.authenticator = node, authenticator
        self.pool, self.writer = node.pool, node.writer
