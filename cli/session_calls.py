"""The commands that export and import sessions, store agents and erase users, through the API."""

import asyncio
import copy
import json
import re
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import aiohttp
from google.protobuf.json_format import MessageToDict, MessageToJson
from yarl import URL

from ..client import AsyncClient, AsyncSession, TurngateError
from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.messages import parts_of
from ..providers.http import http_client
from .agent_files import read_agent
from .remote import with_client
from .tables import print_rows
from .transcripts import Conversation, read_conversations

T = TypeVar("T")


def _call(work: Callable[[AsyncClient], Awaitable[T]]) -> T:
    return with_client(work, "TURNGATE_API_KEY")


async def _include_file(client: AsyncClient, http: aiohttp.ClientSession, part: pb.Part) -> None:
    artifact = part.artifact
    found = await client.call(
        client.turns.GetArtifact, pb.GetArtifactRequest(artifact_id=artifact.id)
    )
    if not found.url:
        artifact.unavailable_reason = found.artifact.unavailable_reason
        return
    try:
        async with http.get(URL(found.url, encoded=True), raise_for_status=True) as response:
            data = await response.read()
    except aiohttp.ClientError as error:
        raise SetupError(f"cannot download {artifact.id} ({type(error).__name__})") from None
    name = artifact.name or ("" if artifact.media_type.startswith("image/") else "output.txt")
    part.blob.CopyFrom(pb.Blob(data=data, name=name))


async def _ended_history(session: AsyncSession) -> list[pb.HistoryItem]:
    before, items, after = await session.get(), await session.history(), await session.get()
    last_turn_id = items[-1].turn_id if items else None
    if last_turn_id == after.active_turn_id:
        return [item for item in items if item.turn_id != last_turn_id]
    if after.last_sequence != before.last_sequence:
        # The last turn has ended by now, but may have been read before it had.
        items += [i for i in (await session.history())[len(items) :] if i.turn_id == last_turn_id]
    return items


def export(session_id: str, with_files: bool) -> None:
    async def write(client: AsyncClient) -> None:
        items = await _ended_history(client.session(session_id))
        async with http_client() as http:
            for item in items:
                for part in parts_of(item):
                    if (
                        with_files
                        and part.HasField("artifact")
                        and not part.artifact.unavailable_reason
                    ):
                        await _include_file(client, http, part)
                print(json.dumps(MessageToDict(item, preserving_proto_field_name=True)))

    _call(write)


def _with_history(
    request: pb.CreateSessionRequest, conversation: Conversation
) -> pb.CreateSessionRequest:
    """The file's own instructions count unless the command gives others."""
    request = copy.copy(request)
    request.history.extend(conversation.items)
    if not (request.agent_name or request.agent.instructions):
        request.agent.instructions = "\n\n".join(conversation.instructions)
    return request


def import_file(path: Path, request: pb.CreateSessionRequest) -> None:
    """If one conversation is refused, the sessions that the earlier ones made are deleted again."""
    conversations = read_conversations(path)

    async def create(client: AsyncClient) -> list[str]:
        made: list[str] = []
        for conversation in conversations:
            try:
                response = await client.call(
                    client.turns.CreateSession, _with_history(request, conversation)
                )
            except TurngateError as error:
                for session_id in made:
                    await client.session(session_id).delete()
                raise _placed(error, path, conversation) from None
            made.append(response.session.id)
        return made

    print("\n".join(_call(create)))


def _placed(error: TurngateError, path: Path, conversation: Conversation) -> Exception:
    if not (found := re.match(r"history\[(\d+)\][.: ]*(.*)", str(error), re.DOTALL)):
        return error
    return SetupError(f"{path}: {conversation.places[int(found[1])]}: {found[2]}")


def put_agent(path: Path, name: str) -> None:
    own_name, agent = read_agent(path)
    stored = _call(lambda client: client.put_agent(name or own_name or path.stem, agent))
    print(f"{stored.name}@{stored.version}")


def list_agents(output: str) -> None:
    columns = ("name", "version", "model", "create_time")
    rows = [
        (a.name, a.version, a.agent.model, a.create_time.ToJsonString())
        for a in _call(AsyncClient.list_agents)
    ]
    print_rows(columns, [dict(zip(columns, row, strict=True)) for row in rows], output)


def show_agent(name: str) -> None:
    print(
        MessageToJson(
            _call(lambda client: client.get_agent(name)), preserving_proto_field_name=True
        )
    )


def delete_agent(name: str) -> None:
    _call(lambda client: client.delete_agent(name))


def erase_user(user: str) -> None:
    async def erase(client: AsyncClient) -> None:
        if not (await client.erase_user(user)).done:
            print("Waiting for the workers. They go on if you stop waiting.", file=sys.stderr)
        while not (await client.get_erasure(user)).done:
            await asyncio.sleep(1)

    _call(erase)
    print("Erased.")


def list_files(session_id: str, output: str) -> None:
    rows = [
        {
            "path": file.path,
            "kind": file.kind,
            "mode": f"{file.mode:o}",
            "size_bytes": file.size_bytes,
            "target": file.target,
        }
        for file in _call(lambda client: client.list_files(session_id))
    ]
    print_rows(("path", "kind", "mode", "size_bytes", "target"), rows, output)


def print_file_url(session_id: str, path: str) -> None:
    print(_call(lambda client: client.get_file(session_id, path)).url)
