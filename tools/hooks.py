"""Hooks: an operator's plugins, which watch turns and can step in.

Subclass `Hook`, override what you need, and name the class under `[hooks]`. A method may be run
again for the same moment after a crash.
"""

from dataclasses import dataclass

from ..contracts import pb


@dataclass(frozen=True, slots=True)
class TurnInfo:
    account_id: str
    session_id: str
    turn_id: str
    workspace: str
    user: str
    model: str
    # Model calls that the turn has finished.
    steps: int


@dataclass(frozen=True, slots=True)
class Guide:
    """Tell the model this before its next call, if there is one."""

    text: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Cancel the turn."""

    reason: str


@dataclass(frozen=True, slots=True)
class Cut:
    """Discard this model call and ask again. If the turn's nudge is spent, cancel the turn."""

    reason: str


@dataclass(frozen=True, slots=True)
class Deny:
    """Refuse this tool call or input."""

    reason: str


@dataclass(frozen=True, slots=True)
class Ask:
    """Have a person approve this tool call."""

    reason: str


class Hook:
    async def before_turn(self, turn: TurnInfo, input: pb.InputTaken) -> Guide | Deny | Stop | None:
        """For each input, steering too, before a model sees it. If this raises or times out, it is denied."""
        return None

    async def before_model(self, turn: TurnInfo) -> Guide | Stop | None:
        return None

    async def on_stream(self, turn: TurnInfo, text: str) -> Guide | Cut | Stop | None:
        """`text` is all that the call has streamed, reasoning too. At most ten times a second."""
        return None

    async def after_model(
        self, turn: TurnInfo, text: str, calls: list[pb.ToolCall]
    ) -> Guide | Cut | Stop | None:
        """Before the step is committed."""
        return None

    async def before_tool(
        self, turn: TurnInfo, call: pb.ToolCall
    ) -> Guide | Ask | Deny | Stop | None:
        """None leaves the call to its policy. If this raises or times out, the call is denied."""
        return None

    async def after_tool(
        self, turn: TurnInfo, call: pb.ToolCall, result: pb.ToolResult
    ) -> Guide | Stop | None:
        """For MCP and Python tools, before the result is committed."""
        return None

    async def on_turn_end(self, turn: TurnInfo, ended: pb.Turn) -> None:
        return None


class CutRepetition(Hook):
    """Cuts a model whose output ends in one passage over and over."""

    def __init__(self, repeats: int = 8, min_characters: int = 800, max_period: int = 1000) -> None:
        self._repeats = repeats
        self._min_characters = min_characters
        self._max_period = max_period

    async def on_stream(self, turn: TurnInfo, text: str) -> Cut | None:
        for period in range(1, min(self._max_period, len(text) // self._repeats) + 1):
            span = max(period * self._repeats, self._min_characters)
            could_repeat = span <= len(text) and text[-1] == text[-1 - period]
            if could_repeat and text[-span:-period] == text[period - span :]:
                return Cut("it kept repeating itself")
        return None

    async def after_model(self, turn: TurnInfo, text: str, calls: list[pb.ToolCall]) -> Cut | None:
        return await self.on_stream(turn, text)
