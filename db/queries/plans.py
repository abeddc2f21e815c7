"""Plans."""

from decimal import Decimal

from ...contracts import pb
from ...contracts.errors import NotFound
from .. import statements
from ..locks import lock_name
from ..pool import Reader
from ..schema import plans
from ..statements import Write


def owner_of_limits(name: str) -> str:
    """What a plan's limits have in place of an account's id, which never has a space."""
    return f"plan {name}"


async def get_plan(reader: Reader, name: str) -> pb.Plan:
    if (body := await reader.fetchval("SELECT body FROM plans WHERE name = $1", name)) is None:
        raise NotFound("plan", name)
    return pb.Plan.FromString(body)


async def list_plans(reader: Reader, after: str, count: int) -> list[pb.Plan]:
    query = "SELECT body FROM plans WHERE name > $1 ORDER BY name LIMIT $2"
    return [pb.Plan.FromString(row[0]) for row in await reader.fetch(query, after, count)]


async def lock_limits(reader: Reader, name: str) -> dict[tuple[str, ...], str]:
    """The id of each of the plan's limits, by scope, subject, meter and period."""
    await lock_name(reader, owner := owner_of_limits(name))
    query = "SELECT scope, subject, meter, period, id FROM limits WHERE account_id = $1"
    return {tuple(row)[:4]: row["id"] for row in await reader.fetch(query, owner)}


async def accounts_in_line(reader: Reader, name: str) -> list[str]:
    """The plan's accounts that have turns which admission has refused."""
    rows = await reader.fetch(
        """SELECT DISTINCT account_id FROM turns JOIN account_credit USING (account_id)
           WHERE wait_line IS NOT NULL AND account_credit.plan = $1""",
        name,
    )
    return [row[0] for row in rows]


def put(plan: pb.Plan) -> Write:
    return statements.upsert(
        plans,
        {"name": plan.name},
        body=plan.SerializeToString(deterministic=True),
        monthly_credit_micros=plan.monthly_credit_micros,
        markup_percent=Decimal(plan.markup_percent or 0),
        models=list(plan.access.models),
        tools=list(plan.access.tools),
    )
