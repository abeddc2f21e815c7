"""A turn's side of its model calls: opening one, standing in line for one, and closing one."""

from dataclasses import replace

from ..billing import admission, settlement
from ..billing.admission import Admitted, ProposedCall, Refused
from ..billing.settlement import CallOutcome
from ..contracts import telemetry
from ..contracts.config import TurnsConfig
from ..contracts.errors import FailureCode
from ..contracts.money import Report, Usage
from ..contracts.turns import End, Wait, WaitReason
from ..db.effects import Measure, WakeLines, WakeProvider
from ..db.queries import model_calls
from ..db.queries.model_calls import ModelCall
from ..db.rows import subjects_of
from ..rules import lines
from ..rules.admission import wait_or_give_up
from .drafts import TurnDraft


def open_call(turn: TurnDraft, call: ProposedCall, config: TurnsConfig) -> Admitted | Wait | End:
    """If the call is refused, the turn must wait, or end because it has waited too long."""
    session = turn.session
    verdict = admission.admit(turn.draft, turn.row, session.row, call)
    if isinstance(verdict, Refused):
        return stand_in_line(turn, verdict, config)
    session.row = session.row._replace(open_call_id=call.id)
    turn.admission = replace(turn.admission, calling=call.purpose, refused=None, is_counted=True)
    leave_line(turn)
    return verdict


def stand_in_line(turn: TurnDraft, refused: Refused, config: TurnsConfig) -> Wait | End:
    admission.record_refusal(turn.draft, turn.row, refused)
    turn.draft.after_commit(Measure(telemetry.refusals.add, {"reason": refused.reason}))
    if refused.reason is WaitReason.BUDGET and (needs := turn.progress.needs).fails_if_over_budget:
        if refused.shortfall:
            problem = f"it cannot be paid for from {refused.detail}"
            return End.failed(FailureCode.BUDGET_EXHAUSTED, problem, refused.shortfall)
        if needs.is_response:
            problem = f"it would have to wait for {refused.detail}"
            return End.failed(FailureCode.CAPACITY_EXHAUSTED, problem)
    earlier, wanted = turn.admission.refused, refused.wanted
    since = earlier[1] if earlier and earlier[0] is refused.reason else turn.now
    hold = (wanted.hold_micros, wanted.hold_tokens)
    turn.admission = replace(turn.admission, refused=(refused.reason, since), wanted_hold=hold)
    # A turn keeps its seniority as it moves between lines, unless only more budget can help it.
    seniority = turn.row.wait_since if turn.row.wait_line else None
    seniority = None if refused.line == lines.BUDGET else seniority or turn.now
    if refused.line != turn.row.wait_line:
        leave_line(turn)
    turn.row = turn.row._replace(wait_line=refused.line, wait_since=seniority)
    return wait_or_give_up(
        refused.reason, refused.detail, since, turn.now, refused.shortfall, config
    )


def leave_line(turn: TurnDraft) -> None:
    """What was being kept free for this turn may now let the next ones go."""
    if not (line := turn.row.wait_line):
        return
    turn.row = turn.row._replace(wait_line=None, wait_since=None)
    if line != lines.BUDGET:
        drawn_on = lines.for_all_holds(subjects_of(turn.row, turn.session.row))
        turn.draft.after_commit(WakeLines(turn.row.account_id, drawn_on))
    if provider := lines.provider_of(line):
        turn.draft.after_commit(WakeProvider(provider))


def close_call(turn: TurnDraft, call: ModelCall, outcome: CallOutcome, report: Report) -> None:
    """Settle an open call, and add it to the totals of the turn and of all above it."""
    session = turn.session
    if session.row.open_call_id == call.id:
        session.row = session.row._replace(open_call_id=None)
        turn.admission = replace(turn.admission, calling=None)
    _add_to_totals(turn, report.usage, settlement.settle(turn.draft, call, outcome, report))


def find_open_call(turn: TurnDraft, call_id: str) -> ModelCall | None:
    """None if it has been settled, or its admission was never committed."""
    return turn.draft.read(model_calls.find_open, call_id)


def _add_to_totals(turn: TurnDraft, usage: Usage, charged: int) -> None:
    row, session = turn.row, turn.session
    progress = replace(row.progress, usage=row.progress.usage + usage)
    turn.row = row._replace(progress=progress, charged_micros=row.charged_micros + charged)
    session.row = session.row._replace(charged_micros=session.row.charged_micros + charged)
    if row.parent_turn_id:
        _add_to_totals(turn.draft.turn(row.parent_turn_id), usage, charged)
