"""What a model's reply leads to."""

import re
from dataclasses import dataclass, replace

from ..contracts.errors import FailureCode
from ..contracts.history import Artifact, Block, Call, Guidance, Message, Phase, ProviderTool
from ..contracts.models import Finish, Reply
from ..contracts.money import Report
from ..contracts.progress import Losses, Progress, Retries, Steps, SummaryTries
from ..contracts.turns import End, StopReason, TurnTerms

MAX_REPAIRS = 2
MAX_CONTINUATIONS = 2
NUDGE = "Your last response had no answer in it. Give your answer now, or call a tool."
WRAP_UP = (
    "You have reached this turn's step limit and can call no more tools. "
    "Say what you have done, what you found, and what is left to do."
)
_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Conclusion:
    progress: Progress
    # What goes into history. Without any, the reply is left out and its deltas are void.
    blocks: tuple[Block, ...]
    guidance: Guidance | None = None


@dataclass(frozen=True, slots=True)
class Misfit:
    """Why an answer does not satisfy the output schema."""

    problem: str
    can_be_repaired: bool = True


@dataclass(frozen=True, slots=True)
class Situation:
    wants_json: bool = False
    misfit: Misfit | None = None
    context_is_full: bool = False
    is_delegate: bool = False
    # The request offered no tool, which not every server heeds.
    tools_off: bool = False
    one_call: bool = False


def tool_choice(terms: TurnTerms, steps: Steps) -> str:
    """For the next step: `none`, `required`, a tool's name, or empty if the model is free."""
    return "none" if steps.wrapping_up else "" if steps.count else terms.tool_choice


def ask_for_tool(choice: str) -> str:
    """For a model that cannot be forced."""
    which = "one of your tools" if choice == "required" else f"the tool {choice}"
    return f"You must call {which} now, before you answer."


def conclude(progress: Progress, reply: Reply, situation: Situation) -> Conclusion:
    """Count the step, and stage the turn's ending if it has come."""
    steps = progress.steps
    progress = replace(
        progress,
        steps=replace(steps, count=steps.count + 1, carry="", loosen_sampling=False),
        inbox=replace(progress.inbox, just_slept=False),
        compacting=replace(progress.compacting, just_compacted=False),
        retries=Retries(),
        summary=SummaryTries(),
        losses=Losses(),
        backoff=None,
    )
    blocks = reply.blocks
    if steps.wrapping_up or situation.tools_off or reply.finish is Finish.REFUSAL:
        blocks = tuple(block for block in blocks if not isinstance(block, Call))
    if situation.one_call:
        further = [block.id for block in blocks if isinstance(block, Call)][1:]
        blocks = tuple(b for b in blocks if not (isinstance(b, Call) and b.id in further))
    is_paused = reply.finish is Finish.PAUSE and not steps.wrapping_up
    if is_paused or any(isinstance(block, Call) for block in blocks):
        return Conclusion(progress, _with_phase(blocks, "commentary"))

    guidance = None
    if isinstance(outcome := _follow_up(progress, reply, _answer(blocks), situation), End):
        progress = replace(progress, ending=outcome)
    else:
        progress, guidance = replace(progress, steps=outcome[0]), outcome[1]
    if not any(
        isinstance(b, Artifact) or (isinstance(b, Message) and b.text.strip()) for b in blocks
    ):
        return Conclusion(progress, (), guidance)
    if guidance or (progress.ending and progress.ending.code):
        # Only one message of a turn is published as its answer.
        demoted = (replace(b, phase="commentary") if isinstance(b, Message) else b for b in blocks)
        return Conclusion(progress, tuple(demoted), guidance)
    return Conclusion(progress, _with_phase(blocks, "final_answer"))


def ran_provider_tools(reply: Reply, report: Report) -> bool:
    is_shown = any(isinstance(block, ProviderTool) for block in reply.blocks)
    return is_shown or bool(report.uses) or len(report.passes) > 1


def _answer(blocks: tuple[Block, ...]) -> str | None:
    """None if nothing was said but reasoning and commentary."""
    messages = [b for b in blocks if isinstance(b, Message) and b.declared_phase != "commentary"]
    text = "".join(message.text for message in messages)
    return text if text.strip() or any(isinstance(b, Artifact) for b in blocks) else None


def _with_phase(blocks: tuple[Block, ...], phase: Phase) -> tuple[Block, ...]:
    return tuple(
        replace(block, phase=block.declared_phase or phase) if isinstance(block, Message) else block
        for block in blocks
    )


