"""What the streams of Chat Completions and Completions share: all that is around the text."""

import re
from abc import abstractmethod

from ..contracts.models import Finish
from . import failures
from .dialects import dialect_of
from .endings import finish_of
from .protocol import Json, Reader
from .usage import has_tokens, with_usage

_EXTRAS = frozenset(("usage", "error", "x_groq"))


class ChoicesReader(Reader):
    is_refusal = False
    # Usage has come in a frame of its own, after the last output.
    _has_final_usage = False

    @abstractmethod
    def take(self, choice: Json, frame: Json) -> bool:
        """Read a choice's output. Returns whether there was any."""

    def feed(self, frame: Json) -> bool:
        reply, is_first = self.reply, False
        if not reply.response_id:
            is_first = bool(frame.get("id"))
            reply.response_id = frame.get("id") or ""
            reply.served_model = frame.get("model") or reply.served_model
        if tier := frame.get("service_tier"):
            reply.service_tier = tier
        choice = (frame.get("choices") or [{}])[0]
        # Nearly every frame has only output, and is spared the search.
        has_more = not (_EXTRAS.isdisjoint(frame) and _EXTRAS.isdisjoint(choice))
        has_usage = (has_more or not choice) and self._take_usage_and_error(choice, frame)
        has_output = self.take(choice, frame)
        self._has_final_usage = not has_output and (has_usage or self._has_final_usage)
        if reason := choice.get("finish_reason"):
            # OpenRouter says `stop` for some endings that the provider behind it calls a failure.
            if re.search(
                "malformed|error", str(native := choice.get("native_finish_reason")).lower()
            ):
                reason = native
            self._finish(finish_of(reason))
        return is_first or has_output or bool(reason)

    def _take_usage_and_error(self, choice: Json, frame: Json) -> bool:
        """Returns whether the frame counts the output."""
        reply, groq, has_count = self.reply, frame.get("x_groq") or {}, False
        error = frame.get("error") or choice.get("error") or groq.get("error")
        for holder in (groq, choice, error, frame):
            if isinstance(holder, dict) and (usage := holder.get("usage")) and has_tokens(usage):
                reply.reported = with_usage(reply.reported, usage)
                has_count = bool(reply.reported and reply.reported.usage.output_tokens)
        if error or frame.get("object") == "error":
            raise failures.from_error(error or frame)
        return has_count

    def _finish(self, finish: Finish) -> None:
        """A later `stop` does not undo an ending that was no answer."""
        if self.reply.finish in (None, Finish.STOP):
            self.reply.finish = Finish.REFUSAL if self.is_refusal else finish

    def done(self) -> None:
        # Gateways also say this after losing their upstream, so alone it proves nothing.
        are_whole = all(s.is_whole for s in self.reply.segments.values() if s.kind == "call")
        if are_whole and (self._has_final_usage or dialect_of(self.config) == "ollama"):
            self._finish(Finish.STOP)
        super().done()
