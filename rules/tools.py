"""Tool names, policies and receipts."""

import hashlib
import json
import re
from collections.abc import Container, Sequence
from dataclasses import replace

from ..contracts.config import Policy
from ..contracts.history import Block, Call, Entry, Step
from ..contracts.turns import Progress, Receipt

MAX_IDENTICAL_FAILURES = 3
SAFE_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_-]{0,63}")
OUTCOME_UNKNOWN = (
    "The outcome of this call is unknown: it was started, but no result was recorded. "
    "It may have taken effect. Check before you repeat it."
)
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


def keeps_failing(progress: Progress, receipt: Receipt) -> bool:
    failing, times = progress.failing
    return failing == receipt.digest and times >= MAX_IDENTICAL_FAILURES


def record_result(progress: Progress, receipt: Receipt, is_error: bool) -> None:
    progress.receipts.remove(receipt)
    progress.forget_losses()
    failing, times = progress.failing
    if is_error:
        progress.failing = (receipt.digest, times + 1 if failing == receipt.digest else 1)
    else:
        progress.failing = ("", 0)
