"""Checking images, and fitting them to a provider's limits. Decoding is done in a helper process."""

import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from ..contracts import limits
from ..contracts.config import ProviderConfig
from ..contracts.errors import TooCostly
from ..isolation import helpers
from .pictures import Picture

T = TypeVar("T")

_TYPES = {"PNG": "image/png", "JPEG": "image/jpeg", "WEBP": "image/webp", "GIF": "image/gif"}
_DECODING_BYTES = 340 * 10**6
# Our own limit on pixels is lower than the one that Pillow warns of.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(Exception):
    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(reason, problem)
        self.reason = reason
        self.problem = problem

    def __str__(self) -> str:
        return self.problem


@dataclass(frozen=True, slots=True)
class Fitted:
    media_type: str
    data: bytes
    changes: tuple[str, ...] = ()


def _most_pixels(image: Image.Image) -> int:
    """What a helper has memory for. The decoder would report a lack of it as a broken file."""
    if isinstance(image, JpegImageFile) and image.info.get("progressive"):
        # Beside the pixels, it keeps two bytes for each sample.
        samples = [across * down for _, across, down, _ in image.layer]
        return int(_DECODING_BYTES / (4 + 2 * sum(samples) / max(samples)))
    return limits.IMAGE_PIXELS


def _webp_pixels(data: bytes) -> int:
    """From the header, since Pillow takes the memory for a WebP as it opens it. Zero for others."""

    def number(start: int, end: int) -> int:
        return int.from_bytes(data[start:end], "little")

    match data[8:16]:
        case b"WEBPVP8X":
            return (number(24, 27) + 1) * (number(27, 30) + 1)
        case b"WEBPVP8L":
            return (number(21, 25) % 2**14 + 1) * ((number(21, 25) >> 14) % 2**14 + 1)
        case b"WEBPVP8 ":
            return (number(26, 28) % 2**14) * (number(28, 30) % 2**14)
    return 0


def _decode(data: bytes) -> tuple[Image.Image, str]:
    most = limits.IMAGE_PIXELS
    try:
        if _webp_pixels(data) > limits.WEBP_PIXELS:
            most = limits.WEBP_PIXELS
            raise Image.DecompressionBombError
        image = Image.open(io.BytesIO(data), formats=list(_TYPES))
        if image.width * image.height > (most := min(most, _most_pixels(image))):
            raise Image.DecompressionBombError
        image.load()
    except Image.DecompressionBombError:
        raise BadImage(
            "too_large", f"an image of its kind may have {most} pixels at most"
        ) from None
    except MemoryError:
        raise
    except Exception:
        # Pillow's decoders raise whatever the broken bytes lead them to.
        raise BadImage("invalid_image", "not a whole PNG, JPEG, WebP or GIF image") from None
    # Cameras write JPEGs with more than one picture, which Pillow calls MPO.
    return image, _TYPES.get(image.format or "", "image/jpeg")


def _fit(data: bytes, provider: ProviderConfig, max_bytes: int) -> Fitted:
    image, media_type = _decode(data)
    try:
        return _transform(image, Fitted(media_type, data), provider, max_bytes)
    except (BadImage, MemoryError):
        raise
    except Exception:
        raise BadImage("invalid_image", "its later frames or its metadata are broken") from None


def _transform(
    image: Image.Image, given: Fitted, provider: ProviderConfig, max_bytes: int
) -> Fitted:
    picture = Picture(image, given.data)
    is_plain = picture.is_plain()
    original_side = max(image.size)
    is_small = original_side <= provider.image_max_side and len(given.data) <= max_bytes
    if is_plain and is_small and given.media_type in provider.image_types:
        return given
    # A photograph stays a JPEG, which is far smaller. Anything else stays sharp if it can.
    preferred = ("JPEG", "PNG") if given.media_type == "image/jpeg" else ("PNG", "JPEG")
    formats = [name for name in preferred if _TYPES[name] in provider.image_types]
    if not formats:
        raise BadImage("type", "the provider takes neither PNG nor JPEG")
    side = min(original_side, provider.image_max_side)
    shown = picture.render(side)
    while True:
        for name in formats:
            shown.save(encoded := io.BytesIO(), name, quality=85)
            if encoded.tell() <= max_bytes:
                is_scaled = side < original_side
                is_only_scaled = is_scaled and is_plain and _TYPES[name] == given.media_type
                changes = ("scaled",) * is_scaled + ("converted",) * (not is_only_scaled)
                return Fitted(_TYPES[name], encoded.getvalue(), changes)
        if (side := side * 2 // 3) < 64:
            raise BadImage("size", "the image cannot be made small enough")
        shown.thumbnail((side, side))


def _media_type(data: bytes) -> str:
    return _decode(data)[1]


async def _in_helper(work: Callable[..., T], data: bytes, *more: object) -> T:
    if len(data) > limits.IMAGE_BYTES:
        raise BadImage("too_large", f"an image may have {limits.IMAGE_BYTES} bytes at most")
    try:
        return await helpers.run(work, data, *more, cpu_seconds=limits.IMAGE_SECONDS)
    except TooCostly as error:
        raise BadImage("too_large", f"the image is too large to decode: {error}") from None


async def media_type_of(data: bytes) -> str:
    """By the bytes, whatever was declared. Raises BadImage."""
    return await _in_helper(_media_type, data)


async def fit(data: bytes, provider: ProviderConfig, max_bytes: int) -> Fitted:
    """Raises BadImage."""
    return await _in_helper(_fit, data, provider, max_bytes)
