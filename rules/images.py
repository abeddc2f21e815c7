"""Which images a request carries."""

from collections.abc import Callable, Sequence

from ..contracts.config import ContextConfig
from ..contracts.history import Artifact, Entry, Item, Step
from .sizes import images_in


def usual_count(config: ContextConfig, provider_max: int) -> int:
    """The most that are sent, unless more than that arrive between two steps."""
    return min(config.images_kept + config.images_batch - 1, provider_max)


def newest(
    entries: Sequence[Entry],
    config: ContextConfig,
    provider_max: int,
    found_in: Callable[[Item], list[Artifact]] = images_in,
) -> list[Artifact]:
    """The images, or files, that are not evicted, oldest first. None is evicted before it has been shown.

    The cut moves a batch at a time, so that the prompt's prefix is stable in between.
    """
    images: list[Artifact] = []
    shown = 0
    for entry in entries:
        if isinstance(entry.item, Step):
            shown = len(images)
        images += found_in(entry.item)
    batches = max(len(images) - config.images_kept, 0) // config.images_batch
    return images[max(min(batches * config.images_batch, shown), len(images) - provider_max) :]
