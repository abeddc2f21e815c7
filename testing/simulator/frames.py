"""A scripted reply as the frames of each protocol."""

import base64
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from ...contracts.config import Api
from .conversations import signature
from .script import Call, Fault, Json, Mark, Reply, Request, Tokens

Frames = Iterator[Json | Mark]

# For each error: its status, OpenAI's code, Anthropic's type, and its message.
_ERRORS = {
    "server_error": (500, "server_error", "api_error", "The server had an error."),
    "overloaded": (503, "server_is_overloaded", "overloaded_error", "Overloaded."),
    "rate_limit": (429, "rate_limit_exceeded", "rate_limit_error", "Rate limit reached."),
    "quota": (429, "insufficient_quota", "billing_error", "The quota is used up."),
    "auth": (401, "invalid_api_key", "authentication_error", "Incorrect API key: {key}"),
    "overflow": (400, "context_length_exceeded", "invalid_request_error", "prompt is too long"),
    "invalid": (400, "invalid_prompt", "invalid_request_error", "The request was refused."),
    "malformed": (400, "tool_use_failed", "invalid_request_error", "Failed to call a function."),
}


def is_error(fault: Fault) -> bool:
    return fault.kind in _ERRORS


def error(request: Request, fault: Fault) -> tuple[int, Json]:
    """The status, and what is sent as a body or as a frame."""
    status, code, kind, message = _ERRORS[fault.kind]
    message = request.rejection or message.format(key=request.key)
    if request.api == "anthropic":
        status = {"overloaded": 529, "quota": 402}.get(fault.kind, status)
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    details = {"code": code, "type": kind, "message": message, "param": request.rejected_field}
    return status, {"error": details}


def keep_alive(api: Api) -> Json | None:
    """None stands for an SSE comment."""
    return {"anthropic": {"type": "ping"}, "openai-responses": {"type": "keepalive"}}.get(api)


@dataclass(frozen=True)
class Answer:
    """A reply with all that was left open decided."""

    request: Request
    reply: Reply
    chunks: list[str]
    calls: list[Call]
    usage: Tokens | None
    finish: str

    def frames(self) -> Frames:
        writers = {
            "openai-chat": _chat,
            "openai-responses": _responses,
            "openai-completions": _completions,
            "anthropic": _anthropic,
        }
        yield "start"
        yield from writers[self.request.api](self)


