"""Reading a credential for a call that is about to be made."""

from collections.abc import Container
from dataclasses import dataclass, field

import structlog

from ..contracts.config import ToolSource
from ..db.pool import Reader
from ..db.queries import credentials
from ..db.queries.credentials import CredentialRow, Slot
from ..isolation.secrecy import Secrets
from .oauth import RefreshFailed
from .refreshing import Refresher
from .sealing import Contents, SecretKeys, Unreadable

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Credential:
    slot: Slot
    # The id is new each time that it is put, and the version rises each time that it is refreshed.
    id: str
    version: int
    value: str = field(repr=False)
    secrets: Secrets = field(repr=False)


class Lacking(Exception):
    """Only a new credential can help. `row` is the one that is stored, and no good."""

    def __init__(self, slot: Slot, row: CredentialRow | None, problem: str) -> None:
        super().__init__(problem)
        self.slot, self.row = slot, row


class Unusable(Exception):
    """It cannot be used, and a new one would not help. The message is for the tenant."""


class Vault:
    def __init__(self, reader: Reader, keys: SecretKeys, refresher: Refresher | None) -> None:
        """Only a process that runs turns has a refresher."""
        self._reader, self.keys, self.refresher = reader, keys, refresher

    async def for_tool(
        self, slot: Slot, source: ToolSource, refused: Container[tuple[str, int]], may_renew: bool
    ) -> Credential:
        """Refreshed if it is due, or if its id and version are `refused` and it `may_renew`."""
        is_refreshed = False
        while True:
            row = await credentials.find(self._reader, slot)
            if row is None or row.kind == "provider_key":
                raise Lacking(slot, row, "is not connected")
            if row.is_revoked:
                raise Lacking(slot, row, "has expired or been revoked")
            contents, is_refused = self._open(row), (row.id, row.version) in refused
            if is_refused and not (contents.refresh_token and may_renew):
                raise Lacking(slot, row, "was refused")
            if row.has_expired and not contents.refresh_token:
                raise Lacking(slot, row, "has expired")
            if is_refused or (row.is_due and contents.refresh_token and not is_refreshed):
                assert self.refresher
                try:
                    await self.refresher.refresh(row, contents, source)
                    is_refreshed = True
                    continue
                except RefreshFailed as error:
                    if is_refused or row.has_expired:
                        raise Unusable(f"its token could not be refreshed: {error}") from None
            return _credential(row, contents)

    async def provider_key(self, account_id: str, provider: str) -> Credential:
        row = await credentials.find(self._reader, Slot(account_id, "", provider))
        if row is None or row.kind != "provider_key":
            raise Unusable("it has been deleted")
        return _credential(row, self._open(row))

    def _open(self, row: CredentialRow) -> Contents:
        try:
            return self.keys.open(row.slot, row.sealed)
        except Unreadable as error:
            log.error("a credential cannot be decrypted", credential=row.id, error=str(error))
            raise Unusable(
                "its credential cannot be decrypted; the operator's log says why"
            ) from None


def _credential(row: CredentialRow, contents: Contents) -> Credential:
    secrets = Secrets(contents.value, contents.refresh_token, contents.client_secret)
    return Credential(row.slot, row.id, row.version, contents.value, secrets)
