"""Tool names and policies, and the calls that have no result yet."""

import hashlib
import json
import re
from collections.abc import Container, Sequence
from dataclasses import replace

from ..contracts.config import Policy
from ..contracts.history import Block, Call, Entry, Step
from ..contracts.progress import PendingCall, Tools

MAX_IDENTICAL_FAILURES = 3
SAFE_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it was started, but no result was recorded. "
    "It may have taken effect. Check before you repeat it."
)
NOT_COMPLETED = "Not completed: the turn ended."
_STRICTNESS: list[Policy] = ["allow", "ask", "deny"]


def strictest(*policies: Policy) -> Policy:
    return max(policies, key=_STRICTNESS.index)


def offered_name(name: str, source: str, taken: Container[str]) -> str:
    """A name that every provider accepts and no other tool has: the tool's own, if possible."""
    safe, prefix = (re.sub(r"[^a-zA-Z0-9_-]", "_", text) for text in (name, source))
    for candidate in (safe, f"{prefix}__{safe}"):
        if SAFE_NAME.fullmatch(candidate) and candidate not in taken:
            return candidate
    return f"_{safe[:54]}_{hashlib.sha256(f'{source}/{name}'.encode()).hexdigest()[:8]}"


def with_usable_ids(blocks: Sequence[Block], context: Sequence[Entry]) -> list[Block]:
    """Where a provider has repeated an id for a call, the model gets ours instead."""
    usable = list(blocks)
    calls = [(index, block) for index, block in enumerate(blocks) if isinstance(block, Call)]
    steps = [entry.item for entry in context if isinstance(entry.item, Step)] if calls else []
    taken = {call.wire_id for step in steps for call in step.calls}
    for index, call in calls:
        if call.wire_id in taken:
            usable[index] = replace(call, wire_id=call.id)
        taken.add(call.wire_id)
    return usable


def digest(call: Call) -> str:
    """The same for calls that differ only in spacing or key order."""
    arguments = call.arguments
    if not call.malformed:
        arguments = json.dumps(json.loads(arguments), sort_keys=True)
    return hashlib.sha256(f"{call.name}\n{arguments}".encode()).hexdigest()[:24]


def pending_call(tools: Tools, call_id: str) -> PendingCall:
    return next(call for call in tools.pending if call.call_id == call_id)


def with_call(tools: Tools, changed: PendingCall) -> Tools:
    pending = (changed if call.call_id == changed.call_id else call for call in tools.pending)
    return replace(tools, pending=tuple(pending))


def calls_before(tools: Tools, call_id: str) -> list[PendingCall]:
    """Those of its step that have no result yet."""
    position = pending_call(tools, call_id).position
    return [call for call in tools.pending if call.position < position]


def keeps_failing(tools: Tools, call: PendingCall) -> bool:
    failing, times = tools.failing
    return failing == call.digest and times >= MAX_IDENTICAL_FAILURES


def after_result(tools: Tools, call: PendingCall, is_error: bool) -> Tools:
    times = tools.failing[1] if tools.failing[0] == call.digest else 0
    return replace(
        tools,
        pending=tuple(other for other in tools.pending if other != call),
        failing=(call.digest, times + 1) if is_error else ("", 0),
    )
