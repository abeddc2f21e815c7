"""One tool call: it is checked, marked started, run, and committed on its own."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

import structlog
from opentelemetry.trace import Span

from ..artifacts.store import Store
from ..contracts import limits, messages, pb, telemetry
from ..contracts.errors import TooCostly
from ..contracts.history import Call, Text, ToolOutput
from ..contracts.ids import new_id
from ..contracts.progress import PendingCall
from ..contracts.text import byte_size, well_formed
from ..credentials.vault import Credential, Lacking, Unusable
from ..isolation import helpers
from ..isolation.secrecy import kept_out_of_logs
from ..process.runtime import Runtime
from ..rules import tool_prices
from ..rules import tools as rules
from ..rules.schemas import is_quick_to_check, parse_json, text_violation, violation
from ..rules.sizes import tool_output_bytes
from ..tools.context import CredentialRefused, ToolContext, ToolError
from ..tools.hook_runner import Verdicts, turn_info
from ..tools.hooks import TurnInfo
from ..tools.tool import ExternalTool, InternalTool, OutcomeUnknown, Result, Tool, is_own_fault
from ..tools.toolbox import Toolbox
from ..turns import credentials
from ..turns.actions import open_action
from ..turns.claimed import ClaimedTurn
from ..turns.drafts import TurnDraft
from ..turns.tool_calls import finish_call, finish_unknown, mark
from ..turns.tool_charges import hold_price, terms_of_call

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class ToolRunner:
    turn: ClaimedTurn
    runtime: Runtime
    toolbox: Toolbox
    store: Store
    trace_content: bool

    async def handle(self, call: Call, pending: PendingCall) -> None:
        tool, verdicts = self.toolbox.tools.get(call.name), Verdicts()
        if pending.state == "started" and not (tool and tool.rules.idempotent):
            return await self._finish_unknown(call, rules.OUTCOME_UNKNOWN)
        if tool is None:
            return await self._refuse(call, self._no_such_tool(call), verdicts)
        if problem := await self._problem(tool, call, pending):
            return await self._refuse(call, problem, verdicts)
        if hooks := self.runtime.hooks:
            await hooks.run("before_tool", self._info, messages.tool_call(call), into=verdicts)
        if refusal := verdicts.deny or verdicts.stop:
            return await self._refuse(call, f"This call was denied: {refusal}", verdicts)
        if pending.state == "new" and (reason := self._needs_approval(tool, pending, verdicts)):
            action = pb.Action(kind=pb.ACTION_KIND_APPROVAL, prompt=reason)
            seconds = self.runtime.config.turns.action_seconds
            ask = partial(open_action, call=call, asked=action, seconds=seconds)
            return await self.turn.write("approval", ask, verdicts.apply)
        if isinstance(tool, InternalTool):
            return await self._apply(tool, call, verdicts)
        return await self._run(tool, call, verdicts)

    @property
    def _info(self) -> TurnInfo:
        return turn_info(self.turn.row, self.turn.session, self.turn.model.name)

    def _no_such_tool(self, call: Call) -> str:
        toolbox = self.toolbox
        offered, _ = toolbox.offer(self.turn.session.context)
        down = "".join(
            f" Server {name} is unavailable ({why})." for name, why in toolbox.unavailable.items()
        )
        names = ", ".join(spec.name for spec in offered) or "none"
        return f"There is no tool named {call.name!r}.{down} The tools are: {names}."

    async def _problem(self, tool: Tool, call: Call, pending: PendingCall) -> str | None:
        if tool.rules.policy == "deny":
            return "This call was denied: policy forbids this tool."
        if rules.keeps_failing(self.turn.progress.tools, pending):
            times = rules.MAX_IDENTICAL_FAILURES
            return f"Refused: this same call has failed {times} times in a row. Try something else."
        try:
            arguments = parse_json(call.arguments)
        except ValueError as error:
            return f"The arguments are not JSON ({error}): {call.arguments[:500]}"
        if not isinstance(arguments, dict):
            return "The arguments must be a JSON object."
        try:
            if is_quick_to_check(schema := tool.spec.parameters, call.arguments):
                problem = violation(schema, arguments)
            else:
                seconds = limits.VALIDATION_SECONDS
                problem = await helpers.run(
                    text_violation, schema, call.arguments, cpu_seconds=seconds
                )
        except TooCostly as error:
            return f"The arguments cannot be checked against the tool's schema: {error}."
        return problem and f"The arguments do not fit the tool's schema: {problem}"

    def _needs_approval(self, tool: Tool, pending: PendingCall, verdicts: Verdicts) -> str | None:
        if pending.digest in self.turn.progress.tools.unknown_calls:
            return "The outcome of an identical call is unknown, so this may repeat its effect."
        return verdicts.ask or ("Policy requires approval." if tool.rules.policy == "ask" else None)

    async def _refuse(self, call: Call, message: str, verdicts: Verdicts) -> None:
        refuse = partial(finish_call, call_id=call.id, result=message, is_error=True)
        await self.turn.write("tool result", refuse, verdicts.apply)

    async def _finish_unknown(self, call: Call, explanation: str) -> None:
        await self.turn.write(
            "tool result", lambda turn: finish_unknown(turn, call.id, explanation)
        )

    async def _apply(self, tool: InternalTool, call: Call, verdicts: Verdicts) -> None:
        def apply(turn: TurnDraft) -> None:
            try:
                tool.apply(turn, call, json.loads(call.arguments))
            except ToolError as error:
                finish_call(turn, call.id, str(error), is_error=True)

        with self._span(call):
            await self.turn.write("built-in tool", apply, verdicts.apply)

    async def ask_for(self, lacking: Sequence[Lacking], call: Call | None = None) -> None:
        """Make the call wait for these credentials, or else the whole turn."""
        title, seconds = self.toolbox.keychain.title, self.runtime.config.turns.action_seconds

        def ask(turn: TurnDraft) -> None:
            # Every turn takes their locks in one order.
            for each in sorted(lacking, key=lambda each: each.slot):
                credentials.ask(turn, each, title(each.slot.name), seconds, call)

        await self.turn.write("credential", ask)

    async def _run(self, tool: ExternalTool, call: Call, verdicts: Verdicts) -> None:
        try:
            credential = await self.toolbox.credential_for(tool)
        except Lacking as lacking:
            return await self.ask_for([lacking], call)
        except Unusable as error:
            return await self._refuse(call, f"This call did not run, because {error}.", verdicts)

        if not await self.turn.write("tool start", partial(self._start, tool=tool, call=call)):
            return None
        try:
            with self._span(call) as span:
                result = await self._invoke_with(credential, tool, call)
                if result.is_error:
                    telemetry.fail(span, "tool_error")
        except CredentialRefused:
            # The call is taken up again, with a refreshed token or to wait for a new credential.
            return await self.turn.write(
                "tool start", partial(mark, call_id=call.id, state="approved")
            )
        except OutcomeUnknown as error:
            if not tool.rules.idempotent:
                return await self._finish_unknown(call, f"{error} {rules.OUTCOME_UNKNOWN}")
            result = _error(str(error))
        tokens = self.runtime.config.turns.tool_output_tokens
        cap = tool_output_bytes(tokens, self.turn.setup.terms.models[0])
        parts = await self.store.put_result(result.content, cap)
        if hooks := self.runtime.hooks:
            shown = messages.tool_finished(ToolOutput(call.id, parts, result.is_error)).result
            await hooks.run(
                "after_tool", self._info, messages.tool_call(call), shown, into=verdicts
            )
        finish = partial(finish_call, call_id=call.id, result=parts, is_error=result.is_error)
        return await self.turn.write("tool result", finish, verdicts.apply)

    def _start(self, turn: TurnDraft, tool: ExternalTool, call: Call) -> bool:
        """Returns False if the call cannot be afforded yet."""
        terms = self.turn.setup.terms
        if tariff := tool_prices.find(terms.tool_tariffs, tool.billed_as, tool.server):
            priced = terms_of_call(call.id, tool.billed_as, tariff, terms.agent_name)
            if not hold_price(turn, priced, self.runtime.config.turns):
                return False
        mark(turn, call.id, "started")
        if tool.server:
            used = self.toolbox.after_use(tool.server, turn.session.context.connections)
            turn.session.context = replace(turn.session.context, connections=used)
        return True

    async def _invoke_with(
        self, credential: Credential | None, tool: ExternalTool, call: Call
    ) -> Result:
        if not credential:
            return await self._invoke(tool, call, None)
        try:
            with kept_out_of_logs(credential.secrets):
                result = await self._invoke(tool, call, credential)
        except CredentialRefused:
            self.toolbox.keychain.note_refusal(credential)
            raise
        self.toolbox.keychain.note_success(credential)
        return result.without(credential.secrets)

    async def _invoke(
        self, tool: ExternalTool, call: Call, credential: Credential | None
    ) -> Result:
        info = self._info
        who = (info.account_id, info.session_id, info.turn_id, info.workspace, info.user)
        context = ToolContext(call.id, *who, self.turn.progress.inbox.has_other_user)
        try:
            async with asyncio.timeout(tool.rules.timeout_seconds) as scope:
                result = await tool.run(call, context, credential)
        except OutcomeUnknown:
            raise
        except ToolError as error:
            return _error(str(error))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if not is_own_fault(error) or (credential and isinstance(error, CredentialRefused)):
                raise
            if scope.expired():
                raise OutcomeUnknown(
                    f"It timed out after {tool.rules.timeout_seconds:g} s."
                ) from None
            # The exception's message may hold anything of the operator's, such as a password.
            error_id = new_id("err")
            log.warning(
                "a tool raised an exception", tool=call.name, error_id=error_id, exc_info=True
            )
            return _error(
                f"The tool failed. The operator's log has the cause, as error {error_id}."
            )
        sizes = [byte_size(p.text) if isinstance(p, Text) else len(p.data) for p in result.content]
        attachments = sum(not isinstance(part, Text) for part in result.content)
        if sum(sizes) > limits.TOOL_RESULT_BYTES or attachments > limits.PARTS:
            most = f"{limits.TOOL_RESULT_BYTES} bytes or {limits.PARTS} images and files"
            return _error(f"The call ran, but its result has more than {most} and was dropped.")
        return result

    def _span(self, call: Call) -> AbstractContextManager[Span]:
        attributes = {
            telemetry.OPERATION: "execute_tool",
            telemetry.TOOL_NAME: call.name,
            telemetry.TOOL_CALL_ID: call.id,
        }
        if self.trace_content:
            attributes[telemetry.TOOL_ARGUMENTS] = call.arguments
        return telemetry.span(f"execute_tool {call.name}", attributes)


def _error(message: str) -> Result:
    return Result([Text(well_formed(message))], is_error=True)
