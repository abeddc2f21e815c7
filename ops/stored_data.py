"""Checking the stored data against the promises, in one read-only snapshot."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..contracts import pb
from ..contracts.history import Step, ToolOutput
from ..contracts.messages import FINAL_STATES
from ..db.database import Database
from ..db.formats import ITEM, PROGRESS
from ..db.pool import Connection, Reader

_LONG = 24 * 3600


@dataclass(frozen=True, slots=True)
class Breach:
    check: str
    subject: str
    problem: str


# Each query gives the subject of a breach, and what is wrong with it.
_QUERIES = {
    "balance": """
        SELECT id, format('the balance is %s, and the ledger sums to %s', balance_micros, total)
        FROM accounts, LATERAL (SELECT coalesce(sum(amount_micros), 0) AS total
            FROM ledger WHERE account_id = accounts.id) AS l
        WHERE balance_micros <> total""",
    "ledger": """
        SELECT account_id, format('event %s does not follow the one before it', sequence) FROM (
            SELECT account_id, sequence, balance_after_micros, position, row_number() OVER w AS n,
                sum(amount_micros) OVER w AS total, lag(position) OVER w AS before
            FROM ledger WINDOW w AS (PARTITION BY account_id ORDER BY sequence)) AS l
        WHERE sequence <> n OR balance_after_micros <> total OR position <= before""",
    "holds": """
        SELECT id, format('%s micros are held for %s calls, but %s open calls hold %s',
            held_micros, open_calls, calls, total)
        FROM accounts, LATERAL (SELECT count(*) FILTER (WHERE provider <> '') AS calls,
                coalesce(sum(hold_micros), 0) AS total
            FROM model_calls WHERE account_id = accounts.id AND settle_time IS NULL) AS c
        WHERE (held_micros, open_calls) <> (total, calls)""",
    "tool holds": """
        SELECT c.id, 'its turn has ended, and it still holds a tool''s price'
        FROM model_calls c LEFT JOIN turns t ON t.id = c.turn_id
        WHERE settle_time IS NULL AND provider = '' AND (t.id IS NULL OR end_time IS NOT NULL)""",
    # Grants are stored as of an event. Later charges only move the balance, down towards the floor.
    "grants": """
        SELECT c.account_id, format('at event %s the balance was %s, and its grants sum to %s',
            reckoned_sequence, balance, active + expiring)
        FROM account_credit c, LATERAL (SELECT coalesce(sum(balance_after_micros), 0) AS balance
            FROM ledger WHERE (account_id, sequence) = (c.account_id, reckoned_sequence)) AS l,
        LATERAL (SELECT coalesce(sum(remaining_micros) FILTER (WHERE state = 'active'), 0) AS active,
                coalesce(sum(remaining_micros) FILTER (WHERE state = 'expiring'), 0) AS expiring,
                coalesce(sum(remaining_micros) FILTER (WHERE id = first_grant_id), 0) AS first
            FROM grants WHERE account_id = c.account_id AND state IN ('active', 'expiring')) AS g
        WHERE (active, expiring, active + expiring - first)
            <> (greatest(balance - expiring, 0), expiring_micros, floor_micros)""",
    "renewals": """
        SELECT account_id, format('its plan renewed %s times at %s', count(*), effective_time)
        FROM grants WHERE source = 'plan' GROUP BY account_id, effective_time HAVING count(*) > 1""",
    "usage records": """
        SELECT coalesce(c.id, l.model_call_id), CASE WHEN c.id IS NULL THEN 'it was never admitted'
            ELSE format('it is %s, with %s usage records',
                CASE WHEN settle_time IS NULL THEN 'open' ELSE 'settled' END, coalesce(records, 0)) END
        FROM model_calls c FULL JOIN (SELECT model_call_id, count(*) AS records FROM ledger
            WHERE kind = 'usage_recorded' GROUP BY 1) AS l ON l.model_call_id = c.id
        WHERE c.id IS NULL OR coalesce(records, 0) <> (settle_time IS NOT NULL)::int""",
    "limit totals": """
        SELECT id, format('limits count %s micros, and the ledger has %s', counted, charged)
        FROM accounts, LATERAL (SELECT coalesce(sum(cost), 0) AS counted
            FROM spend WHERE account_id = accounts.id AND scope = 'account') AS s,
        LATERAL (SELECT coalesce(-sum(amount_micros), 0) AS charged
            FROM ledger WHERE account_id = accounts.id AND kind = 'usage_recorded') AS l
        WHERE counted <> charged""",
    "event sequence": """
        SELECT id, format('%s events are stored from %s to %s', stored, deltas_pruned_through + 1,
            last_sequence)
        FROM sessions, LATERAL (SELECT count(*) AS stored, max(sequence) AS last FROM events
            WHERE session_id = sessions.id AND sequence > deltas_pruned_through) AS e
        WHERE delete_time IS NULL
        AND (stored <> last_sequence - deltas_pruned_through OR last > last_sequence)""",
    "queue": """
        SELECT t.id, 'it has not ended, and is neither active nor queued in its session'
        FROM turns t JOIN sessions s ON s.id = t.session_id
        WHERE end_time IS NULL AND t.id IS DISTINCT FROM active_turn_id AND t.id <> ALL(queue)""",
    "actions": """
        SELECT a.id, 'its turn has ended, and it can still be claimed and answered'
        FROM actions a JOIN turns t ON t.id = a.turn_id WHERE a.state = 'open' AND end_time IS NOT NULL""",
    "schedules": """
        SELECT id, format('its session, %s, is gone', session_id) FROM schedules
        WHERE session_id <> '' AND NOT EXISTS (SELECT FROM sessions s WHERE s.id = session_id)""",
    # Only what is older than the request counts, because a user who was erased may come back.
    "erasure": """
        SELECT kept.id, format('its user was erased from %s at %s', account_id, end_time)
        FROM erasures e JOIN (
            SELECT id, account_id, user_name, create_time FROM credentials
            UNION ALL SELECT id, account_id, user_name, create_time FROM schedules
            UNION ALL SELECT id, account_id, user_name, create_time FROM turns
            UNION ALL SELECT id, s.account_id, user_name, create_time
                FROM sessions s JOIN session_details ON session_id = id
        ) AS kept USING (account_id, user_name)
        WHERE end_time IS NOT NULL AND kept.create_time < e.create_time""",
    "ownership": """
        (SELECT id, format('it belongs to %s, and its session to %s', account_id, owner) FROM (
                SELECT t.id, t.account_id, s.account_id AS owner FROM (
                    SELECT id, account_id, root_id AS session_id FROM sessions
                    UNION ALL SELECT id, account_id, session_id FROM turns
                    UNION ALL SELECT id, account_id, session_id FROM actions
                    UNION ALL SELECT id, account_id, session_id FROM schedules
                    UNION ALL SELECT id, account_id, session_id FROM responses
                    UNION ALL SELECT 'a token of ' || k.id, account_id, session_id
                        FROM session_tokens JOIN api_keys k ON k.id = key_id
                    UNION ALL SELECT id, account_id, root_session_id FROM artifacts
                    UNION ALL SELECT id, account_id, s.root_session_id
                        FROM artifacts JOIN artifact_shares s ON artifact_id = id
                    UNION ALL SELECT id, account_id, session_id FROM model_calls
                ) AS t JOIN sessions s ON s.id = t.session_id) AS owned
            WHERE account_id <> owner
            UNION ALL SELECT c.id, format('%s made it, and %s paid', c.account_id, l.account_id)
            FROM model_calls c JOIN ledger l ON l.model_call_id = c.id
            WHERE c.account_id <> l.account_id)""",
    # Content may expire, but nothing else may take it from a session that has the file.
    "working folder": """
        SELECT DISTINCT f.session_id, format('a file is in artifact %s, which is not whole and its own',
            f.artifact_id)
        FROM sandbox_files f JOIN sessions s ON s.id = f.session_id
        LEFT JOIN artifacts a ON a.id = f.artifact_id
        WHERE end_position IS NULL AND f.artifact_id <> '' AND s.delete_time IS NULL
        AND a.state IS DISTINCT FROM 'expired' AND (a.state = 'ready' AND a.account_id = s.account_id
            AND artifact_offset + f.size_bytes <= a.size_bytes
            AND (a.root_session_id = s.root_id OR EXISTS (SELECT FROM artifact_shares
                WHERE (root_session_id, artifact_id) = (s.root_id, a.id)))) IS NOT TRUE""",
    "artifact quota": """
        SELECT id, format('%s bytes are counted, and its artifacts have %s', artifact_bytes, total)
        FROM accounts LEFT JOIN (SELECT account_id AS id, sum(size_bytes) AS total FROM artifacts
            WHERE state IN ('reserved', 'ready') GROUP BY 1) AS a USING (id)
        WHERE artifact_bytes <> coalesce(total, 0)""",
}


async def breaches(database: Database) -> AsyncIterator[Breach]:
    async with database.pool.acquire() as connection:
        try:
            async with connection.driver.transaction(isolation="repeatable_read", readonly=True):
                for check, query in _QUERIES.items():
                    for row in await connection.fetch(f"{query} LIMIT 1000", timeout=_LONG):
                        yield Breach(check, *row)
                for breaches_of in (_check_events, _check_history):
                    async for breach in breaches_of(connection):
                        yield breach
        except Exception as error:
            connection.raise_if_outage(error)
            raise


async def _check_events(connection: Connection) -> AsyncIterator[Breach]:
    turns = connection.driver.cursor(
        """SELECT t.id, end_sequence, (SELECT coalesce(array_agg(ARRAY[id, generation::text]), '{}')
                   FROM model_calls WHERE turn_id = t.id),
               ARRAY(SELECT (sequence, generation, body) FROM events
                   WHERE session_id = s.id AND sequence >= first_sequence AND turn_id = t.id
                   ORDER BY sequence)
           FROM turns t JOIN sessions s ON s.id = t.session_id WHERE delete_time IS NULL""",
        prefetch=20,
        timeout=_LONG,
    )
    async for turn_id, end_sequence, calls, events in turns:
        admitted_in = {call_id: int(generation) for call_id, generation in calls}
        endings, newest = [], 0
        for sequence, generation, body in events:
            event = pb.Event.FromString(body)
            if event.turn_changed.state in FINAL_STATES:
                endings.append(sequence)
            # Whoever supersedes an attempt may keep its text, as an interrupted message.
            said = event.message_completed
            call_id = event.text_delta.model_call_id or event.reasoning_delta.model_call_id
            call_id = call_id or ("" if said.interrupted else said.model_call_id)
            if generation < newest or (call_id and admitted_in.get(call_id) != generation):
                yield Breach("fence", turn_id, f"event {sequence} is from a superseded generation")
            newest = max(newest, generation)
        if endings != [end_sequence] * bool(end_sequence) or (
            endings and endings[0] != events[-1][0]
        ):
            last = f"its last event is {events[-1][0] if events else 'missing'}"
            yield Breach("one ending", turn_id, f"it ends at events {endings}, and {last}")


async def _check_history(connection: Connection) -> AsyncIterator[Breach]:
    rows = connection.driver.cursor(
        """SELECT s.id, position, item, t.progress FROM sessions s
           LEFT JOIN turns t ON t.id = s.active_turn_id JOIN history h ON h.session_id = s.id
           WHERE delete_time IS NULL ORDER BY s.id, position""",
        timeout=_LONG,
    )
    # The results that are due, by session and position.
    due: dict[tuple[str, int], str] = {}
    async for session_id, position, stored, progress in rows:
        item, expected = ITEM.load(stored), due.pop((session_id, position), None)
        if expected != (item.call_id if isinstance(item, ToolOutput) else None):
            yield Breach("tool results", session_id, f"item {position} is out of place")
        if isinstance(item, Step) and item.calls:
            pending = {call.call_id for call in PROGRESS.load(progress or "{}").tools.pending}
            for place, call in enumerate(item.calls, position + 1):
                if call.id not in pending:
                    due[session_id, place] = call.id
    for session_id, count in Counter(session_id for session_id, _ in due).items():
        yield Breach("tool results", session_id, f"{count} calls have no result")


async def active_turns(reader: Reader, among: list[str] | None = None) -> list[str]:
    """The turns that should have an open workflow."""
    rows = await reader.fetch(
        """SELECT t.id FROM sessions s JOIN turns t ON t.id = s.active_turn_id
           WHERE end_time IS NULL AND ($1::text[] IS NULL OR t.id = ANY($1))""",
        among,
        timeout=_LONG,
    )
    return [row[0] for row in rows]
