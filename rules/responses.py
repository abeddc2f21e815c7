"""Responses: where one ends, and what each item of a request's input is for."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ..contracts import pb
from ..contracts.errors import Invalid
from ..contracts.messages import FINAL_STATES
from .schemas import is_json_object, parse_json

# Of the user's messages at the end of an input, any before these go straight into history.
_NEW_MESSAGES = 20


def ends_response(event: pb.Event) -> bool:
    """A response is a turn, or the part of one until it can only wait for its caller."""
    turn = event.turn_changed
    is_parked = turn.state == pb.TURN_STATE_WAITING and bool(turn.pending_actions)
    return is_parked or turn.state in FINAL_STATES


@dataclass(frozen=True, slots=True)
class InputItem:
    """An item for history, where a note is a system message, or the answer to an approval."""

    # Where the request has it, for errors.
    field: str
    value: pb.HistoryItem | pb.ResolveActionRequest

    @property
    def kind(self) -> str:
        if isinstance(self.value, pb.ResolveActionRequest):
            return "approval"
        return self.value.WhichOneof("kind") or ""

    @property
    def item(self) -> pb.HistoryItem:
        assert isinstance(self.value, pb.HistoryItem)
        return self.value

    @property
    def answers(self) -> str:
        """The id of the approval or the call that it answers, if any."""
        if isinstance(self.value, pb.ResolveActionRequest):
            return self.value.action_id
        return self.value.tool_result.call_id


def digest(items: Iterable[InputItem]) -> bytes:
    whole = hashlib.sha256()
    for each in items:
        whole.update(hashlib.sha256(each.value.SerializeToString(deterministic=True)).digest())
    return whole.digest()


def after_last_step(items: Sequence[InputItem]) -> int:
    steps = [index for index, each in enumerate(items) if each.kind == "model_step"]
    return steps[-1] + 1 if steps else 0


def split_system(items: Sequence[InputItem]) -> tuple[str, Sequence[InputItem]]:
    """The system messages that open a conversation, and the rest."""
    opening = [each.item.note for each in takewhile(lambda each: each.kind == "note", items)]
    return "\n\n".join(opening), items[len(opening) :]


class Beginning(NamedTuple):
    """What a new turn begins with."""

    history: list[InputItem]
    messages: list[InputItem]


def split_messages(items: Sequence[InputItem]) -> Beginning:
    """The user's last messages are the turn's input, and all before them is history."""
    for each in items[after_last_step(items) :]:
        if each.kind == "approval":
            raise Invalid(
                each.field,
                f"no turn waits for the approval {each.answers!r}. It must follow its response, "
                "by `previous_response_id` or with that response's input and output unchanged",
            )
    kept = without_approvals(items)
    last = list(takewhile(lambda each: each.kind == "user_message", reversed(kept)))
    start = len(kept) - min(len(last), _NEW_MESSAGES)
    return Beginning(kept[:start], kept[start:])


def without_approvals(items: Iterable[InputItem]) -> list[InputItem]:
    """A step that only asked for approvals is empty, and goes too."""
    return [
        each
        for each in items
        if each.kind != "approval"
        and (each.kind != "model_step" or each.item.model_step.ByteSize())
    ]


def split_answers(
    items: Sequence[InputItem], actions: Sequence[pb.Action]
) -> tuple[list[InputItem], list[InputItem]]:
    """The answer to each of these actions, in their order, and the other items."""
    wanted = {a.id if a.kind == pb.ACTION_KIND_APPROVAL else a.call.id: a for a in actions}
    if items and items[0].kind == "model_step":
        # Some clients send the calls again, in front of their outputs.
        is_repeat = all(call.id in wanted for call in items[0].item.model_step.tool_calls)
        items = items[1:] if is_repeat else items
    found: dict[str, InputItem] = {}
    rest = []
    for each in items:
        if each.answers in wanted and each.answers not in found:
            found[each.answers] = each
        else:
            rest.append(each)
    for name, action in wanted.items():
        is_approval = action.kind == pb.ACTION_KIND_APPROVAL
        if name not in found or (found[name].kind == "approval") != is_approval:
            what = (
                "answer to the approval request" if is_approval else "output for the function call"
            )
            raise Invalid("input", f"has no {what} {name}")
    return [found[name] for name in wanted], rest


def repeats_output(
    step: pb.ModelStep, texts: Collection[str], actions: Sequence[pb.Action]
) -> bool:
    """Whether a client has sent back, unchanged, what a response said and the calls that it made."""

    def essence(call: pb.ToolCall) -> object:
        arguments = call.arguments_json
        return call.id, call.name, parse_json(arguments) if is_json_object(arguments) else arguments

    made = [action.call for action in actions if action.kind != pb.ACTION_KIND_APPROVAL]
    is_said = all(part.text in texts for message in step.messages for part in message.content)
    return is_said and list(map(essence, step.tool_calls)) == list(map(essence, made))
