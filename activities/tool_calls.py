"""One tool call: it is checked, marked started, run, and committed on its own."""

import asyncio
import json
from contextlib import AbstractContextManager
from dataclasses import dataclass

import structlog
from opentelemetry.trace import Span

from ..contracts import limits, messages, pb, telemetry
from ..contracts.errors import TooCostly
from ..contracts.history import Call, Image, Text, ToolOutput
from ..contracts.ids import new_id
from ..contracts.text import byte_size, well_formed
from ..contracts.turns import Receipt
from ..db.receipts import finish_call, finish_unknown, open_action, receipt_of
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..isolation import helpers
from ..rules import tools as rules
from ..rules.schemas import parse_json, text_violation
from ..rules.sizes import tool_output_bytes
from ..tools.context import ToolContext, ToolError
from ..tools.hook_runner import Verdicts
from ..tools.tool import ExternalTool, InternalTool, OutcomeUnknown, Result, Tool, is_own_fault
from .turn import ClaimedTurn

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ToolCall:
    turn: ClaimedTurn
    call: Call
    receipt: Receipt

    async def handle(self, tool: Tool | None) -> None:
        turn, verdicts = self.turn, Verdicts()
        if self.receipt.state == "started" and not (tool and tool.rules.idempotent):
            return await self._finish_unknown(rules.OUTCOME_UNKNOWN)
        if tool is None:
            return await self._refuse(self._no_such_tool(), verdicts)
        if problem := await self._problem(tool):
            return await self._refuse(problem, verdicts)
        if hooks := turn.runtime.hooks:
            await hooks.run("before_tool", turn.info, messages.tool_call(self.call), into=verdicts)
        if refusal := verdicts.deny or verdicts.stop:
            return await self._refuse(f"This call was denied: {refusal}", verdicts)
        if self.receipt.state == "new" and (reason := self._needs_approval(tool, verdicts)):
            return await self._ask(reason, verdicts)
        if isinstance(tool, InternalTool):
            return await self._apply(tool, verdicts)
        return await self._run(tool, verdicts)

    def _no_such_tool(self) -> str:
        toolbox = self.turn.toolbox
        offered, _ = toolbox.offer(self.turn.session.context)
        down = "".join(
            f" Server {name} is unavailable ({why})." for name, why in toolbox.unavailable.items()
        )
        names = ", ".join(spec.name for spec in offered) or "none"
        return f"There is no tool named {self.call.name!r}.{down} The tools are: {names}."

    async def _problem(self, tool: Tool) -> str | None:
        if tool.rules.policy == "deny":
            return "This call was denied: policy forbids this tool."
        if rules.keeps_failing(self.turn.progress, self.receipt):
            times = rules.MAX_IDENTICAL_FAILURES
            return f"Refused: this same call has failed {times} times in a row. Try something else."
        try:
            arguments = parse_json(self.call.arguments)
        except ValueError as error:
            return f"The arguments are not JSON ({error}): {self.call.arguments[:500]}"
        if not isinstance(arguments, dict):
            return "The arguments must be a JSON object."
        try:
            problem = await helpers.run(
                text_violation,
                *(tool.spec.parameters, self.call.arguments),
                cpu_seconds=limits.VALIDATION_SECONDS,
            )
        except TooCostly as error:
            return f"The arguments cannot be checked against the tool's schema: {error}."
        return problem and f"The arguments do not fit the tool's schema: {problem}"

    def _needs_approval(self, tool: Tool, verdicts: Verdicts) -> str | None:
        if self.receipt.digest in self.turn.progress.unknown_calls:
            return "The outcome of an identical call is unknown, so this may repeat its effect."
        return verdicts.ask or ("Policy requires approval." if tool.rules.policy == "ask" else None)

    async def _refuse(self, message: str, verdicts: Verdicts) -> None:
        async def write(tx: Transaction, row: TurnRow) -> None:
            finish_call(tx, row, self.call.id, message, is_error=True)
            verdicts.apply(row.progress)

        await self.turn.write("tool result", write)

    async def _finish_unknown(self, explanation: str) -> None:
        async def write(tx: Transaction, row: TurnRow) -> None:
            finish_unknown(tx, row, self.call.id, explanation)

        await self.turn.write("tool result", write)

    async def _ask(self, reason: str, verdicts: Verdicts) -> None:
        async def write(tx: Transaction, row: TurnRow) -> None:
            action = pb.Action(kind=pb.ACTION_KIND_APPROVAL, prompt=reason)
            await open_action(
                tx, row, self.call, action, self.turn.runtime.config.turns.action_seconds
            )
            verdicts.apply(row.progress)

        await self.turn.write("approval", write)

    async def _apply(self, tool: InternalTool, verdicts: Verdicts) -> None:
        async def write(tx: Transaction, row: TurnRow) -> None:
            try:
                await tool.apply(tx, row, self.call, json.loads(self.call.arguments))
            except ToolError as error:
                finish_call(tx, row, self.call.id, str(error), is_error=True)
            verdicts.apply(row.progress)

        with self._span():
            await self.turn.write("built-in tool", write)

    async def _run(self, tool: ExternalTool, verdicts: Verdicts) -> None:
        turn, call = self.turn, self.call

        async def start(tx: Transaction, row: TurnRow) -> None:
            receipt_of(row, call.id).state = "started"
            if tool.server:
                turn.toolbox.mark_used(tool.server, tx.session_of(row).context.connections)

        await turn.write("tool start", start)
        try:
            with self._span() as span:
                result = await self._invoke(tool)
                if result.is_error:
                    telemetry.fail(span, "tool_error")
        except OutcomeUnknown as error:
            if not tool.rules.idempotent:
                return await self._finish_unknown(f"{error} {rules.OUTCOME_UNKNOWN}")
            result = _error(str(error))
        cap = tool_output_bytes(
            turn.runtime.config.turns.tool_output_tokens, turn.frozen.plan.models[0]
        )
        parts = await turn.store.put_result(result.content, cap)
        if hooks := turn.runtime.hooks:
            shown = messages.tool_finished(ToolOutput(call.id, parts, result.is_error)).result
            await hooks.run("after_tool", turn.info, messages.tool_call(call), shown, into=verdicts)

        async def finish(tx: Transaction, row: TurnRow) -> None:
            finish_call(tx, row, call.id, parts, is_error=result.is_error)
            verdicts.apply(row.progress)

        return await turn.write("tool result", finish)

    async def _invoke(self, tool: ExternalTool) -> Result:
        info = self.turn.info
        who = (info.account_id, info.session_id, info.turn_id, info.workspace, info.user)
        try:
            async with asyncio.timeout(tool.rules.timeout_seconds) as scope:
                result = await tool.run(self.call, ToolContext(self.call.id, *who))
        except OutcomeUnknown:
            raise
        except ToolError as error:
            return _error(str(error))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not is_own_fault(error):
                raise
            if scope.expired():
                raise OutcomeUnknown(
                    f"It timed out after {tool.rules.timeout_seconds:g} s."
                ) from None
            # The exception's message may hold anything of the operator's, such as a password.
            error_id = new_id("err")
            log.warning(
                "a tool raised an exception", tool=self.call.name, error_id=error_id, exc_info=True
            )
            return _error(
                f"The tool failed. The operator's log has the cause, as error {error_id}."
            )
        sizes = [len(p.data) if isinstance(p, Image) else byte_size(p.text) for p in result.content]
        images = sum(isinstance(part, Image) for part in result.content)
        if sum(sizes) > limits.TOOL_RESULT_BYTES or images > limits.PARTS:
            most = f"{limits.TOOL_RESULT_BYTES} bytes or {limits.PARTS} images"
            return _error(f"The call ran, but its result has more than {most} and was dropped.")
        return result

    def _span(self) -> AbstractContextManager[Span]:
        attributes = {
            telemetry.OPERATION: "execute_tool",
            telemetry.TOOL_NAME: self.call.name,
            telemetry.TOOL_CALL_ID: self.call.id,
        }
        if self.turn.services.settings.trace_content:
            attributes[telemetry.TOOL_ARGUMENTS] = self.call.arguments
        return telemetry.span(f"execute_tool {self.call.name}", attributes)


def _error(message: str) -> Result:
    return Result([Text(well_formed(message))], is_error=True)
