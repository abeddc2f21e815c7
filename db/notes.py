"""Named notes, which belong to a workspace and outlive its sessions."""

from ..contracts import limits
from .rows import SessionRow
from .transaction import Transaction


async def muted_names(tx: Transaction, session: SessionRow) -> list[str]:
    """Delegates are bound by what the caller's session has muted."""
    query = "SELECT muted_notes FROM sessions WHERE id = $1"
    return list(await tx.connection.fetchval(query, session.root_id))


async def note_names(tx: Transaction, session: SessionRow) -> list[str]:
    query = "SELECT name FROM notes WHERE (account_id, workspace) = ($1, $2) ORDER BY name"
    return [
        row[0] for row in await tx.connection.fetch(query, session.account_id, session.workspace)
    ]


async def read_notes(tx: Transaction, session: SessionRow, names: list[str]) -> dict[str, str]:
    rows = await tx.connection.fetch(
        "SELECT name, body FROM notes WHERE (account_id, workspace) = ($1, $2) AND name = ANY($3)",
        *(session.account_id, session.workspace, names),
    )
    return {name: body.decode() for name, body in rows}


async def write_note(tx: Transaction, session: SessionRow, name: str, text: str) -> bool:
    """Empty text deletes the note. Returns False if the workspace has no room for another."""
    key = (session.account_id, session.workspace, name)
    await tx.connection.execute(
        "SELECT pg_advisory_xact_lock(hashtextextended('notes ' || $1 || ' ' || $2, 0))", *key[:2]
    )
    await tx.connection.execute(
        "DELETE FROM notes WHERE (account_id, workspace, name) = ($1, $2, $3)", *key
    )
    if text:
        if len(await note_names(tx, session)) >= limits.NOTES:
            return False
        await tx.connection.execute(
            "INSERT INTO notes VALUES ($1, $2, $3, $4)", *key, text.encode()
        )
    return True
