"""Limits, and what is left of them. The account's lock guards them."""

from datetime import UTC, date, datetime, time, timedelta

from asyncpg import Record

from ..contracts import pb
from ..contracts.errors import Denied, Invalid, NotFound
from ..contracts.ids import new_id
from ..rules.admission import Budget
from .database import Database, Reader
from .pool import Connection
from .rows import SessionRow, TurnRow
from .transaction import Transaction
from .waiters import wake_account

# Runs after a CTE named `account`, which holds the lock.
ADD_SPEND = """
    INSERT INTO spend SELECT account.id, scope, subject, {day}, {amounts} FROM account,
        (VALUES ('account', ''), ('workspace', {workspace}), ('user', {user})) AS v (scope, subject)
    WHERE {when} AND (scope = 'account' OR subject <> '')
    ON CONFLICT (account_id, scope, subject, day) DO UPDATE SET cost = spend.cost + excluded.cost,
        tokens = spend.tokens + excluded.tokens, turns = spend.turns + excluded.turns"""

# As the subject of a limit: each user, or each workspace.
EACH = "*"

# $1 is the account and $2 the day. A month is at most 31 rows of `spend`.
_WITH_USE = """
    SELECT l.id, l.scope, {subject} AS subject, l.meter, l.period,
        l.amount, l.set_by_admin, span.first, CASE l.scope
        WHEN 'turn' THEN (SELECT charged_micros FROM turns WHERE id = l.subject)
        WHEN 'session' THEN (SELECT charged_micros FROM sessions WHERE id = l.subject)
        ELSE (SELECT sum(CASE l.meter WHEN 'cost' THEN cost WHEN 'tokens' THEN tokens ELSE turns END)
            FROM spend s WHERE (s.account_id, s.scope, s.subject) = ($1, l.scope, {subject})
            AND s.day >= span.first AND s.day < span.next)
        END AS used,
        (SELECT sum(CASE l.meter WHEN 'cost' THEN hold_micros WHEN 'tokens' THEN hold_tokens END)
            FROM model_calls c WHERE c.account_id = $1 AND settle_time IS NULL
            AND c.day >= span.first AND c.day < span.next
            AND {subject} = CASE l.scope WHEN 'workspace' THEN workspace WHEN 'user' THEN user_name
                WHEN 'session' THEN root_session_id WHEN 'turn' THEN root_turn_id ELSE '' END
        ) AS held
    FROM {limits}, LATERAL (
        SELECT CASE l.period WHEN 'day' THEN $2::date
                WHEN 'month' THEN date_trunc('month', $2::timestamp)::date
                ELSE '1970-01-01' END AS first,
            CASE l.period WHEN 'day' THEN $2 + 1
                WHEN 'month' THEN (date_trunc('month', $2::timestamp) + interval '1 month')::date
                ELSE 'infinity' END AS next
    ) AS span
    WHERE l.account_id = $1"""
_ALL = _WITH_USE.format(limits="limits l", subject="l.subject")
# $3 and $4 are a turn's scopes and subjects. A subject's own limit replaces the one for each,
# except that an account's key cannot lift in this way what the admin has set.
_APPLYING = (
    _WITH_USE.format(
        limits=f"""unnest($3::text[], $4::text[]) AS w (scope, subject)
            JOIN limits l ON l.scope = w.scope AND l.subject IN (w.subject, '{EACH}')""",
        subject="w.subject",
    )
    + """ AND (l.subject = w.subject OR w.subject <> '' AND NOT EXISTS (
        SELECT FROM limits own WHERE (own.account_id, own.scope, own.subject, own.meter, own.period)
            = ($1, l.scope, w.subject, l.meter, l.period) AND own.set_by_admin >= l.set_by_admin))"""
)
_PERIODS = {"day": "daily ", "month": "monthly ", "": ""}


def _today() -> date:
    return datetime.now(UTC).date()


def _message(row: Record) -> pb.Limit:
    return pb.Limit(
        id=row["id"],
        scope=pb.LimitScope.Value(f"LIMIT_SCOPE_{row['scope'].upper()}"),
        subject=row["subject"],
        meter=pb.LimitMeter.Value(f"LIMIT_METER_{row['meter'].upper()}"),
        period=pb.LimitPeriod.Value(f"LIMIT_PERIOD_{row['period'].upper() or 'UNSPECIFIED'}"),
        amount=row["amount"],
        used=int(row["used"] or 0),
        held=int(row["held"] or 0),
        set_by_admin=row["set_by_admin"],
    )


def _budget(row: Record) -> Budget:
    name = f"the {row['scope']}'s {_PERIODS[row['period']]}{row['meter']} limit ({row['id']})"
    resets = None
    if row["period"]:
        later = row["first"] + timedelta(days=1 if row["period"] == "day" else 31)
        resets = datetime.combine(
            later if row["period"] == "day" else later.replace(day=1), time(), UTC
        )
    room = row["amount"] - int(row["used"] or 0)
    held = int(row["held"] or 0)
    return Budget(name, row["meter"], room, held, row["id"], resets, row["scope"], row["subject"])


