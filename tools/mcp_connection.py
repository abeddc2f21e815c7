"""One session's connection to one MCP server."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack
from dataclasses import asdict

import httpx2
import mcp
import mcp_types
from mcp.client.streamable_http import streamable_http_client

from ..contracts import limits
from ..contracts.config import McpConfig
from ..contracts.history import Image, Text
from ..contracts.ids import new_id
from ..contracts.settings import secret_from
from ..contracts.text import one_line, well_formed
from .context import ToolContext, ToolError
from .tool import OutcomeUnknown, Result, Unreachable

_MAX_LISTED_TOOLS = 1_000
# Only these say that a call never began. A gateway's 504 comes as an internal error.
_REFUSALS = (mcp_types.INVALID_REQUEST, mcp_types.METHOD_NOT_FOUND, mcp_types.INVALID_PARAMS)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    # Other messages may quote the server's URL.
    said = (
        error.strerror
        if isinstance(error, OSError)
        else error
        if isinstance(error, mcp.MCPError)
        else ""
    )
    return one_line(f"{type(error).__name__}: {said}" if said else type(error).__name__, 200)


class Connection:
    def __init__(self, name: str, config: McpConfig, session_id: str, folder: str) -> None:
        self.id = new_id("mcp")
        self.config = config
        self._name = name
        self._session_id = session_id
        self._folder = folder
        self._client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        # The SDK's contexts must be entered and left by one task, which outlives any attempt.
        self.task = asyncio.create_task(self._hold())

    @property
    def is_open(self) -> bool:
        return not self._closing.is_set()

    def close(self) -> None:
        self._closing.set()
        if not self._client.done():
            self.task.cancel()

    async def _hold(self) -> None:
        failure = "it was closed"
        try:
            async with AsyncExitStack() as stack:
                self._client.set_result(await stack.enter_async_context(await self._open(stack)))
                await self._closing.wait()
        except Exception as error:
            failure = _cause(error)
        finally:
            self._closing.set()
            if not self._client.done():
                self._client.set_exception(Unreachable(failure))
                self._client.exception()

    async def _open(self, stack: AsyncExitStack) -> mcp.Client:
        config, setting = self.config, f"mcp.{self._name}"
        if config.url is None:
            env = config.env | {name: secret_from(name, setting) for name in config.pass_env}
            program, *arguments = config.command
            stdio = mcp.StdioServerParameters(
                command=program, args=arguments, env=env, cwd=self._folder
            )
            return mcp.Client(stdio, cache=None)
        headers = config.headers | {"Turngate-Session-Id": self._session_id}
        if config.bearer_token_env:
            headers["Authorization"] = f"Bearer {secret_from(config.bearer_token_env, setting)}"
        timeout = httpx2.Timeout(config.connect_seconds, read=None)
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=timeout))
        largest = 2 * limits.TOOL_RESULT_BYTES
        transport = streamable_http_client(config.url, http_client=http, max_sse_event_size=largest)
        return mcp.Client(transport, cache=None)

    async def list_tools(self) -> list[mcp_types.Tool]:
        """Raises Unreachable."""
        tools: list[mcp_types.Tool] = []
        try:
            async with asyncio.timeout(self.config.connect_seconds):
                client, cursor = await asyncio.shield(self._client), None
                while len(tools) < _MAX_LISTED_TOOLS:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            self.close()
            raise error if isinstance(error, Unreachable) else Unreachable(_cause(error)) from None
        return tools

    async def call(self, tool: str, arguments: str, context: ToolContext) -> Result:
        meta = {f"turngate/{name}": value for name, value in asdict(context).items()}
        try:
            result = await self._client.result().call_tool(tool, json.loads(arguments), meta=meta)  # type: ignore[arg-type]
        except mcp.SessionNotFoundError:
            self.close()
            raise ToolError(
                f"Server {self._name} has lost its session, and did not run this."
            ) from None
        except Exception as error:
            if isinstance(error, mcp.MCPError) and error.code in _REFUSALS:
                raise
            if isinstance(error, mcp.ConnectionClosedError):
                self.close()
            raise OutcomeUnknown(f"Server {self._name} gave no result ({_cause(error)}).") from None
        content = [part for block in result.content for part in _parts(block)]
        if not content and result.structured_content is not None:
            content = [Text(json.dumps(result.structured_content))]
        return Result(content, result.is_error)


def _parts(block: mcp_types.ContentBlock) -> list[Text | Image]:
    match block:
        case (
            mcp_types.TextContent(text=text)
            | mcp_types.EmbeddedResource(resource=mcp_types.TextResourceContents(text=text))
        ):
            return [Text(well_formed(text))]
        case mcp_types.ImageContent(data=data):
            return [Image(base64.b64decode(data))]
        case mcp_types.EmbeddedResource(
            resource=mcp_types.BlobResourceContents(blob=blob, mime_type=str(kind))
        ) if kind.startswith("image/"):
            return [Image(base64.b64decode(blob))]
        case mcp_types.ResourceLink():
            return [Text(well_formed(f"[Resource {block.name}: {block.uri}]"))]
    return [Text(f"[Content of type {block.type} is not supported.]")]
