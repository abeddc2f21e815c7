"""Files for the tests."""

import io
import zlib

import aiohttp
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject
from yarl import URL


def _dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{k}"): NameObject(v) if isinstance(v, str) else v
            for k, v in entries.items()
        }
    )


def _with_pages(contents, **stream):
    writer, font = PdfWriter(), _dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for content in contents:
        page, drawing = writer.add_blank_page(600, 800), StreamObject()
        drawing.update(_dictionary(**stream))
        drawing.set_data(content)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F=font))
        page.replace_contents(drawing)
    return writer


def _saved(writer):
    writer.write(data := io.BytesIO())
    return data.getvalue()


def pdf(*pages, password=None):
    """With an empty password it opens, but is encrypted."""
    writer = _with_pages(b"BT /F 12 Tf 20 700 Td (%b) Tj ET" % text.encode() for text in pages)
    if password is not None:
        writer.encrypt(password, "the owner's")
    return _saved(writer)


def pdf_bomb():
    """A small file whose one page draws for a very long time."""
    drawing = zlib.compress(b"BT /F 1 Tf (a) Tj ET " * 5_000_000)
    return _saved(_with_pages([drawing], Filter="/FlateDecode"))


async def download(app, artifact_id):
    """Its headers and its bytes."""
    url = (await app.call("GetArtifact", artifact_id=artifact_id)).url
    async with aiohttp.ClientSession() as http, http.get(URL(url, encoded=True)) as response:
        assert response.status == 200
        return response, await response.read()
