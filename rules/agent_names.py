"""The names of stored agents: `support` follows the latest version, and `support@3` is pinned."""

import re
from typing import NamedTuple

from ..contracts.errors import Invalid

_NAME = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63})(?:@([1-9][0-9]{0,8}))?")


class AgentName(NamedTuple):
    name: str
    # Zero means the latest.
    version: int = 0

    @classmethod
    def parse(cls, text: str, field: str = "agent_name") -> "AgentName":
        if not (found := _NAME.fullmatch(text)):
            form = "up to 64 letters, digits, dots, dashes and underscores"
            raise Invalid(
                field, f"must be {form}, such as `support` or, for a version, `support@3`"
            )
        return cls(found[1], int(found[2] or 0))

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name
