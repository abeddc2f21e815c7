"""An image as a person sees it: upright, opaque, still, and in 8-bit sRGB.

A vendor may read only the raw pixels, so whatever a viewer would apply to them is applied here.
"""

import io
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageChops, ImageCms

# What each EXIF orientation needs in order to stand upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GREY_MODES = ("1", "L", "LA", "I;16")
# The offset of the bit depth in a PNG's header. Pillow does not report it.
_PNG_DEPTH_AT = 24
_SRGB_GAMMA = 1 / 2.2
# Of 255. A profile that moves no colour further than this is sRGB under another name.
_UNSEEN_SHIFT = 3
# Of 255. A drawing with nothing darker than this would vanish on a white background.
_NEARLY_WHITE = 235
_LARGE_PIXELS = 16_000_000
_BAND_PIXELS = 1_000_000


class Picture:
    def __init__(self, image: Image.Image, data: bytes) -> None:
        """`image` is `data`, decoded. Rendering changes it in place, to save memory."""
        self._image = image
        self._depth = data[_PNG_DEPTH_AT] if image.format == "PNG" else 8
        self._colour_mode = (
            "CMYK" if image.mode == "CMYK" else "L" if image.mode in _GREY_MODES else "RGB"
        )
        self._turn = _turn_of(image)
        self._to_srgb = _profile_transform(image, self._colour_mode)
        self._gamma = _unusual_gamma(image)

    def is_plain(self) -> bool:
        """Whether a reader of the raw pixels sees what a person sees."""
        return not (
            getattr(self._image, "is_animated", False)
            or self._turn is not None
            or self._depth > 8
            or self._colour_mode == "CMYK"
            or self._to_srgb
            or self._gamma
            or self._has_transparent_pixels()
        )

    def render(self, max_side: int) -> Image.Image:
        """The first frame, in RGB and without metadata. It is scaled first, to save memory."""
        if self._image.info.get("default_image"):
            # This is a stand-in for viewers that cannot play the animated PNG.
            self._image.seek(1)
        image = self._reduced(max_side)
        image.thumbnail((max_side, max_side))
        alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
        if self._to_srgb:
            image = self._to_srgb.apply(image.convert(self._colour_mode))
        image = image.convert("RGB")
        if self._gamma:
            exponent = _SRGB_GAMMA / self._gamma
            image = image.point([round(255 * (v / 255) ** exponent) for v in range(256)] * 3)
        if alpha:
            image = _on_background(image, alpha)
        image.info.clear()
        return image if self._turn is None else image.transpose(self._turn)

    def _has_transparent_pixels(self) -> bool:
        if not self._image.has_transparency_data:
            return False
        alphas = (band.getchannel("A") for _, band in self._bands(1))
        return any(alpha.getextrema() != (255, 255) for alpha in alphas)

    def _reduced(self, max_side: int) -> Image.Image:
        """In eight bits, and smaller by a whole factor if it is large and will be scaled down."""
        width, height = self._image.size
        factor = max(width, height) // max_side
        if width * height <= _LARGE_PIXELS or factor < 2:
            return self._in_eight_bits(self._image)
        # What is left for the final, smoother scaling.
        factor = max(factor // 2, 2)
        reduced: Image.Image | None = None
        for top, band in self._bands(factor):
            reduced = reduced or Image.new(band.mode, (-(-width // factor), -(-height // factor)))
            reduced.paste(band.reduce(factor), (0, top // factor))
        assert reduced
        self._image.close()
        return reduced

    def _bands(self, rows_multiple: int) -> Iterator[tuple[int, Image.Image]]:
        """The image in eight bits, a strip at a time, since a second whole copy may not fit."""
        width, height = self._image.size
        rows = max(_BAND_PIXELS // width // rows_multiple, 1) * rows_multiple
        for top in range(0, height, rows):
            band = self._image.crop((0, top, width, min(top + rows, height)))
            yield top, self._in_eight_bits(band)

    def _in_eight_bits(self, image: Image.Image) -> Image.Image:
        """In a mode that scales smoothly: L, LA, RGB, RGBA or CMYK."""
        if image.mode == "I;16":
            return _narrowed_grey(image)
        mode = self._colour_mode + "A" * image.has_transparency_data
        if image.mode == mode:
            return image
        # Pillow brings a PNG's pixels to eight bits, but not the colour that is transparent.
        key = image.info.get("transparency")
        if isinstance(key, tuple) and self._depth == 16:
            image.info["transparency"] = tuple(channel >> 8 for channel in key)
        elif isinstance(key, int) and image.mode == "L" and key < 2**self._depth:
            image.info["transparency"] = key * 255 // (2**self._depth - 1)
        converted = image.convert(mode)
        if key is not None:
            image.info["transparency"] = key
        return converted


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        # Viewers show an image whose EXIF is broken as it is stored.
        return None


def _profile_transform(image: Image.Image, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From the embedded colour profile to sRGB, if that makes a difference that one can see."""
    if not (profile := image.info.get("icc_profile")):
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB"
        )
    except ImageCms.PyCMSError:
        # Viewers ignore a profile that is broken, or that is for another kind of pixels.
        return None
    levels = range(0, 256, 51)
    colours = bytes(v for r in levels for g in levels for b in levels for v in (r, g, b))
    sample = Image.frombytes("RGB", (len(levels) ** 3, 1), colours).convert(mode)
    shifts = ImageChops.difference(transform.apply(sample), sample.convert("RGB"))
    return transform if max(shifts.tobytes()) > _UNSEEN_SHIFT else None


def _unusual_gamma(image: Image.Image) -> float | None:
    """A PNG's own gamma, which counts only where it has no colour profile."""
    gamma: float | None = image.info.get("gamma")
    if not gamma or "srgb" in image.info or image.info.get("icc_profile"):
        return None
    return gamma if abs(gamma - _SRGB_GAMMA) > 0.02 else None


def _narrowed_grey(image: Image.Image) -> Image.Image:
    """16-bit grey in eight bits. Pillow's own conversion turns every value over 255 white."""
    wide, values = image.convert("I"), range(2**16)
    grey = wide.point([value >> 8 for value in values], "L")
    if (key := grey.info.pop("transparency", None)) is None:
        return grey
    alpha = wide.point([0 if value == key else 255 for value in values], "L")
    # It is as large as the merged image, so the two are not held at once.
    del wide
    return Image.merge("LA", (grey, alpha))


def _on_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, or on black if the picture would vanish on white."""
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=alpha)
    if alpha.getbbox() and not any(flat.convert("L").histogram()[:_NEARLY_WHITE]):
        flat.paste("black", (0, 0, *flat.size))
        flat.paste(image, mask=alpha)
    return flat
