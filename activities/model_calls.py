"""What every model call goes through, whatever it is for: admission, the request, settlement."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import structlog
from opentelemetry.trace import SpanKind

from ..billing import settlement
from ..billing.admission import Admitted, ProposedCall
from ..contracts import messages, telemetry
from ..contracts.errors import Outage
from ..contracts.history import Step, Text, UserMessage
from ..contracts.ids import new_id
from ..contracts.models import (
    Delta,
    FailureClass,
    Finish,
    Model,
    ModelRequest,
    ProviderFailure,
    Reply,
)
from ..contracts.money import TOKEN_METERS, Report, Usage
from ..contracts.text import byte_size
from ..contracts.turns import Purpose
from ..credentials.vault import Unusable, Vault
from ..process.drain import Drain
from ..process.runtime import Runtime
from ..providers import provider_tools
from ..providers.pacing import Rest
from ..providers.provider import Provider
from ..rules import sizes
from ..rules.redaction import without_operator_details, without_secrets
from ..turns.claimed import ClaimedTurn, Superseded
from ..turns.drafts import TurnDraft
from ..turns.model_calls import close_call
from ..turns.writer import Writer

log = structlog.get_logger()

# Others, such as 404, are about the address or the name that the operator configured.
_STATUSES_OF_CONTENT = (None, 400, 403, 413, 422)


@dataclass(frozen=True, slots=True)
class ModelCaller:
    """Makes the model calls of one attempt."""

    turn: ClaimedTurn
    runtime: Runtime
    vault: Vault
    # For what may outlast the attempt: a title's call, or the real usage of a superseded one.
    writer: Writer
    drain: Drain
    trace_content: bool

    def single_prompt(
        self, purpose: Purpose, model: Model, instructions: str, text: str, cap: int
    ) -> tuple[ModelRequest, ProposedCall]:
        """A request that stands apart from the conversation."""
        items, provider = [UserMessage((Text(text),))], self.runtime.provider(model.provider).config
        request = ModelRequest(
            model, instructions, items, cap, reasoning_effort=model.reasoning_effort
        )
        size = byte_size(instructions + text)
        most = size + 2 * sizes.TEMPLATE_TOKENS + sizes.template_tokens(model)
        bound = provider_tools.bound(provider, request, most, model.context_window)
        expected, agent = Usage(sizes.tokens(size)), self.turn.setup.terms.agent_name
        return request, ProposedCall(purpose, model, provider, expected, bound, cap, agent=agent)

    def start(self, admitted: Admitted, request: ModelRequest) -> "LiveCall":
        return LiveCall(self, admitted, request)


def _hide_operator_details(provider: Provider, model: Model, failure: ProviderFailure) -> None:
    """The message goes to the tenant, who needs to hear only what is wrong with their own content.

    The rest names the operator's organisation, quota, hosts or files, and goes to the log.
    """
    error_id, config = new_id("err"), provider.config
    secrets = [*config.headers.values(), *config.query.values()]
    log.warning(
        "a model call failed",
        kind=failure.kind.value,
        error=without_secrets(failure.message, secrets),
        error_id=error_id,
    )
    if failure.is_about_content and failure.status in _STATUSES_OF_CONTENT:
        told = without_operator_details(failure.message, secrets)[:800]
    else:
        whose = f" with the account's own key for {model.provider}" * model.has_customer_key
        status = f" with status {failure.status}" if failure.status else ""
        told = f"the provider's call{whose} failed{status} ({failure.kind})"
    if told != failure.message:
        failure.message = f"{told}; the operator's log has error {error_id}"


class LiveCall:
    """An admitted model call."""

    def __init__(self, caller: ModelCaller, admitted: Admitted, request: ModelRequest) -> None:
        self.id = admitted.call.id
        self.admitted = admitted
        self.result: Reply | ProviderFailure | None = None
        self._caller = caller
        self._is_lowered = admitted.output_tokens < request.max_output_tokens
        self._request = replace(
            request,
            call_id=self.id,
            account_id=admitted.call.account_id,
            max_output_tokens=admitted.output_tokens,
            cache_key=request.cache_key or self.id,
        )
        self._streamed_bytes = 0

    async def send(
        self, emit: Callable[[Delta], None] = lambda delta: None, rest: Rest = lambda: None
    ) -> Reply | ProviderFailure:
        model = self._request.model
        labels, started = {"provider": model.provider}, time.monotonic()

        def take(delta: Delta) -> None:
            if not self._streamed_bytes:
                telemetry.first_token_time.record(time.monotonic() - started, labels)
            self._streamed_bytes += byte_size(delta.text)
            emit(delta)

        attributes = {
            telemetry.OPERATION: "chat",
            telemetry.PROVIDER: model.provider,
            telemetry.REQUEST_MODEL: model.upstream,
            telemetry.CONVERSATION: self.admitted.call.session_id,
            telemetry.PURPOSE: self.admitted.call.terms.purpose,
        }
        with telemetry.span(f"chat {model.upstream}", attributes, kind=SpanKind.CLIENT) as span:
            provider = self._caller.runtime.provider(model.provider)
            try:
                await self._refuse_if_too_long(provider)
                self.result = await self._call(provider, take, rest)
                await self._void_if_truncated(provider, self.result)
            except ProviderFailure as failure:
                self.result = failure
                _hide_operator_details(provider, model, failure)
                telemetry.fail(span, failure.kind)
            if span.is_recording():
                self._describe()
        await self._price_other_models()
        is_failed = isinstance(self.result, ProviderFailure)
        result = self.result.kind if isinstance(self.result, ProviderFailure) else "completed"
        telemetry.model_calls.add(1, labels | {"result": result})
        if not is_failed and (report := self.result.report):
            for meter in TOKEN_METERS:
                if count := getattr(report.usage, meter):
                    telemetry.tokens.add(count, labels | {"meter": meter})
        return self.result

    async def _call(self, provider: Provider, emit: Callable[[Delta], None], rest: Rest) -> Reply:
        request = self._request
        if not request.model.has_customer_key:
            return await provider.call(request, emit, rest)
        try:
            if not provider.config.takes_customer_keys:
                raise Unusable("the provider no longer takes one")
            key = await self._caller.vault.provider_key(request.account_id, request.model.provider)
        except (Unusable, Outage) as error:
            kind = FailureClass.TRANSIENT if isinstance(error, Outage) else FailureClass.CREDENTIALS
            problem = f"the account's own key cannot be used: {error}"
            raise ProviderFailure(kind, problem, refused=True) from None
        try:
            return await provider.call(request, emit, rest, key.value)
        except ProviderFailure as failure:
            failure.message, failure.code = key.secrets.hide([failure.message, failure.code])
            failure.args = (failure.message,)
            raise

    async def _refuse_if_too_long(self, provider: Provider) -> None:
        """Give the error that a provider which truncates silently would not."""
        if provider.truncates_silently:
            window = await provider.context_window(self._request.model)
            if self.admitted.call.terms.expected.prompt_tokens >= window:
                message = f"the prompt does not fit the server's window of {window} tokens"
                raise ProviderFailure(FailureClass.OVERFLOW, message, refused=True)

    async def _void_if_truncated(self, provider: Provider, reply: Reply) -> None:
        """Dense text can have more tokens than were expected, so the count is checked too."""
        if not (provider.truncates_silently and reply.report):
            return
        window = await provider.context_window(self._request.model)
        counted, cap = reply.report.usage.prompt_tokens, self._request.max_output_tokens
        if sizes.looks_truncated(counted, self.admitted.bound_tokens, window, cap):
            failure = ProviderFailure(FailureClass.OVERFLOW, "the server truncated the prompt")
            failure.report, failure.output_bytes = reply.report, reply.output_bytes
            raise failure

    async def _price_other_models(self) -> None:
        result, catalog = self.result, self._caller.runtime.catalog
        if not (result and result.report and any(run.model for run in result.report.passes)):
            return
        report = await asyncio.to_thread(catalog.priced, self._request.model, result.report)
        if isinstance(result, Reply):
            self.result = replace(result, report=report)
        else:
            result.report = report

    def _describe(self) -> None:
        report = self.report
        telemetry.describe(
            {
                telemetry.REQUEST_MAX_TOKENS: self.admitted.output_tokens,
                telemetry.RESPONSE_ID: report.response_id,
                telemetry.INPUT_TOKENS: report.usage.prompt_tokens,
                telemetry.OUTPUT_TOKENS: report.usage.output_tokens,
            }
        )
        if isinstance(reply := self.result, Reply):
            telemetry.describe({telemetry.FINISH_REASONS: [reply.finish.value]})
            if self._caller.trace_content:
                telemetry.describe(
                    {
                        telemetry.INPUT_MESSAGES: messages.as_gen_ai(self._request.items),
                        telemetry.OUTPUT_MESSAGES: messages.as_gen_ai([Step("", "", reply.blocks)]),
                    }
                )

    @property
    def report(self) -> Report:
        """The provider's figures; zero if it refused the call; else our estimate."""
        result, call = self.result, self.admitted.call
        if result and result.report:
            return result.report
        if isinstance(result, Reply):
            estimate = settlement.estimate(
                call, result.output_bytes, result.response_id, result.prompt_usage
            )
            return replace(estimate, uses=result.uses)
        if result and result.refused:
            return Report(Usage())
        if result is None:
            return settlement.estimate(call, self._streamed_bytes)
        size = max(result.output_bytes, self._streamed_bytes)
        return replace(
            settlement.estimate(call, size, prompt=result.prompt_usage), uses=result.uses
        )

    @property
    def failed_outcome(self) -> settlement.CallOutcome:
        """Only the provider's own failure is free. Output that the account brought to an end is not."""
        failure = self.result
        assert isinstance(failure, ProviderFailure)
        if failure.kind is FailureClass.MALFORMED and failure.report:
            return "completed"
        is_accounts = failure.is_about_content or failure.is_past_deadline
        return "cut" if is_accounts and failure.output_bytes else "failed"

    @property
    def is_cut_by_budget(self) -> bool:
        reply = self.result
        if not self._is_lowered or not isinstance(reply, Reply):
            return False
        return reply.finish is Finish.LENGTH and not Step("", "", reply.blocks).calls

    async def commit(
        self,
        outcome: settlement.CallOutcome,
        record: Callable[[TurnDraft], None],
        *more: Callable[[TurnDraft], None],
    ) -> None:
        """Settle the call, in the commit that records what came of it."""
        call = self.admitted.call
        close = partial(close_call, call=call, outcome=outcome, report=self.report)
        await self._caller.turn.write(call.terms.purpose, record, *more, close)

    def __enter__(self) -> "LiveCall":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Whoever superseded the attempt has settled by estimate. The real figures still count."""
        report = self.result and self.result.report
        if report and isinstance(error, Superseded | asyncio.CancelledError):
            writer = self._caller.writer
            correct = partial(settlement.correct, call=self.admitted.call, report=report)
            writer.database.background.spawn("correct", writer.apply(correct))
