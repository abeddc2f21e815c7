"""Checking and changing the keys under which credentials are encrypted."""

from dataclasses import dataclass, field

from ..contracts.errors import SetupError
from ..contracts.settings import Settings
from ..credentials.sealing import KEY_ID_BYTES, SecretKeys, Unreadable
from ..db.database import open_database
from ..db.pool import Reader
from ..db.queries import credentials
from ..db.queries.credentials import Slot


@dataclass(slots=True)
class Reencrypted:
    changed: int = 0
    # Each with the reason. They are left as they are.
    unreadable: list[tuple[Slot, str]] = field(default_factory=list)


async def reencrypt(settings: Settings) -> Reencrypted:
    """Under the newest key. It is safe beside running workers, and to repeat."""
    if not (keys := SecretKeys(settings)).ids:
        raise SetupError("TURNGATE_SECRET_KEYS is not set")
    result, after = Reencrypted(), Slot("", "", "")
    async with open_database(settings) as database:
        while page := await credentials.of_all(database.pool, after, 200):
            for slot in (row.slot for row in page if not row.sealed.startswith(keys.ids[0])):
                try:
                    result.changed += await _reencrypt_one(database.pool, keys, slot)
                except Unreadable as error:
                    result.unreadable.append((slot, str(error)))
            after = page[-1].slot
    return result


async def _reencrypt_one(reader: Reader, keys: SecretKeys, slot: Slot) -> bool:
    while row := await credentials.find(reader, slot):
        if await credentials.reseal(reader, row, keys.seal(slot, keys.open(slot, row.sealed))):
            return True
    return False


async def check(settings: Settings) -> str:
    keys = SecretKeys(settings)
    async with open_database(settings) as database:
        counts = await credentials.count_by_prefix(database.pool, KEY_ID_BYTES)
    if lost := sum(count for key_id, count in counts.items() if key_id not in keys.ids):
        raise SetupError(f"{lost} credentials need a key that is not in TURNGATE_SECRET_KEYS")
    if not keys.ids:
        return "none is set, so PutCredential is refused"
    older = sum(counts.get(key_id, 0) for key_id in keys.ids[1:])
    return f"{counts.get(keys.ids[0], 0)} credentials are under the newest, and {older} under older ones"
