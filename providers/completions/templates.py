"""Loading a model's chat template, and finding out by trial what it can do."""

import json
import re
from dataclasses import replace
from pathlib import Path

from ...contracts.config import OpenModelProfile
from ...contracts.models import ChatTemplate
from ..open_models import Piece, Splitter
from ..protocol import Json
from .jinja import BadTemplate, render


def _said(role: str, text: str, **more: object) -> Json:
    return {"role": role, "content": text, **more}


def load_template(path: Path, eos_token: str | None, prefill: str) -> ChatTemplate:
    """Raises BadTemplate."""
    try:
        source = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadTemplate(error.strerror) from None
    except UnicodeDecodeError:
        raise BadTemplate("not UTF-8; save it with that encoding") from None
    if path.suffix.lower() == ".json":
        source, given_token = _from_tokenizer_config(source)
        eos_token = given_token if eos_token is None else eos_token
    if eos_token is None and re.search(r"\beos_token\b", source):
        raise BadTemplate("it uses the end-of-sequence token, so set `eos_token`")
    # Blank lines that an editor leaves after the last tag would end every prompt.
    if source.rstrip().endswith(("%}", "}}")):
        source = source.rstrip()
    template = ChatTemplate(source, eos_token or "", prefill)
    return replace(
        template,
        stop=_stop(template),
        takes_system=_takes_system(template),
        takes_tools=_takes_tools(template),
    )


def _from_tokenizer_config(text: str) -> tuple[str, str | None]:
    try:
        config = json.loads(text)
        source, token = config["chat_template"], config.get("eos_token")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}["default"]
        return source + "", token["content"] if isinstance(token, dict) else token
    except ValueError as error:
        raise BadTemplate(f"not JSON: {error}") from None
    except (LookupError, TypeError):
        raise BadTemplate("it has no `chat_template`; name the model's `.jinja` file") from None


def _stop(template: ChatTemplate) -> str:
    """What the template writes between the assistant's turn and the user's next."""
    messages = [_said("user", "FIRST"), _said("assistant", "SECOND"), _said("user", "THIRD")]
    found = re.search(r"FIRST.*SECOND(.*)THIRD", render(template, messages), re.DOTALL)
    if not found:
        raise BadTemplate("it does not write the conversation's `messages`")
    # A control token alone is enough. A plain heading such as `User:` counts only on a new line.
    token = re.match(r"\s*(<[^<>\s]+>|\[/?[A-Z_]+\])", found[1])
    heading = re.match(r"\s*?(\n?\S[^\n]*)", found[1])
    return (token or heading or ["", ""])[1].rstrip()


def _takes_system(template: ChatTemplate) -> bool:
    try:
        return "FIRST" in render(template, [_said("system", "FIRST"), _said("user", "SECOND")])
    except BadTemplate:
        return False


def _takes_tools(template: ChatTemplate) -> bool:
    """Whether it shows tools and results, and writes a call in a form that we can read back."""
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}, "required": []}
    function = {"name": "probe", "description": "DESCRIBED", "parameters": parameters}
    made = {"name": "probe", "arguments": {"key": "value"}}
    messages = [
        _said("user", "FIRST"),
        _said(
            "assistant", "", tool_calls=[{"id": "abcdefghi", "type": "function", "function": made}]
        ),
        _said("tool", "RESULT", tool_call_id="abcdefghi", name="probe"),
    ]
    try:
        prompt = render(template, messages, tools=[{"type": "function", "function": function}])
    except BadTemplate:
        return False
    pieces = Splitter(OpenModelProfile(), {"probe": parameters}, "").feed(
        prompt.partition("FIRST")[2]
    )
    is_read_back = Piece("call", json.dumps(made["arguments"]), "probe") in pieces
    return is_read_back and "DESCRIBED" in prompt and "RESULT" in prompt
