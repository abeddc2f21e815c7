"""How large a prompt is: an estimate for compaction, and an upper bound for holds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from ..contracts import pb
from ..contracts.history import (
    Artifact,
    Block,
    Call,
    Compaction,
    Entry,
    Guidance,
    Item,
    Part,
    ProviderTool,
    Step,
)
from ..contracts.models import Model
from ..contracts.money import Usage
from ..contracts.text import byte_size
from .pricing import BYTES_PER_TOKEN

IMAGE_TOKENS = 1_200
IMAGE_TOKEN_ALLOWANCE = 6_000
# Roles, ids and delimiters around an item or a block.
FRAMING_BYTES = 32
# What the model is told of a file, beside its name.
_FILE_LABEL_BYTES = 256
# What chat templates add to any request, and providers to one with tools.
TEMPLATE_TOKENS = 64
TOOL_PREAMBLE_TOKENS = 600
# A fitted image has about this much at most, and parsed JSON takes about this many times its text.
_FITTED_IMAGE_BYTES = 3_750_000
_PARSED_FACTOR = 10
# The PDFs of one request, at the usual limit.
_ALL_PDFS_BYTES = 18_000_000


def _pieces(item: Item) -> Sequence[Part | Block]:
    if isinstance(item, Guidance | Compaction):
        return ()
    return item.blocks if isinstance(item, Step) else item.parts


def images_in(item: Item) -> list[Artifact]:
    return [p for p in _pieces(item) if isinstance(p, Artifact) and p.is_image]


def artifacts_in(item: Item) -> list[Artifact]:
    return [piece for piece in _pieces(item) if isinstance(piece, Artifact)]


def files_in(item: Item) -> list[Artifact]:
    """Those that have something to show the model."""
    return [p for p in artifacts_in(item) if p.text_id and not p.unavailable_reason]


class FileSize(NamedTuple):
    """What a file adds to a prompt: its text, and its pages if they are sent too."""

    text_bytes: int
    pages: int = 0

    @property
    def tokens(self) -> int:
        return tokens(self.text_bytes) + self.pages * IMAGE_TOKENS

    @property
    def bound_tokens(self) -> int:
        return self.text_bytes + self.pages * IMAGE_TOKEN_ALLOWANCE


# The files that are being sent, by their ids.
FileSizes = Mapping[str, FileSize]
NO_FILES: FileSizes = MappingProxyType({})


def _sizes_in(item: Item, files: FileSizes) -> list[FileSize]:
    return [files[file.id] for file in files_in(item) if file.id in files] if files else []


def text_bytes(item: Item) -> int:
    if isinstance(item, Guidance | Compaction):
        return FRAMING_BYTES + byte_size(item.text if isinstance(item, Guidance) else item.summary)
    size = 0
    for piece in _pieces(item):
        size += FRAMING_BYTES
        if isinstance(piece, Call):
            size += byte_size(piece.name) + byte_size(piece.arguments)
        elif isinstance(piece, ProviderTool):
            size += len(piece.opaque)
        elif isinstance(piece, Artifact):
            size += 2 * FRAMING_BYTES + (_FILE_LABEL_BYTES + byte_size(piece.name)) * piece.is_file
        else:
            size += byte_size(piece.text)
    return size


def memory_bytes(agent: pb.Agent, entries: Sequence[Entry], images: Sequence[Artifact]) -> int:
    """About what an attempt keeps: its agent, its context's text, and the images and PDFs that it sends."""
    schemas = sum(len(tool.parameters_json) for tool in agent.caller_tools)
    image_bytes = sum(min(image.size_bytes, _FITTED_IMAGE_BYTES) for image in images)
    text = sum(text_bytes(entry.item) for entry in entries)
    pdf_bytes = sum(f.size_bytes for entry in entries for f in files_in(entry.item) if f.pages)
    image_bytes += min(pdf_bytes, _ALL_PDFS_BYTES)
    return agent.ByteSize() + schemas * _PARSED_FACTOR + text + image_bytes


def tokens(size_bytes: int) -> int:
    return math.ceil(size_bytes / BYTES_PER_TOKEN)


def template_tokens(model: Model) -> int:
    """The most that a chat template of the operator's adds to a prompt, beyond the usual."""
    template = model.template
    return tokens(byte_size(template.source)) + byte_size(template.prefill) if template else 0


def tool_output_bytes(configured_tokens: int, model: Model) -> int:
    """The most of a tool's output that goes into history. A small window lowers it."""
    third = (model.context_window - model.max_output_tokens) // 3
    return BYTES_PER_TOKEN * (
        min(configured_tokens, max(third, 100)) if third > 0 else configured_tokens
    )


def estimate_tokens(entries: Iterable[Entry], max_images: int, files: FileSizes = NO_FILES) -> int:
    items = [entry.item for entry in entries]
    images = min(sum(len(images_in(item)) for item in items), max_images)
    of_files = sum(size.tokens for item in items for size in _sizes_in(item, files))
    return tokens(sum(map(text_bytes, items))) + images * IMAGE_TOKENS + of_files


@dataclass(frozen=True, slots=True)
class Size:
    # What the prompt is expected to be billed as.
    expected: Usage
    bound_tokens: int

    @property
    def tokens(self) -> int:
        return self.expected.prompt_tokens


def measure(
    entries: Sequence[Entry],
    base: int,
    fixed_bytes: int,
    has_tools: bool,
    max_images: int,
    files: FileSizes = NO_FILES,
) -> Size:
    """The last count reported for a prompt with this `base`, plus what has come since."""
    new_bytes = images = 0
    new_files: list[FileSize] = []
    for entry in reversed(entries):
        item = entry.item
        images += len(images_in(item))
        if isinstance(item, Step) and item.tokens and item.base == base:
            reported, cached, overhead = item.tokens, item.cached, TEMPLATE_TOKENS
            break
        new_bytes += text_bytes(item)
        new_files += _sizes_in(item, files)
    else:
        new_bytes += fixed_bytes
        reported, cached = 0, False
        overhead = TEMPLATE_TOKENS + TOOL_PREAMBLE_TOKENS * has_tools
    images = min(images, max_images)
    new = tokens(new_bytes) + images * IMAGE_TOKENS + sum(size.tokens for size in new_files)
    expected = Usage(new, cache_read_tokens=reported) if cached else Usage(new + reported)
    # The last count may have had an older file in a smaller form, or not at all.
    all_files = (
        (size for entry in entries for size in _sizes_in(entry.item, files)) if files else ()
    )
    media = images * IMAGE_TOKEN_ALLOWANCE + sum(size.bound_tokens for size in all_files)
    return Size(expected, reported + overhead + new_bytes + media)


def looks_truncated(prompt_tokens: int, bound_tokens: int, window: int, output_cap: int) -> bool:
    """Whether Ollama's count for a prompt that could have been too long shows that it was cut.

    It drops the oldest messages until the rest just fit. If the last alone does not, it cuts that
    to two or three tokens over half of the window.
    """
    is_halved = prompt_tokens - window // 2 in (2, 3)
    is_nearly_full = prompt_tokens > window - min(output_cap, window // 8)
    return bound_tokens >= window and (is_nearly_full or is_halved)
