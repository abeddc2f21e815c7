"""Before a step's model call: guidance for the model, and the call's admission."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..billing.admission import Admitted, ProposedCall
from ..contracts import pb
from ..contracts.config import TurnsConfig
from ..contracts.errors import FailureCode
from ..contracts.history import Guidance
from ..contracts.progress import ContextState
from ..contracts.turns import End
from ..rules import moves
from ..rules.steps import WRAP_UP
from .advance import end_attempt
from .drafts import TurnDraft
from .model_calls import open_call


def give_guidance(
    turn: TurnDraft, texts: Sequence[str], known: ContextState, wraps_up: bool
) -> None:
    """Add to history the guidance that is waiting for the next call, and then these texts.

    `known` says what they have told the model of its tool servers and of how full its context is.
    """
    for text in (*turn.steps.guidance, *texts, *[WRAP_UP] * wraps_up):
        turn.append(Guidance(text))
    turn.steps = replace(turn.steps, guidance=(), wrapping_up=turn.steps.wrapping_up or wraps_up)
    turn.session.context = replace(
        turn.session.context,
        connections=known.connections,
        tool_owners=known.tool_owners,
        guided_percent=known.guided_percent,
    )


def admit(turn: TurnDraft, call: ProposedCall, config: TurnsConfig) -> Admitted | None:
    """Open the turn's next model call. Otherwise the turn waits, or has waited too long and ends."""
    if isinstance(verdict := open_call(turn, call, config), Admitted):
        return verdict
    end_attempt(turn, verdict)
    return None


def admit_step(
    turn: TurnDraft, call: ProposedCall, routes: Mapping[str, str] | None, config: TurnsConfig
) -> Admitted | None:
    """`routes` says what the request does with each image, unless it is only a probe."""
    # Input or a request to compact may have come since the prompt was made.
    is_current = turn.session.row.last_position == call.record.end
    if not is_current or moves.next_move(turn.progress, turn.now) != moves.CallModel():
        return None
    if (admitted := admit(turn, call, config)) and routes is not None:
        _record_routes(turn, routes)
    return admitted


def _record_routes(turn: TurnDraft, routes: Mapping[str, str]) -> None:
    """Emit each route that differs from the last one recorded. A route reads `ROUTE:REASONS`."""
    before = turn.session.context.routes
    gone = [image_id for image_id, route in before.items() if not route.startswith("withheld")]
    for image_id, record in {**dict.fromkeys(gone, "withheld:evicted"), **routes}.items():
        if before.get(image_id) != record:
            route, _, reason = record.partition(":")
            routed = pb.ImageRouted(artifact_id=image_id, reason=reason)
            routed.route = pb.ImageRoute.Value(f"IMAGE_ROUTE_{route.upper()}")
            turn.emit(pb.Event(image_routed=routed))
    turn.session.context = replace(turn.session.context, routes=routes)


def wait_for_more_budget(turn: TurnDraft, admitted: Admitted) -> None:
    """Each try that is cut off is paid for, so the next waits until it can be twice as long."""
    turn.retries = replace(turn.retries, least_output_tokens=2 * admitted.output_tokens)
    if turn.progress.needs.fails_if_over_budget and turn.progress.needs.is_response:
        # Another try would take back text that its caller may have been sent.
        problem = f"{admitted.capped_by} ran out after {admitted.output_tokens} tokens of output"
        turn.progress = replace(
            turn.progress, ending=End.failed(FailureCode.BUDGET_EXHAUSTED, problem)
        )
