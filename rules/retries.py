"""What follows a failed model call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ..contracts.errors import FailureCode
from ..contracts.history import Entry, Step
from ..contracts.models import FailureClass, Model, ProviderFailure
from ..contracts.progress import ContextState, Progress, Retries
from ..contracts.text import one_line
from ..contracts.turns import End, Wait, WaitReason
from . import caution
from .steps import ask_again

MAX_RESENDS = 8
MAX_OVERFLOWS = 4
MAX_GUESSED_OVERFLOWS = 2
MAX_SUMMARY_SHRINKS = 4
MAX_SUMMARY_RETRIES = 3
LONGEST_RETRY_AFTER = 900.0
# No model's window is smaller, so a prompt of this size is never rejected for its length.
SMALLEST_WINDOW = 256
# With another model to turn to, a failing one gets no more retries than this.
RETRIES_BEFORE_FALLBACK = 2


@dataclass(frozen=True, slots=True)
class Policy:
    retries: int
    # In units of `retry_base_seconds`.
    first_delay: float
    code: FailureCode


POLICIES = {
    FailureClass.TRANSIENT: Policy(8, 1, FailureCode.PROVIDER_UNAVAILABLE),
    FailureClass.OVERLOADED: Policy(8, 2, FailureCode.PROVIDER_OVERLOADED),
    FailureClass.RATE_LIMITED: Policy(10, 2, FailureCode.PROVIDER_RATE_LIMITED),
    FailureClass.CREDENTIALS: Policy(1, 5, FailureCode.PROVIDER_CREDENTIALS),
    FailureClass.REJECTED: Policy(0, 0, FailureCode.PROVIDER_REJECTED),
    FailureClass.OVERFLOW: Policy(0, 0, FailureCode.CONTEXT_COMPACTION_FAILED),
    FailureClass.MALFORMED: Policy(3, 0, FailureCode.OUTPUT_INVALID),
}


def backoff(first_delay: float, failures: int, jitter: float, longest: float = 60) -> float:
    """Doubles with each failure. `jitter`, from 0 to 1, picks a point in the upper half."""
    return min(first_delay * 2.0 ** min(failures, 20), longest) * (1 + jitter) / 2


@dataclass(frozen=True, slots=True)
class Clock:
    now: datetime
    unit_seconds: float
    jitter: float


def retry_wait(failure: ProviderFailure, failures: int, clock: Clock) -> Wait:
    first_delay = POLICIES[failure.kind].first_delay
    delay = backoff(first_delay, failures, clock.jitter) * clock.unit_seconds
    if failure.retry_after is not None:
        delay = min(failure.retry_after, LONGEST_RETRY_AFTER) + clock.jitter * clock.unit_seconds
    detail = f"provider failure {failures + 1}: {failure.kind}"
    return Wait(WaitReason.RETRY, clock.now + timedelta(seconds=delay), detail)


def accepted_tokens(state: ContextState, model: Model) -> int:
    """The size of the session's last accepted prompt, or 0 if another model took that."""
    origin, tokens = state.accepted
    return tokens if origin == model.origin else 0


def outgrew(state: ContextState, model: Model, tokens: int, context: Sequence[Entry]) -> bool:
    """Whether a prompt has steps to summarise, and is larger than the last that this model took."""
    has_steps = any(isinstance(entry.item, Step) for entry in context)
    return has_steps and tokens > max(accepted_tokens(state, model), SMALLEST_WINDOW)


