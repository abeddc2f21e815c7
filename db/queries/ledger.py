"""The ledger. Appending to it is the only way in which a balance changes."""

import sqlalchemy as sa

from ...contracts import pb
from ...rules.funds import Released
from ..pool import Reader
from ..schema import accounts, ledger
from ..statements import Write, insert_into, written
from .accounts import change

# What each place in the array `ledger.tokens` counts. Add only at the end.
TOKEN_CLASSES = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "reasoning_tokens",
)
_FOR_TOTALS = ("model", "workspace", "user_name", "session_id", "cost_micros", "tokens")
_a = accounts.c
_MOVE = change(
    balance_micros=_a.balance_micros + sa.bindparam("amount_micros"),
    held_micros=_a.held_micros - sa.bindparam("released_micros"),
    open_calls=_a.open_calls - sa.bindparam("released_calls"),
    last_sequence=_a.last_sequence + 1,
).returning(_a.last_sequence, _a.balance_micros)
_moved = written(accounts)
_APPEND = insert_into(
    ledger,
    ("account_id", "id", "kind", "amount_micros", "body", "model_call_id", *_FOR_TOTALS),
    sequence=_moved.c.last_sequence,
    balance_after_micros=_moved.c.balance_micros,
    time=sa.func.clock_timestamp(),
)


def append(
    account_id: str, event_id: str, event: pb.BillingEvent, amount_micros: int, released: Released
) -> Write:
    """Add an event, move the balance by the amount, and release what a call has held."""
    kind = str(event.WhichOneof("kind"))
    totals: dict[str, object] = dict.fromkeys(_FOR_TOTALS)
    if event.HasField("usage_recorded"):
        record = event.usage_recorded
        totals = {
            "model": record.model,
            "workspace": record.workspace,
            "user_name": record.user,
            "session_id": record.session_id,
            "cost_micros": record.cost_micros,
            "tokens": [getattr(record.usage, name) for name in TOKEN_CLASSES],
        }
    return Write(
        *(_MOVE, _APPEND),
        account_id=account_id,
        id=event_id,
        kind=kind,
        amount_micros=amount_micros,
        body=event.SerializeToString(),
        model_call_id=getattr(getattr(event, kind), "model_call_id", None),
        released_micros=released.micros,
        released_calls=released.calls,
        **totals,
    )


async def last_kind(reader: Reader, account_id: str) -> str | None:
    kind: str | None = await reader.fetchval(
        """SELECT kind FROM accounts a
           JOIN ledger ON account_id = a.id AND sequence = last_sequence WHERE a.id = $1""",
        account_id,
    )
    return kind


async def charge_and_refunds(
    reader: Reader, account_id: str, call_id: str
) -> list[pb.BillingEvent]:
    """A call's usage record, and then its refunds. Empty if the account has no record of it."""
    # The concatenation keeps Postgres from reading through the whole account's ledger.
    rows = await reader.fetch(
        """SELECT body FROM ledger WHERE model_call_id = $2 AND account_id || '' = $1
           AND (kind = 'usage_recorded' OR kind = 'charge_refunded') ORDER BY sequence""",
        *(account_id, call_id),
    )
    return [pb.BillingEvent.FromString(row[0]) for row in rows]
