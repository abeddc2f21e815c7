"""Holding a tool's price before it starts. `tool_calls.finish_call` settles it."""

from collections.abc import Mapping
from dataclasses import replace

from ..billing.admission import Refused, admit_tool
from ..contracts.config import TurnsConfig
from ..contracts.money import Bound, Tariff, Usage
from ..contracts.turns import End
from ..db.queries.model_calls import CallTerms
from ..rules.tools import pending_call, with_call
from .advance import end_attempt
from .drafts import TurnDraft
from .model_calls import leave_line, stand_in_line
from .tool_calls import mark


def terms_of_call(call_id: str, tool: str, tariff: Tariff, agent: str) -> CallTerms:
    return CallTerms(
        "tool", "", tariff, Usage(), "", False, agent=agent, tool=tool, tool_call_id=call_id
    )


def hold_price(
    turn: TurnDraft, terms: CallTerms, most_uses: Mapping[str, int], config: TurnsConfig
) -> bool:
    """Returns whether the call may start. If not, the turn parks once it has nothing else to do."""
    call = pending_call(turn.tools, terms.tool_call_id)
    if call.hold_id:
        return True
    verdict = admit_tool(turn.draft, turn.row, turn.session.row, terms, Bound(0, most_uses))
    if isinstance(verdict, Refused):
        mark(turn, call.call_id, "deferred")
        if all(other.state == "deferred" for other in turn.tools.pending):
            end_attempt(turn, stand_in_line(turn, verdict, config))
        elif verdict.shortfall and turn.progress.needs.fails_if_over_budget:
            failure = stand_in_line(turn, verdict, config)
            assert isinstance(failure, End)
            turn.progress = replace(turn.progress, ending=turn.progress.ending or failure)
        return False
    turn.tools = with_call(turn.tools, replace(call, hold_id=verdict.id))
    turn.admission = replace(turn.admission, refused=None, is_counted=True)
    if call.state == "deferred":
        # There is money again, so the others need not wait for this one to end.
        leave_line(turn)
        for other in turn.tools.pending:
            if other.state == "deferred":
                mark(turn, other.call_id, "approved")
    return True
