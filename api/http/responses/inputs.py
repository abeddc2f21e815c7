"""Reading input items. What the model said between two other items becomes one step."""

from typing import Any, TypeVar

from ....contracts import limits, pb
from ....contracts.errors import Invalid, NotFound
from ....contracts.ids import new_id
from ....contracts.messages import PHASES
from ....rules.responses import InputItem
from ....service import checks
from ..bodies import Json, inline_file
from ..exchange import Exchange
from . import items as shown

_Found = TypeVar("_Found", pb.ToolCall, pb.MessageCompleted)


class Inputs:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.items: list[InputItem] = []
        # The same as the API shows them again, without the bytes of their files.
        self.echo: list[Json] = []
        self._referred: set[str] = set()
        self._referred_bytes = 0

    async def read(self, field: str, given: object) -> None:
        if isinstance(given, str):
            self._message(field, "user", {"content": given})
        elif isinstance(given, list):
            checks.at_most(field, given, limits.INPUT_ITEMS)
            for index, item in enumerate(given):
                await self._item(f"{field}[{index}]", item)
        elif given is not None:
            raise Invalid(field, "must be a string or a list of items")

    async def _item(self, field: str, item: object) -> None:
        if not isinstance(item, dict):
            raise Invalid(field, "must be an object")
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                self._message(field, _string(field, item, "role"), item)
            case "function_call":
                call_id, name = _string(field, item, "call_id"), _string(field, item, "name")
                arguments = _string(field, item, "arguments")
                self._call(field, pb.ToolCall(id=call_id, name=name, arguments_json=arguments))
            case "function_call_output":
                call_id = _name(field, item, "call_id")
                result = pb.ToolResult(content=_parts(f"{field}.output", item.get("output")))
                finished = pb.ToolFinished(call_id=call_id, result=result)
                self.items.append(InputItem(field, pb.HistoryItem(tool_result=finished)))
                self.echo.append(shown.function_output(finished))
            case "mcp_approval_request":
                self._step(field)
            case "mcp_approval_response":
                self._approval(field, item)
            case "reasoning":
                # A summary is for people. What the model needs of its reasoning stays in the session.
                pass
            case "item_reference":
                await self._reference(field, _name(field, item, "id"))
            case kind:
                raise Invalid(f"{field}.type", f"{str(kind)[:50]!r} is not supported")

    def _step(self, field: str) -> pb.ModelStep:
        if not self.items or self.items[-1].kind != "model_step":
            self.items.append(InputItem(field, pb.HistoryItem(model_step=pb.ModelStep())))
        return self.items[-1].item.model_step

    def _message(self, field: str, role: str, item: Json) -> None:
        if role not in ("user", "assistant", "system", "developer"):
            raise Invalid(f"{field}.role", "must be user, assistant, system or developer")
        parts = _parts(f"{field}.content", item.get("content"))
        has_files, text = (
            any(part.HasField("blob") for part in parts),
            "".join(p.text for p in parts),
        )
        # Vendors refuse a blank message, and it says nothing.
        if not (has_files or text.strip()):
            return
        if has_files and role != "user":
            raise Invalid(f"{field}.content", "may have images and files only in a user's message")
        if role == "assistant":
            phase = PHASES.get(str(item.get("phase")), pb.PHASE_UNSPECIFIED)
            self._said(field, pb.MessageCompleted(content=[pb.Part(text=text)], phase=phase))
            return
        if role == "user":
            value = pb.HistoryItem(user_message=pb.InputTaken(input=parts))
        else:
            value = pb.HistoryItem(note="\n\n".join(part.text for part in parts))
        self.items.append(InputItem(field, value))
        self.echo.append(shown.input_message(new_id("msg"), role, parts))

    def _said(self, field: str, message: pb.MessageCompleted) -> None:
        self._step(field).messages.append(message)
        text = message.content[0].text
        self.echo.append(
            shown.output_message(new_id("msg"), [shown.output_text(text)], message.phase)
        )

    def _call(self, field: str, call: pb.ToolCall) -> None:
        self._step(field).tool_calls.add(
            id=call.id, name=call.name, arguments_json=call.arguments_json
        )
        self.echo.append(shown.function_call(call))

    def _approval(self, field: str, item: Json) -> None:
        if not isinstance(approves := item.get("approve"), bool):
            raise Invalid(f"{field}.approve", "must be true or false")
        action_id = _name(field, item, "approval_request_id")
        reason = _string(field, item, "reason") if item.get("reason") else ""
        approval = pb.Approval(approved=approves, reason=reason)
        self.items.append(
            InputItem(field, pb.ResolveActionRequest(action_id=action_id, approval=approval))
        )
        self.echo.append(shown.approval_response(action_id, approval))

    async def _reference(self, field: str, item_id: str) -> None:
        responses, caller = self._exchange.service.responses, self._exchange.caller
        prefix, _, inner_id = item_id.partition("_")
        if item_id in self._referred:
            raise Invalid(f"{field}.id", f"{item_id!r} is in the input twice")
        self._referred.add(item_id)
        try:
            if prefix == "fc":
                self._call(field, self._counted(field, await responses.find_call(inner_id, caller)))
            elif prefix == "act":
                self._step(field)
            elif prefix != "rs":
                message = await responses.find_message(inner_id, caller)
                self._said(field, self._counted(field, message))
        except NotFound:
            raise Invalid(
                f"{field}.id", f"no stored response has the output item {item_id!r}"
            ) from None

    def _counted(self, field: str, found: _Found) -> _Found:
        self._referred_bytes += found.ByteSize()
        if self._referred_bytes > (most := limits.REFERRED_BYTES):
            hint = "use `previous_response_id` or a conversation"
            raise Invalid(field, f"references may come to {most} bytes at most; {hint}")
        return found


def _string(field: str, item: Json, name: str) -> str:
    if not isinstance(value := item.get(name), str):
        raise Invalid(f"{field}.{name}", "must be a string")
    return value


def _name(field: str, item: Json, name: str) -> str:
    checks.name(f"{field}.{name}", value := _string(field, item, name))
    return value


def _parts(field: str, content: object) -> list[pb.Part]:
    if isinstance(content, str):
        return [pb.Part(text=content)]
    if not isinstance(content, list):
        raise Invalid(field, "must be a string or a list of parts")
    checks.at_most(field, content, limits.PARTS)
    return [_part(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _part(field: str, part: Any) -> pb.Part:
    match part.get("type") if isinstance(part, dict) else None:
        case "input_text" | "output_text":
            return pb.Part(text=_string(field, part, "text"))
        case "refusal":
            return pb.Part(text=_string(field, part, "refusal"))
        case "input_image":
            _check_inline(field, part)
            return inline_file(f"{field}.image_url", part.get("image_url"))
        case "input_file":
            _check_inline(field, part)
            if part.get("file_url"):
                return inline_file(
                    f"{field}.file_url", part["file_url"], part.get("filename") or "file"
                )
            data = _string(field, part, "file_data")
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            return inline_file(f"{field}.file_data", url, part.get("filename") or "file")
    raise Invalid(f"{field}.type", "must be input_text, output_text, input_image or input_file")


def _check_inline(field: str, part: Json) -> None:
    if part.get("file_id"):
        raise Invalid(f"{field}.file_id", "is not supported; send the file inline")
    if part.get("detail") == "low":
        raise Invalid(f"{field}.detail", "low is not supported; send a smaller image")
