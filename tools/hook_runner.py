"""Running hooks, under their deadlines."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import structlog

from ..contracts.config import HookConfig
from ..contracts.text import one_line, well_formed
from ..contracts.turns import End
from ..db.rows import SessionRow, TurnRow
from ..turns.drafts import TurnDraft
from .hooks import Ask, Cut, Deny, Guide, Hook, Stop, TurnInfo
from .tool import is_own_fault, load_plugin

log = structlog.get_logger()
_STREAM_GAP_SECONDS = 0.1


@dataclass(slots=True)
class Verdicts:
    """What the hooks said of one moment. Of each kind but guidance, the first counts."""

    guidance: list[str] = field(default_factory=list)
    stop: str | None = None
    cut: str | None = None
    deny: str | None = None
    ask: str | None = None

    def add(self, verdict: object) -> None:
        if isinstance(verdict, Guide):
            if (text := well_formed(verdict.text)) not in self.guidance:
                self.guidance.append(text)
        elif isinstance(verdict, Stop | Cut | Deny | Ask):
            kind = type(verdict).__name__.lower()
            setattr(
                self, kind, getattr(self, kind) or one_line(verdict.reason) or "no reason given"
            )
        elif verdict is not None:
            raise TypeError(f"a hook returned a {type(verdict).__name__}, which is no verdict")

    def apply(self, turn: TurnDraft) -> None:
        """The part of the verdicts that outlasts their moment, as a decision."""
        if new := [text for text in self.guidance if text not in turn.steps.guidance]:
            turn.steps = replace(turn.steps, guidance=(*turn.steps.guidance, *new))
        if self.stop:
            ending = End.cancelled(f"stopped by a hook: {self.stop}")
            turn.progress = replace(turn.progress, ending=ending)


def turn_info(row: TurnRow, session: SessionRow, model: str) -> TurnInfo:
    who = (row.account_id, session.id, row.id, session.workspace, row.user_name)
    return TurnInfo(*who, model, row.progress.steps.count)


def _instance(options: dict[str, Any], plugin: Any) -> Hook:
    if not isinstance(hook := plugin(**options), Hook):
        raise TypeError("it is not a turngate.tools.hooks.Hook")
    return hook


class Hooks:
    def __init__(self, configured: Mapping[str, HookConfig], folder: Path) -> None:
        self._config = configured
        self._hooks: dict[str, Hook] = {
            name: load_plugin(
                hook.plugin, folder, f"hooks.{name}", partial(_instance, hook.options)
            )
            for name, hook in configured.items()
        }

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def have(self, moment: str) -> bool:
        return any(
            getattr(type(hook), moment) is not getattr(Hook, moment)
            for hook in self._hooks.values()
        )

    async def run(self, moment: str, *arguments: object, into: Verdicts | None = None) -> Verdicts:
        verdicts = into or Verdicts()
        for name, hook in self._hooks.items():
            try:
                async with asyncio.timeout(self._config[name].timeout_seconds):
                    verdicts.add(await getattr(hook, moment)(*arguments))
            except (Exception, asyncio.CancelledError) as error:
                if not is_own_fault(error):
                    raise
                log.exception("a hook failed", hook=name, moment=moment)
                if moment in ("before_turn", "before_tool"):
                    verdicts.add(Deny(f"the guard {name} failed"))
        return verdicts

    @asynccontextmanager
    async def watching(
        self, turn: TurnInfo, verdicts: Verdicts
    ) -> AsyncIterator[Callable[[str], None] | None]:
        """Yields what takes a stream's text. A cut or a stop ends the block early."""
        if not self.have("on_stream"):
            yield None
            return
        pieces: list[str] = []
        has_more = asyncio.Event()

        def take(text: str) -> None:
            pieces.append(text)
            has_more.set()

        async def watch() -> None:
            while not (verdicts.cut or verdicts.stop):
                await asyncio.sleep(_STREAM_GAP_SECONDS)
                await has_more.wait()
                has_more.clear()
                pieces[:] = ["".join(pieces)]
                await self.run("on_stream", turn, pieces[0], into=verdicts)
            scope.cancel()

        with anyio.CancelScope() as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield take
            finally:
                watcher.cancel()
