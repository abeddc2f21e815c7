"""A response, and the events that stream it, made from its turn's events.

Nothing here depends on when the events are read. So every API process numbers a response's events
alike, and a stream can be resumed through any of them.
"""

import json
from dataclasses import dataclass, field
from typing import Any

from ....contracts import pb
from ....rules.responses import ends_response
from ....rules.steps import is_shown_live, unfenced
from ....service.responses import ResponseRow
from .. import errors
from ..bodies import Json
from . import items

_INCOMPLETE = {
    pb.STOP_REASON_TRUNCATED: "max_output_tokens",
    pb.STOP_REASON_REFUSED: "content_filter",
    pb.STOP_REASON_STEP_LIMIT: "max_messages",
}
# These come between a step's messages and the event that shows what became of the step.
_WITHIN_A_STEP = ("provider_tool_used", "context_measured", "history_withheld", "action_resolved")


@dataclass(slots=True)
class _Streaming:
    """A message or a piece of reasoning whose deltas are coming in."""

    id: str
    is_reasoning: bool
    phase: int
    pieces: list[str] = field(default_factory=list)
    # Its place in the output, once the client has been told of it.
    index: int | None = None
    # Its beginning has decided that it is sent only when it is complete.
    is_held: bool = False

    @property
    def where(self) -> Json:
        part = "summary_index" if self.is_reasoning else "content_index"
        return {"item_id": self.id, "output_index": self.index, part: 0}


