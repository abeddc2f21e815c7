"""Reading Anthropic's frames, and keeping each block as the provider will want it back."""

import json
from collections import Counter
from dataclasses import dataclass, field

from ...contracts.models import FailureClass, Finish, ProviderFailure
from .. import failures
from ..endings import finish_of
from ..protocol import Json, Reader, without_empty
from ..provider_tools import kind_of, meter_of
from ..replies import Segment
from ..usage import count
from . import usage
from .request import CONTAINER

_TEXT_FIELDS = {"text": "text", "thinking": "thinking", "compaction": "content"}


@dataclass(slots=True)
class _Block:
    fields: Json
    # The key of the segment that it goes into. Citations cut one message into many text blocks.
    key: int
    # Its streamed text, exactly as it came.
    pieces: list[str] = field(default_factory=list)
    # False if it was cut off, or had a kind of delta that is not known here.
    is_intact: bool = True

    @property
    def kind(self) -> str:
        return str(self.fields["type"])

    def whole(self) -> Json:
        streamed = {_TEXT_FIELDS[self.kind]: "".join(self.pieces)} if self.pieces else {}
        return self.fields | streamed


@dataclass
class MessagesReader(Reader):
    def __post_init__(self) -> None:
        self._blocks: list[_Block] = []
        self._at_index: dict[int, _Block] = {}
        self._figures: Json = {}
        # What `message_start` and `message_delta` have said of the whole message.
        self._ending: Json = {}
        self._has_totals = self._has_final_count = False

    def feed(self, frame: Json) -> bool:
        match frame.get("type"):
            case "content_block_delta":
                self._delta(self._at_index[frame["index"]], frame["delta"])
            case "content_block_start":
                self._at_index[frame["index"]] = self._start(frame["content_block"])
            case "content_block_stop":
                block = self._at_index[frame["index"]]
                block.is_intact &= not frame.get("incomplete")
                self._stop(block)
            case "message_start":
                self._message_start(frame["message"])
            case "message_delta":
                self._ending |= without_empty(frame.get("delta") or {})
                self._take_totals(frame.get("usage"))
                self._has_final_count |= count(frame, "usage.output_tokens") > 0
            case "message_stop":
                self._end()
            case "error" | None:
                if frame.get("usage"):
                    self._take_totals(frame["usage"])
                raise failures.from_error(frame.get("error") or frame)
            case _:
                return False
        return True

    def _message_start(self, message: Json) -> None:
        if self._blocks:
            # A gateway has tried again, and spliced the new response onto the broken one.
            raise ProviderFailure(FailureClass.TRANSIENT, "the response began again")
        self.reply.response_id = message.get("id", "")
        self.reply.served_model = message.get("model", "")
        self._ending = without_empty(message)
        # A message that is already over here has its totals here too.
        self._has_totals = "stop_reason" in self._ending
        self._figures = without_empty(message.get("usage") or {})
        if "input_tokens" in self._figures:
            self.reply.prompt_usage = usage.tokens(self._figures)
        for fields in message.get("content") or ():
            self._stop(self._start(fields))

    def _take_totals(self, figures: Json | None) -> None:
        self._has_totals |= bool(figures)
        self._figures = usage.updated(self._figures, figures)
        if self._has_totals and (report := usage.report(self._figures)):
            self.reply.reported, self.reply.service_tier = report, report.service_tier

    def _start(self, fields: Json) -> _Block:
        reply, kind, key = self.reply, fields["type"], len(self._blocks)
        if kind == "text" and self._blocks and self._blocks[-1].kind == "text":
            key = self._blocks[-1].key
        self._blocks.append(block := _Block(fields, key))
        if kind == "text":
            segment = reply.segment(key, "message")
            self._delta(block, {"type": "text_delta", "text": fields.get("text") or ""})
            for citation in fields.get("citations") or ():
                segment.cite(citation)
        elif kind == "thinking":
            self._delta(block, {"type": "thinking_delta", "thinking": fields.get("thinking") or ""})
        elif kind == "redacted_thinking":
            reply.segment(key, "reasoning")
        else:
            segment = reply.segment(key, "call" if kind == "tool_use" else "provider_tool")
            segment.name, segment.provider_id = fields.get("name", ""), fields.get("id", "")
            segment.is_done = False
            if kind == "fallback":
                reply.served_model = fields["to"]["model"]
        return block

    def _delta(self, block: _Block, delta: Json) -> None:
        fields = block.fields
        match delta["type"]:
            case "text_delta":
                block.pieces.append(delta["text"])
                self.reply.say(block.key, delta["text"])
            case "thinking_delta":
                block.pieces.append(delta["thinking"])
                self.reply.think(block.key, delta["thinking"])
            case "signature_delta":
                fields["signature"] = (fields.get("signature") or "") + delta["signature"]
            case "input_json_delta":
                self.reply.add_arguments(self.reply.segments[block.key], delta["partial_json"])
            case "citations_delta":
                fields["citations"] = [*(fields.get("citations") or ()), delta["citation"]]
                self.reply.segments[block.key].cite(delta["citation"])
            case "compaction_delta":
                block.pieces += filter(None, [delta.get("content")])
                fields |= without_empty(delta | {"type": None, "content": None})
            case _:
                block.is_intact = False

    def _stop(self, block: _Block) -> None:
        segment, fields = self.reply.segments[block.key], block.fields
        if segment.kind not in ("call", "provider_tool"):
            return
        if fields.get("input") and not segment.text:
            self.reply.add_arguments(segment, json.dumps(fields["input"]))
        if segment.kind == "call":
            segment.is_done = block.is_intact
            segment.opaque = without_empty({n: fields.get(n) for n in ("caller", "toolset_name")})
            return
        segment.is_done = None if segment.text else True
        if "input" in fields or segment.text:
            block.is_intact &= segment.is_whole
            fields["input"] = json.loads(segment.text or "{}") if block.is_intact else {}
        if isinstance(results := fields.get("content"), list):
            for use in self.reply.segments.values():
                if use.provider_id == fields.get("tool_use_id"):
                    for result in results:
                        use.cite(result)

    def _end(self) -> None:
        reply, reason = self.reply, self._ending.get("stop_reason")
        reply.is_over = True
        self._take_totals(None)
        reply.shown_uses = self._shown_uses()
        if not reason and not self._has_final_count:
            # A gateway closes the message like this after it has lost its upstream.
            raise ProviderFailure(FailureClass.TRANSIENT, "the response ended without a reason")
        reply.finish = finish_of(reason or "end_turn")
        self._keep_blocks()

    def _shown_uses(self) -> Counter[str]:
        uses = Counter(
            "mcp" if block.kind == "mcp_tool_use" else kind_of(block.fields["name"])
            for block in self._blocks
            if block.kind in ("server_tool_use", "mcp_tool_use")
        )
        # All the code of one response runs in one container, and that is what is billed.
        uses["code_execution"] = min(uses["code_execution"], 1)
        return Counter({meter_of(kind): number for kind, number in uses.items()})

    def _keep_blocks(self) -> None:
        """Decide what goes back to the provider with the next request."""
        reply = self.reply
        is_cut = reply.finish in (Finish.LENGTH, Finish.REFUSAL)
        answered = {block.fields.get("tool_use_id") for block in self._blocks}
        texts: dict[int, list[Json]] = {}
        is_waiting = False
        for block in self._blocks:
            segment, fields = reply.segments[block.key], block.fields
            if block.kind == "text":
                texts.setdefault(block.key, []).append(block.whole())
            elif segment.kind == "reasoning":
                # Other servers sign nothing. At Anthropic, only a block that was cut off is unsigned.
                if block.is_intact and (
                    fields.get("signature") or fields.get("data") or not is_cut
                ):
                    segment.opaque = [block.whole()]
            elif segment.kind == "provider_tool":
                is_open = "input" in fields and fields.get("id") not in answered
                if block.is_intact and segment.is_whole and not (is_open and is_cut):
                    segment.opaque = [block.whole()]
                    is_waiting |= is_open
        for key, blocks in texts.items():
            _keep_citations(reply.segments[key], blocks)
        if (container := self._ending.get("container")) and (is_waiting or self._has_code_calls()):
            reply.segment(CONTAINER, "provider_tool").opaque = [
                {"type": CONTAINER, "id": container["id"]}
            ]

    def _has_code_calls(self) -> bool:
        """Whether code that the provider runs has called one of our tools."""
        return any(
            block.kind == "tool_use" and "tool_id" in (block.fields.get("caller") or {})
            for block in self._blocks
        )


def _keep_citations(segment: Segment, blocks: list[Json]) -> None:
    """Cited text goes back block by block. A blank block is refused, so it joins its neighbour."""
    if not any(block.get("citations") for block in blocks):
        return
    kept: list[Json] = []
    blank = ""
    for block in blocks:
        if block["text"].strip():
            kept.append(without_empty(block | {"text": blank + block["text"]}))
            blank = ""
        else:
            blank += block["text"]
    segment.opaque = kept
