"""A turn's events as the chunks of one assistant message."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from ....contracts import pb
from ....contracts.messages import FINAL_STATES
from ..bodies import Json
from . import parts
from .parts import Links

_FINISH_REASONS = {pb.STOP_REASON_TRUNCATED: "length", pb.STOP_REASON_REFUSED: "content-filter"}
_DELEGATES_CALL = "This was a delegate's call, and the delegate has its result."


@dataclass(slots=True)
class _Streamed:
    """Enough of a part's deltas to tell whether they are how its final text begins."""

    kind: str
    length: int = 0
    checksum: int = 0

    def begins(self, text: str) -> bool:
        return zlib.crc32(text[: self.length].encode()) == self.checksum


class Chunks:
    def __init__(self, may_answer: Callable[[pb.Action], bool], *, is_behind_another: bool) -> None:
        self._may_answer, self._is_behind_another = may_answer, is_behind_another
        self._chunks: list[Json] = []
        # The model call whose step is open, and the parts of it that are streaming, by id.
        self._step = ""
        self._open: dict[str, _Streamed] = {}
        self._has_steps = False
        # The messages of that step which are complete, and whether the whole step is.
        self._said: list[pb.MessageCompleted] = []
        self._is_step_complete = False
        # By call: those that have no result yet, and those that a person has denied.
        self._calls: set[str] = set()
        self._denied: set[str] = set()
        # By id: the actions that the client has been told of.
        self._actions: dict[str, pb.Action] = {}
        self._wait: str | None = None
        self.turn = pb.Turn()

    def take(self) -> list[Json]:
        chunks, self._chunks = self._chunks, []
        return chunks

    def _emit(self, kind: str, **fields: object) -> None:
        self._chunks.append({"type": kind, **fields})

    def add(self, event: pb.Event, links: Links) -> None:
        match event.WhichOneof("kind"):
            case "text_delta":
                self._add_delta("text", event.text_delta)
            case "reasoning_delta":
                self._add_delta("reasoning", event.reasoning_delta)
            case "output_discarded" if event.output_discarded.model_call_id == self._step:
                self._emit("reset-step")
                self._step, self._open = "", {}
            case "message_completed":
                self._complete(event.message_completed, links)
            case "provider_tool_used":
                self._chunks += parts.sources(event.provider_tool_used.citations)
            case "tool_called":
                self._call(event.tool_called)
            case "context_measured" if self._step:
                self._end_parts()
                self._is_step_complete = True
            case "tool_finished":
                self._finish_call(event.tool_finished, links)
            case "action_resolved":
                self._resolve(event.action_resolved)
            case "input_taken" if self._has_steps:
                self._finish_step()
                self._chunks.append(parts.steering(event.input_taken, links))
            case "turn_changed":
                self._change(event.turn_changed)

    def _enter_step(self, model_call_id: str) -> None:
        """A step that has been reset is still open for the call that takes its place."""
        if model_call_id != self._step:
            is_open = self._has_steps and not self._step and not self._is_step_complete
            if not is_open:
                self._finish_step()
                self._emit("start-step")
            self._step, self._said, self._has_steps, self._is_step_complete = (
                model_call_id,
                [],
                True,
                False,
            )

    def _finish_step(self) -> None:
        if self._step:
            self._end_parts()
            self._emit("finish-step")
        self._step, self._is_step_complete = "", True

    def _add_delta(self, kind: str, delta: pb.Delta) -> None:
        self._enter_step(delta.model_call_id)
        if not (part := self._open.get(delta.message_id)):
            self._end_parts("reasoning")
            part = self._open[delta.message_id] = _Streamed(kind)
            self._emit(f"{kind}-start", id=delta.message_id)
        part.length += len(delta.text)
        part.checksum = zlib.crc32(delta.text.encode(), part.checksum)
        self._emit(f"{kind}-delta", id=delta.message_id, delta=delta.text)

    def _end_parts(self, *kinds: str) -> None:
        for part_id, part in list(self._open.items()):
            if not kinds or part.kind in kinds:
                self._emit(f"{self._open.pop(part_id).kind}-end", id=part_id)

    def _complete(self, message: pb.MessageCompleted, links: Links) -> None:
        self._enter_step(message.model_call_id)
        self._said.append(message)
        streamed, to_send = self._open.get(message.message_id), [message]
        if streamed and not streamed.begins(parts.text_of(message.content)):
            # Its text has been tidied since, and a part can only be changed by taking the step back.
            self._emit("reset-step")
            self._open, to_send = {}, self._said
        for each in to_send:
            self._send_rest(each, links)

    def _send_rest(self, message: pb.MessageCompleted, links: Links) -> None:
        streamed, text = self._open.get(message.message_id), parts.text_of(message.content)
        if rest := text[streamed.length if streamed else 0 :]:
            self._add_delta(
                "text", pb.Delta(model_call_id=self._step, message_id=message.message_id, text=rest)
            )
        if self._open.pop(message.message_id, None):
            self._emit("text-end", id=message.message_id)
        self._chunks += [parts.made_file(image, links) for image in parts.files_in(message.content)]
        self._chunks += parts.sources(message.citations)

    def _call(self, call: pb.ToolCall) -> None:
        # A step of nothing but calls has no event that names its model call.
        if not self._step or self._is_step_complete:
            self._enter_step(call.id)
        self._end_parts()
        self._calls.add(call.id)
        self._emit("tool-input-available", toolName=call.name, **parts.call_fields(call))

    def _finish_call(self, finished: pb.ToolFinished, links: Links) -> None:
        self._calls.discard(call_id := finished.call_id)
        text = parts.text_of(finished.result.content)
        # From here on it is the server's, or the SDK would take it for a result that it has yet to send.
        fields = {"toolCallId": call_id, "providerExecuted": True}
        if call_id in self._denied:
            self._emit("tool-output-denied", toolCallId=call_id)
        elif finished.result.is_error:
            self._emit("tool-output-error", errorText=text, **fields)
        else:
            self._emit("tool-output-available", output=parts.value_of(text), **fields)
        self._chunks += [
            parts.made_file(file, links) for file in parts.files_in(finished.result.content)
        ]

    def _resolve(self, resolved: pb.ActionResolved) -> None:
        if self._actions.pop(resolved.action_id, None) and resolved.outcome in (
            "approved",
            "denied",
        ):
            is_approved = resolved.outcome == "approved"
            reason = {"reason": resolved.reason} if resolved.reason else {}
            self._emit(
                "tool-approval-response",
                approvalId=resolved.action_id,
                approved=is_approved,
                **reason,
            )
            if not is_approved:
                self._denied.add(resolved.call_id)

    def _change(self, turn: pb.Turn) -> None:
        self._show_credentials(turn)
        self.turn, pending = turn, {a.id: a for a in turn.pending_actions if not a.credential_name}
        # A delegate's actions are resolved, and its calls finished, in its own session.
        for action in [
            a for a in self._actions.values() if a.id not in pending and a.turn_id != turn.id
        ]:
            del self._actions[action.id]
            self._emit(
                "tool-output-available",
                toolCallId=action.call.id,
                output=_DELEGATES_CALL,
                providerExecuted=True,
            )
        for action in [action for action in pending.values() if action.id not in self._actions]:
            self._actions[action.id] = action
            self._ask(action)
        if (wait := self._wait_reason()) != self._wait:
            self._wait = wait
            self._emit("data-wait", data={"reason": wait}, transient=True)

    def _show_credentials(self, turn: pb.Turn) -> None:
        """The stream stays open while the backend puts them."""
        if (lacking := parts.credentials_asked(turn)) != parts.credentials_asked(self.turn):
            self._emit("data-credentials", data={"lacking": lacking}, transient=True)

    def _wait_reason(self) -> str | None:
        if self.turn.state == pb.TURN_STATE_QUEUED and self._is_behind_another:
            return "queued"
        if self.waits_for_client or not self.turn.wait_reason:
            return None
        return pb.WaitReason.Name(self.turn.wait_reason).removeprefix("WAIT_REASON_").lower()

    def _ask(self, action: pb.Action) -> None:
        call, is_approval = action.call, action.kind == pb.ACTION_KIND_APPROVAL
        is_clients = not is_approval and self._may_answer(action)
        if is_clients or call.id not in self._calls:
            fields = parts.call_fields(call) | {"providerExecuted": not is_clients}
            self._emit("tool-input-available", toolName=call.name, **fields)
        if is_approval:
            about = {"mayApprove": self._may_answer(action)}
            self._emit(
                "tool-approval-request",
                approvalId=action.id,
                toolCallId=call.id,
                reason=action.prompt,
                approvalDescriptor=about,
            )

    @property
    def has_ended(self) -> bool:
        return self.turn.state in FINAL_STATES

    @property
    def waits_for_client(self) -> bool:
        return self.turn.state == pb.TURN_STATE_WAITING and any(
            map(self._may_answer, self.turn.pending_actions)
        )

    @property
    def waits_for_approval(self) -> bool:
        kinds = {action.kind for action in self.turn.pending_actions}
        return self.turn.state == pb.TURN_STATE_WAITING and pb.ACTION_KIND_APPROVAL in kinds

    def finish(self, metadata: Json) -> None:
        """The last chunks of a stream. The message is complete only if the turn has ended."""
        turn = self.turn
        if self.has_ended:
            self._finish_step()
        if turn.state == pb.TURN_STATE_FAILED:
            self._emit("error", errorText=failure_text(turn.failure))
        elif turn.state == pb.TURN_STATE_CANCELLED:
            self._emit("abort", reason=turn.cancel_reason)
        else:
            reason = (
                _FINISH_REASONS.get(turn.stop_reason, "stop") if self.has_ended else "tool-calls"
            )
            self._emit("finish", finishReason=reason, messageMetadata=metadata)


def failure_text(failure: pb.Failure) -> str:
    return f"{failure.code}: {failure.message}"
