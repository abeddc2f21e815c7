"""What is kept of an account's users: their notes, and erasing them."""

import asyncio
import re

from ..contracts import pb
from ..contracts.errors import Invalid, NotFound
from ..db.changes import Draft
from ..db.queries import erasures, notes
from ..turns.erasure import run_batch
from ..turns.notes import write_note
from . import checks
from .access import Caller
from .handlers import Handlers
from .paging import Page, Paging

# How long EraseUser waits for its first batch, which for most users is all that there is.
_FIRST_BATCH_SECONDS = 5


def _notebook(
    request: pb.ListNotesRequest | pb.PutNoteRequest | pb.DeleteNoteRequest, caller: Caller
) -> notes.Notebook:
    return notes.Notebook(caller.account_id, request.workspace, request.user)


def _note(notebook: notes.Notebook, name: str, text: str) -> pb.Note:
    return pb.Note(workspace=notebook.workspace, user=notebook.user, name=name, text=text)


class Users(Handlers):
    async def list_notes(self, request: pb.ListNotesRequest, caller: Caller) -> Page[pb.Note]:
        notebook, paging = _notebook(request, caller), Paging(request, "notes", "")
        found = await notes.list_own(self.pool, notebook, paging.after, paging.size + 1)
        return paging.page([(name, _note(notebook, name, text)) for name, text in found])

    async def put_note(self, request: pb.PutNoteRequest, caller: Caller) -> pb.Note:
        checks.required(request, "name", "text")
        if not re.fullmatch(r"[^\x00-\x1f]{1,100}", request.name):
            raise Invalid("name", "may have 100 characters at most, and no control characters")
        note = (_notebook(request, caller), request.name, request.text)
        await self.writer.apply(lambda draft: write_note(draft, *note))
        return _note(*note)

    async def delete_note(self, request: pb.DeleteNoteRequest, caller: Caller) -> None:
        checks.required(request, "name")

        def delete(draft: Draft) -> None:
            if (request.name, True) not in write_note(
                draft, _notebook(request, caller), request.name, ""
            ):
                raise NotFound("note", request.name)

        await self.writer.apply(delete)

    async def erase_user(self, request: pb.EraseUserRequest, caller: Caller) -> pb.Erasure:
        checks.required(request, "user")
        erasure = await erasures.begin(self.pool, caller.account_id, request.user)
        batch = run_batch(self.writer, self.node.bucket, erasure)
        # If this process dies in the batch, or it fails, a worker takes the erasure up.
        first = self.node.database.background.spawn("erase", batch, account_id=erasure.account_id)
        await asyncio.wait([first], timeout=_FIRST_BATCH_SECONDS)
        return await erasures.get_erasure(self.pool, caller.account_id, request.user)

    async def get_erasure(self, request: pb.GetErasureRequest, caller: Caller) -> pb.Erasure:
        checks.required(request, "user")
        return await erasures.get_erasure(self.pool, caller.account_id, request.user)
