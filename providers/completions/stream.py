"""Reading a raw completion. The open-model profile takes reasoning and calls out of its text."""

from ..choices import ChoicesReader
from ..protocol import Json
from .request import opening, prefill_of


class CompletionsReader(ChoicesReader):
    _has_begun = False

    def take(self, choice: Json, frame: Json) -> bool:
        if choice and not self._has_begun:
            self._has_begun = True
            self.reply.say("message", self._written_by_us())
        if text := choice.get("text"):
            self.reply.say("message", text)
        return bool(text)

    def _written_by_us(self) -> str:
        """The start of the reply, which the model does not repeat because it was in the prompt."""
        profile = self.request.model.profile
        needs_tag = profile and profile.think_tags and not profile.starts_thinking
        is_thinking = needs_tag and opening(self.request).rstrip().endswith("<think>")
        return "<think>" * bool(is_thinking) + prefill_of(self.request)
