"""The demo's tools."""

import io

from PIL import Image as Picture
from PIL import ImageDraw

from turngate.tools import Image


def forecast(city: str) -> str:
    """Get today's weather in a city. The figures are made up."""
    return f"{city}: 14 C, rain in the morning, clearing later."


def screenshot() -> Image:
    """Take a screenshot of the weather page."""
    page = Picture.new("RGB", (480, 160), "white")
    ImageDraw.Draw(page).text((24, 56), "14 C, rain", fill="navy", font_size=40)
    page.save(data := io.BytesIO(), "PNG")
    return Image(data.getvalue())
