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
_XML_PARAMETER = re.compile(r"<parameter=([^>]{1,200})>\n?")
_NAMED = re.compile(r'"name"\s*:\s*"([^"]*)"|<function=([^>]{0,200})>')
_OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_TAGS = ("<think>", "</think>", _OPEN_CALL, _CLOSE_CALL)
_TOKENS = re.compile(f"({'|'.join(_TAGS)}|`+|~+|\n)")
_UNFINISHED = re.compile(rf"({'|'.join(t[:n] for t in _TAGS for n in range(1, len(t)))}|`+|~+)\Z")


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
    """Takes reasoning and tool calls out of streamed text, wherever its chunks are cut.

    `<think>` counts only before anything has been said, and no tag counts inside code.
    """

    def __init__(
        self, profile: OpenModelProfile, tools: Mapping[str, dict[str, Any]], carry: str
    ) -> None:
        self._tools = tools
        self._takes_calls = profile.text_tool_calls and bool(tools)
        self._may_think = profile.think_tags
        self._is_thinking = profile.starts_thinking
        # The call being read, if any, and the backticks or tildes that opened the code being read.
        self._call = [carry.removeprefix(_OPEN_CALL)] if carry else None
        self._fence = ""
        self._held = ""
        self._is_after_tag = False

    def feed(self, text: str) -> Iterator[Piece]:
        text = self._held + text
        unfinished = _UNFINISHED.search(text[-200:])
        cut = len(text) - len(unfinished[0] if unfinished else "")
        self._held = text[cut:]
        for token in _TOKENS.split(text[:cut]):
            yield from self._take(token)

    def _take(self, token: str) -> Iterator[Piece]:
        if self._is_after_tag:
            token = token.lstrip()
            self._is_after_tag = not token
        if token == ("</think>" if self._is_thinking else "<think>" if self._may_think else None):
            self._is_thinking, self._is_after_tag = not self._is_thinking, True
        elif self._is_thinking:
            yield Piece("reasoning", token)
        else:
            self._may_think &= not token.strip()
            yield from self._say(token) if self._call is None else self._read_call(token)

    def _say(self, token: str) -> Iterator[Piece]:
        if token == _OPEN_CALL and self._takes_calls and not self._fence:
            self._call = []
            return
        if not self._fence:
            self._fence = token if token.startswith(("`", "~~~")) else ""
        elif token.startswith(self._fence) or (token == "\n" and len(self._fence) < 3):
            self._fence = ""
        yield Piece("message", token)

    def _read_call(self, token: str) -> Iterator[Piece]:
        assert self._call is not None
        if token == _OPEN_CALL:
            self._call = []
        elif token == _CLOSE_CALL:
            body, self._call = "".join(self._call), None
            call = self._parse(body)
            self._is_after_tag = call is not None
            yield call or Piece("message", f"{_OPEN_CALL}{body}{_CLOSE_CALL}")
        else:
            self._call.append(token)

    def end(self) -> tuple[list[Piece], str]:
        """What was held back, and the start of a call that never ended."""
        if self._call is None:
            return list(self._take(self._held)), ""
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
                # One pattern for a whole parameter would take quadratic time on unclosed ones.
                found = [
                    (opening[1], closed[opening.end() :].removesuffix("\n"))
                    for closed in xml[2].split("</parameter>")[:-1]
                    if (opening := _XML_PARAMETER.search(closed))
                ]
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
