"""What a model's reply leads to."""

import re
from dataclasses import dataclass, replace

from ..contracts.errors import FailureCode
from ..contracts.history import Artifact, Block, Call, Message, Note, Phase, ProviderTool
from ..contracts.models import Finish, Reply
from ..contracts.money import Report
from ..contracts.turns import End, Progress, Retries, StopReason, SummaryTries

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
    # What goes into history. Without any, the reply is left out and its deltas are void.
    blocks: tuple[Block, ...]
    note: Note | None = None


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


def conclude(progress: Progress, reply: Reply, situation: Situation) -> Conclusion:
    """Count the step, and stage the turn's ending if it has come."""
    progress.steps += 1
    progress.retries, progress.backoff, progress.carry = Retries(), None, ""
    progress.summary = SummaryTries()
    progress.forget_losses()
    progress.just_compacted = progress.just_slept = progress.loosen_sampling = False

    blocks = reply.blocks
    if progress.wrapping_up or reply.finish is Finish.REFUSAL:
        blocks = tuple(block for block in blocks if not isinstance(block, Call))
    if any(isinstance(block, Call) for block in blocks):
        return Conclusion(_with_phase(blocks, "commentary"))
    if reply.finish is Finish.PAUSE and not progress.wrapping_up:
        return Conclusion(_with_phase(blocks, "commentary"))

    note = _follow_up(progress, reply, _answer(blocks), situation)
    if not any(
        isinstance(b, Artifact) or (isinstance(b, Message) and b.text.strip()) for b in blocks
    ):
        return Conclusion((), note)
    if note or (progress.ending and progress.ending.code):
        # Only one message of a turn is published as its answer.
        demoted = (replace(b, phase="commentary") if isinstance(b, Message) else b for b in blocks)
        return Conclusion(tuple(demoted), note)
    return Conclusion(_with_phase(blocks, "final_answer"))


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
) -> Note | None:
    """Either ask the model for more, or stage an ending."""
    if progress.wrapping_up:
        progress.ending = End.completed(StopReason.STEP_LIMIT, answer or "")
    elif reply.finish is Finish.REFUSAL:
        progress.ending = End.completed(StopReason.REFUSED, answer or "")
    elif reply.carry and progress.continuations < MAX_CONTINUATIONS:
        progress.continuations += 1
        progress.carry = reply.carry
        return Note(f"Your tool call was cut off. Send only what follows:\n{reply.carry}", True)
    elif reply.carry or reply.finish is Finish.LENGTH:
        if situation.is_delegate and _spend_nudge(progress, situation):
            return Note("Your answer was cut off. Give it again, whole and shorter.", True)
        progress.ending = End.completed(StopReason.TRUNCATED, answer or "")
    elif answer is None:
        if _spend_nudge(progress, situation):
            return Note(NUDGE, hidden=True)
        progress.ending = End.completed(StopReason.EMPTY_ANSWER)
    elif situation.misfit:
        return _repair(progress, situation.misfit)
    elif situation.wants_json:
        progress.ending = End.completed(StopReason.ANSWERED, _unfenced(answer))
    else:
        progress.ending = End.completed(StopReason.ANSWERED, answer)
    return None


def _spend_nudge(progress: Progress, situation: Situation) -> bool:
    if progress.nudged or situation.context_is_full or progress.is_steered:
        return False
    progress.nudged = progress.loosen_sampling = True
    return True


def json_answer(reply: Reply) -> str | None:
    """The text to check against an output schema, if the reply is a whole answer."""
    is_whole = reply.finish is Finish.STOP and not reply.carry
    has_calls = any(isinstance(block, Call) for block in reply.blocks)
    answer = _answer(reply.blocks) if is_whole and not has_calls else None
    return answer and _unfenced(answer)


def _unfenced(answer: str) -> str:
    fenced = _FENCED.fullmatch(answer.strip())
    return fenced[1].strip() if fenced else answer


def _repair(progress: Progress, misfit: Misfit) -> Note | None:
    if misfit.can_be_repaired and progress.repairs < MAX_REPAIRS:
        progress.repairs += 1
        problem = misfit.problem
        return Note(f"Your answer does not fit the schema ({problem}). Send only corrected JSON.")
    progress.ending = End.failed(FailureCode.OUTPUT_INVALID, misfit.problem)
    return None


def after_cut(progress: Progress, reason: str) -> None:
    """A hook has cut a call: ask again out of the nudge budget, or give up."""
    if progress.nudged:
        progress.ending = End.cancelled(f"cut by a hook: {reason}")
    else:
        progress.nudged = progress.loosen_sampling = True
        progress.notes.append(f"Your last response was discarded ({reason}). Answer again.")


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
