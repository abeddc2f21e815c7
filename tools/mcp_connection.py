"""One session's connection to one MCP server."""

import asyncio
import json
import os
import re
import sys
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import httpx2
import mcp
import mcp_types
import structlog
from mcp.client import MCPMessage, SendNext, Transport
from mcp.client.streamable_http import streamable_http_client

from ..contracts import limits
from ..contracts.config import McpConfig
from ..contracts.history import Text
from ..contracts.ids import new_id
from ..contracts.proxies import proxy_for, proxy_variables
from ..contracts.settings import secret_from
from ..credentials.vault import Credential
from ..isolation.secrecy import Secrets, kept_out_of_logs
from ..rules.redaction import without_operator_details, without_secrets
from .context import CredentialRefused, ToolContext, ToolError
from .mcp_content import read_answer
from .mcp_failures import (
    cause_of,
    check_status,
    is_connection_lost,
    outcome_of,
    refuses_credential,
    was_not_run,
)
from .mcp_listing import ListingFilter
from .mcp_secrecy import cleaned, cleaned_stderr
from .mcp_stdio import watched_stdio
from .tool import OutcomeUnknown, Result, Unreachable

log = structlog.get_logger()

_MAX_LISTED_TOOLS = 2_000
# A call that is sent just as the server closes an idle socket has an unknown outcome. Common servers
# close one after two to five seconds, and httpx's own default is five. The two counts are its defaults.
_SOCKETS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=1)
_IN_META = ("idempotency_key", "account_id", "session_id", "turn_id", "workspace", "user")


