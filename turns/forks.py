"""Forking a session: its history's rows are copied, and its artifacts are shared."""

from collections.abc import Callable
from dataclasses import replace

from ..contracts import limits, pb
from ..contracts.errors import NotFound, OverLimit, WrongState
from ..contracts.progress import ContextState
from ..db.queries import artifacts, forks, sessions
from ..db.queries.requests import Result
from .drafts import SessionDraft
from .queue import unfinished_turn
from .sandbox_files import fork_files
from .sessions import add

_INHERITED = ("agent", "agent_name", "workspace", "user", "labels", "muted_notes")


def fork(source: SessionDraft, before_turn_id: str, change: Callable[[pb.Session], None]) -> Result:
    """`change` gives the fork whatever it should not have from its source."""
    if source.row.root_id != source.id:
        raise WrongState(f"session {source.id} is a delegate's: fork the session that it works for")
    return {"session_id": fork_at(source, _last_position(source, before_turn_id), change).id}


def fork_at(source: SessionDraft, end: int, change: Callable[[pb.Session], None]) -> SessionDraft:
    """With history up to `end`. If that is a step with calls, the decision must add their results."""
    draft, row = source.draft, source.row
    extent = draft.read(forks.read_extent, row.id, end) if end <= limits.FORK_ITEMS else None
    if not extent or extent.size_bytes > limits.FORK_BYTES:
        raise OverLimit(
            f"a fork may have {limits.FORK_ITEMS} items and {limits.FORK_BYTES} bytes at most"
        )
    old = draft.read(sessions.get_session, row.account_id, row.id)
    new = pb.Session(
        id=draft.new_id("ses"),
        forked_from_session_id=old.id,
        title=old.title if _may_keep_title(source, end, {old.user, *extent.speakers}) else "",
        **{name: getattr(old, name) for name in _INHERITED},
    )
    change(new)
    session = add(draft, row.account_id, new, extent.speakers)
    state = row.context
    if end < row.last_position:
        state = extent.context or _rewound(state, end, extent.last_compaction)
    session.row = session.row._replace(
        last_position=end,
        wants_title=row.wants_title and not new.title,
        # It gets its own connections to tool servers, and has routed no image yet.
        context=replace(state, connections={}, routes={}, cache_id=row.context.cache_id or row.id),
    )
    draft.write(forks.copy_history(row.id, new.id, end))
    if extent.artifact_ids:
        draft.write(artifacts.share(row.account_id, new.id, extent.artifact_ids))
    fork_files(source, session, end)
    return session


def _may_keep_title(source: SessionDraft, end: int, users: set[str]) -> bool:
    """It may be made of what the fork leaves out, and would then outlast that user's erasure."""
    is_emptied = source.row.last_position and not end
    return not is_emptied and users.issuperset(source.draft.read(sessions.read_users, source.id))


def _last_position(source: SessionDraft, before_turn_id: str) -> int:
    """Of the history to copy. It always ends with a turn, so every call in it has its result."""
    draft, first = source.draft, None
    if not before_turn_id:
        if running := unfinished_turn(source):
            first = draft.read(forks.first_position, source.id, (running.id,))
    elif not (first := draft.read(forks.first_position, source.id, (before_turn_id,))):
        # The turn has added nothing to history, for example because it is still queued.
        if (later := draft.read(forks.turns_after, source.id, before_turn_id)) is None:
            raise NotFound("turn", before_turn_id)
        first = draft.read(forks.first_position, source.id, later)
    return first - 1 if first else source.row.last_position


def _rewound(state: ContextState, end: int, start: int) -> ContextState:
    """For a point at which no state was kept, as in an imported history."""
    return replace(
        state,
        start=start,
        plain_before=min(state.plain_before, end + 1),
        withheld=tuple(position for position in state.withheld if position <= end),
        skipped=tuple(
            (first, min(last, end)) for first, last in state.skipped if start < first <= end
        ),
        unanswered=(0, 0),
    )
