"""Reading a request of any protocol, and refusing what the real service would."""

import base64
import hashlib
import json
import re
from typing import Any

from .script import Call, Json, Message, Request

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_TOOL_ID = re.compile(r"[a-zA-Z0-9_-]+")


class Malformed(Exception):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field


def require(condition: object, problem: str, field: str | None = None) -> None:
    if not condition:
        raise Malformed(problem, field)


def read(request: Request, earlier_input: list[Json]) -> None:
    """Fill the request in. `earlier_input` is what a `previous_response_id` stands for."""
    body = request.body
    try:
        require(body.get("model"), "model is required")
        require(
            body.get("stream") or request.transport == "websocket", "only streams are simulated"
        )
        if request.api == "openai-chat":
            _read_chat(request)
        elif request.api == "openai-completions":
            request.messages.append(Message("user", body["prompt"]))
            request.max_output_tokens = body.get("max_tokens", 16)
        elif request.api == "anthropic":
            _read_anthropic(request)
        else:
            _read_responses(request, [*earlier_input, *body["input"]])
        _read_tool_choice(request)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Malformed(f"the request has the wrong shape: {error!r}") from None
    require(request.messages, "there must be at least one message")
    require(len(set(request.tools)) == len(request.tools), "tool names must be unique")
    require(len(request.tools) <= 128, "there may be 128 tools at most")
    names = [*request.tools, *(call.name for m in request.messages for call in m.calls)]
    require(all(map(_NAME.fullmatch, names)), f"a tool's name must match {_NAME.pattern}")
    _check_pairs(request.messages)


def _check_pairs(messages: list[Message]) -> None:
    seen: set[str | None] = set()
    unanswered: list[str | None] = []
    for message in messages:
        if message.role == "tool":
            require(message.call_id in unanswered, f"no call precedes the result {message.call_id}")
            unanswered.remove(message.call_id)
            continue
        require(not unanswered, f"the calls {unanswered} have no results directly after them")
        for call in message.calls:
            require(call.id and call.id not in seen, f"the call id {call.id} is not unique")
            require(isinstance(json.loads(call.text), dict), "a call's arguments must be an object")
            seen.add(call.id)
            unanswered.append(call.id)
    require(not unanswered, f"the calls {unanswered} have no results")


def _pdf(part: Json) -> bytes:
    if source := part.get("source"):
        require(source["media_type"] == "application/pdf", "a document must be application/pdf")
        encoded = source["data"]
    else:
        file = part.get("file", part)
        require(file["filename"].lower().endswith(".pdf"), "the file's type is not supported")
        head, _, encoded = file["file_data"].partition(",")
        require(head == "data:application/pdf;base64", "file_data must be a data URL of a PDF")
    data = base64.b64decode(encoded, validate=True)
    require(data.startswith(b"%PDF-"), "the PDF specified was not valid")
    require(b"/Encrypt" not in data, "the PDF specified is password protected")
    return data


def _read_tool_choice(request: Request) -> None:
    choice = request.body.get("tool_choice", "auto")
    if isinstance(choice, dict):
        named = choice["function"] if request.api == "openai-chat" else choice
        choice = {"any": "required"}.get(choice["type"]) or named.get("name", choice["type"])
    require(choice in ("auto", "none", "required", *request.tools), f"there is no tool {choice}")
    request.tool_choice = choice


def _add_content(message: Message, content: Any) -> Message:
    parts: list[Json] = [{"text": content}] if isinstance(content, str) else content or []
    for part in parts:
        if part.get("type") == "thinking":
            continue
        if "text" in part:
            message.text += ("\n\n" if message.text else "") + part["text"]
            continue
        if part["type"] in ("file", "input_file", "document"):
            message.pdfs.append(_pdf(part))
            continue
        url = part.get("image_url") or f",{part['source']['data']}"
        encoded = (url if isinstance(url, str) else url["url"]).partition(",")[2]
        message.images.append(base64.b64decode(encoded, validate=True))
    return message


