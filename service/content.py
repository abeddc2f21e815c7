"""A caller's content on its way in. If it cannot be stored it is refused, so none is lost."""

from collections.abc import Sequence

from ..artifacts.images import BadImage, media_type_of
from ..artifacts.store import Store
from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound, OverLimit, Unavailable
from ..contracts.history import Artifact, Part, Text
from ..contracts.text import byte_size
from ..db.queries.artifacts import find_artifact
from . import checks


def check_input(field: str, parts: Sequence[pb.Part]) -> None:
    if not any(part.text.strip() or part.WhichOneof("kind") != "text" for part in parts):
        raise Invalid(field, "must have some text or an image")
    if sum(byte_size(part.text) for part in parts) > limits.TEXT_BYTES:
        raise Invalid(field, f"may have {limits.TEXT_BYTES} bytes of text at most")


def needs_storing(parts: Sequence[pb.Part]) -> bool:
    return any(part.WhichOneof("kind") != "text" for part in parts)


async def accept(store: Store, field: str, parts: Sequence[pb.Part]) -> tuple[Part, ...]:
    checks.at_most(field, parts, limits.PARTS)
    # Everything is checked before anything is uploaded.
    checked = [await _check(store, f"{field}[{index}]", part) for index, part in enumerate(parts)]
    return tuple(
        [await _upload(store, *part) if isinstance(part, tuple) else part for part in checked]
    )


async def _check(store: Store, field: str, part: pb.Part) -> Part | tuple[bytes, str]:
    match part.WhichOneof("kind"):
        case "text":
            return Text(part.text)
        case "blob":
            try:
                return (data := part.blob.data), await media_type_of(data)
            except BadImage as bad:
                raise Invalid(f"{field}.blob", str(bad)) from None
        case "artifact":
            checks.name(f"{field}.artifact.id", part.artifact.id)
            found = await find_artifact(store.database.pool, store.account_id, part.artifact.id)
            if found is None:
                raise NotFound("artifact", part.artifact.id)
            if found.unavailable_reason or not found.is_image:
                raise Invalid(
                    f"{field}.artifact", f"is {found.unavailable_reason or 'not an image'}"
                )
            return found
    raise Invalid(field, "is empty: set text, blob or artifact")


async def _upload(store: Store, data: bytes, media_type: str) -> Artifact:
    artifact = await store.put(data, media_type)
    if artifact.unavailable_reason == "quota_exceeded":
        raise OverLimit("the account's artifact quota has no room for this image")
    if artifact.unavailable_reason:
        raise Unavailable("the image could not be stored, so nothing was accepted; try again")
    return artifact
