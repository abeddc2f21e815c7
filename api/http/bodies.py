"""Reading JSON bodies, and the files that they carry."""

import hashlib
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from ...contracts import limits, pb
from ...contracts.errors import Invalid
from ...contracts.text import decoded, from_base64
from .errors import too_large

Json = dict[str, Any]
M = TypeVar("M", bound=BaseModel)
_HASH: "web.RequestKey[hashlib._Hash]" = web.RequestKey("hash")
_TOO_MANY_BYTES = f"a request may have {limits.REQUEST_BYTES} bytes at most"


def expected_bytes(request: web.Request) -> int:
    """The most that the body can have. Refuses one that declares too much."""
    if (request.content_length or 0) > limits.REQUEST_BYTES:
        raise too_large(_TOO_MANY_BYTES)
    is_known = request.content_length is not None and "content-encoding" not in request.headers
    return (request.content_length or 0) if is_known else limits.REQUEST_BYTES


async def read(request: web.Request) -> bytes:
    body = bytearray()
    async for chunk in _chunks(request):
        body += chunk
    return bytes(body)


async def digest(request: web.Request) -> bytes:
    """Of the whole body. What has not been read yet is read now, and not kept."""
    async for _ in _chunks(request):
        pass
    return request[_HASH].digest()


async def _chunks(request: web.Request) -> AsyncIterator[bytes]:
    hashed, size = request.setdefault(_HASH, hashlib.sha256()), 0
    try:
        async for chunk in request.content.iter_any():
            if (size := size + len(chunk)) > limits.REQUEST_BYTES:
                raise too_large(_TOO_MANY_BYTES)
            hashed.update(chunk)
            yield chunk
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Invalid("body", "is cut off, or is not encoded as its headers say") from None


def parse(data: bytes) -> Json:
    try:
        text = decoded(data) or "{}"
        if _count_marks(text) > limits.REQUEST_VALUES:
            _check_value_count(text)
        body = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise Invalid("body", f"is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Invalid("body", "must be a JSON object")
    return body


def _count_marks(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _check_value_count(text: str) -> None:
    """Parsed, a body of nothing but empty objects would take thirty times its size."""
    # With escapes gone, every second piece between quotes is outside the strings.
    bare = text.replace("\\\\", "").replace('\\"', "")
    has_few_strings = bare.count('"') <= 4 * limits.REQUEST_VALUES
    if not has_few_strings or _count_marks("".join(bare.split('"')[::2])) > limits.REQUEST_VALUES:
        raise too_large(f"a request may have {limits.REQUEST_VALUES} JSON values at most")


def validated(model: type[M], given: object, field: str = "") -> M:
    """A null counts as left out, as it does at OpenAI."""
    if not isinstance(given, dict):
        raise Invalid(field, "must be an object")
    try:
        return model.model_validate({k: v for k, v in given.items() if v is not None}, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        path = "".join(
            f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"]
        )
        why = "is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise Invalid(f"{field}{path}".lstrip("."), why.removeprefix("Value error, ")) from None


def inline_file(field: str, url: object, name: object = None) -> pb.Part:
    """From a `data:` URL. No other is ever fetched."""
    if not isinstance(url, str) or url[:5].lower() != "data:":
        raise Invalid(field, "must be a data: URL, because URLs are never fetched")
    header, _, payload = url[5:].partition(",")
    data = _unquoted(field, payload) if "%" in payload else payload.encode()
    if header.lower().endswith(";base64"):
        try:
            data = from_base64(data)
        except ValueError:
            raise Invalid(field, "is not valid base64") from None
    return pb.Part(blob=pb.Blob(data=data, name=name if isinstance(name, str) else ""))


def _unquoted(field: str, text: str) -> bytes:
    """`urllib` takes a second and 200 MB for each million escapes, so a codec reads them instead."""
    escaped = text.encode().replace(b"\\", b"\\\\").replace(b"%", b"\\x")
    try:
        return escaped.decode("unicode_escape").encode("latin-1")
    except UnicodeDecodeError:
        raise Invalid(field, "has a % that two hex digits do not follow") from None
