"""The images of a request: loaded, verified and fitted, with a record of what became of each."""

import asyncio
import base64
from dataclasses import dataclass

from ..artifacts.images import BadImage, fit
from ..artifacts.store import Unreadable
from ..contracts import pb
from ..contracts.history import Artifact, Step, ToolOutput
from ..contracts.models import InlineImage
from ..contracts.turns import ContextState
from ..db.rows import TurnRow
from ..db.transaction import Transaction
from ..isolation.shares import Shares
from ..providers.provider import Provider
from ..rules.images import newest
from ..rules.sizes import images_in
from .turn import ClaimedTurn

_RECEIPT_REASONS = {"invalid_image": "type", "too_large": "size"}
# An original is read only when a helper process is about to be free for it.
_loading = Shares(each=2)


@dataclass(frozen=True, slots=True)
class Routed:
    # None if it is withheld.
    image: InlineImage | None
    # How it was transformed, or why it is withheld.
    reasons: tuple[str, ...] = ()

    @property
    def record(self) -> str:
        route = "withheld" if not self.image else "transformed" if self.reasons else "native"
        return f"{route}:{','.join(self.reasons)}"


class ImageSupply:
    """Keeps only the images that are being sent, so memory stays flat however long the turn."""

    def __init__(self, turn: ClaimedTurn) -> None:
        self._turn = turn
        self._fitted: dict[tuple[Provider, str], Routed] = {}

    async def route(self, provider: Provider, state: ContextState) -> dict[str, Routed]:
        turn, limits = self._turn, provider.config
        images = {
            i.id: i
            for i in newest(turn.context, turn.runtime.config.context, limits.image_max_count)
        }
        self._fitted = {key: r for key, r in self._fitted.items() if key[1] in images}
        if not images:
            return {}
        homes = {
            i.id: entry for entry in turn.context for i in images_in(entry.item) if i.id in images
        }
        # Even a full request stays within the provider's size.
        max_bytes = min(limits.image_max_bytes, limits.image_request_bytes // max(len(images), 7))

        async def route(image: Artifact) -> Routed:
            home = homes[image.id]
            if not turn.model.images:
                return Routed(None, ("model",))
            if home.position < state.plain_before:
                return Routed(None, ("rejected",))
            routed = await self._load(provider, image, max_bytes)
            is_moved = isinstance(home.item, Step) or (
                isinstance(home.item, ToolOutput) and provider.moves_tool_images
            )
            return Routed(
                routed.image, routed.reasons + ("moved",) * bool(is_moved and routed.image)
            )

        return dict(zip(images, await asyncio.gather(*map(route, images.values())), strict=True))

    async def _load(self, provider: Provider, image: Artifact, max_bytes: int) -> Routed:
        if image.unavailable_reason:
            return Routed(None, (_RECEIPT_REASONS.get(image.unavailable_reason, "missing"),))
        kept = self._fitted.get((provider, image.id))
        if kept and (not kept.image or len(kept.image.base64) * 3 // 4 <= max_bytes + 2):
            return kept
        try:
            with await _loading.take():
                data = await self._turn.store.read(image.id)
                fitted = await fit(data, provider.config, max_bytes)
        except Unreadable as error:
            # The store may be back by the next step.
            return Routed(None, (error.reason,))
        except BadImage as bad:
            routed = Routed(None, (_RECEIPT_REASONS.get(bad.reason, bad.reason),))
        else:
            inline = InlineImage(fitted.media_type, base64.b64encode(fitted.data).decode())
            routed = Routed(inline, fitted.changes)
        self._fitted[provider, image.id] = routed
        return routed


def record_routes(tx: Transaction, turn: TurnRow, routes: dict[str, Routed]) -> None:
    """Publish each route that differs from the last one recorded."""
    state = tx.session_of(turn).context
    now = {image_id: routed.record for image_id, routed in routes.items()}
    gone = [i for i, record in state.routes.items() if not record.startswith("withheld")]
    for image_id, record in (dict.fromkeys(gone, "withheld:evicted") | now).items():
        if state.routes.get(image_id) != record:
            route, _, reason = record.partition(":")
            routed = pb.ImageRouted(artifact_id=image_id, reason=reason)
            routed.route = pb.ImageRoute.Value(f"IMAGE_ROUTE_{route.upper()}")
            tx.emit(turn, pb.Event(image_routed=routed))
    state.routes = now