def subjects_of(turn: TurnRow, session: SessionRow) -> dict[str, str]:
    """For each scope, whose limits the turn's calls count against."""
    return {
        "account": "",
        "workspace": session.workspace,
        "user": turn.user_name,
        "session": session.root_id,
        "turn": turn.root_turn_id,
    }


async def budgets_of(tx: Transaction, turn: TurnRow, account: Record, day: date) -> list[Budget]:
    """The locked account's balance, and the limits that apply to this turn."""
    room = account["balance_micros"] + account["credit_line_micros"]
    budgets = [Budget("the account's balance", "cost", room, account["held_micros"])]
    if account["limits_version"]:
        scopes = subjects_of(turn, tx.session_of(turn))
        rows = await tx.connection.fetch(
            _APPLYING, account["id"], day, [*scopes], [*scopes.values()]
        )
        budgets += map(_budget, rows)
    return budgets


async def mark_reached(
    connection: Connection, account_id: str, budget: Budget, day: date
) -> pb.Limit | None:
    """The limit, if this is the first time in its period that it has stopped this subject's turn."""
    [row] = await connection.fetch(
        f"{_APPLYING} AND l.id = $5",
        *(account_id, day, [budget.scope], [budget.subject], budget.limit_id),
    )
    is_first = await connection.fetchval(
        """INSERT INTO limits_reached AS r (limit_id, subject, period_start, amount)
           VALUES ($1, $2, $3, $4) ON CONFLICT (limit_id, subject) DO UPDATE
           SET period_start = $3, amount = $4 WHERE (r.period_start, r.amount) <> ($3, $4)
           RETURNING true""",
        *(budget.limit_id, budget.subject, row["first"], row["amount"]),
    )
    return _message(row) if is_first else None


async def _put(connection: Connection, account_id: str, *values: object) -> str:
    if not await connection.fetchval(
        "UPDATE accounts SET limits_version = limits_version + 1 WHERE id = $1 RETURNING true",
        account_id,
    ):
        raise NotFound("account", account_id)
    limit_id: str = await connection.fetchval(
        """INSERT INTO limits VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
           ON CONFLICT (account_id, scope, subject, meter, period, set_by_admin) DO UPDATE
           SET amount = $8 RETURNING id""",
        *(new_id("lim"), account_id, *values),
    )
    return limit_id


async def set_ceiling(
    connection: Connection, account_id: str, scope: str, subject: str, micros: int
) -> None:
    await _put(connection, account_id, scope, subject, "cost", "", False, micros)


async def set_limit(
    database: Database, account_id: str, limit: pb.Limit, by_admin: bool
) -> pb.Limit:
    scope = pb.LimitScope.Name(limit.scope).removeprefix("LIMIT_SCOPE_").lower()
    meter = pb.LimitMeter.Name(limit.meter).removeprefix("LIMIT_METER_").lower()
    period = pb.LimitPeriod.Name(limit.period).removeprefix("LIMIT_PERIOD_").lower()
    async with database.begin() as connection:
        if scope in ("turn", "session"):
            period = ""
            await _require_root(connection, account_id, scope, limit.subject)
            # A ceiling has one amount, so the admin's replaces the one that the caller gave.
            await connection.execute(
                """DELETE FROM limits WHERE (account_id, scope, subject) = ($1, $2, $3)
                   AND $4 AND NOT set_by_admin""",
                *(account_id, scope, limit.subject, by_admin),
            )
        values = (scope, limit.subject, meter, period, by_admin, limit.amount)
        limit_id = await _put(connection, account_id, *values)
        [row] = await connection.fetch(f"{_ALL} AND l.id = $3", account_id, _today(), limit_id)
    wake_account(database, account_id)
    return _message(row)


async def _require_root(connection: Connection, account_id: str, scope: str, subject: str) -> None:
    table, root = ("turns", "root_turn_id") if scope == "turn" else ("sessions", "root_id")
    query = f"SELECT {root} FROM {table} WHERE id = $1 AND account_id = $2"
    root_id = await connection.fetchval(query, subject, account_id)
    if root_id is None:
        raise NotFound(scope, subject)
    if root_id != subject:
        raise Invalid("limit.subject", f"is a delegate's {scope}; set the ceiling on {root_id}")


async def list_limits(reader: Reader, account_id: str, after: str, count: int) -> list[pb.Limit]:
    rows = await reader.fetch(
        f"""{_ALL} AND l.id > $3 AND NOT EXISTS (
                SELECT FROM turns WHERE l.scope = 'turn' AND id = l.subject AND end_time IS NOT NULL)
            ORDER BY l.id LIMIT $4""",
        *(account_id, _today(), after, count),
    )
    return [_message(row) for row in rows]


async def delete_limit(database: Database, account_id: str, limit_id: str, by_admin: bool) -> None:
    async with database.begin() as connection:
        await connection.execute("SELECT FROM accounts WHERE id = $1 FOR NO KEY UPDATE", account_id)
        is_admins = await connection.fetchval(
            "DELETE FROM limits WHERE id = $1 AND account_id = $2 RETURNING set_by_admin",
            *(limit_id, account_id),
        )
        if is_admins is None:
            raise NotFound("limit", limit_id)
        if is_admins and not by_admin:
            raise Denied(f"limit {limit_id} was set with the admin key")
    wake_account(database, account_id)
