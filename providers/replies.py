"""Assembling a reply from whatever pieces a protocol's decoder finds."""

import json
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..contracts import limits
from ..contracts.history import (
    Block,
    Call,
    Citation,
    Image,
    Message,
    Phase,
    ProviderTool,
    Reasoning,
)
from ..contracts.ids import new_id
from ..contracts.models import Delta, FailureClass, Finish, ModelRequest, ProviderFailure, Reply
from ..contracts.money import Report, Usage
from ..contracts.text import byte_size, one_line, well_formed
from ..rules.schemas import is_json_object
from ..rules.tools import digest
from . import open_models

Kind = Literal["message", "reasoning", "call", "provider_tool"]
_MAX_CITATIONS = 100


@dataclass(slots=True, eq=False)
class Segment:
    """A message, a thought or a call as it arrives. Once the reply has ended, it becomes a block."""

    kind: Kind
    id: str
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    provider_id: str = ""
    phase: Phase = ""
    citations: list[Citation] = field(default_factory=list)
    opaque: Any = None
    # Whether a tool's item has ended. None where the protocol never says: then its JSON tells.
    is_done: bool | None = None
    # The end of the text so far, if what it means depends on what follows.
    held: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def is_whole(self) -> bool:
        return is_json_object(well_formed(self.text)) if self.is_done is None else self.is_done

    def cite(self, source: object) -> None:
        """A URL, or an object that may have one."""
        source = source if isinstance(source, dict) else {"url": source}
        if source.get("url") and len(self.citations) < _MAX_CITATIONS:
            url, title = str(source["url"]), str(source.get("title") or "")
            self.citations.append(Citation(one_line(url, 800), one_line(title, 200)))


