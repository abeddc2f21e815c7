"""An MCP server's answer to a call, as content for the model.

The answer is read as plain JSON. The tool has run by now, so a malformed part becomes a note and
costs neither the other parts nor the knowledge that it ran.
"""

import json
import re
from contextlib import suppress
from email.message import Message
from typing import Any
from urllib.parse import unquote

from ..artifacts.files import is_pdf
from ..contracts.history import Content, File, Image, Text
from ..contracts.text import from_base64, one_line, well_formed
from .tool import Result

_TEXT_TYPES = re.compile(
    r"text/.*|message/rfc822|.*\+(json|json-seq|xml|yaml)|application/(x-)?("
    r"json|json5|jsonl|jsonlines|ndjson|json-seq|xml|xml-dtd|csv|yaml|yml|toml|markdown|sql|graphql|"
    r"javascript|ecmascript|typescript|python|sh|shellscript|httpd-php|tex|latex|www-form-urlencoded)"
)
# The members of a result that say nothing of what the tool found.
_ENVELOPE = {"_meta", "resultType", "isError", "content", "structuredContent"}


def read_answer(answer: dict[str, Any]) -> Result:
    if answer.get("resultType") == "input_required":
        return Result([_input_wanted(answer.get("inputRequests"))], is_error=True)
    blocks = answer.get("content")
    if not isinstance(blocks, list):
        blocks = [] if blocks is None else [blocks]
    content = [_part(block) for block in blocks]
    structured = answer.get("structuredContent")
    texts = [part.text for part in content if isinstance(part, Text)]
    if structured is not None and not _is_repeated(structured, texts, blocks):
        content.append(_json(structured))
    if not content and (rest := {k: v for k, v in answer.items() if k not in _ENVELOPE}):
        content.append(_json(rest))
    return Result(content, bool(answer.get("isError")))


def _json(value: object) -> Text:
    return Text(well_formed(json.dumps(value, ensure_ascii=False)))


def _input_wanted(requests: object) -> Text:
    return Text(
        "The call did not finish: the server asked for input that cannot be given here. "
        f"It asked: {one_line(_json(requests).text, 2000)}"
    )


def _part(block: object) -> Content:
    match block:
        case (
            str(text)
            | {"type": "text", "text": str(text)}
            | {"type": "resource", "resource": {"text": str(text)}}
        ):
            return Text(well_formed(text))
        case {"type": "image" | "audio" as kind, "data": str(data), **rest}:
            # Images are told apart by their bytes later, so any image type does as a default.
            return _binary(
                data, rest.get("mimeType") or f"{kind}/*", f"Content of type {kind}", kind
            )
        case {"type": "resource", "resource": {"blob": str(data), **rest}}:
            media_type = rest.get("mimeType") or "application/octet-stream"
            uri = one_line(str(rest.get("uri", "")))
            file_name = unquote(re.split(r"[?#]", uri)[0].rpartition("/")[2])
            return _binary(data, media_type, f"Resource {uri}", file_name)
        case {"type": "resource_link", "uri": str(uri), **rest}:
            name = rest.get("title") or rest.get("name") or "link"
            kind = f" ({rest['mimeType']})" if rest.get("mimeType") else ""
            about = f" {rest['description']}" if rest.get("description") else ""
            return Text(well_formed(f"[Resource {name}: {uri}{kind}]{about}"))
    return _json(block)


def _binary(encoded: str, declared_type: object, label: str, name: str) -> Content:
    declared = one_line(str(declared_type), 200)
    media_type = declared.partition(";")[0].strip().lower()
    try:
        data = from_base64(encoded.encode())
        if is_pdf(data):
            return File(data, name)
        if _TEXT_TYPES.fullmatch(media_type):
            header = Message()
            header["Content-Type"] = declared
            return Text(well_formed(data.decode(header.get_content_charset("utf-8"), "replace")))
    except (ValueError, LookupError):
        return Text(f"[{label} ({declared}) is not shown: it cannot be decoded.]")
    if media_type.startswith("image/"):
        return Image(data)
    # Servers often leave the type out, or give one that says nothing of whether it is text.
    if b"\0" not in data and not media_type.startswith("audio/"):
        with suppress(UnicodeDecodeError):
            return Text(data.decode())
    return File(data, name)


def _is_repeated(structured: object, texts: list[str], blocks: list[object]) -> bool:
    """Whether the content says all that the structured content does."""
    if any(_spells(text, structured) for text in texts):
        return True
    match structured:
        # SDKs wrap a value that is no object, and send a list as one block for each item.
        case {"result": value, **rest} | {"content": value, **rest} if blocks and not rest:
            if value == blocks or any(_spells(text, value) for text in texts):
                return True
            is_itemised = isinstance(value, list) and len(value) == len(texts) > 0
            return is_itemised and all(map(_spells, texts, value))
    return False


def _spells(text: str, value: object) -> bool:
    try:
        return text == value or bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