def after_step_failure(
    progress: Progress,
    failure: ProviderFailure,
    clock: Clock,
    *,
    models: int,
    more_caution: int | None,
    is_larger: bool,
) -> Progress:
    """Send again, compact, withhold more, back off, fall back or fail: the first that can help.

    `is_larger` says that the prompt has outgrown the last accepted one. Providers have countless
    wordings for an overflow, so a rejection of such a prompt is taken for one.
    """
    retries, policy = progress.retries, POLICIES[failure.kind]
    has_fallback = progress.steps.model_index + 1 < models
    allowed = min(policy.retries, RETRIES_BEFORE_FALLBACK) if has_fallback else policy.retries
    may_guess = retries.overflow_guess != "wrong" and retries.overflows < MAX_GUESSED_OVERFLOWS
    is_guess = failure.may_be_overflow and is_larger and may_guess
    is_overflow = failure.kind is FailureClass.OVERFLOW or is_guess
    # A rejection that comes after output is of that output, and withholding history cannot help.
    rejects_prompt = failure.kind is FailureClass.REJECTED and not failure.output_bytes
    if failure.resend and retries.resends < MAX_RESENDS:
        return replace(progress, retries=replace(retries, resends=retries.resends + 1))
    if rejects_prompt and retries.search and (search := caution.after_rejection(retries.search)):
        return replace(progress, retries=replace(retries, search=search))
    if is_overflow and retries.overflows < MAX_OVERFLOWS:
        return _compact(progress, replace(retries, overflow_guess="open" if is_guess else ""))
    if rejects_prompt and more_caution is not None:
        return replace(progress, retries=replace(retries, caution=more_caution, search=None))
    if failure.kind is FailureClass.MALFORMED and retries.slips < allowed:
        problem = one_line(failure.message, 300)
        guidance = f"Your last response could not be used ({problem}). Try again."
        retries = replace(retries, slips=retries.slips + 1)
        return replace(progress, retries=retries, steps=ask_again(progress.steps, guidance))
    if failure.kind is not FailureClass.MALFORMED and retries.failures < allowed:
        wait = retry_wait(failure, retries.failures, clock)
        retries = replace(retries, failures=retries.failures + 1)
        return replace(progress, retries=retries, backoff=wait)
    return fall_back_or_fail(progress, models, End.failed(policy.code, failure.message))


def _compact(progress: Progress, retries: Retries) -> Progress:
    return replace(
        progress,
        retries=replace(retries, overflows=retries.overflows + 1),
        compacting=replace(progress.compacting, trigger="overflow"),
    )


def fall_back_or_fail(progress: Progress, models: int, ending: End) -> Progress:
    if (index := progress.steps.model_index + 1) >= models:
        return replace(progress, ending=ending)
    return replace(progress, steps=replace(progress.steps, model_index=index), retries=Retries())


def after_hopeless_overflow(progress: Progress, models: int, *, can_shrink: bool) -> Progress:
    """The provider found the prompt too long, and compaction took nothing out of it."""
    retries = progress.retries
    if retries.overflow_guess == "open":
        # The request is sent again, and its rejection then handled like any other.
        return replace(progress, retries=replace(retries, overflow_guess="wrong"))
    if can_shrink and retries.overflows < MAX_OVERFLOWS:
        return _compact(progress, retries)
    message = "the input does not fit the model's context window"
    ending = End.failed(FailureCode.CONTEXT_COMPACTION_FAILED, message)
    return fall_back_or_fail(progress, models, ending)


def after_summary_failure(
    progress: Progress, failure: ProviderFailure, clock: Clock, *, is_larger: bool
) -> Progress | None:
    """None if the same model is not worth asking for the summary again."""
    tries = progress.summary
    is_overflow = failure.kind is FailureClass.OVERFLOW or (failure.may_be_overflow and is_larger)
    if failure.resend and tries.resends < MAX_RESENDS:
        return replace(progress, summary=replace(tries, resends=tries.resends + 1))
    if is_overflow and tries.shrinks < MAX_SUMMARY_SHRINKS:
        return replace(progress, summary=replace(tries, shrinks=tries.shrinks + 1, beginning=""))
    if tries.failures < min(POLICIES[failure.kind].retries, MAX_SUMMARY_RETRIES):
        wait = retry_wait(failure, tries.failures, clock)
        return replace(progress, summary=replace(tries, failures=tries.failures + 1), backoff=wait)
    return None
