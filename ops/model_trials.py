"""`turngate doctor --models`: one tiny tool round trip on a real model."""

import secrets
from dataclasses import replace

from ..contracts.errors import SetupError
from ..contracts.history import Step, Text, ToolOutput, UserMessage
from ..contracts.models import Finish, ModelRequest, ProviderFailure, Reply, ToolSpec
from ..contracts.money import Report, dollars
from ..contracts.text import one_line
from ..process.runtime import Runtime
from ..rules import pricing
from ..rules.retries import MAX_RESENDS

_TOOL = ToolSpec(
    "get_door_code",
    "Returns the code of a door.",
    {"type": "object", "properties": {"door": {"type": "string"}}, "required": ["door"]},
)
_QUESTION = "Call get_door_code for the front door, and then tell me the code. Use no other tool."
# A reasoning model needs room to think before it calls the tool.
_MAX_OUTPUT_TOKENS = 2048


class Trial:
    """The calls go straight to the provider, as a worker would send them. No account pays."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.cost_micros = 0
        self._model = model = runtime.catalog.find(name)
        self._runtime = runtime
        self._calls = self._unreported = 0
        self._request = ModelRequest(
            model,
            "Be brief.",
            [UserMessage((Text(_QUESTION),))],
            min(model.max_output_tokens, _MAX_OUTPUT_TOKENS),
            call_id="doctor",
            cache_key=secrets.token_hex(16),
            tools=[_TOOL],
            provider_tools=list(model.provider_tools.values()),
            reasoning_effort=model.reasoning_effort,
        )

    async def run(self) -> str:
        """Raises SetupError, saying what failed."""
        try:
            await self._round_trip()
        except SetupError as error:
            raise SetupError(f"{error}; {self._cost()}") from None
        return f"it called a tool and answered with its result; {self._cost()}"

    async def _round_trip(self) -> None:
        step = await self._ask("the first request", self._request)
        if not any(call.name == _TOOL.name and not call.malformed for call in step.calls):
            raise SetupError(f"it did not call the tool, and said {one_line(step.text, 100)!r}")
        code = str(1000 + secrets.randbelow(9000))
        results = [ToolOutput(call.wire_id, (Text(code),)) for call in step.calls]
        request = replace(self._request, items=[*self._request.items, step, *results])
        answer = (await self._ask("the request with the tool's result", request)).text
        if code not in answer:
            raise SetupError(f"its answer lacks the tool's result: {one_line(answer, 100)!r}")

    async def _ask(self, what: str, request: ModelRequest) -> Step:
        try:
            reply = await self._call(request)
        except ProviderFailure as failure:
            cause = one_line(failure.message, 400)
            raise SetupError(f"{what} failed as {failure.kind} ({cause})") from None
        self._calls += 1
        self._unreported += reply.report is None
        self._count(reply.report)
        if reply.finish is not Finish.STOP:
            raise SetupError(f"the reply to {what} ended in {reply.finish}")
        return Step("", "", reply.blocks)

    async def _call(self, request: ModelRequest) -> Reply:
        """Sends again only where a worker would at once: with another key, transport or setting."""
        provider, resends = self._runtime.provider(self._model.provider), 0
        while True:
            try:
                return await provider.call(request, lambda delta: None, lambda: None)
            except ProviderFailure as failure:
                self._count(failure.report)
                if not failure.resend or (resends := resends + 1) > MAX_RESENDS:
                    raise

    def _count(self, report: Report | None) -> None:
        if report:
            priced = self._runtime.catalog.priced(self._model, report)
            self.cost_micros += pricing.bill(self._model.tariff, priced).cost_micros

    def _cost(self) -> str:
        cost = f"it cost {dollars(self.cost_micros)}"
        if self._unreported:
            cost += f", but {self._unreported} of {self._calls} replies reported no usage"
        return cost
