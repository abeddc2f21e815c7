"""The images of a request: loaded, verified and fitted, with a record of what became of each."""

import asyncio
import base64
from dataclasses import dataclass

from ..artifacts.images import BadImage, fit
from ..artifacts.store import Store, Unreadable
from ..contracts.config import ContextConfig
from ..contracts.history import Artifact, Entry, Step, ToolOutput
from ..contracts.models import InlineImage, Model
from ..isolation.shares import Shares
from ..providers.provider import Provider
from ..rules.images import newest
from ..rules.sizes import images_in

_REASONS = {"invalid_image": "type", "too_large": "size"}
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

    def __init__(self, store: Store, config: ContextConfig) -> None:
        self._store = store
        self._config = config
        self._fitted: dict[tuple[Provider, str], Routed] = {}

    async def route(
        self, context: list[Entry], model: Model, provider: Provider, plain_before: int
    ) -> dict[str, Routed]:
        limits = provider.config
        images = {i.id: i for i in newest(context, self._config, limits.image_max_count)}
        self._fitted = {key: r for key, r in self._fitted.items() if key[1] in images}
        if not images:
            return {}
        homes = {i.id: entry for entry in context for i in images_in(entry.item) if i.id in images}
        # Even a full request stays within the provider's size.
        max_bytes = min(limits.image_max_bytes, limits.image_request_bytes // max(len(images), 7))

        async def route(image: Artifact) -> Routed:
            home = homes[image.id]
            if not model.images:
                return Routed(None, ("model",))
            if home.position < plain_before:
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
            return Routed(None, (_REASONS.get(image.unavailable_reason, "missing"),))
        kept = self._fitted.get((provider, image.id))
        if kept and (not kept.image or len(kept.image.base64) * 3 // 4 <= max_bytes + 2):
            return kept
        try:
            with await _loading.take():
                data = await self._store.read(image.id)
                fitted = await fit(data, provider.config, max_bytes)
        except Unreadable as error:
            # The store may be back by the next step.
            return Routed(None, (error.reason,))
        except BadImage as bad:
            routed = Routed(None, (_REASONS.get(bad.reason, bad.reason),))
        else:
            inline = InlineImage(fitted.media_type, base64.b64encode(fitted.data).decode())
            routed = Routed(inline, fitted.changes)
        self._fitted[provider, image.id] = routed
        return routed
