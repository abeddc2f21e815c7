"""Content as the parts of UI messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ....contracts import pb
from ....contracts.messages import is_long_output, parts_of
from ....rules.schemas import parse_json
from ..bodies import Json

# URLs, by the ids of artifacts.
Links = Mapping[str, str]


def value_of(text: str) -> Any:
    """An object or an array if the text is one in JSON, and otherwise the text."""
    try:
        value = parse_json(text) if text.lstrip()[:1] in ("{", "[") else text
    except ValueError:
        return text
    # The SDK's parser would refuse the whole stream for one of these keys.
    written = "" if isinstance(value, str) else json.dumps(value)
    return text if '"__proto__":' in written or '"constructor":' in written else value


def text_of(content: Iterable[pb.Part]) -> str:
    return "\n".join(part.text for part in content if part.text)


def files_in(content: Iterable[pb.Part]) -> list[pb.Artifact]:
    """Without a tool's long output, which its text stands in for."""
    return [p.artifact for p in content if p.HasField("artifact") and not is_long_output(p)]


def file_part(artifact: pb.Artifact, links: Links) -> Json:
    """The URL is empty if the file's bytes are gone."""
    part = {"type": "file", "mediaType": artifact.media_type, "url": links.get(artifact.id, "")}
    return part | ({"filename": artifact.name} if artifact.name else {})


def made_file(artifact: pb.Artifact, links: Links) -> Json:
    """From a tool or the model. The stream's chunk for a file has no field for its name."""
    about = {"turngate": {"artifactId": artifact.id, "filename": artifact.name}}
    url = links.get(artifact.id, "")
    return {"type": "file", "mediaType": artifact.media_type, "url": url, "providerMetadata": about}


def user_parts(said: pb.InputTaken, links: Links) -> list[Json]:
    return [
        file_part(part.artifact, links)
        if part.HasField("artifact")
        else {"type": "text", "text": part.text}
        for part in said.input
    ]


def steering(said: pb.InputTaken, links: Links) -> Json:
    return {
        "type": "data-steering",
        "id": said.input_id,
        "data": {"parts": user_parts(said, links)},
    }


def sources(citations: Iterable[pb.Citation]) -> list[Json]:
    return [
        {"type": "source-url", "sourceId": c.url, "url": c.url, "title": c.title} for c in citations
    ]


def call_fields(call: pb.ToolCall) -> Json:
    title = {"title": call.display_name} if call.display_name else {}
    return {
        "toolCallId": call.id,
        "input": value_of(call.arguments_json),
        "providerExecuted": True,
        **title,
    }


def artifacts_in(shown: pb.Event | pb.HistoryItem) -> list[pb.Artifact]:
    if isinstance(shown, pb.HistoryItem):
        return files_in(parts_of(shown))
    said, result = shown.message_completed, shown.tool_finished.result
    return files_in([*shown.input_taken.input, *said.content, *result.content])


def credentials_asked(turn: pb.Turn) -> list[Json]:
    return [
        {"actionId": each.id, "name": each.credential_name, "prompt": each.prompt}
        for each in turn.pending_actions
        if each.credential_name
    ]
