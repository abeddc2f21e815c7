"""One tool call: it is checked, marked started, run, and committed on its own."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from opentelemetry.trace import Span

from ..artifacts.store import Store
from ..contracts import limits, messages, pb, telemetry
from ..contracts.errors import TooCostly
from ..contracts.history import Call, Step, ToolOutput
from ..contracts.progress import PendingCall, StartedJob
from ..credentials.vault import Lacking, Unusable
from ..isolation import helpers
from ..process.runtime import Runtime
from ..rules import tool_prices
from ..rules import tools as rules
from ..rules.schemas import is_quick_to_check, parse_json, text_violation, violation
from ..rules.sizes import tool_output_bytes
from ..tools import jobs
from ..tools.context import CredentialRefused, ToolError
from ..tools.hook_runner import Verdicts, turn_info
from ..tools.hooks import TurnInfo
from ..tools.tool import ExternalTool, InternalTool, OutcomeUnknown, Result, Tool
from ..tools.toolbox import Toolbox
from ..turns import credentials
from ..turns.actions import open_action
from ..turns.claimed import ClaimedTurn, Superseded
from ..turns.drafts import TurnDraft
from ..turns.jobs import end_job, wait_for_job
from ..turns.tool_calls import context_of, finish_call, finish_unknown, mark
from ..turns.tool_charges import hold_price, terms_of_call
from ..turns.writer import Writer
from .invoking import Invocation, ToolFault, error_result
from .job_cancels import cancel_if_unwanted


@dataclass(frozen=True, slots=True)
class ToolRunner:
    turn: ClaimedTurn
    runtime: Runtime
    toolbox: Toolbox
    store: Store
    writer: Writer
    trace_content: bool

    async def handle(self, call: Call, pending: PendingCall) -> None:
        tool, verdicts = self.toolbox.tools.get(call.name), Verdicts()
        if pending.state == "started" and not (tool and tool.rules.idempotent):
            return await self._finish_unknown(call, rules.OUTCOME_UNKNOWN)
        if tool is None:
            return await self._refuse(call, self._no_such_tool(call), verdicts)
        if pending.job and isinstance(tool, ExternalTool):
            return await self._run(jobs.polling(tool, pending.job), call, verdicts, pending.job)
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

    async def _run(
        self, tool: ExternalTool, call: Call, verdicts: Verdicts, job: StartedJob | None = None
    ) -> None:
        """With a `job`, this is a poll, which has no effect and so is not marked started."""
        try:
            credential = await self.toolbox.credential_for(tool)
        except Lacking as lacking:
            return await self.ask_for([lacking], call)
        except Unusable as error:
            what = "Its job was given up" if job else "This call did not run"
            return await self._refuse(call, f"{what}, because {error}.", verdicts)
        if not job:
            is_started = await self.turn.write(
                "tool start", partial(self._start, tool=tool, call=call)
            )
            if not is_started:
                return None
        context = context_of(self.turn.row, self.turn.session, call.id)
        invocation = Invocation(tool, call, context, credential, self.toolbox.keychain, self.store)
        try:
            if tool.starts_jobs and not job:
                return await self._start_job(invocation, verdicts)
            return await self._record(call, await self._invoke(invocation, job), verdicts)
        except CredentialRefused:
            # The call is taken up again, with a refreshed token or to wait for a new credential.
            return await self.turn.write(
                "tool start", partial(mark, call_id=call.id, state="approved")
            )

    async def _start_job(self, invocation: Invocation, verdicts: Verdicts) -> None:
        starting = asyncio.create_task(self._invoke(invocation, None))
        try:
            await self._record(invocation.call, await asyncio.shield(starting), verdicts)
        except (asyncio.CancelledError, Superseded):
            later = cancel_if_unwanted(self.writer, invocation.context, starting)
            self.writer.database.background.spawn("follow a job's start", later)
            raise

    async def _invoke(self, invocation: Invocation, job: StartedJob | None) -> Result:
        with self._span(invocation.call) as span:
            try:
                result = await invocation.run()
            except ToolFault as fault:
                result = Result([], job=job) if job else error_result(str(fault))
            except OutcomeUnknown as error:
                is_safe = invocation.tool.rules.idempotent
                said = str(error) if is_safe else f"{error} {rules.OUTCOME_UNKNOWN}"
                result = (
                    Result([], job=job) if job else replace(error_result(said), is_unknown=True)
                )
            if result.is_error:
                telemetry.fail(span, "tool_error")
        return result

    async def _record(self, call: Call, result: Result, verdicts: Verdicts) -> None:
        if result.job:
            wait = partial(wait_for_job, call_id=call.id, job=result.job)
            return await self.turn.write("job", wait, verdicts.apply)
        tokens = self.runtime.config.turns.tool_output_tokens
        cap = tool_output_bytes(tokens, self.turn.setup.terms.models[0])
        parts = await self.store.put_result(result.content, cap)
        needs_approval = result.is_unknown and not self.toolbox.tools[call.name].rules.idempotent
        # A call that never answered has no result for a hook to see.
        if (hooks := self.runtime.hooks) and (result.uses or not needs_approval):
            shown = messages.tool_finished(ToolOutput(call.id, parts, result.is_error)).result
            await hooks.run(
                "after_tool", self._info, messages.tool_call(call), shown, into=verdicts
            )

        def finish(turn: TurnDraft) -> None:
            end_job(turn, call.id)
            if result.commit:
                result.commit(turn)
            if needs_approval:
                finish_unknown(turn, call.id, parts, result.uses)
            else:
                faults = {"is_error": result.is_error, "is_unknown": result.is_unknown}
                finish_call(turn, call.id, parts, uses=result.uses, **faults)

        return await self.turn.write("tool result", finish, verdicts.apply)

    def _start(self, turn: TurnDraft, tool: ExternalTool, call: Call) -> bool:
        """Returns False if the call must be deferred."""
        terms = self.turn.setup.terms
        if tool.is_serial and self._would_overtake(turn, tool, call):
            mark(turn, call.id, "deferred")
            return False
        if tariff := tool_prices.find(terms.tool_tariffs, tool.billed_as, tool.server):
            priced = terms_of_call(call.id, tool.billed_as, tariff, terms.agent_name)
            if not hold_price(turn, priced, tool.most_uses, self.runtime.config.turns):
                return False
        mark(turn, call.id, "started")
        if tool.server:
            used = self.toolbox.after_use(tool.server, turn.session.context.connections)
            turn.session.context = replace(turn.session.context, connections=used)
        return True

    def _would_overtake(self, turn: TurnDraft, tool: ExternalTool, call: Call) -> bool:
        """An earlier call that shares its order may be waiting for an approval or for money."""
        earlier = (
            self.step_calls[each.call_id] for each in rules.calls_before(turn.tools, call.id)
        )
        return any(self.order_of(each) == tool.server for each in earlier)

    @property
    def step_calls(self) -> dict[str, Call]:
        steps = (
            entry.item for entry in reversed(self.turn.context) if isinstance(entry.item, Step)
        )
        return {call.id: call for call in next(steps).calls}

    def order_of(self, call: Call) -> str | None:
        """Calls with the same value run one at a time, in order. None is for those that need not."""
        tool = self.toolbox.tools.get(call.name)
        return tool.server if isinstance(tool, ExternalTool) and tool.is_serial else None

    def _span(self, call: Call) -> AbstractContextManager[Span]:
        attributes = {
            telemetry.OPERATION: "execute_tool",
            telemetry.TOOL_NAME: call.name,
            telemetry.TOOL_CALL_ID: call.id,
        }
        if self.trace_content:
            attributes[telemetry.TOOL_ARGUMENTS] = call.arguments
        return telemetry.span(f"execute_tool {call.name}", attributes)
