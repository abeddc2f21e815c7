"""Calling an external tool once: with its credential, within its time, and with its files stored."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, replace

import structlog

from ..artifacts import streams
from ..artifacts.files import plain_name
from ..artifacts.store import Store
from ..contracts import limits
from ..contracts.errors import Outage
from ..contracts.history import Artifact, Call, Text
from ..contracts.ids import new_id
from ..contracts.text import byte_size, well_formed
from ..credentials.vault import Credential
from ..isolation.secrecy import kept_out_of_logs
from ..tools.context import CredentialRefused, ToolContext, ToolError
from ..tools.file_streams import FileStream, chunks_of
from ..tools.keychain import Keychain
from ..tools.tool import ExternalTool, OutcomeUnknown, Result, is_own_fault

log = structlog.get_logger()


class ToolFault(Exception):
    """The tool raised an exception that it did not mean to. The message is for the model."""


def error_result(message: str) -> Result:
    return Result([Text(well_formed(message))], is_error=True)


@dataclass(frozen=True, slots=True)
class Invocation:
    tool: ExternalTool
    call: Call
    context: ToolContext
    credential: Credential | None
    keychain: Keychain
    store: Store

    async def run(self) -> Result:
        """Raises CredentialRefused, OutcomeUnknown or ToolFault."""
        if not (credential := self.credential):
            return await self._run()
        try:
            with kept_out_of_logs(credential.secrets):
                result = await self._run()
        except CredentialRefused:
            self.keychain.note_refusal(credential)
            raise
        self.keychain.note_success(credential)
        return result.without(credential.secrets)

    async def _run(self) -> Result:
        seconds = self.tool.rules.timeout_seconds
        try:
            async with asyncio.timeout(seconds) as scope:
                result = await self.tool.run(self.call, self.context, self.credential)
                files = [await self._stored(stream) for stream in result.streams[: limits.PARTS]]
        except (OutcomeUnknown, ToolFault, Outage):
            raise
        except ToolError as error:
            return error_result(str(error))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not is_own_fault(error) or (
                self.credential and isinstance(error, CredentialRefused)
            ):
                raise
            if scope.expired():
                raise OutcomeUnknown(f"It timed out after {seconds:g} s.") from None
            # The exception's message may hold anything of the operator's, such as a password.
            error_id = new_id("err")
            log.warning(
                "a tool raised an exception", tool=self.call.name, error_id=error_id, exc_info=True
            )
            raise ToolFault(
                f"The tool failed. The operator's log has the cause, as error {error_id}."
            ) from None
        if _is_too_large(result):
            most = f"{limits.TOOL_RESULT_BYTES} bytes or {limits.PARTS} images and files"
            return error_result(
                f"The call ran, but its result has more than {most} and was dropped."
            )
        return replace(result, content=[*result.content, *files], streams=())

    async def _stored(self, stream: FileStream) -> Artifact:
        async with aclosing(chunks_of(stream)) as chunks:
            name = plain_name(well_formed(str(stream.name)))
            artifact = await streams.put_file(self.store, chunks, name)
        if artifact.unavailable_reason == "storage_unavailable":
            raise ToolFault("The call ran, but its file could not be stored.")
        if artifact.unavailable_reason == "quota_exceeded":
            raise ToolError(
                "The call ran, but the account's storage quota has no room for its file."
            )
        return artifact


def _is_too_large(result: Result) -> bool:
    parts = [part for part in result.content if not isinstance(part, Artifact)]
    size = sum(byte_size(part.text) if isinstance(part, Text) else len(part.data) for part in parts)
    attachments = len(result.streams) + sum(not isinstance(part, Text) for part in result.content)
    return size > limits.TOOL_RESULT_BYTES or attachments > limits.PARTS
