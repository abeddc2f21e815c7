"""Hooks for the tests."""

import asyncio
from pathlib import Path

from turngate.tools import hooks


class Scripted(hooks.Hook):
    """Each option names a moment, and what to do then: a verdict's class, `raise` or `hang`."""

    def __init__(self, log="", **moments):
        self.log = log
        self.moments = moments

    async def act(self, moment, note=""):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{moment}{note}\n")
        match self.moments.get(moment):
            case None:
                return None
            case "raise":
                raise RuntimeError("the hook broke")
            case "hang":
                return await asyncio.Future()
            case verdict:
                return getattr(hooks, verdict)(f"said at {moment}")

    async def before_model(self, turn):
        return await self.act("before_model")

    async def after_model(self, turn, text, calls):
        return await self.act("after_model")

    async def before_tool(self, turn, call):
        return await self.act("before_tool", f":{call.name}")

    async def after_tool(self, turn, call, result):
        return await self.act("after_tool")

    async def on_turn_end(self, turn, ended):
        await self.act("on_turn_end", f":{ended.output}")


class Moderator(hooks.Hook):
    """The input's first word says what to do with it."""

    def __init__(self, log):
        self.log = log

    async def before_turn(self, turn, input):
        word = input.input[0].text.split()[0]
        with Path(self.log).open("a") as file:
            file.write(f"{word}:{input.user}\n")
        if word == "raise":
            raise RuntimeError("the hook broke")
        if word == "hang":
            await asyncio.Future()
        return (
            getattr(hooks, word)("by the moderator") if word in ("Deny", "Stop", "Guide") else None
        )
