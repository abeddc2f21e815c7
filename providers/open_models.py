"""What open models put in their text: reasoning, tool calls and template tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..contracts.config import OpenModelProfile
from ..contracts.history import Block, Call, Message, Part, Step, Text
from ..contracts.models import ModelRequest, PromptItem

# A word joiner after a token's first character hides the token from the tokenizer. Joiners that
# were there already are doubled, so the change can be undone.
_JOINER = "\u2060"
_CONTROL = re.compile(
    r"<(?=[|\uff5c]|/?(?:think|tool_call|tool_response|s|start_of_turn|end_of_turn)>)"
    r"|\[(?=/?(?:INST|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|SYSTEM_PROMPT)\])"
)
_JOINERS = re.compile(f"{_JOINER}+")
_XML_CALL = re.compile(r"\s*<function=([^>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_NAMED = re.compile(r'"name"\s*:\s*"([^"]*)"|<function=([^>]*)>')
_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"


def escape(text: str) -> str:
    return _CONTROL.sub(rf"\g<0>{_JOINER}", text.replace(_JOINER, _JOINER * 2))


def unescape(text: str) -> str:
    return _JOINERS.sub(lambda run: _JOINER * (len(run[0]) // 2), text)


def unescape_arguments(arguments: str) -> str:
    return unescape(re.sub(r"(?<!\\)((?:\\\\)*)\\u2060", rf"\1{_JOINER}", arguments))


def hold_joiners(text: str) -> tuple[str, str]:
    """The part that can be unescaped now, and a run of joiners that may go on."""
    ready = text.rstrip(_JOINER)
    return ready, text[len(ready) :]


def escape_request(request: ModelRequest) -> ModelRequest:
    def part(piece: Part) -> Part:
        return Text(escape(piece.text)) if isinstance(piece, Text) else piece

    def block(piece: Block) -> Block:
        if isinstance(piece, Call):
            return replace(piece, arguments=escape(piece.arguments))
        return replace(piece, text=escape(piece.text)) if isinstance(piece, Message) else piece

    def item(whole: PromptItem) -> PromptItem:
        if isinstance(whole, Step):
            return replace(whole, blocks=tuple(map(block, whole.blocks)))
        return replace(whole, parts=tuple(map(part, whole.parts)))

    return replace(request, items=[item(whole) for whole in request.items])


@dataclass(frozen=True, slots=True)
class Piece:
    kind: Literal["message", "reasoning", "call"]
    # For a call, its arguments.
    text: str
    name: str = ""


class Splitter:
    """Takes reasoning and tool calls out of streamed text, wherever its chunks are cut."""

    def __init__(
        self, profile: OpenModelProfile, tools: Mapping[str, dict[str, Any]], carry: str
    ) -> None:
        self._tools = tools
        self._openers = ["```"]
        self._openers += ["<think>"] * profile.think_tags
        self._openers += [_OPEN_CALL] * (profile.text_tool_calls and bool(tools))
        self._mode = "call" if carry else "reasoning" if profile.starts_thinking else "message"
        self._call = [carry.removeprefix(_OPEN_CALL)]
        self._held = ""
        self._is_after_tag = False

    def _markers(self) -> list[str]:
        closers = {"reasoning": ["</think>"], "call": [_CLOSE_CALL, _OPEN_CALL], "fence": ["```"]}
        return closers.get(self._mode, self._openers)

    def feed(self, text: str) -> Iterator[Piece]:
        text = self._held + text
        while found := [(at, m) for m in self._markers() if (at := text.find(m)) >= 0]:
            at, marker = min(found)
            yield from self._plain(text[:at])
            yield from self._marker(marker)
            text = text[at + len(marker) :]
        begun = [n for m in self._markers() for n in range(1, len(m)) if text.endswith(m[:n])]
        cut = len(text) - max(begun, default=0)
        self._held = text[cut:]
        yield from self._plain(text[:cut])

    def _plain(self, text: str) -> Iterator[Piece]:
        if self._is_after_tag:
            text = text.lstrip()
            self._is_after_tag = not text
        if self._mode == "call":
            self._call.append(text)
        elif text:
            yield Piece("reasoning" if self._mode == "reasoning" else "message", text)

    def _marker(self, marker: str) -> Iterator[Piece]:
        if marker == "```":
            yield from self._plain(marker)
            self._mode = "message" if self._mode == "fence" else "fence"
        elif marker == _OPEN_CALL:
            self._mode, self._call = "call", []
        elif marker == _CLOSE_CALL:
            body = "".join(self._call)
            call = self._parse(body)
            self._mode, self._is_after_tag = "message", call is not None
            yield call or Piece("message", f"{_OPEN_CALL}{body}{_CLOSE_CALL}")
        else:
            self._mode = "reasoning" if marker == "<think>" else "message"
            self._is_after_tag = True

    def end(self) -> tuple[list[Piece], str]:
        """What was held back, and the start of a call that never ended."""
        if self._mode != "call":
            return list(self._plain(self._held)), ""
        body = "".join(self._call)
        if call := self._parse(body):
            return [call], ""
        body += self._held
        named = _NAMED.search(body)
        is_ours = (named[1] or named[2]) in self._tools if named else body.lstrip()[:1] in "{<"
        return ([], _OPEN_CALL + body) if is_ours else ([Piece("message", _OPEN_CALL + body)], "")

    def _parse(self, body: str) -> Piece | None:
        try:
            if xml := _XML_CALL.fullmatch(body):
                name = xml[1]
                found = _XML_PARAMETER.findall(xml[2])
                arguments: Any = {key: self._typed(name, key, value) for key, value in found}
            else:
                call = json.loads(body)
                name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            if name not in self._tools:
                return None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return Piece("call", text, name)

    def _typed(self, tool: str, key: str, value: str) -> Any:
        """The XML form has no quotes, so the tool's schema tells a string from anything else."""
        schema = self._tools[tool].get("properties", {}).get(key)
        if isinstance(schema, dict) and schema.get("type") == "string":
            return value
        try:
            return json.loads(value)
        except ValueError:
            return value
