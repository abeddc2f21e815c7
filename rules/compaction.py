"""What compaction keeps, and what the summary is written from."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from ..contracts.errors import FailureCode
from ..contracts.history import (
    Compaction,
    Entry,
    Guidance,
    Part,
    Step,
    Text,
    ToolOutput,
    UserMessage,
)
from ..contracts.models import Finish, Reply
from ..contracts.progress import ContextState
from ..contracts.text import head_and_tail
from ..contracts.turns import End
from .files import label
from .pricing import BYTES_PER_TOKEN
from .prompts import blanked
from .sizes import NO_FILES, FileSizes, Size, estimate_tokens

# Shares of the room for items. Together they leave about half of it free.
RECENT_SHARE = 0.2
USER_SHARE = 0.1
REQUEST_SHARE = 0.25
SUMMARY_SHARE = 0.25
# A reasoning model needs room to think, however short the summary is to be.
LEAST_SUMMARY_CAP = 2048
# A summary that reaches its output cap is carried on this often.
MAX_CONTINUATIONS = 2
# The longest transcript, in windows. Only a change to a far smaller model gives a longer one.
_LONGEST_TRANSCRIPT = 32
# Before history is given up without a summary: the turns that fail for the lack of one, and for
# how long, if the cause is of a kind that passes.
_MOST_FAILED_SUMMARIES = 2
_LONGEST_OUTAGE = timedelta(days=1)
GUIDANCE_PERCENTS = (60, 80)
ELIDED = "No summary could be made, so older steps are left out."

# An item, or a step with all of its results: these are never separated.
Unit = list[Entry]


@dataclass(frozen=True, slots=True)
class Split:
    dropped: list[Unit]
    kept: list[Entry]
    summary_tokens: int


@dataclass(frozen=True, slots=True)
class Fullness:
    """A context, measured against the window of the turn's model."""

    size: Size
    window: int
    # The tokens at which the context is compacted, and those of them that no item can have.
    limit: int
    fixed: int
    max_images: int
    output_cap: int
    files: FileSizes = field(default_factory=dict)

    @property
    def is_full(self) -> bool:
        return self.size.tokens >= self.limit

    @property
    def is_overfull(self) -> bool:
        """Whether the prompt leaves too little of the window for a whole reply."""
        return self.is_full and self.size.tokens > self.window - self.output_cap


def limit(window: int, output_cap: int, fixed: int, share: float) -> int:
    """The tokens at which a context is compacted. `fixed` of them are instructions and tools."""
    usable = window - output_cap
    if fixed <= share * usable / 2:
        return int(share * usable)
    # No compaction makes those smaller, so the share is then of what they leave.
    return fixed + int(share * ((usable if fixed < usable else window) - fixed))


def instructions(summary_tokens: int) -> str:
    return (
        "Summarise the conversation below for the assistant that will carry it on without seeing "
        "it. Keep the user's goals and constraints, what was done and found, exact names, ids and "
        "figures that are still needed, and what remains to be done. Write only the summary, in "
        f"at most {min(summary_tokens // 2, 3000)} words."
    )


def _units(entries: Sequence[Entry]) -> list[Unit]:
    units: list[Unit] = []
    for entry in entries:
        if isinstance(entry.item, ToolOutput):
            units[-1].append(entry)
        else:
            units.append([entry])
    return units


def unanswered(entries: Sequence[Entry], turn_id: str) -> list[Entry]:
    """What this turn has said to the model since its last step. No summary stands in for that."""
    said = []
    for entry in reversed(entries):
        if isinstance(entry.item, Step) or entry.turn_id != turn_id:
            break
        if isinstance(entry.item, UserMessage | Guidance):
            said.append(entry)
    return said


def can_help(entries: Sequence[Entry], turn_id: str, fullness: Fullness) -> bool:
    """Not if there is nothing but unanswered input, or if that alone is too large."""
    required, room = unanswered(entries, turn_id), fullness.window - fullness.fixed
    return (
        len(required) < len(entries)
        and estimate_tokens(required, fullness.max_images, fullness.files) < room
    )


def split_context(
    entries: Sequence[Entry],
    turn_id: str,
    room: int,
    max_images: int,
    density: float = 1,
    files: FileSizes = NO_FILES,
) -> Split:
    """Keep unanswered input, then the recent units and newest user messages that fit.

    `density` is the provider's count of the context over our estimate of it.
    """
    units = _units(entries)
    required = unanswered(entries, turn_id)
    kept = {entry.position for entry in required}
    room = max(room - estimate_tokens(required, max_images, files), 0)
    summary_tokens = max(int(room * SUMMARY_SHARE), 64)
    room = int(room / max(density, 1))
    recent, for_users = room * RECENT_SHARE, room * USER_SHARE
    for_request = (
        0 if any(isinstance(e.item, UserMessage) for e in required) else room * REQUEST_SHARE
    )
    for unit in reversed(units):
        first = unit[0]
        if first.position in kept or isinstance(first.item, Compaction):
            continue
        size = estimate_tokens(unit, max_images, files)
        # The model has not yet seen the last step's results, so they may take more.
        fits = size <= recent or (unit is units[-1] and size <= room / 2)
        recent = recent - size if fits else -1
        if isinstance(first.item, UserMessage):
            # The newest request is what the turn is working on, so it may take more too.
            if not fits and (size <= for_users or size <= for_request):
                for_users, fits = for_users - size, True
            for_request = 0
        if fits:
            kept.add(first.position)
    return Split(
        dropped=[unit for unit in units if unit[0].position not in kept],
        kept=[entry for unit in units if unit[0].position in kept for entry in unit],
        summary_tokens=summary_tokens,
    )


