"""Notices: what `turns` sinks hear of a turn. They hold no content."""

from ..db.queries import feed
from .drafts import TurnDraft


def add_notice(turn: TurnDraft, kind: str, **data: object) -> None:
    row, draft = turn.row, turn.draft
    about = {
        "session_id": row.session_id,
        "turn_id": row.id,
        "root_turn_id": row.root_turn_id,
        "workspace": turn.session.row.workspace,
        "user": row.user_name,
    }
    draft.write(feed.add_notice(draft.new_id("evt"), row.account_id, turn.now, kind, about | data))
