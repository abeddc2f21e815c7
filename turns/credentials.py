"""Waiting for a credential, and going on once it has been put."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from ..contracts import pb
from ..contracts.errors import Refusal
from ..contracts.history import Call
from ..contracts.ids import id_at
from ..credentials.vault import Lacking
from ..db.queries import actions, credentials
from ..db.queries.credentials import CredentialRow, Slot
from .actions import Answer, give_answer, open_action
from .drafts import TurnDraft
from .writer import Writer

_PUT = Answer(pb.ActionResolved(outcome="answered"), b"a credential was put", None)
_BATCH = 100


def _identity(row: CredentialRow | None) -> object:
    return row and (row.id, row.version)


def ask(
    turn: TurnDraft, lacking: Lacking, title: str, seconds: float, call: Call | None = None
) -> None:
    """Make the call wait, or else the whole turn.

    If the credential has changed meanwhile, this does nothing, and the attempt looks again. Under
    that lock, a credential is either put before the check, or finds the action afterwards.
    """
    slot = lacking.slot
    if _identity(turn.draft.read(credentials.lock, slot)) != _identity(lacking.row):
        return
    if turn.progress.needs.is_response:
        declined = {**turn.credentials.declined, slot.name: f"its credential {lacking}"}
        turn.credentials = replace(turn.credentials, declined=declined)
        return
    whose = f"user {slot.user}" if slot.user else "the account"
    action = pb.Action(
        kind=pb.ACTION_KIND_CREDENTIAL,
        prompt=f"Connect {title}: the credential {slot.name} of {whose} {lacking}.",
        credential_name=slot.name,
        credential_user=slot.user,
    )
    open_action(turn, call, action, seconds, slot.label)


async def announce(writer: Writer, only: Slot | None = None) -> None:
    """Resolve the actions that wait for credentials which have been put. Any process can finish this."""
    pool = writer.database.pool
    for slot, put_time in await credentials.to_announce(pool, only):
        # A turn that asks later has found this credential wanting too.
        first_later = id_at("act", put_time + timedelta(milliseconds=1), b"")
        tried: list[str] = []
        while found := await actions.unclaimed(pool, slot.account_id, [slot.label], _BATCH, tried):
            for action in (earlier := [each for each in found if each.id < first_later]):
                try:
                    answer = partial(give_answer, action_id=action.id, answer=_PUT)
                    await writer.change_turn(action.turn_id, answer)
                except Refusal:
                    tried.append(action.id)
            if len(earlier) < _BATCH:
                break
        await credentials.mark_announced(pool, slot, put_time)
