"""Reading what is committed of a session's working folder."""

import posixpath

from ..artifacts import streams
from ..artifacts.bucket import key_of
from ..artifacts.files import plain_name
from ..artifacts.store import Unreadable
from ..contracts import messages, pb
from ..contracts.errors import (
    Invalid,
    NotFound,
    OverLimit,
    StorageUnavailable,
    Unavailable,
    WrongState,
)
from ..contracts.history import Artifact
from ..contracts.sandbox import StoredFile, path_bytes
from ..db.queries import artifacts, sandbox_files, sessions
from ..tools.sandbox.folder import HOME
from . import checks
from .access import Caller
from .handlers import Handlers
from .paging import Page, Paging

_UNAVAILABLE = "artifact storage is unavailable; try again"


def _within_folder(given: str) -> str:
    """Empty for the folder itself."""
    path = posixpath.relpath(posixpath.join(HOME, given), HOME)
    if path.partition("/")[0] == "..":
        raise Invalid("path", f"is outside the working folder, {HOME}")
    return "" if path == "." else path


def _shown(path: str) -> str:
    return path_bytes(path).decode(errors="replace")


def _message(file: StoredFile) -> pb.SandboxFile:
    message = pb.SandboxFile(path=_shown(file.path), kind=file.kind, mode=file.mode)
    if file.kind == "file":
        message.size_bytes, message.sha256 = file.size_bytes, file.sha256
        message.modify_time.FromNanoseconds(file.modify_nanoseconds)
    else:
        message.target = _shown(file.target)
    return message


class Files(Handlers):
    async def list_files(
        self, request: pb.ListFilesRequest, caller: Caller
    ) -> Page[pb.SandboxFile]:
        checks.required(request, "session_id")
        session_id, folder = request.session_id, _within_folder(request.path)
        await sessions.root_of(self.pool, caller.account_id, session_id)
        found = await self._find(session_id, folder) if folder else None
        if folder and not found:
            raise NotFound("folder", folder)
        if found and found.kind != "folder":
            return Page([_message(found)], "")
        # Latin-1 has a character for every byte.
        paging = Paging(request, f"files {session_id}", "")
        after = paging.after.encode("latin-1", errors="replace")
        files = await sandbox_files.list_under(
            self.pool, session_id, found.path if found else "", after, paging.size + 1
        )
        return paging.page([(path_bytes(f.path).decode("latin-1"), _message(f)) for f in files])

    async def get_file(self, request: pb.GetFileRequest, caller: Caller) -> pb.GetFileResponse:
        checks.required(request, "session_id", "path")
        account_id, path = caller.account_id, _within_folder(request.path)
        root_id = await sessions.root_of(self.pool, account_id, request.session_id)
        if not (file := await self._find(request.session_id, path)):
            raise NotFound("file", request.path)
        if file.kind != "file":
            where = f" to {_shown(file.target)[:200]!r}" if file.target else ""
            raise WrongState(f"{path[:200]!r} is a {file.kind}{where}, and not a file")
        try:
            artifact = await self._copy(account_id, root_id, file)
            [url] = await self.node.bucket.urls([key_of(account_id, artifact.id)])
        except (StorageUnavailable, Unreadable):
            raise Unavailable(_UNAVAILABLE) from None
        return pb.GetFileResponse(artifact=messages.artifact(artifact), url=url)

    async def _find(self, session_id: str, path: str) -> StoredFile | None:
        """By its path as it is shown, in which U+FFFD stands for bytes that are not UTF-8."""
        if "\ufffd" in path:
            paths = sorted(file.path for file in await sandbox_files.current(self.pool, session_id))
            path = next((each for each in paths if _shown(each) == path), path)
        return await sandbox_files.find(self.pool, session_id, path)

    async def _copy(self, account_id: str, root_id: str, file: StoredFile) -> Artifact:
        """A file is stored among others, and a URL can only be for a whole object."""
        store, name = self.node.store(account_id, root_id), plain_name(file.path)
        earlier = await artifacts.find_copy(self.pool, root_id, file.sha256, name)
        if earlier and (found := await artifacts.find_artifact(self.pool, account_id, earlier)):
            return found
        chunks = streams.read_stream(store, file.artifact_id, file.artifact_offset, file.size_bytes)
        artifact = await streams.put_file(store, chunks, name)
        if artifact.unavailable_reason == "quota_exceeded":
            raise OverLimit("the account's artifact quota has no room for a copy of this file")
        if artifact.unavailable_reason:
            raise Unavailable(_UNAVAILABLE)
        return artifact
