"""Listing an account's root sessions, newest first.

The index that leads is chosen here. A prepared statement's plan would have to suit both a label that
one session has and a label that half of them have.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any, Literal

import sqlalchemy as sa

from ...contracts import pb
from ..pages import PagedQuery, byte_size
from ..pool import Reader
from ..schema import session_details, session_labels, sessions
from .sessions import AGENT_BODY, VISIBLE, session_message

_s, _d, _label = sessions.c, session_details.c, session_labels.c
# Every id sorts before this, in any collation.
_LAST_ID = "sez"
# Up to this many sessions are read and sorted. Among more, a page soon turns up in any order.
_FEW = 1000
# With a label's key, or null for the workspace. It has the ids too, if they are few.
_RAREST = f"""
    SELECT key, value, CASE WHEN cardinality(ids) <= {_FEW} THEN ids END FROM (
        SELECT key, value, ARRAY(SELECT session_id FROM session_labels l
            WHERE (l.account_id, l.key, l.value) = ($1, wanted.key, wanted.value)
            ORDER BY session_id LIMIT {_FEW + 1}) AS ids
        FROM unnest($2::text[], $3::text[]) AS wanted (key, value)
        UNION ALL SELECT NULL, NULL, ARRAY(SELECT id FROM sessions
            WHERE (account_id, workspace) = ($1, $4) AND parent_id IS NULL ORDER BY id LIMIT {_FEW + 1})
        WHERE $4 IS NOT NULL OFFSET 0
    ) AS filters ORDER BY cardinality(ids) LIMIT 1"""
# These are written so that no index serves them.
_FILTERS = sa.text("""coalesce(sessions.workspace = :workspace, true)
    AND (:labels = '{}' OR CAST(sessions.labels AS jsonb) @> CAST(:labels AS jsonb))""")

_Lead = Literal["account", "user", "workspace", "label", "ids"]


@dataclass(frozen=True, slots=True)
class Wanted:
    account_id: str
    workspace: str | None = None
    user: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # The last page ended at this session. With a time, the list is in the order of activity.
    before_id: str = ""
    before_time: datetime | None = None


@cache
def _query(lead: _Lead, is_by_activity: bool) -> PagedQuery:
    account_id, before_id = (sa.bindparam(n, type_=sa.Text) for n in ("account_id", "before_id"))
    conditions: dict[_Lead, list[Any]] = {
        "account": [_d.account_id == account_id],
        "user": [
            _d.account_id == account_id,
            _d.user_name == sa.bindparam("user"),
            _d.user_name != sa.literal_column("''"),
        ],
        "workspace": [_s.workspace == sa.bindparam("workspace")],
        "label": [
            _label.account_id == account_id,
            _label.key == sa.bindparam("key"),
            _label.value == sa.bindparam("value"),
            _label.session_id == _s.id,
        ],
        # The subquery hides the array's length.
        "ids": [sa.text("sessions.id = ANY(CAST((SELECT CAST(:ids AS text[])) AS text[]))")],
    }
    rows = VISIBLE.where(_s.parent_id.is_(None), _FILTERS, *conditions[lead])
    size = byte_size(AGENT_BODY, _s.labels, _s.muted_notes)
    if is_by_activity:
        before = sa.tuple_(sa.bindparam("before_time", type_=_d.update_time.type), before_id)
        rows = rows.where(sa.tuple_(_d.update_time, _d.session_id) < before)
        return PagedQuery(rows, [_d.update_time.desc(), _d.session_id.desc()], size)
    leading_id = {"user": _d.session_id, "label": _label.session_id}.get(lead, _s.id)
    return PagedQuery(rows.where(leading_id < before_id), leading_id.desc(), size)


async def list_sessions(
    reader: Reader, wanted: Wanted, count: int
) -> tuple[list[pb.Session], bool]:
    """A page, and whether more follow."""
    labels, is_by_activity = dict(wanted.labels), wanted.before_time is not None
    lead: _Lead = "user" if wanted.user else "account"
    key = value = ids = None
    if not wanted.user and (labels or wanted.workspace is not None):
        [(key, value, ids)] = await reader.fetch(
            _RAREST, wanted.account_id, [*labels], [*labels.values()], wanted.workspace
        )
        if not is_by_activity:
            lead = "workspace" if key is None else "label"
        elif ids is not None:
            lead = "ids"
    rows, has_next = await _query(lead, is_by_activity).fetch(
        reader,
        count,
        account_id=wanted.account_id,
        workspace=wanted.workspace,
        user=wanted.user,
        labels=json.dumps(labels),
        key=key,
        value=value,
        ids=ids,
        before_id=wanted.before_id or _LAST_ID,
        before_time=wanted.before_time,
    )
    return [session_message(row) for row in rows], has_next