def _read_chat(request: Request) -> None:
    body = request.body
    request.tools = [t["function"]["name"] for t in body.get("tools", ()) if "function" in t]
    request.max_output_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or 0
    require(request.tools or "tool_choice" not in body, "tool_choice needs tools")
    for sent in body["messages"]:
        if sent["role"] in ("system", "developer"):
            request.instructions += sent["content"]
            continue
        message = _add_content(
            Message(sent["role"], call_id=sent.get("tool_call_id", "")), sent.get("content")
        )
        for call in sent.get("tool_calls", ()):
            message.calls.append(
                Call(call["function"]["name"], call["function"]["arguments"], call["id"])
            )
        message.reasoning = [
            sent[name] for name in ("reasoning_content", "reasoning") if sent.get(name)
        ]
        has_media = message.images or message.pdfs
        require(
            message.role == "user" or not has_media, "only user messages may have images or files"
        )
        require(
            sent.get("content") is not None or message.calls, "a message needs content or calls"
        )
        request.messages.append(message)


def _assistant(request: Request) -> Message:
    if not request.messages or request.last.role != "assistant":
        request.messages.append(Message("assistant"))
    return request.last


def _read_responses(request: Request, items: list[Json]) -> None:
    body = request.body
    request.instructions = body.get("instructions", "")
    request.tools = [tool["name"] for tool in body.get("tools", ()) if tool["type"] == "function"]
    request.max_output_tokens = body.get("max_output_tokens") or 0
    for item in items:
        kind = item.get("type", "message")
        is_sealed = item.get("encrypted_content") or kind.startswith("program")
        is_whole = "id" not in item or body.get("store") or is_sealed
        require(is_whole, f"item {item.get('id')} not found: items are not stored")
        if kind == "reasoning":
            opaque = item["encrypted_content"]
            require(
                opaque.startswith(f"sealed:{request.model}:"), "the encrypted content is invalid"
            )
            _assistant(request).reasoning.append(opaque)
        elif kind == "function_call":
            _assistant(request).calls.append(Call(item["name"], item["arguments"], item["call_id"]))
        elif kind == "function_call_output":
            request.messages.append(
                _add_content(Message("tool", call_id=item["call_id"]), item["output"])
            )
        elif kind != "message":
            _assistant(request)
        elif item["role"] == "assistant":
            _add_content(_assistant(request), item["content"])
        else:
            request.messages.append(_add_content(Message("user"), item["content"]))


def signature(request: Request, messages: list[Message], thinking: str) -> str:
    """Binds a thinking block to its text, its model and everything before it."""
    before = repr((request.model, request.instructions, request.tools, messages, thinking))
    return hashlib.sha256(before.encode()).hexdigest()


def _read_anthropic(request: Request) -> None:
    body = request.body
    request.instructions = _add_content(Message("user"), body.get("system")).text
    request.tools = [tool["name"] for tool in body.get("tools", ()) if "input_schema" in tool]
    request.max_output_tokens = body["max_tokens"]
    require(request.headers.get("anthropic-version"), "the anthropic-version header is required")
    require(body["messages"][0]["role"] == "user", "the first message must be the user's")
    require(
        json.dumps(body).count('"cache_control": {') <= 4,
        "there may be 4 cache breakpoints at most",
    )
    uses: set[str] = set()
    for sent in body["messages"]:
        content = sent["content"]
        require(content, "a message's content may not be empty")
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            _read_block(request, sent["role"], block)
            if block["type"].endswith("_tool_use"):
                uses.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                require(
                    block["tool_use_id"] in uses, f"no server tool use precedes {block['type']}"
                )


def _read_block(request: Request, role: str, block: Json) -> None:
    kind = block["type"]
    texts = [part for part in (block, *(block.get("content") or ())) if isinstance(part, dict)]
    require(
        all(p["text"].strip() for p in texts if p["type"] == "text"), "text blocks may not be blank"
    )
    if kind == "tool_result":
        message = Message("tool", call_id=block["tool_use_id"])
        request.messages.append(_add_content(message, block.get("content")))
    elif role == "user":
        request.messages.append(_add_content(Message("user"), [block]))
    elif kind == "tool_use":
        require(_TOOL_ID.fullmatch(block["id"]), f"a tool_use id must match {_TOOL_ID.pattern}")
        _assistant(request).calls.append(
            Call(block["name"], json.dumps(block["input"]), block["id"])
        )
    elif kind == "thinking":
        is_continued = bool(request.messages) and request.last.role == "assistant"
        expected = signature(request, request.messages, block["thinking"])
        require(
            is_continued or block["signature"] == expected,
            "a thinking block's signature is invalid",
        )
        _assistant(request).reasoning.append(block["signature"])
    elif kind == "text":
        _add_content(_assistant(request), [block])