def _follow_up(
    progress: Progress, reply: Reply, answer: str | None, situation: Situation
) -> End | tuple[Steps, Guidance]:
    """After a reply without tool calls: the turn's ending, or what to ask the model for."""
    steps = progress.steps
    may_nudge = not (steps.nudged or situation.context_is_full or progress.inbox.is_steered)
    nudged = replace(steps, nudged=True, loosen_sampling=True)
    if steps.wrapping_up:
        return End.completed(StopReason.STEP_LIMIT, answer or "")
    if reply.finish is Finish.REFUSAL:
        return End.completed(StopReason.REFUSED, answer or "")
    if reply.carry and steps.continuations < MAX_CONTINUATIONS:
        steps = replace(steps, continuations=steps.continuations + 1, carry=reply.carry)
        text = f"Your tool call was cut off. Send only what follows:\n{reply.carry}"
        return steps, Guidance(text, hidden=True)
    if reply.carry or reply.finish is Finish.LENGTH:
        if situation.is_delegate and may_nudge:
            text = "Your answer was cut off. Give it again, whole and shorter."
            return nudged, Guidance(text, hidden=True)
        return End.completed(StopReason.TRUNCATED, answer or "")
    if answer is None:
        if may_nudge:
            return nudged, Guidance(NUDGE, hidden=True)
        return End.completed(StopReason.EMPTY_ANSWER)
    if misfit := situation.misfit:
        if not misfit.can_be_repaired or steps.repairs >= MAX_REPAIRS:
            return End.failed(FailureCode.OUTPUT_INVALID, misfit.problem)
        text = f"Your answer does not fit the schema ({misfit.problem}). Send only corrected JSON."
        return replace(steps, repairs=steps.repairs + 1), Guidance(text)
    return End.completed(StopReason.ANSWERED, unfenced(answer) if situation.wants_json else answer)


def json_answer(reply: Reply) -> str | None:
    """The text to check against an output schema, if the reply is a whole answer."""
    is_whole = reply.finish is Finish.STOP and not reply.carry
    has_calls = any(isinstance(block, Call) for block in reply.blocks)
    answer = _answer(reply.blocks) if is_whole and not has_calls else None
    return answer and unfenced(answer)


def unfenced(answer: str) -> str:
    fenced = _FENCED.fullmatch(answer.strip())
    return fenced[1].strip() if fenced else answer


def is_shown_live(text: str, wants_json: bool) -> bool:
    """Whether a message that begins like this goes out as it streams, to a caller who cannot take it back.

    What is still blank may be dropped, and what should be JSON and is not may be unwrapped or repaired.
    """
    beginning = text.lstrip()[:1]
    return beginning in ("{", "[") if wants_json else bool(beginning)


def ask_again(steps: Steps, guidance: str) -> Steps:
    """With looser sampling, so that the model does not just repeat a reply that was of no use."""
    return replace(steps, loosen_sampling=True, guidance=(*steps.guidance, guidance))


def after_cut(progress: Progress, reason: str) -> Progress:
    """A hook has cut a call. That spends the turn's one nudge, or cancels it if none is left."""
    if progress.steps.nudged:
        return replace(progress, ending=End.cancelled(f"cut by a hook: {reason}"))
    guidance = f"Your last response was discarded ({reason}). Answer again."
    return replace(progress, steps=ask_again(replace(progress.steps, nudged=True), guidance))


def without_delegates_failure(result: str) -> str:
    """A failure's message may name costs, or quote a provider."""
    found = re.match(r"The delegate failed \(\w+\)", result)
    return f"{found[0]}." if found else result


def delegate_reply(ending: End, output: str) -> tuple[str, bool]:
    """What a parent's `delegate` call returns for a child's ending, and whether it is an error."""
    match ending.stop_reason:
        case StopReason.ANSWERED:
            return output, False
        case StopReason.AWAITING_INPUT:
            return f"[The delegate awaits your input. Delegate to its name again.]\n{output}", False
        case None if ending.code:
            return f"The delegate failed ({ending.code}): {ending.message}", True
        case None:
            return f"The delegate was cancelled: {ending.message or 'no reason was given'}", True
    flag = f"[Fallback: the delegate gave no final answer ({ending.stop_reason})."
    return (f"{flag} Its last text follows.]\n{output}" if output else f"{flag}]"), False
