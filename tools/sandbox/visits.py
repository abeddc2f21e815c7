"""One call's use of its session's folder: bring it up to date, act in it, and save what has changed.

Nothing counts until the call's result is committed, under the fence, with the changes to the manifest.
A folder is used again only if its version is the committed one. So whatever a call did that was cut
off, undone or superseded is never seen, and the call can simply run again.
"""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial

from ...artifacts.store import Store, Unreadable
from ...contracts.history import Call, Text
from ...contracts.ids import id_at, new_id
from ...contracts.limits import MIB
from ...contracts.sandbox import StoredFile, path_bytes
from ...db.queries import artifacts, history, sandbox_files
from ...turns.claimed import ClaimedTurn
from ...turns.sandbox_files import FolderUpdate, commit_files
from ..context import ToolError
from ..tool import Result
from . import attachments, transfer
from .cache import Copy, FolderCache
from .folder import Backend, Folder, FolderLost, FolderTooLarge
from .transfer import NotSaved, Place

_NOT_SAVED = {
    "quota_exceeded": "the account's storage quota is full",
    "storage_unavailable": "storage is unavailable",
}


class Undone(Exception):
    """The call has this result, and its changes to the folder are discarded."""

    def __init__(self, result: Result, why: str) -> None:
        note = Text(f"[{why}. The working folder is as it was before this call.]")
        self.result = replace(result, content=[*result.content, note], is_error=True)


@dataclass(frozen=True, slots=True)
class Visitor:
    turn: ClaimedTurn
    backend: Backend
    cache: FolderCache
    store: Store

    async def visit(self, call: Call, act: Callable[[Folder], Awaitable[Result]]) -> Result:
        """Raises Undone, or FolderLost."""
        with await self.cache.in_use.take(), ExitStack() as unless_saved:
            try:
                copy, expired = await self._open(unless_saved)
                places, notes = await self._attach(copy)
            except Unreadable:
                problem = (
                    "Nothing was done, because the working folder cannot be read from storage."
                )
                raise ToolError(problem) from None
            if expired:
                notes.append(
                    f"{len(expired)} files had not been used for so long that they expired."
                )
            result = await act(copy.folder)
            update, dropped = await self._save(copy, result, places, expired)
            if dropped:
                notes.append(f"Pipes and sockets do not outlast a call, such as {dropped[0]!r}.")
            unless_saved.pop_all()
            self.cache.put_back(self.turn.session.id, copy)
        content = [*result.content, *(Text(f"[{note}]") for note in notes)]
        commit = partial(commit_files, call_id=call.id, update=update)
        return replace(result, content=content, commit=commit)

    async def _open(self, closing: ExitStack) -> tuple[Copy, list[str]]:
        """A folder with the committed files, and the paths of those whose content has expired."""
        session, pool = self.turn.session, self.store.database.pool
        version = session.context.folder.version
        if copy := self.cache.take(session.id):
            closing.callback(copy.folder.close)
            is_current = copy.version == version and copy.backend is self.backend
            if is_current and not await self._expired(copy.files) and await _is_whole(copy):
                return copy, []
            closing.close()
        files = {file.path: file for file in await sandbox_files.current(pool, session.id)}
        for path in (expired := await self._expired(files)):
            del files[path]
        folder = await self.backend.open(_size(files), len(files))
        closing.callback(folder.close)
        await transfer.restore(folder, self.store, list(files.values()))
        return Copy(folder, self.backend, files, version), expired

    async def _expired(self, files: dict[str, StoredFile]) -> list[str]:
        """The others are in use, and so their retention starts again."""
        if not (ids := {file.artifact_id for file in files.values()} - {""}):
            return []
        gone = ids - await artifacts.keep(self.store.database.pool, ids, self._retention)
        return [path for path, file in files.items() if file.artifact_id in gone] if gone else []

    async def _attach(self, copy: Copy) -> tuple[dict[str, Place], list[str]]:
        """Returns where the attachments' content is stored already, and any note for the model."""
        session, config = self.turn.session, self.backend.config
        inputs = await history.inputs_with_artifacts(
            self.store.database.pool, session.id, session.context.folder.attached_through
        )
        if not (attached := attachments.named(inputs, copy.files)):
            return {}, []
        staying = {path: file for path, file in copy.files.items() if path not in attached}
        room = (config.disk_mib * MIB - _size(staying), config.files - len(staying))
        brought, note = await attachments.bring_in(copy.folder, self.store, attached, room)
        return {artifact.sha256: (artifact.id, 0) for artifact in brought}, [note]

    async def _save(
        self, copy: Copy, result: Result, places: dict[str, Place], expired: list[str]
    ) -> tuple[FolderUpdate, list[str]]:
        """Also returns the pipes and sockets that could not be kept."""
        uploads = replace(self.store, reserved=[])
        try:
            changed, removed, dropped = await copy.folder.scan()
            if changed:
                stored = (file for file in copy.files.values() if file.artifact_id)
                places |= {file.sha256: (file.artifact_id, file.artifact_offset) for file in stored}
                changed = await transfer.save(copy.folder, uploads, changed, places)
        except FolderTooLarge as limit:
            raise Undone(result, f"The folder passed its limit of {limit}") from None
        except NotSaved as error:
            unpaid = replace(result, uses=None) if error.reason == "storage_unavailable" else result
            raise Undone(
                unpaid, f"Files cannot be saved, because {_NOT_SAVED[error.reason]}"
            ) from None
        saved = {file.path: file for file in changed}
        copy.files |= saved
        for path in removed:
            del copy.files[path]
        moved = {file.path: file for file in await self._repack(copy, uploads)}
        copy.files |= moved
        if saved or moved or removed or expired:
            copy.version = new_id("files")
        changed = list((saved | moved).values())
        return FolderUpdate(copy.version, changed, [*removed, *expired], uploads), dropped

    async def _repack(self, copy: Copy, uploads: Store) -> list[StoredFile]:
        """Move files out of old packs that also hold deleted content, so that it can expire."""
        oldest_wanted = id_at("art", datetime.now(UTC) - self._retention, b"")
        if not (old := [f for f in copy.files.values() if "" < f.artifact_id < oldest_wanted]):
            return []
        unused = await artifacts.sizes(self.store.database.pool, {f.artifact_id for f in old})
        for artifact_id, _, size in {(f.artifact_id, f.artifact_offset, f.size_bytes) for f in old}:
            unused[artifact_id] -= size
        moving = [file for file in old if unused[file.artifact_id]]
        try:
            return await transfer.save(copy.folder, uploads, moving, {})
        except NotSaved:
            # They are safe where they are, and the next call tries again.
            return []

    @property
    def _retention(self) -> timedelta:
        return timedelta(seconds=self.store.config.retention.artifact_seconds)


def _size(files: dict[str, StoredFile]) -> int:
    """As a scan counts it: a symbolic link by its text, and a further hard link not at all."""
    return sum(
        len(path_bytes(file.target)) if file.kind == "link" else file.size_bytes * (not file.target)
        for file in files.values()
    )


async def _is_whole(copy: Copy) -> bool:
    """The kernel may have ended an idle folder's process to free memory."""
    try:
        await copy.folder.gather([])
    except FolderLost:
        return False
    return True
