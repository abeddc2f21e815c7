"""The words with which servers say why a response ended. Only a known good one is an answer."""

from ..contracts.models import FailureClass, Finish, ProviderFailure

_WORDS: dict[Finish | FailureClass, str] = {
    Finish.STOP: "stop stop_sequence end end_turn eos eos_token endoftext complete completed "
    "tool_calls tool_call tool_use function_call",
    Finish.LENGTH: "length max_tokens max_output_tokens model_length max_messages "
    "reasoning_deadline_exceeded",
    Finish.REFUSAL: "refusal content_filter content_filtered sensitive safety recitation blocklist "
    "prohibited_content spii guardrail_intervened error_toxic language image_safety "
    "image_prohibited_content image_recitation model_armor",
    Finish.PAUSE: "pause_turn compaction",
    FailureClass.OVERFLOW: "model_context_window_exceeded",
    FailureClass.MALFORMED: "schema_enforcement_failed malformed_function_call malformed_response "
    "malformed_tool_use malformed_model_output unexpected_tool_call too_many_tool_calls "
    "repetition repetition_truncation",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}


def finish_of(reason: object) -> Finish:
    """Raises ProviderFailure for an ending that is bad or unknown."""
    # Gemini puts the name of a filter before the reason.
    word = str(reason).rpartition(":")[2].strip().lower()
    meaning = _MEANINGS.get(word, FailureClass.TRANSIENT)
    if isinstance(meaning, FailureClass):
        raise ProviderFailure(meaning, f"the response ended in {word[:100]}")
    return meaning
