"""Named notes, which outlive sessions. A workspace has shared ones, and each user's own."""

from dataclasses import dataclass

from ..contracts import limits
from .pool import Connection
from .rows import SessionRow

# The shared notes and then the user's, which hide shared ones of the same name.
_VISIBLE = """(
    SELECT name, body, false AS is_own FROM notes WHERE (account_id, workspace) = ($1, $2)
    UNION ALL SELECT name, body, true FROM user_notes
    WHERE (account_id, workspace, user_name) = ($1, $2, $3)) AS visible"""


async def muted_names(connection: Connection, session: SessionRow) -> list[str]:
    """Delegates are bound by what the caller's session has muted."""
    query = "SELECT muted_notes FROM sessions WHERE id = $1"
    return list(await connection.fetchval(query, session.root_id))


@dataclass(frozen=True, slots=True)
class Notebook:
    """With a user, it reads theirs and the shared notes, and writes theirs. Otherwise, only shared."""

    connection: Connection
    account_id: str
    workspace: str
    user: str

    @property
    def _key(self) -> tuple[str, str, str]:
        return (self.account_id, self.workspace, self.user)

    async def names(self) -> list[str]:
        query = f"SELECT DISTINCT name FROM {_VISIBLE} ORDER BY name"
        return [row["name"] for row in await self.connection.fetch(query, *self._key)]

    async def read(self, names: list[str]) -> dict[str, str]:
        query = f"SELECT name, body FROM {_VISIBLE} WHERE name = ANY($4) ORDER BY is_own"
        rows = await self.connection.fetch(query, *self._key, names)
        return {name: body.decode() for name, body in rows}

    async def write(self, name: str, text: str) -> bool:
        """Empty text deletes the note. Returns False if its owner has no room for another."""
        table, columns = "notes", ["account_id", "workspace"]
        if self.user:
            table, columns = "user_notes", [*columns, "user_name"]
        key = self._key[: len(columns)]
        places = ", ".join(f"${number}" for number in range(1, len(key) + 1))
        owned = f"{table} WHERE ({', '.join(columns)}) = ({places})"
        connection, name_at = self.connection, len(key) + 1
        lock = "SELECT pg_advisory_xact_lock(hashtextextended($1, 0))"
        await connection.execute(lock, " ".join(("notes", *key)))
        await connection.execute(f"DELETE FROM {owned} AND name = ${name_at}", *key, name)
        if not text:
            return True
        if await connection.fetchval(f"SELECT count(*) FROM {owned}", *key) >= limits.NOTES:
            return False
        await connection.execute(
            f"""INSERT INTO {table} ({", ".join(columns)}, name, body)
                VALUES ({places}, ${name_at}, ${name_at + 1})""",
            *(*key, name, text.encode()),
        )
        return True