def _said(parts: Sequence[Part]) -> str:
    def said(part: Part) -> str:
        if isinstance(part, Text):
            return part.text
        return f"[{label(part)}]" if part.is_file else f"[artifact {part.id}]"

    return "\n".join(map(said, parts))


def _lines(unit: Unit, withheld: Container[int]) -> str:
    lines = []
    for entry in unit:
        match blanked(entry.item) if entry.position in withheld else entry.item:
            case Compaction(summary):
                lines.append(f"Earlier summary: {summary}")
            case UserMessage(parts):
                lines.append(f"User: {_said(parts)}")
            case Guidance(text):
                lines.append(f"System: {text}")
            case ToolOutput(_, parts, is_error):
                label = "Tool error" if is_error else "Tool result"
                lines.append(f"{label}: {_said(parts)}")
            case Step() as step:
                lines += [f"Assistant: {message.text}" for message in step.messages]
                lines += [f"Tool call: {call.name} {call.arguments}" for call in step.calls]
    return "\n".join(lines)


def transcript(
    entries: Sequence[Entry], split: Split, withheld: Container[int], window: int
) -> tuple[bytes, bool]:
    """What is to be summarised as one text, which any model takes without tools or pairing rules.

    Also says whether some had to be left out, which happens only to what is larger than a window.
    """
    dropped = {unit[0].position for unit in split.dropped}
    last, size = max(dropped), window * BYTES_PER_TOKEN
    # Kept user messages say what the dropped steps were for.
    texts = [
        _lines(unit, withheld)
        for unit in _units(entries)
        if unit[0].position <= last
        and (unit[0].position in dropped or isinstance(unit[0].item, UserMessage))
    ]
    whole = "\n".join(filter(None, texts))
    kept = "\n".join(head_and_tail(text, size) for text in texts if text)
    kept = head_and_tail(kept, size * _LONGEST_TRANSCRIPT)
    return kept.encode(), kept != whole


def next_part(text: bytes, start: int, size: int) -> str:
    """Up to `size` bytes from `start`. It ends with a line if that wastes no more than half."""
    part = text[start : start + size]
    if start + size < len(text) and (line_end := part.rfind(b"\n")) > size // 2:
        part = part[: line_end + 1]
    return part.decode(errors="ignore")


def summary_prompt(so_far: str, part: str, beginning: str) -> str:
    earlier = f"Earlier summary: {so_far}\n" if so_far else ""
    rest = "Your summary was cut off. Write only the rest of it, briefly. So far it says:"
    return f"{earlier}{part}\n\n[{rest}]\n{beginning}" if beginning else earlier + part


def summary_in(reply: Reply) -> str | None:
    """The reply's text, which may be blank or cut off. None if it is something else than a summary."""
    step = Step("", "", reply.blocks)
    if reply.finish not in (Finish.STOP, Finish.LENGTH) or step.calls or reply.carry:
        return None
    return step.text.strip()


def continued(beginning: str, rest: str) -> str:
    """A model that is asked for the rest of its summary may start over, or repeat itself."""
    if rest in beginning:
        return beginning
    return rest if rest.startswith(beginning) else f"{beginning}\n{rest}"


def may_pass(fault: End, state: ContextState, now: datetime) -> bool:
    """Whether a later turn may yet get the summary that this fault has prevented."""
    if state.failed_summaries < _MOST_FAILED_SUMMARIES:
        return True
    is_outage = fault.code not in (FailureCode.PROVIDER_REJECTED, FailureCode.OUTPUT_INVALID)
    return is_outage and now - (state.first_failed_summary_time or now) < _LONGEST_OUTAGE


def elision(entries: Sequence[Entry], split: Split) -> str:
    """What stands in for a summary that could not be had: the last one, if there was one."""
    if not isinstance(last := entries[0].item, Compaction):
        return ELIDED
    earlier = last.summary.removesuffix(ELIDED).strip()
    return f"{head_and_tail(earlier, split.summary_tokens * BYTES_PER_TOKEN)}\n{ELIDED}".strip()


def guidance(used_tokens: int, window: int, guided_percent: int) -> tuple[int, str] | None:
    """One line for the model, when the context has passed a mark for the first time."""
    passed = [p for p in GUIDANCE_PERCENTS if guided_percent < p <= 100 * used_tokens / window]
    if not passed:
        return None
    return passed[-1], f"Your context is over {passed[-1]}% full. Older steps will be summarised."
