"""Grants, and the summary of them that admission and settlement read with an account."""

import sqlalchemy as sa

from ...contracts.errors import NotFound
from ...rules.credit import Credit, Grant, Hold, Subscription
from ...rules.funds import Funds
from .. import statements
from ..pool import Reader
from ..schema import account_credit, grants, plans
from ..statements import Statement, Write

_g, _c = grants.c, account_credit.c
_GRANTS = sa.select(*_g[*Grant._fields])
_OPEN = Statement(
    _GRANTS.where(
        _g.account_id == sa.bindparam("id"), sa.text("state IN ('scheduled', 'active', 'expiring')")
    )
)
_FIND = Statement(_GRANTS.where(_g.id == sa.bindparam("id")))
_PERIOD = [name for name in Subscription._fields if name in _c]
_SUBSCRIPTION = Statement(
    sa.select(
        *_c[*_PERIOD],
        sa.func.coalesce(plans.c.monthly_credit_micros, 0).label("monthly_credit_micros"),
    )
    .outerjoin_from(account_credit, plans)
    .where(_c.account_id == sa.bindparam("id"))
)


async def read_credit(reader: Reader, account_id: str) -> Credit:
    [subscription] = await reader.fetch(*_SUBSCRIPTION(id=account_id))
    rows = await reader.fetch(*_OPEN(id=account_id))
    return Credit(tuple(Grant(*row) for row in rows), Subscription(**subscription))


async def find_grant(reader: Reader, grant_id: str) -> Grant:
    if row := await reader.fetchrow(*_FIND(id=grant_id)):
        return Grant(*row)
    raise NotFound("grant", grant_id)


async def list_grants(reader: Reader, account_id: str, after_id: str, count: int) -> list[Grant]:
    query = _GRANTS.where(_g.account_id == account_id).order_by(_g.create_time, _g.id).limit(count)
    if after_id:
        last = sa.select(_g.create_time).where(_g.account_id == account_id, _g.id == after_id)
        after = sa.tuple_(last.correlate(None).scalar_subquery(), sa.literal(after_id))
        query = query.where(sa.tuple_(_g.create_time, _g.id) > after)
    return [Grant(*row) for row in await reader.fetch(*Statement(query)())]


async def open_holds(reader: Reader, account_id: str) -> list[Hold]:
    rows = await reader.fetch(
        """SELECT id, admit_time, hold_micros FROM model_calls
           WHERE account_id = $1 AND settle_time IS NULL""",
        account_id,
    )
    return [Hold(*row) for row in rows]


async def is_due(reader: Reader, account_id: str) -> bool:
    query = "SELECT due_time <= now() AS is_due FROM account_credit WHERE account_id = $1"
    if row := await reader.fetchrow(query, account_id):
        return bool(row["is_due"])
    raise NotFound("account", account_id)


async def due_accounts(reader: Reader, count: int) -> list[str]:
    """In no order, so that several workers share them."""
    query = """SELECT account_id FROM account_credit WHERE due_time <= now()
        ORDER BY random() LIMIT $1"""
    return [row[0] for row in await reader.fetch(query, count)]


async def due_to_renew(reader: Reader, plan: str) -> list[str]:
    query = """SELECT account_id FROM account_credit
        WHERE due_time <= now() AND plan = $1 AND renew_time <= now()"""
    return [row[0] for row in await reader.fetch(query, plan)]


def put(grant: Grant) -> Write:
    values = grant._asdict()
    return statements.upsert(grants, {"id": values.pop("id")}, **values)


_SUMMARY = ("first_grant_id", "floor_micros", "expiring_micros", "due_time")


def put_summary(funds: Funds, subscription: Subscription) -> Write:
    return statements.upsert(
        account_credit,
        {"account_id": funds.account_id},
        reckoned_sequence=funds.last_sequence,
        **{name: getattr(funds, name) for name in _SUMMARY},
        **{name: getattr(subscription, name) for name in _PERIOD},
    )
