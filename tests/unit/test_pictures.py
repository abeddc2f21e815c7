"""A model sees an image as a person would, even if its vendor reads only the raw pixels."""

import io
import struct
import zlib

import pytest
from PIL import ExifTags, Image, ImageChops, ImageCms

from support.tools import picture
from turngate.artifacts import images
from turngate.artifacts.images import fit
from turngate.contracts.config import ProviderConfig

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
BLACK, GREY, WHITE = (0, 0, 0), (128, 128, 128), (255, 255, 255)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def encoded(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def quarters(mode, colours, size=(80, 40)):
    """Four blocks of colour, in reading order."""
    image = Image.new(mode, (2, 2))
    image.putdata(colours)
    return image.resize(size, Image.Resampling.NEAREST)


async def fitted(data, max_side=2000):
    provider = ProviderConfig(
        api="anthropic", base_url="http://127.0.0.1:9", image_max_side=max_side
    )
    return await fit(data, provider, 3_000_000)


def assert_shows(data, colours):
    image = Image.open(io.BytesIO(data))
    assert image.mode in ("1", "L", "RGB")
    assert not {"exif", "icc_profile", "transparency", "gamma"} & image.info.keys()
    spots = [(image.width * x // 4, image.height * y // 4) for y in (1, 3) for x in (1, 3)]
    seen = [channel for spot in spots for channel in image.convert("RGB").getpixel(spot)]
    assert seen == pytest.approx([channel for colour in colours for channel in colour], abs=12)
    return image


# The stored quarters that appear top left, top right, bottom left and bottom right.
UPRIGHT = {1: "0123", 2: "1032", 3: "3210", 4: "2301", 5: "0213", 6: "2031", 7: "3120", 8: "1302"}


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG"])
@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("side", [80, 64])
async def test_an_image_arrives_upright(format, orientation, side):
    colours = [RED, GREEN, BLUE, WHITE]
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encoded(quarters("RGB", colours), format, exif=exif, quality=95)
    got = await fitted(data, side)
    if (orientation, side) == (1, 80):
        assert (got.data, got.changes) == (data, ())
    else:
        image = assert_shows(got.data, [colours[int(n)] for n in UPRIGHT[orientation]])
        assert image.size == ((side, side // 2) if orientation < 5 else (side // 2, side))
        assert image.format == ("JPEG" if format == "JPEG" else "PNG")


def raw_png(depth, colour_type, pixels, **chunks):
    """Four quarters in a form that Pillow cannot write. A pixel is a tuple of samples."""

    def row(left, right):
        bits = "".join(f"{sample:0{depth}b}" for sample in left * 40 + right * 40)
        return b"\0" + int(bits, 2).to_bytes(len(bits) // 8)

    chunks = {
        "IHDR": struct.pack(">IIBBBBB", 80, 40, depth, colour_type, 0, 0, 0),
        **chunks,
        "IDAT": zlib.compress(row(*pixels[:2]) * 20 + row(*pixels[2:]) * 20),
        "IEND": b"",
    }
    tagged = [name.encode() + body for name, body in chunks.items()]
    framed = [(len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in tagged]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def frames(format, **options):
    first, second = quarters("RGB", [RED, GREEN, BLUE, WHITE]), quarters("RGB", [GREY] * 4)
    return encoded(first, format, save_all=True, append_images=[second], **options)


def with_red_and_blue_swapped(profile):
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


def linear_grey_profile():
    header = SRGB[4:16] + b"GRAY" + SRGB[20:128]
    tags = struct.pack(">I4sII", 1, b"kTRC", 144, 12)
    return (156).to_bytes(4) + header + tags + b"curv" + bytes(8)


def ycck_jpeg(inks):
    """Pillow writes only CMYK, so it is given YCCK samples, and the marker is changed afterwards."""
    *colour, black = quarters("CMYK", inks).split()
    samples = map(ImageChops.invert, Image.merge("RGB", colour).convert("YCbCr").split())
    data = bytearray(encoded(Image.merge("CMYK", [*samples, black]), "JPEG", quality=95))
    data[data.index(b"Adobe") + 11] = 2
    return bytes(data)


COLOURS = [RED, GREEN, BLUE, WHITE]
GREYS = [(0,), (0x8080,), (0xFFFF,), (0x0101,)]
DEEP = [(0xFF00, 0, 0), (0, 0xFF00, 0), (0, 0, 0xFF00), (0x8080,) * 3]
INKS = [(0, 255, 255, 0), (255, 0, 255, 0), (0, 0, 0, 255), (0, 0, 0, 0)]
FORMATS = {
    "1-bit": (raw_png(1, 0, [(0,), (1,), (1,), (0,)]), [BLACK, WHITE, WHITE, BLACK]),
    "2-bit grey with a key": (
        raw_png(2, 0, [(0,), (1,), (3,), (2,)], tRNS=b"\0\1"),
        [BLACK, WHITE, WHITE, (170,) * 3],
    ),
    "16-bit grey": (raw_png(16, 0, GREYS), [BLACK, GREY, WHITE, BLACK]),
    "16-bit grey with a key": (raw_png(16, 0, GREYS, tRNS=b"\1\1"), [BLACK, GREY, WHITE, WHITE]),
    "16-bit grey and alpha": (
        raw_png(16, 4, [(0, 0xFFFF), (0x8080, 0xFFFF), (0, 0), (0, 0x8080)]),
        [BLACK, GREY, WHITE, GREY],
    ),
    "16-bit RGB": (raw_png(16, 2, DEEP), [RED, GREEN, BLUE, GREY]),
    "16-bit RGB with a key": (
        raw_png(16, 2, DEEP, tRNS=struct.pack(">3H", *DEEP[0])),
        [WHITE, GREEN, BLUE, GREY],
    ),
    "RGB with a key": (
        encoded(quarters("RGB", [RED, GREEN, BLUE, BLACK]), transparency=BLACK),
        COLOURS,
    ),
    "palette with alphas": (
        raw_png(2, 3, [(0,), (1,), (2,), (2,)], PLTE=bytes(BLACK * 2 + RED), tRNS=b"\0\x80"),
        [WHITE, GREY, RED, RED],
    ),
    "GIF with a key": (
        encoded(quarters("L", [0, 128, 7, 7]), "GIF", transparency=7),
        [BLACK, GREY, WHITE, WHITE],
    ),
    "black on transparent": (
        encoded(quarters("LA", [(0, 255), (0, 0), (0, 0), (0, 128)])),
        [BLACK, WHITE, WHITE, GREY],
    ),
    "white on transparent": (
        encoded(quarters("RGBA", [(*WHITE, 255)] + [(*WHITE, 0)] * 3)),
        [WHITE, BLACK, BLACK, BLACK],
    ),
    "CMYK": (encoded(quarters("CMYK", INKS), "JPEG", quality=95), [RED, GREEN, BLACK, WHITE]),
    "YCCK": (ycck_jpeg(INKS), [RED, GREEN, BLACK, WHITE]),
    "grey profile": (
        encoded(quarters("L", [0, 56, 255, 56]), icc_profile=linear_grey_profile()),
        [BLACK, GREY, WHITE, GREY],
    ),
    "colour profile": (
        encoded(quarters("RGB", COLOURS), icc_profile=with_red_and_blue_swapped(SRGB)),
        [BLUE, GREEN, RED, WHITE],
    ),
    "linear gamma": (
        raw_png(8, 0, [(0,), (56,), (255,), (56,)], gAMA=(100_000).to_bytes(4)),
        [BLACK, GREY, WHITE, GREY],
    ),
    "MPO": (frames("MPO", quality=95), COLOURS),
    "animated GIF": (frames("GIF"), COLOURS),
    "animated WebP": (frames("WEBP", lossless=True), COLOURS),
    "animated PNG": (frames("PNG"), COLOURS),
    "animated PNG with a stand-in": (frames("PNG", default_image=True), [GREY] * 4),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("side", [80, 64])
async def test_every_pixel_format_keeps_its_picture(name, side):
    data, colours = FORMATS[name]
    assert assert_shows((await fitted(data, side)).data, colours).size == (side, side // 2)


@pytest.mark.parametrize(("size", "scaled"), [((90_000, 2), (2000, 1)), ((1, 5000), (1, 2000))])
async def test_a_sliver_keeps_a_pixel(size, scaled):
    got = await fitted(encoded(Image.new("RGBA", size, RED)))
    assert assert_shows(got.data, [RED] * 4).size == scaled


@pytest.mark.parametrize(
    "data",
    [
        encoded(quarters("RGB", COLOURS).convert("RGBA")),
        encoded(quarters("RGB", COLOURS), icc_profile=SRGB),
        encoded(quarters("RGB", COLOURS), "JPEG", icc_profile=b"broken"),
        encoded(quarters("RGB", COLOURS), "WEBP", exif=b"Exif\0\0broken"),
        raw_png(8, 0, [(9,)] * 4, gAMA=(45_455).to_bytes(4)),
    ],
    ids=["opaque alpha", "sRGB", "broken profile", "broken EXIF", "usual gamma"],
)
async def test_what_makes_no_visible_difference_passes_untouched_and_still_scales(data):
    assert (await fitted(data)).data == data
    assert Image.open(io.BytesIO((await fitted(data, 64)).data)).size == (64, 32)


async def test_images_are_checked_by_their_bytes_and_shrunk_to_a_size():
    Image.new("1", (8001, 8000)).save(vast := io.BytesIO(), "PNG")
    bad = {
        picture(noise=True)[:500]: "invalid_image",
        picture(format="BMP"): "invalid_image",
        vast.getvalue(): "too_large",
        picture() + bytes(32 * 2**20): "too_large",
    }
    for data, reason in bad.items():
        with pytest.raises(images.BadImage) as caught:
            await images.media_type_of(data)
        assert caught.value.reason == reason
    provider = ProviderConfig(api="anthropic", base_url="http://127.0.0.1:9")
    fitted = await images.fit(picture(600, 400, noise=True), provider, 50_000)
    assert (len(fitted.data) <= 50_000, fitted.changes) == (True, ("scaled", "converted"))
