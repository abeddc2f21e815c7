"""Showing turns, money and other people's text in a terminal."""

import os
import re
import sys
from collections.abc import Iterable
from urllib.parse import quote

from rich.console import Console

from ..client import Update
from ..contracts import pb
from ..contracts.money import dollars
from ..contracts.text import one_line

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a caller's text must not be able to drive the terminal."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else "\ufffd", text)


def word(name: str, prefix: str) -> str:
    """An enum value's name as a plain word."""
    return name.removeprefix(prefix).lower()


def workflow_link(turn: pb.Turn) -> str:
    if not (ui := os.environ.get("TURNGATE_TEMPORAL_UI")):
        return f"workflow {turn.workflow_id} (set TURNGATE_TEMPORAL_UI for a link)"
    namespace = os.environ.get("TURNGATE_TEMPORAL_NAMESPACE") or "default"
    return f"{ui.rstrip('/')}/namespaces/{namespace}/workflows/{quote(turn.workflow_id, safe='')}"


def tokens(usage: pb.Usage) -> str:
    prompt = usage.input_tokens + usage.cache_read_tokens + usage.cache_write_tokens
    cached = f" ({usage.cache_read_tokens} cached)" if usage.cache_read_tokens else ""
    return f"{prompt} tokens in{cached}, {usage.output_tokens} out"


def status(turn: pb.Turn) -> str:
    state = word(pb.TurnState.Name(turn.state), "TURN_STATE_")
    if turn.wait_reason:
        reason = word(pb.WaitReason.Name(turn.wait_reason), "WAIT_REASON_")
        return f"waiting on {reason} ({turn.wait_detail})"
    if turn.failure.code:
        return f"failed as {turn.failure.code}: {turn.failure.message}"
    why = (
        word(pb.StopReason.Name(turn.stop_reason), "STOP_REASON_")
        if turn.stop_reason
        else turn.cancel_reason
    )
    return f"{state} ({why})" if why else state


def _said(parts: Iterable[pb.Part]) -> str:
    return one_line(" ".join(part.text or f"[{part.artifact.id}]" for part in parts), 160)


def describe(event: pb.Event) -> str:
    """One line for an event that is worth one."""
    match event.WhichOneof("kind"):
        case "tool_called":
            call = event.tool_called
            return f"calling {call.display_name or call.name} {one_line(call.arguments_json, 160)}"
        case "tool_finished":
            result = event.tool_finished.result
            return f"{'tool error' if result.is_error else 'tool result'}: {_said(result.content)}"
        case "provider_tool_used":
            used = event.provider_tool_used
            return f"the provider ran {used.name} {one_line(used.input_json, 160)}"
        case "output_discarded":
            return f"the unfinished output above is void ({event.output_discarded.reason})"
        case "context_compacted":
            done = event.context_compacted
            how = "without a summary" if done.elided else f"on {done.trigger}"
            return f"compacted {how}: {done.tokens_before} to {done.tokens_after} tokens"
        case "history_withheld":
            withheld = event.history_withheld
            return f"{len(withheld.positions)} earlier items are withheld ({withheld.reason})"
        case "input_refused":
            return f"input {event.input_refused.input_id} was refused: {event.input_refused.reason}"
        case "action_resolved":
            resolved = event.action_resolved
            by = f" by {one_line(resolved.resolved_by)}" if resolved.resolved_by else ""
            key = f", with key {resolved.key_id}" if resolved.key_id else ""
            return f"action {resolved.action_id} {resolved.outcome}{by}{key}"
        case "delegated":
            return f"delegated to {event.delegated.turn_id}"
    return ""


class Printer:
    """The answer goes to standard output, and everything about it to standard error."""

    def __init__(self) -> None:
        self._remarks = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._is_mid_line = False

    def remark(self, text: str, style: str = "dim") -> None:
        self._end_line()
        self._remarks.print(printable(text), style=style)

    def prompt(self, text: str) -> None:
        self._end_line()
        self._remarks.print(printable(text), style="bold", end="")

    def _end_line(self) -> None:
        if self._is_mid_line:
            print(flush=True)
        self._is_mid_line = False

    def show(self, update: Update) -> None:
        event, turn = update.event, update.event.turn_changed
        if update.delta:
            print(
                printable(update.delta) if sys.stdout.isatty() else update.delta, end="", flush=True
            )
            self._is_mid_line = not update.delta.endswith("\n")
        if event.HasField("message_completed"):
            self._end_line()
        if line := describe(event):
            self.remark(f"[{line}]")
        elif turn.wait_reason and turn.wait_reason != pb.WAIT_REASON_ACTION:
            self.remark(f"[{status(turn)}]")

    def summary(self, turn: pb.Turn) -> None:
        if turn.stop_reason != pb.STOP_REASON_ANSWERED:
            self.remark(status(turn), "red" if turn.failure.code else "yellow")
        self.remark(
            f"{tokens(turn.usage)}, {dollars(turn.charged_micros)}, session {turn.session_id}"
        )
        self.remark(workflow_link(turn))