class Output:
    def __init__(self, row: ResponseRow) -> None:
        self._row = row
        self._settings = json.loads(row.settings)
        self._shows_reasoning = bool(self._settings["reasoning"]["summary"])
        self._events: list[Json] = []
        self._count = 0
        # By index. One that is void, or not yet done, is None.
        self._output: list[Json | None] = []
        self._streaming: dict[str, _Streaming] = {}
        # Of the current step: its messages, the reasoning that is done, and its calls by id.
        self._completed: list[pb.MessageCompleted] = []
        self._reasoning: list[int] = []
        self._calls: dict[str, pb.ToolCall] = {}
        self.status = "queued" if self._settings["background"] else "in_progress"
        # The turn as the response left it, once it has ended.
        self.ending: pb.Turn | None = None
        self._end_seconds = 0
        self.may_have_effects = row.follows_tools
        self.kept_bytes = len(row.settings)
        self._lifecycle("created")
        self._lifecycle(self.status)

    @property
    def has_begun(self) -> bool:
        return bool(self._output)

    @property
    def next_number(self) -> int:
        return self._count

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def add(self, event: pb.Event) -> None:
        if self.ending:
            return
        kind = event.WhichOneof("kind")
        if self.status == "queued" and event.turn_changed.state != pb.TURN_STATE_QUEUED:
            self.status = "in_progress"
            self._lifecycle("in_progress")
        if self._completed and kind not in ("message_completed", *_WITHIN_A_STEP):
            self._end_step(event)
        match kind:
            case "text_delta":
                self._add_delta(
                    f"msg_{event.text_delta.message_id}", event.text_delta, is_reasoning=False
                )
            case "reasoning_delta" if self._shows_reasoning:
                self._add_delta(
                    f"rs_{event.reasoning_delta.message_id}",
                    event.reasoning_delta,
                    is_reasoning=True,
                )
            case "message_completed":
                self._completed.append(event.message_completed)
            case "tool_called":
                self._end_step(event)
                self._calls[event.tool_called.id] = event.tool_called
                self.may_have_effects = True
            case "tool_finished":
                self._calls.pop(event.tool_finished.call_id, None)
            case "output_discarded":
                self._discard_step()
            case "turn_changed" if ends_response(event):
                self._end_step(event)
                self._end(event)

    def _emit(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": self._count, **fields})
        self._count += 1

    def _lifecycle(self, kind: str) -> None:
        self._emit(kind, response=self.response())

    def _add_delta(self, item_id: str, delta: pb.Delta, *, is_reasoning: bool) -> None:
        item = self._streaming.setdefault(item_id, _Streaming(item_id, is_reasoning, delta.phase))
        item.pieces.append(delta.text)
        self.kept_bytes += len(delta.text)
        if item.index is not None:
            self._send_text(item, delta.text)
        elif not item.is_held and delta.text.strip():
            item.is_held = not is_shown_live(delta.text, self._row.wants_json and not is_reasoning)
            if not item.is_held:
                self._open(item)
                self._send_text(item, "".join(item.pieces))

    def _open(self, item: _Streaming) -> None:
        self._close_reasoning()
        item.index = len(self._output)
        self._output.append(None)
        if item.is_reasoning:
            self._emit(
                "output_item.added",
                output_index=item.index,
                item=items.reasoning(item.id, [], "in_progress"),
            )
            self._emit(
                "reasoning_summary_part.added",
                **item.where,
                part={"type": "summary_text", "text": ""},
            )
        else:
            added = items.output_message(item.id, [], item.phase, "in_progress")
            self._emit("output_item.added", output_index=item.index, item=added)
            self._emit("content_part.added", **item.where, part=items.output_text(""))

    def _send_text(self, item: _Streaming, text: str) -> None:
        if item.is_reasoning:
            self._emit("reasoning_summary_text.delta", **item.where, delta=text)
        else:
            self._emit("output_text.delta", **item.where, delta=text, logprobs=[])

    def _close(
        self, item: _Streaming, status: str, part: Json | None = None, *, is_void: bool = False
    ) -> None:
        """`part` is a message's final content."""
        del self._streaming[item.id]
        if item.index is None:
            return
        text = "".join(item.pieces)
        if item.is_reasoning:
            part = {"type": "summary_text", "text": text}
            self._emit("reasoning_summary_text.done", **item.where, text=text)
            self._emit("reasoning_summary_part.done", **item.where, part=part)
            done = items.reasoning(item.id, [part], status)
            self._reasoning.append(item.index)
        else:
            part = part or items.output_text(text)
            # A client may parse the text of this event as the answer.
            if not is_void:
                self._emit("output_text.done", **item.where, text=part["text"], logprobs=[])
                self._emit("content_part.done", **item.where, part=part)
            done = items.output_message(item.id, [part], item.phase, status)
        self._emit("output_item.done", output_index=item.index, item=done)
        self._output[item.index] = None if is_void else done

    def _close_reasoning(self) -> None:
        """It has no event of its own to end it, so it ends when anything else begins."""
        for item in [i for i in self._streaming.values() if i.is_reasoning and i.index is not None]:
            self._close(item, "completed")

    def _discard_step(self) -> None:
        for item in list(self._streaming.values()):
            self._close(item, "incomplete", is_void=True)
        for index in self._reasoning:
            self._output[index] = None
        self._reasoning = []

    def _end_step(self, following: pb.Event) -> None:
        """The event that follows a step's messages shows whether they are the answer."""
        self._close_reasoning()
        self._reasoning = []
        messages, self._completed = self._completed, []
        for message in messages:
            self._end_message(message, following)
        self._discard_step()

    def _end_message(self, message: pb.MessageCompleted, following: pb.Event) -> None:
        item_id, text = f"msg_{message.message_id}", items.text_of(message)
        item = self._streaming.setdefault(item_id, _Streaming(item_id, False, message.phase))
        item.phase = message.phase
        if self._row.wants_json:
            # Clients parse all of the output's text together, so a rejected try must not be in it.
            if message.phase == pb.PHASE_COMMENTARY and not (
                following.HasField("tool_called") and is_shown_live(text, wants_json=True)
            ):
                return self._close(item, "incomplete", is_void=True)
            text = unfenced(text)
        sent = "".join(item.pieces) if item.index is not None else ""
        if item.index is None:
            self._open(item)
        if text.startswith(sent) and text != sent:
            self._send_text(item, text[len(sent) :])
        self.kept_bytes += len(text) - sum(map(len, item.pieces))
        is_cut = (
            message.interrupted or following.turn_changed.stop_reason == pb.STOP_REASON_TRUNCATED
        )
        return self._close(
            item,
            "incomplete" if is_cut else "completed",
            items.output_text(text, message.citations),
        )

    def _end(self, event: pb.Event) -> None:
        turn = event.turn_changed
        order = list(self._calls)
        for action in sorted(
            turn.pending_actions,
            key=lambda a: order.index(a.call.id) if a.call.id in order else len(order),
        ):
            self._add_action(action)
        self.ending, self._end_seconds = turn, event.time.seconds
        if turn.state == pb.TURN_STATE_FAILED:
            self.status = "failed"
        elif turn.state == pb.TURN_STATE_CANCELLED:
            self.status = "cancelled"
        else:
            self.status = "incomplete" if turn.stop_reason in _INCOMPLETE else "completed"
        # The protocol has no event for a cancel.
        self._lifecycle("incomplete" if self.status == "cancelled" else self.status)

    def _add_action(self, action: pb.Action) -> None:
        """A large event leaves an action's arguments out, so they are taken from its call."""
        call, index = self._calls.get(action.call.id, action.call), len(self._output)
        self.kept_bytes += len(call.arguments_json)
        if action.kind == pb.ACTION_KIND_APPROVAL:
            done = items.approval_request(action.id, call)
            self._emit("output_item.added", output_index=index, item=done)
        else:
            done = items.function_call(call)
            where = {"item_id": done["id"], "output_index": index}
            self._emit(
                "output_item.added",
                output_index=index,
                item=done | {"arguments": "", "status": "in_progress"},
            )
            self._emit("function_call_arguments.delta", **where, delta=call.arguments_json)
            self._emit(
                "function_call_arguments.done",
                **where,
                name=call.name,
                arguments=call.arguments_json,
            )
        self._emit("output_item.done", output_index=index, item=done)
        self._output.append(done)

    def response(self) -> Json:
        turn = self.ending
        reason = turn and _INCOMPLETE.get(turn.stop_reason)
        return {
            "id": self._row.id,
            "object": "response",
            "created_at": int(self._row.create_time.timestamp()),
            "completed_at": self._end_seconds if self.status == "completed" else None,
            "status": self.status,
            "error": _error(turn.failure) if turn and self.status == "failed" else None,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": [item for item in self._output if item],
            "usage": _usage(turn.usage, pb.Usage.FromString(self._row.usage_before))
            if turn
            else None,
            **self._settings,
            "turngate": {"session_id": self._row.session_id, "turn_id": self._row.turn_id},
        }


def _error(failure: pb.Failure) -> Json:
    """Here `code` has only a few values, by which clients tell what may be tried again."""
    error = errors.of_failure(failure)
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    return {"code": code, "type": error.type, "message": error.message}


def _usage(now: pb.Usage, before: pb.Usage) -> Json:
    def used(name: str) -> int:
        return int(getattr(now, name) - getattr(before, name))

    cached, written = used("cache_read_tokens"), used("cache_write_tokens")
    prompt = used("input_tokens") + cached + written
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": written},
        "output_tokens": used("output_tokens"),
        "output_tokens_details": {"reasoning_tokens": used("reasoning_tokens")},
        "total_tokens": prompt + used("output_tokens"),
    }
