"""The credentials that one attempt's tools may use."""

from collections import Counter

from ..contracts.config import Config, ToolSource
from ..credentials.vault import Credential, Unusable, Vault
from ..db.patience import Patience
from ..db.queries.credentials import Slot
from ..turns.claimed import PATIENCE_SECONDS, ClaimedTurn

# Ending the attempt in an outage would cut off the calls that run beside the one that asks.
_PATIENCE = Patience(PATIENCE_SECONDS, pause_seconds=0.5)


class Keychain:
    def __init__(self, vault: Vault, config: Config, turn: ClaimedTurn) -> None:
        self._vault, self._config, self._turn = vault, config, turn
        # Ids and versions, and for each name how many of its versions in a row.
        self._refused: set[tuple[str, int]] = set()
        self._refusals: Counter[str] = Counter()

    def _source(self, name: str) -> ToolSource:
        source = self._config.credential_source(name)
        assert source
        return source

    def title(self, name: str) -> str:
        return self._source(name).display_name or name

    def why_closed(self, name: str) -> str | None:
        """Why the turn may not use this credential, whether or not there is one."""
        turn = self._turn
        if self._source(name).credential == "user":
            if not turn.row.user_name:
                return "it acts for a user, and this turn has none"
            if turn.progress.inbox.has_other_user:
                return "it acts for one user, and several have spoken in this turn"
        return turn.progress.credentials.declined.get(name)

    async def get(self, name: str) -> Credential:
        """Read for each use, so that one which is deleted stops at once. Raises Lacking or Unusable."""
        if why := self.why_closed(name):
            raise Unusable(why)
        source, row = self._source(name), self._turn.row
        slot = Slot(row.account_id, row.user_name if source.credential == "user" else "", name)
        # If a token that was refreshed after a refusal is refused too, a third would be as well.
        may_renew = self._refusals[name] < 2
        return await _PATIENCE.run(self._vault.for_tool, slot, source, self._refused, may_renew)

    def note_refusal(self, credential: Credential) -> None:
        if (refused := (credential.id, credential.version)) not in self._refused:
            self._refused.add(refused)
            self._refusals[credential.slot.name] += 1

    def note_success(self, credential: Credential) -> None:
        self._refusals.pop(credential.slot.name, None)