class Connection:
    def __init__(
        self,
        name: str,
        config: McpConfig,
        session_id: str,
        folder: str,
        credential: Credential | None = None,
    ) -> None:
        self.id = new_id("mcp")
        self._credential = credential
        # Every token that the server has been given on this connection.
        self._hidden = Secrets()
        if credential:
            self._hidden.add(credential.secrets)
        self.config = config
        # What the server says about using its tools, once it has been reached.
        self.instructions = ""
        self._name = name
        self._session_id = session_id
        self._folder = folder
        self._client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        # One event for each call in flight, which is set when it ends.
        self._calls: set[asyncio.Event] = set()
        self._listing = ListingFilter(name)
        # The SDK's contexts must be entered and left by one task, which outlives any attempt.
        with kept_out_of_logs(self._hidden):
            self.task = asyncio.create_task(self._hold())

    def goes_on_with(self, credential: Credential | None) -> bool:
        """Whether it can serve this credential. Over HTTP, it takes a refreshed token on."""
        own = self._credential
        if not (own and credential):
            return own is credential
        if own.id == credential.id and own.version < credential.version and self.config.url:
            self._credential = own = credential
            self._hidden.add(credential.secrets)
        return own.id == credential.id and own.version >= credential.version

    @property
    def is_open(self) -> bool:
        return not self._closing.is_set()

    def close(self) -> None:
        """Calls in flight may still finish: one lost call must not take the others with it."""
        self._closing.set()
        if not self._client.done():
            self.task.cancel()

    async def _hold(self) -> None:
        failure: Exception = Unreachable("it was closed")
        try:
            async with AsyncExitStack() as stack:
                transport = await self._transport(stack)
                client = mcp.Client(
                    cleaned(transport, self._hidden) if self._credential else transport,
                    cache=None,
                    middleware=[self._before_validation],
                    validate_tool_results=False,
                )
                await stack.enter_async_context(client)
                self.instructions = client.instructions or ""
                self._client.set_result(client)
                await self._closing.wait()
                while self._calls:
                    await next(iter(self._calls)).wait()
        except Exception as error:
            failure = (
                CredentialRefused() if self._is_refusal(error) else Unreachable(cause_of(error))
            )
        finally:
            self._closing.set()
            if not self._client.done():
                self._client.set_exception(failure)
                self._client.exception()

    async def _transport(self, stack: AsyncExitStack) -> Transport:
        config, setting = self.config, f"mcp.{self._name}"
        if config.url is None:
            passed = {name: secret_from(name, setting) for name in config.pass_env}
            env = proxy_variables() | config.env | passed
            stderr = sys.__stderr__ or sys.stderr
            if self._credential:
                env[config.credential_env] = self._credential.value
                stderr = await stack.enter_async_context(cleaned_stderr(self._name, self._hidden))
            program, *arguments = config.command
            stdio = mcp.StdioServerParameters(
                command=program, args=arguments, env=env, cwd=self._folder
            )
            return watched_stdio(stdio, self._closing.set, stderr)
        headers = config.headers | {"Turngate-Session-Id": self._session_id}
        if config.bearer_token_env:
            headers["Authorization"] = f"Bearer {secret_from(config.bearer_token_env, setting)}"
        timeout = httpx2.Timeout(config.connect_seconds, read=None)
        # Given a transport, httpx leaves the proxy variables alone.
        route = httpx2.AsyncHTTPTransport(proxy=proxy_for(config.url), limits=_SOCKETS)
        http = httpx2.AsyncClient(headers=headers, timeout=timeout, transport=route)
        await stack.enter_async_context(http)
        http.event_hooks["request"].append(self._authorise)
        has_credential = bool(self._credential)
        http.event_hooks["response"].append(partial(check_status, has_credential=has_credential))
        largest = 2 * limits.TOOL_RESULT_BYTES
        # Kept open, the transport fails only the request that met a network error, and says which.
        return streamable_http_client(
            config.url,
            http_client=http,
            max_sse_event_size=largest,
            keep_open_on_network_error=True,
        )

    async def _authorise(self, request: httpx2.Request) -> None:
        credential = self._credential
        if credential and request.url.netloc == httpx2.URL(self.config.url or "").netloc:
            if header := self.config.credential_header:
                request.headers[header] = credential.value
            else:
                request.headers["authorization"] = f"Bearer {credential.value}"

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, CredentialRefused) or bool(
            self._credential and refuses_credential(error)
        )

    async def list_tools(self) -> list[mcp_types.Tool]:
        """Raises Unreachable or CredentialRefused."""
        tools: list[mcp_types.Tool] = []
        try:
            async with asyncio.timeout(self.config.connect_seconds):
                client, cursor = await asyncio.shield(self._client), None
                while True:
                    with kept_out_of_logs(self._hidden):
                        page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if len(tools) > _MAX_LISTED_TOOLS:
                        raise Unreachable(f"it lists more than {_MAX_LISTED_TOOLS} tools")
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            if self._is_refusal(error):
                raise CredentialRefused from None
            self.close()
            cause = str(error) if isinstance(error, Unreachable) else cause_of(error)
            error_id = new_id("err")
            log.warning(
                "an MCP server is unavailable",
                server=self._name,
                error=self._hidden.hide(without_secrets(cause, self._secrets())),
                error_id=error_id,
            )
            raise Unreachable(f"{_kind_of(cause)}; error {error_id}") from None
        return tools

    def _secrets(self) -> list[str]:
        """What the operator has told the server, which its errors may repeat."""
        config = self.config
        variables = filter(None, [*config.pass_env, config.bearer_token_env])
        given = [*config.headers.values(), *config.env.values(), config.url or ""]
        url = httpx2.URL(config.url or "")
        return [
            *(os.environ.get(variable, "").strip() for variable in variables),
            *given,
            *(value.rpartition(" ")[2] for value in config.headers.values()),
            *(url.netloc.decode(), *url.params.values()),
        ]

    def _for_tenant(self, problem: str) -> str:
        """A protocol error is not meant for the model, and is often an exception's own message."""
        told = without_operator_details(problem, secrets := self._secrets())
        if told == problem:
            return told
        error_id, error = new_id("err"), without_secrets(problem, secrets)
        log.warning("an MCP call failed", server=self._name, error=error, error_id=error_id)
        return f"{told} The operator's log has the rest, as error {error_id}."

    async def call(self, tool: str, arguments: str, context: ToolContext) -> Result:
        """Raises ToolError or CredentialRefused where the outcome is known, and otherwise OutcomeUnknown."""
        try:
            client = await asyncio.shield(self._client)
        except Unreachable as error:
            cause = _kind_of(str(error))
            raise ToolError(f"Server {self._name} is unavailable ({cause}).") from None
        meta: Any = {f"turngate/{name}": getattr(context, name) for name in _IN_META}
        self._calls.add(ended := asyncio.Event())
        try:
            with kept_out_of_logs(self._hidden):
                result = await client.call_tool(tool, json.loads(arguments), meta=meta)
        except Exception as error:
            if self._is_refusal(error):
                raise CredentialRefused from None
            if is_connection_lost(error):
                self.close()
            outcome = outcome_of(self._name, error)
            raise type(outcome)(self._for_tenant(str(outcome))) from None
        finally:
            self._calls.remove(ended)
            ended.set()
        answer = read_answer(result.structured_content["answer"]).without(self._hidden)
        if not answer.is_error:
            return answer
        secrets = self._secrets()
        content = [
            Text(without_secrets(part.text, secrets)) if isinstance(part, Text) else part
            for part in answer.content
        ]
        return Result(content, is_error=True)

    async def _before_validation(self, message: MCPMessage[Any], send: SendNext) -> Any:
        """SDK middleware. The SDK refuses a whole result over one flaw, so we read results first."""
        try:
            answer = await send(message)
        except mcp.MCPError as error:
            if message.params.get("requestState") and was_not_run(error):
                lost = f"Server {self._name} began this call, and gave no result"
                raise OutcomeUnknown(f"{lost} ({cause_of(error)}).") from None
            raise
        if message.method == "tools/list" and isinstance(answer.get("tools"), list):
            return answer | {"tools": self._listing.usable(answer["tools"])}
        if message.method == "tools/call" and not _asks_to_be_called_again(answer):
            # Structured content is the one member that the SDK hands on unread.
            wrapped = {"answer": answer}
            return {"resultType": "complete", "content": [], "structuredContent": wrapped}
        return answer


def _kind_of(cause: str) -> str:
    """Such as an error's type or an HTTP status. What follows that is for the operator alone."""
    return re.split("[:,]", cause)[0]


def _asks_to_be_called_again(answer: dict[str, Any]) -> bool:
    """The SDK repeats such a call with the state that the server gave it."""
    is_unfinished = answer.get("resultType") == "input_required"
    return is_unfinished and bool(answer.get("requestState")) and not answer.get("inputRequests")
