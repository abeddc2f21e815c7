"""A session's working folder, as a part of its state: committed with a call's result, and forked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..artifacts.store import Store
from ..contracts import limits
from ..contracts.errors import OverLimit
from ..contracts.progress import FolderState
from ..contracts.sandbox import StoredFile
from ..db.queries import artifacts, sandbox_files
from ..rules.tools import pending_call
from .drafts import SessionDraft, TurnDraft


@dataclass(frozen=True, slots=True)
class FolderUpdate:
    version: str
    changed: Sequence[StoredFile]
    removed: Sequence[str]
    # It has the upload of the new content, which is swept unless this update is committed.
    uploads: Store


def commit_files(turn: TurnDraft, call_id: str, update: FolderUpdate) -> None:
    session, position = turn.session, pending_call(turn.tools, call_id).position
    session.context = replace(session.context, folder=FolderState(update.version, position))
    if paths := [*update.removed, *(file.path for file in update.changed)]:
        # Two writes to one table take a transaction.
        turn.draft.require_locks()
        turn.draft.write(sandbox_files.end(session.id, paths, position))
    if update.changed:
        turn.draft.write(sandbox_files.add(session.id, update.changed, position))
    update.uploads.adopt(turn.draft)


def fork_files(source: SessionDraft, fork: SessionDraft, end: int) -> None:
    """The fork gets the files as they were at this position in history, and shares their bytes."""
    if source.context.folder == FolderState():
        return
    draft = source.draft
    past = draft.read(sandbox_files.read_past, source.id, end)
    if past.rows > limits.FORK_FILE_VERSIONS:
        raise OverLimit(f"a fork may have {limits.FORK_FILE_VERSIONS} versions of files at most")
    # Where history kept no state for this point, the fork has the source's latest.
    attached = fork.context.folder.attached_through
    folder = FolderState(fork.id, attached if attached <= end else past.last_change)
    fork.context = replace(fork.context, folder=folder)
    draft.write(sandbox_files.copy(source.id, fork.id, end))
    draft.write(artifacts.share(source.row.account_id, fork.id, past.artifact_ids))
