"""Named notes, which outlive sessions. A workspace has shared ones, and each user's own."""

from typing import NamedTuple

from .. import statements
from ..locks import lock_name
from ..pool import Connection, Reader
from ..schema import notes, user_notes
from ..statements import Write

_VISIBLE = """(
    SELECT name, body, false AS is_users FROM notes WHERE (account_id, workspace) = ($1, $2)
    UNION ALL SELECT name, body, true FROM user_notes
    WHERE (account_id, workspace, user_name) = ($1, $2, $3)) AS visible"""


class Notebook(NamedTuple):
    """With a user, it reads theirs and the shared notes, and writes theirs. Otherwise, only shared."""

    account_id: str
    workspace: str
    user: str


async def names(reader: Reader, notebook: Notebook) -> list[tuple[str, bool]]:
    """In order, each with whether the note is this notebook's to change."""
    query = f"SELECT name, is_users = ($3 <> '') AS is_own FROM {_VISIBLE} ORDER BY name"
    return [(row["name"], row["is_own"]) for row in await reader.fetch(query, *notebook)]


async def lock_names(connection: Connection, notebook: Notebook) -> list[tuple[str, bool]]:
    owner = notebook if notebook.user else (notebook.account_id, notebook.workspace)
    await lock_name(connection, " ".join(("notes", *owner)))
    return await names(connection, notebook)


async def texts(reader: Reader, notebook: Notebook, wanted: tuple[str, ...]) -> dict[str, str]:
    """A user's note hides a shared one of the same name."""
    query = f"SELECT name, body FROM {_VISIBLE} WHERE name = ANY($4) ORDER BY is_users"
    return {r["name"]: r["body"].decode() for r in await reader.fetch(query, *notebook, wanted)}


async def list_own(
    reader: Reader, notebook: Notebook, after: str, count: int
) -> list[tuple[str, str]]:
    """The names and texts of the notes that are this notebook's to change."""
    rows = await reader.fetch(
        f"SELECT name, body FROM {_VISIBLE} WHERE is_users = ($3 <> '') AND name > $4 ORDER BY name LIMIT $5",
        *(*notebook, after, count),
    )
    return [(row["name"], row["body"].decode()) for row in rows]


def put(notebook: Notebook, name: str, text: str) -> Write:
    """Empty text deletes the note."""
    table, key = (
        notes,
        {"account_id": notebook.account_id, "workspace": notebook.workspace, "name": name},
    )
    if notebook.user:
        table, key = user_notes, key | {"user_name": notebook.user}
    return (
        statements.upsert(table, key, body=text.encode())
        if text
        else statements.delete(table, **key)
    )
