"""Finding where a session's history can be cut, and copying what comes before."""

from dataclasses import dataclass

import sqlalchemy as sa

from ...contracts.progress import ContextState
from ..formats import CONTEXT
from ..pool import Reader
from ..schema import history
from ..statements import Write
from .history import TIME

_h = history.c
_COPY = sa.insert(history).from_select(
    ["session_id", "position", "turn_id", "item", "time", "context"],
    sa.select(
        sa.bindparam("fork_id", type_=sa.Text).label("session_id"),
        *_h["position", "turn_id", "item"],
        TIME,
        _h.context,
    ).where(_h.session_id == sa.bindparam("source_id"), _h.position <= sa.bindparam("end")),
)


async def first_position(reader: Reader, session_id: str, turn_ids: tuple[str, ...]) -> int | None:
    """Of these turns' items. They may have come with a fork or an import, and have no turn here."""
    query = "SELECT min(position) FROM history WHERE session_id = $1 AND turn_id = ANY($2)"
    position: int | None = await reader.fetchval(query, session_id, turn_ids)
    return position


async def turns_after(reader: Reader, session_id: str, turn_id: str) -> tuple[str, ...] | None:
    """The session's turns that had not ended when this one did. None if it has no such turn."""
    later = await reader.fetchval(
        """SELECT ARRAY(SELECT id FROM turns WHERE session_id = $1
               AND (end_sequence IS NULL OR end_sequence > this.end_sequence))
           FROM turns this WHERE session_id = $1 AND id = $2""",
        *(session_id, turn_id),
    )
    return None if later is None else tuple(later)


@dataclass(frozen=True, slots=True)
class Extent:
    """What a session's history has, up to a position."""

    size_bytes: int
    last_compaction: int
    speakers: tuple[str, ...]
    artifact_ids: tuple[str, ...]
    # The session's state at that point, if the next item has kept it.
    context: ContextState | None


async def read_extent(reader: Reader, session_id: str, end: int) -> Extent:
    """Quotes in anyone's text are escaped, so the patterns find only the items' own fields."""
    [row] = await reader.fetch(
        r"""WITH items AS NOT MATERIALIZED (
               SELECT position, item, item::text AS json FROM history
               WHERE session_id = $1 AND position <= $2)
           SELECT coalesce(sum(octet_length(json)), 0)::bigint,
               coalesce(max(position) FILTER (WHERE json LIKE '%,"kind":"compaction"}'), 0),
               array_remove(array_agg(DISTINCT speaker_of(item)), NULL),
               ARRAY(SELECT DISTINCT found[1]
                   FROM items, regexp_matches(json, '"(?:text_)?id":"(art_\w+)"', 'g') AS found
                   WHERE json LIKE '%"kind":"artifact"%'),
               (SELECT context FROM history WHERE session_id = $1 AND position = $2 + 1)
           FROM items""",
        *(session_id, end),
    )
    size, compaction, speakers, artifact_ids, context = row
    state = CONTEXT.load(context) if context else None
    return Extent(size, compaction, tuple(speakers or ()), tuple(artifact_ids), state)


def copy_history(source_id: str, fork_id: str, end: int) -> Write:
    return Write(_COPY, source_id=source_id, fork_id=fork_id, end=end)