class ReplyBuilder:
    def __init__(self, request: ModelRequest, emit: Callable[[Delta], None]) -> None:
        self.segments: dict[Hashable, Segment] = {}
        # Set by the terminal frame, or by a frame after which only usage can follow.
        self.finish: Finish | None = None
        self.is_over = False
        self.reported: Report | None = None
        # The uses of provider-run tools that the stream shows. The vendor's own count overrules it.
        self.shown_uses: Counter[str] = Counter()
        self.prompt_usage: Usage | None = None
        self.response_id = self.served_model = self.service_tier = ""
        self.images: list[Image] = []
        self.output_bytes = 0
        # Some item will go back to the provider in another form than it came in.
        self.is_rewritten = False
        self._request = request
        self._emit = emit
        profile = request.model.profile
        tools = {} if request.tools_off else {tool.name: tool.parameters for tool in request.tools}
        self._splitter = profile and open_models.Splitter(profile, tools, request.carry)
        self._unescapes = bool(profile and profile.escape_control_tokens)
        self._last_message: Hashable = "message"

    def segment(self, key: Hashable, kind: Kind) -> Segment:
        if key not in self.segments:
            self._count(32)
            self.segments[key] = Segment(kind, f"{self._request.call_id}.{len(self.segments)}")
        return self.segments[key]

    def say(self, key: Hashable, text: str) -> None:
        if not self._splitter:
            self._stream(self.segment(key, "message"), text)
            return
        self._last_message = key
        for piece in self._splitter.feed(text):
            self._add_piece(piece)

    def think(self, key: Hashable, text: str) -> None:
        self._stream(self.segment(key, "reasoning"), text)

    def add_arguments(self, segment: Segment, text: str, *, is_all: bool = False) -> None:
        if is_all:
            self.output_bytes -= len(segment.text.encode(errors="replace"))
            segment.pieces.clear()
        self._count(len(text.encode(errors="replace")))
        segment.pieces.append(text)

    def _add_piece(self, piece: open_models.Piece) -> None:
        if piece.kind == "call":
            segment = self.segment(("text call", len(self.segments)), "call")
            segment.name, segment.is_done = piece.name, True
            self.add_arguments(segment, piece.text)
        elif piece.text:
            key = self._last_message if piece.kind == "message" else "thinking in text"
            self._stream(self.segment(key, piece.kind), piece.text)

    def _stream(self, segment: Segment, text: str, *, is_last: bool = False) -> None:
        if segment.held or not text.isascii():
            text, segment.held = segment.held + text, ""
            if not is_last and "\ud800" <= text[-1:] <= "\udbff":
                text, segment.held = text[:-1], text[-1]
            elif not is_last and self._unescapes:
                text, segment.held = open_models.hold_joiners(text)
            text = well_formed(open_models.unescape(text) if self._unescapes else text)
        if text:
            self._count(byte_size(text))
            segment.pieces.append(text)
            self._emit(Delta(segment.id, text, segment.kind == "reasoning", segment.phase))

    def _count(self, size: int) -> None:
        self.output_bytes += size
        if self.output_bytes > limits.TEXT_BYTES:
            message = f"the response has more than {limits.TEXT_BYTES} bytes of text"
            self.is_over = True
            raise ProviderFailure(FailureClass.REJECTED, message)

    def could_end(self) -> bool:
        """Whether the step could stand as it is, should nothing more come."""
        tools = [s for s in self.segments.values() if s.kind in ("call", "provider_tool")]
        has_call = any(segment.kind == "call" for segment in tools)
        return self.finish is not None or (has_call and all(segment.is_whole for segment in tools))

    def report(self) -> Report | None:
        if not self.reported:
            return None
        names = (self.response_id, self.served_model, self.service_tier)
        response_id, model, tier = (one_line(str(name or ""), 200) for name in names)
        uses = {**self.shown_uses, **self.reported.uses}
        return replace(
            self.reported,
            response_id=response_id,
            served_model=model,
            service_tier=tier,
            uses={one_line(meter, 100): number for meter, number in uses.items() if number},
        )

    def build(self) -> Reply:
        pieces, carry = self._splitter.end() if self._splitter else ([], "")
        for piece in pieces:
            self._add_piece(piece)
        finish = self.finish or Finish.STOP
        blocks: list[Block] = []
        seen: set[tuple[str, str]] = set()
        for segment in self.segments.values():
            self._stream(segment, "", is_last=True)
            if block := self._block(segment, finish, seen):
                blocks.append(block)
        if sum(isinstance(block, Call) for block in blocks) > limits.CALLS_PER_STEP:
            message = f"the response has more than {limits.CALLS_PER_STEP} tool calls"
            raise ProviderFailure(FailureClass.REJECTED, message)
        return Reply(
            tuple(blocks),
            finish,
            self.report(),
            self.output_bytes,
            one_line(str(self.response_id or ""), 200),
            tuple(self.images),
            well_formed(carry),
            self.prompt_usage,
            +self.shown_uses,
        )

    def _block(self, segment: Segment, finish: Finish, seen: set[tuple[str, str]]) -> Block | None:
        text, name = well_formed(segment.text), one_line(segment.name, 200)
        opaque = (
            well_formed(json.dumps(segment.opaque, ensure_ascii=False)) if segment.opaque else ""
        )
        match segment.kind:
            case "message" if text.strip():
                return Message(
                    segment.id, text, "", segment.phase, tuple(segment.citations), opaque
                )
            case "reasoning" if text or opaque:
                return Reasoning(text, opaque)
            case "provider_tool":
                return ProviderTool(name, text, tuple(segment.citations), opaque)
            case "call" if segment.is_done is False or (
                finish is Finish.LENGTH and not is_json_object(text)
            ):
                return None
            case "call":
                arguments = open_models.unescape_arguments(text) if self._unescapes else text
                arguments = arguments if arguments.strip() else "{}"
                call_id = new_id("call")
                wire_id = one_line(str(segment.provider_id), 200) or call_id
                call = Call(
                    call_id, name, arguments, wire_id, not is_json_object(arguments), opaque=opaque
                )
                if (wire_id, digest(call)) not in seen:
                    seen.add((wire_id, digest(call)))
                    return call
        return None
