"""Reading the deltas of Chat Completions."""

import base64
import json
from dataclasses import dataclass
from typing import Any

from ...contracts.history import Image
from ...rules.schemas import is_json_object
from ..choices import ChoicesReader
from ..protocol import Json, without_empty
from ..provider_tools import kind_of, meter_of
from ..replies import Segment


@dataclass
class ChatReader(ChoicesReader):
    def __post_init__(self) -> None:
        # The newest call at each index. Under None is the newest of all.
        self._calls: dict[int | None, Segment] = {}
        self._by_id: dict[str, Segment] = {}
        self._has_sources = False

    def take(self, choice: Json, frame: Json) -> bool:
        has_output = self._delta(choice.get("delta") or {})
        if "citations" in frame and not self._has_sources and "message" in self.reply.segments:
            # Perplexity repeats its sources on every frame.
            self._has_sources = bool(frame["citations"])
            for source in frame.get("search_results") or frame["citations"] or ():
                self.reply.segments["message"].cite(source)
        return has_output

    def _delta(self, delta: Json) -> bool:
        reply, content = self.reply, delta.get("content")
        if content and len(delta) == 1 and isinstance(content, str):
            reply.say("message", content)
            return True
        for name in ("reasoning_content", "reasoning"):
            if thought := delta.get(name):
                self._think(thought, name)
                break
        for detail in delta.get("reasoning_details") or ():
            self._detail(reply.segment("reasoning", "reasoning"), detail)
        self._content(content)
        if refusal := delta.get("refusal"):
            self._content({"type": "refusal", "refusal": refusal})
        for annotation in delta.get("annotations") or ():
            reply.segment("message", "message").cite(annotation.get("url_citation") or {})
        for fragment in delta.get("tool_calls") or ():
            self._call_fragment(fragment)
        if function := delta.get("function_call"):
            self._call_fragment({"function": function})
        for use in delta.get("executed_tools") or ():
            self._executed_tool(use)
        for image in delta.get("images") or ():
            reply.images.append(Image(base64.b64decode(image["image_url"]["url"].split(",")[-1])))
        return any(value for name, value in delta.items() if name != "role")

    def _content(self, content: Any) -> None:
        """Text, or typed parts as Mistral sends them."""
        match content:
            case str() if content:
                self.reply.say("message", content)
            case list():
                for part in content:
                    self._content(part)
            case {"type": "thinking", "thinking": thought, **more}:
                segment = self._think(_text_of(thought), "content")
                segment.opaque |= without_empty({"signature": more.get("signature")})
            case {"type": "refusal", "refusal": refusal}:
                self.is_refusal = True
                self._content(refusal)
            case {"text": text}:
                self._content(text)

    def _think(self, thought: Any, field: str) -> Segment:
        self.reply.think("reasoning", _text_of(thought))
        segment = self.reply.segments["reasoning"]
        segment.opaque = segment.opaque or {"field": field}
        return segment

    def _detail(self, segment: Segment, detail: Json) -> None:
        """OpenRouter streams each reasoning block in pieces, and wants the blocks back whole."""
        segment.opaque = segment.opaque or {}
        details: list[Json] = segment.opaque.setdefault("details", [])
        last = details[-1] if details else {}
        is_same = all(last.get(name) == detail.get(name) for name in ("type", "index"))
        # A signature closes its block, so more text is the next block's.
        if not is_same or "data" in detail or (last.get("signature") and detail.get("text")):
            details.append(detail)
            return
        for name, value in without_empty(detail).items():
            last[name] = (last.get(name) or "") + value if name in ("text", "summary") else value

    def _call_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        arguments = arguments if isinstance(arguments, str | None) else json.dumps(arguments)
        index, given_id = fragment.get("index"), fragment.get("id") or ""
        arguments = arguments or ""
        segment = self._calls.get(index)
        if index is None and given_id:
            # Without an index, a new id beside a name is all that marks a new call.
            segment = self._by_id.get(given_id) or (None if name else segment)
        if not segment or _starts_call(segment, name, arguments, given_id):
            # Without arguments, this may be only an echo of the call before it.
            is_doubtful = segment and segment.name == name and segment.text and not arguments
            segment = self.reply.segment(("call", len(self.reply.segments)), "call")
            segment.is_done = False if is_doubtful else None
        elif arguments:
            segment.is_done = None
        self._calls[index] = self._calls[None] = segment
        if given_id:
            self._by_id[given_id] = segment
        segment.name, segment.provider_id = name or segment.name, segment.provider_id or given_id
        segment.opaque = fragment.get("extra_content") or segment.opaque
        self.reply.add_arguments(segment, arguments)

    def _executed_tool(self, use: Json) -> None:
        """Groq shows each use of its own tools twice: when it starts, and with its results."""
        segment = self.reply.segment(("executed", use.get("index")), "provider_tool")
        if not segment.name:
            segment.name, segment.is_done = use.get("type") or "tool", True
            self.reply.add_arguments(segment, use.get("arguments") or "{}")
            self.reply.shown_uses[meter_of(kind_of(segment.name))] += 1
        for result in (use.get("search_results") or {}).get("results") or ():
            segment.cite(result)


def _starts_call(newest: Segment, name: str, arguments: str, given_id: str) -> bool:
    """Some servers give every call the same index, and some every fragment a name and a new id."""
    if not name or not newest.name:
        return False
    if name != newest.name:
        return True
    has_new_id = given_id not in ("", newest.provider_id)
    if arguments.strip():
        return newest.is_whole or (has_new_id and is_json_object(arguments))
    return has_new_id and (newest.is_whole or not newest.text) and newest.is_done is None


def _text_of(parts: Any) -> str:
    match parts:
        case str():
            return parts
        case list():
            return "".join(map(_text_of, parts))
        case {"text": text}:
            return _text_of(text)
    return ""