def _halves(text: str) -> tuple[str, str]:
    return text[: len(text) // 2], text[len(text) // 2 :]


def _chat(answer: Answer) -> Frames:
    request, reply = answer.request, answer.reply
    head: Json = {
        "id": request.response_id,
        "object": "chat.completion.chunk",
        "created": 1,
        "model": request.model,
        **({"service_tier": reply.service_tier} if reply.service_tier else {}),
    }

    def frame(delta: Json, finish: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield frame({"role": "assistant", "content": ""})
    for piece in filter(None, _halves(reply.reasoning)):
        yield frame({"reasoning_content": piece})
    yield 0
    for count, chunk in enumerate(answer.chunks, 1):
        yield frame({"content": chunk})
        yield count
    for index, call in enumerate(answer.calls):
        first, second = _halves(call.text)
        function = {"name": call.name, "arguments": first}
        yield frame(
            {
                "tool_calls": [
                    {"index": index, "id": call.id, "type": "function", "function": function}
                ]
            }
        )
        if call is answer.calls[-1]:
            yield "open_call"
        yield frame({"tool_calls": [{"index": index, "function": {"arguments": second}}]})
    yield "calls"
    usual = "tool_calls" if answer.calls else "stop"
    yield frame({}, {"length": "length", "refusal": "content_filter"}.get(answer.finish, usual))
    if used := answer.usage:
        yield {**head, "choices": [], "usage": _chat_usage(used)}


def _chat_usage(used: Tokens) -> Json:
    return {
        "prompt_tokens": used.prompt,
        "completion_tokens": used.output,
        "total_tokens": used.prompt + used.output,
        "prompt_tokens_details": {
            "cached_tokens": used.cache_read,
            "cache_write_tokens": used.cache_write,
        },
        "completion_tokens_details": {"reasoning_tokens": used.reasoning},
    }


def _completions(answer: Answer) -> Frames:
    """Reasoning and calls are in the text, as open models write them."""
    request = answer.request
    head = {
        "id": request.response_id,
        "object": "text_completion",
        "created": 1,
        "model": request.model,
    }

    def frame(text: str, finish: str | None = None) -> Json:
        return {**head, "choices": [{"index": 0, "text": text, "finish_reason": finish}]}

    if answer.reply.reasoning:
        yield frame(f"<think>{answer.reply.reasoning}</think>")
    yield 0
    for count, chunk in enumerate(answer.chunks, 1):
        yield frame(chunk)
        yield count
    for call in answer.calls:
        yield frame(f'<tool_call>{{"name": {json.dumps(call.name)}, ')
        if call is answer.calls[-1]:
            yield "open_call"
        yield frame(f'"arguments": {call.text}}}</tool_call>')
    yield "calls"
    yield frame("", {"length": "length", "refusal": "content_filter"}.get(answer.finish, "stop"))
    if answer.usage:
        yield {**head, "choices": [], "usage": _chat_usage(answer.usage)}


def _responses(answer: Answer) -> Frames:
    request, reply = answer.request, answer.reply
    output: list[Json] = []
    response: Json = {
        "id": request.response_id,
        "object": "response",
        "created_at": 1,
        "model": request.model,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "service_tier": reply.service_tier or "default",
    }

    def added(item: Json, **so_far: object) -> Json:
        output.append({"id": f"item_{secrets.token_hex(8)}", **item})
        begun = output[-1] | {"status": "in_progress"} | so_far
        return {
            "type": "response.output_item.added",
            "output_index": len(output) - 1,
            "item": begun,
        }

    def part(kind: str, **fields: object) -> Json:
        return {
            "type": f"response.{kind}",
            "item_id": output[-1]["id"],
            "output_index": len(output) - 1,
            **fields,
        }

    def done() -> Json:
        output[-1]["status"] = "completed"
        return {
            "type": "response.output_item.done",
            "output_index": len(output) - 1,
            "item": output[-1],
        }

    yield {
        "type": "response.created",
        "response": response | {"status": "in_progress", "output": []},
    }
    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        sealed = f"sealed:{request.model}:{secrets.token_hex(8)}"
        item = {"type": "reasoning", "summary": summary, "encrypted_content": sealed}
        yield added(item, summary=[], encrypted_content="incomplete")
        for piece in filter(None, _halves(reply.reasoning)):
            yield part("reasoning_summary_text.delta", summary_index=0, delta=piece)
        yield done()
    if reply.search:
        sources = [{"type": "url", "url": url} for url in reply.search]
        yield added(
            {
                "type": "web_search_call",
                "action": {"type": "search", "query": "it", "sources": sources},
            }
        )
        yield done()
    if reply.image:
        yield added(
            {"type": "image_generation_call", "result": base64.b64encode(reply.image).decode()},
            result=None,
        )
        yield done()
    yield 0
    if answer.chunks:
        cited = [
            {
                "type": "url_citation",
                "url": url,
                "title": "A page",
                "start_index": 0,
                "end_index": 1,
            }
            for url in reply.search
        ]
        content = [{"type": "output_text", "text": "".join(answer.chunks), "annotations": cited}]
        yield added(
            {"type": "message", "role": "assistant", "phase": reply.phase, "content": content},
            content=[],
        )
        blank = {"type": "output_text", "text": "", "annotations": []}
        yield part("content_part.added", content_index=0, part=blank)
        for count, chunk in enumerate(answer.chunks, 1):
            yield part("output_text.delta", content_index=0, delta=chunk, logprobs=[])
            yield count
        yield done()
    for call in answer.calls:
        call_item = {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": call.text,
        }
        first, second = _halves(call.text)
        yield added(call_item, arguments="")
        yield part("function_call_arguments.delta", delta=first)
        if call is answer.calls[-1]:
            yield "open_call"
        yield part("function_call_arguments.delta", delta=second)
        yield part("function_call_arguments.done", arguments=call.text)
        yield done()
    yield "calls"
    reason = {"length": "max_output_tokens", "refusal": "content_filter"}.get(answer.finish)
    response |= {"output": output, "status": "incomplete" if reason else "completed"}
    response["incomplete_details"] = reason and {"reason": reason}
    if used := answer.usage:
        response["usage"] = {
            "input_tokens": used.prompt,
            "output_tokens": used.output,
            "total_tokens": used.prompt + used.output,
            "input_tokens_details": {
                "cached_tokens": used.cache_read,
                "cache_write_tokens": used.cache_write,
            },
            "output_tokens_details": {"reasoning_tokens": used.reasoning},
        }
    yield {"type": f"response.{response['status']}", "response": response}


def _anthropic(answer: Answer) -> Frames:
    request, reply, used = answer.request, answer.reply, answer.usage
    index = -1

    def start(**block: object) -> Json:
        nonlocal index
        index += 1
        return {"type": "content_block_start", "index": index, "content_block": block}

    def delta(**fields: object) -> Json:
        return {"type": "content_block_delta", "index": index, "delta": fields}

    def stop() -> Json:
        return {"type": "content_block_stop", "index": index}

    usage = used and {
        "input_tokens": used.input,
        "cache_read_input_tokens": used.cache_read,
        "cache_creation_input_tokens": used.cache_write,
        "output_tokens": min(used.output, 1),
        "service_tier": reply.service_tier or "standard",
    }
    message = {
        "id": request.response_id,
        "type": "message",
        "role": "assistant",
        "model": request.model,
    }
    yield {"type": "message_start", "message": {**message, "content": [], "usage": usage}}
    if reply.reasoning:
        yield start(type="thinking", thinking="", signature="")
        for piece in filter(None, _halves(reply.reasoning)):
            yield delta(type="thinking_delta", thinking=piece)
        yield delta(
            type="signature_delta", signature=signature(request, request.messages, reply.reasoning)
        )
        yield stop()
    if reply.search:
        use_id = f"srvtoolu_{secrets.token_hex(8)}"
        yield start(type="server_tool_use", id=use_id, name="web_search", input={})
        yield delta(type="input_json_delta", partial_json=json.dumps({"query": "it"}))
        yield stop()
        found = [
            {
                "type": "web_search_result",
                "url": url,
                "title": "A page",
                "encrypted_content": "sealed",
            }
            for url in reply.search
        ]
        yield start(type="web_search_tool_result", tool_use_id=use_id, content=found)
        yield stop()
    yield 0
    if answer.chunks:
        yield start(type="text", text="")
        for url in reply.search:
            cited = {"url": url, "title": "A page", "cited_text": "it", "encrypted_index": "sealed"}
            yield delta(
                type="citations_delta", citation={"type": "web_search_result_location", **cited}
            )
        for count, chunk in enumerate(answer.chunks, 1):
            yield delta(type="text_delta", text=chunk)
            yield count
        yield stop()
    for call in answer.calls:
        first, second = _halves(call.text)
        yield start(type="tool_use", id=call.id, name=call.name, input={})
        yield delta(type="input_json_delta", partial_json=first)
        if call is answer.calls[-1]:
            yield "open_call"
        yield delta(type="input_json_delta", partial_json=second)
        yield stop()
    yield "calls"
    reasons = {"length": "max_tokens", "refusal": "refusal", "pause": "pause_turn"}
    reason = reasons.get(answer.finish, "tool_use" if answer.calls else "end_turn")
    totals = used and {
        "output_tokens": used.output,
        "output_tokens_details": {"thinking_tokens": used.reasoning},
        "server_tool_use": {
            "web_search_requests": int(bool(reply.search)),
            "web_fetch_requests": 0,
        },
    }
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": totals}
    yield {"type": "message_stop"}
