"""Showing a turn's new input to the `before_turn` hooks."""

from functools import partial

from ..contracts import messages
from ..contracts.history import UserMessage
from ..db.pool import Reader
from ..db.queries.turns import read_inputs
from ..tools.hook_runner import Hooks, turn_info
from ..turns import screening
from ..turns.claimed import ClaimedTurn, Superseded


async def check_input(turn: ClaimedTurn, hooks: Hooks, reader: Reader, input_id: str) -> None:
    message = (await read_inputs(reader, turn.session.id, (input_id,))).get(input_id)
    if not isinstance(message, UserMessage):
        # A cancel has dropped it.
        raise Superseded
    info = turn_info(turn.row, turn.session, turn.model.name)
    verdicts = await hooks.run("before_turn", info, messages.input_taken(message))
    if reason := verdicts.deny or verdicts.stop:
        decision = partial(screening.refuse, input_id=input_id, reason=reason)
    else:
        decision = partial(screening.allow, input_id=input_id)
    await turn.write("input check", decision, verdicts.apply)
