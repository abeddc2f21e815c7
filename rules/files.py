"""Which files a request carries, in which form, and what the model is told of each."""

import json
from collections import Counter
from collections.abc import Sequence

from ..contracts import limits
from ..contracts.config import ContextConfig, ProviderConfig
from ..contracts.history import Artifact, Entry
from ..contracts.models import Model
from . import images
from .pricing import BYTES_PER_TOKEN
from .sizes import FileSize, files_in

# Up to this many files, one more does not change how much of the others' text is shown.
_USUAL_COUNT = 4


def plan(
    entries: Sequence[Entry],
    config: ContextConfig,
    model: Model,
    provider: ProviderConfig,
    *,
    room_tokens: int,
    text_cap: int,
    plain_before: int,
) -> dict[str, FileSize]:
    """The files that are not evicted. Together they get `room_tokens` at most.

    Each has a share of that for its text. With what is left, the newest PDFs go as they are, as
    far as they fit the provider's limits on a request.
    """
    kept = {file.id: file for file in images.newest(entries, config, limits.PARTS, files_in)}
    homes = [(file.id, e.position) for e in entries for file in files_in(e.item) if file.id in kept]
    # An input can name a file again, and it is then shown again.
    copies = Counter(file_id for file_id, _ in homes)
    share = min(text_cap, room_tokens * BYTES_PER_TOKEN // max(len(homes), _USUAL_COUNT))
    sizes = {file.id: FileSize(min(file.text_bytes, max(share, 2))) for file in kept.values()}
    if not model.pdfs:
        return sizes
    rejected = {file_id for file_id, position in homes if position < plain_before}
    shown_images = images.newest(entries, config, provider.image_max_count)
    free_tokens = room_tokens - sum(size.tokens * copies[i] for i, size in sizes.items())
    free_pages = provider.pdf_max_pages
    free_bytes = provider.image_request_bytes
    free_bytes -= sum(min(image.size_bytes, provider.image_max_bytes) for image in shown_images)
    for file in reversed(kept.values()):
        whole, count = FileSize(file.text_bytes, file.pages), copies[file.id]
        tokens = (whole.tokens - sizes[file.id].tokens) * count
        pages, size = file.pages * count, file.size_bytes * count
        fits = tokens <= free_tokens and pages <= free_pages and size <= free_bytes
        if pages and fits and file.id not in rejected:
            sizes[file.id] = whole
            free_tokens, free_pages, free_bytes = (
                free_tokens - tokens,
                free_pages - pages,
                free_bytes - size,
            )
    return sizes


def label(file: Artifact) -> str:
    name = json.dumps(file.name, ensure_ascii=False)
    return f"File {name} ({file.media_type}, {file.size_bytes} bytes, artifact_id {file.id})"


def without_content(file: Artifact, reason: str) -> str:
    """What stands in the prompt for a file that it does not carry."""
    if cause := file.unavailable_reason or file.problem:
        return f"[{label(file)} is not shown: {cause}]"
    if not file.text_id:
        return f"[{label(file)} is stored. You cannot read files of this type.]"
    return f"[{label(file)} is not shown: {reason}. Try read_artifact for its text.]"


def shortened(head: bytes, tail: bytes, size: int) -> str:
    left_out = size - len(head) - len(tail)
    gap = f"{left_out} bytes left out; read them with read_artifact, from offset {len(head)}"
    return f"{head.decode(errors='ignore')}\n[... {gap} ...]\n{tail.decode(errors='ignore')}"
