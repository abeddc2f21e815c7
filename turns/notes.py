"""Writing a note, for a tool or for a caller."""

import json

from ..contracts import limits
from ..contracts.errors import Invalid, OverLimit
from ..db.changes import Draft
from ..db.queries import notes
from ..db.queries.notes import Notebook


def write_note(draft: Draft, notebook: Notebook, name: str, text: str) -> list[tuple[str, bool]]:
    """Empty text deletes the note. Returns what `notes.names` gave before."""
    if len(json.dumps(text, ensure_ascii=False).encode()) > limits.NOTE_BYTES:
        raise Invalid("text", f"A note may have {limits.NOTE_BYTES} bytes at most.")
    visible = draft.read(notes.lock_names, notebook)
    if text and sum(is_own and other != name for other, is_own in visible) >= limits.NOTES:
        raise OverLimit(f"There are already {limits.NOTES} notes. Delete or merge some.")
    draft.write(notes.put(notebook, name, text))
    return visible
