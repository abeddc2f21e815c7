"""A caller's content on its way in. If it cannot be stored it is refused, so none is lost."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..artifacts.files import Examined, examine, is_pdf, plain_name
from ..artifacts.images import BadImage, media_type_of
from ..artifacts.store import Store
from ..contracts import limits, pb
from ..contracts.errors import Invalid, NotFound, OverLimit, Unavailable
from ..contracts.history import Artifact, File, Part, Text
from ..contracts.text import byte_size
from ..db.queries.artifacts import find_artifact
from . import checks


def check_input(field: str, parts: Sequence[pb.Part]) -> None:
    if not any(part.text.strip() or part.WhichOneof("kind") != "text" for part in parts):
        raise Invalid(field, "must have some text, an image or a file")
    if sum(byte_size(part.text) for part in parts) > limits.TEXT_BYTES:
        raise Invalid(field, f"may have {limits.TEXT_BYTES} bytes of text at most")


def needs_storing(parts: Sequence[pb.Part]) -> bool:
    return any(part.WhichOneof("kind") != "text" for part in parts)


@dataclass(frozen=True, slots=True)
class Upload:
    file: File
    found: Examined


class Examiner:
    """Examines the blobs of one request."""

    def __init__(self) -> None:
        self._text_bytes = 0

    async def examine(self, field: str, blob: pb.Blob) -> Upload:
        data = blob.data
        file = File(
            data, plain_name(blob.name) if blob.name else "file.pdf" if is_pdf(data) else ""
        )
        if file.name and len(data) > limits.FILE_BYTES:
            raise Invalid(field, f"a file may have {limits.FILE_BYTES} bytes at most")
        try:
            found = await examine(file) if file.name else Examined(await media_type_of(data))
        except BadImage as bad:
            hint = "; any other file needs a name" * (
                not file.name and bad.reason == "invalid_image"
            )
            raise Invalid(field, f"{bad}{hint}") from None
        self._text_bytes += len(found.text or b"")
        if self._text_bytes > limits.FILES_TEXT_BYTES:
            raise Invalid(
                field, f"a request's files may have {limits.FILES_TEXT_BYTES} bytes of text at most"
            )
        return Upload(file, found)


async def accept(store: Store, field: str, parts: Sequence[pb.Part]) -> tuple[Part, ...]:
    checks.at_most(field, parts, limits.PARTS)
    # Everything is checked before anything is uploaded.
    examiner = Examiner()
    checked = [await _check(store, examiner, f"{field}[{i}]", part) for i, part in enumerate(parts)]
    return tuple([await upload(store, p) if isinstance(p, Upload) else p for p in checked])


async def _check(store: Store, examiner: Examiner, field: str, part: pb.Part) -> Part | Upload:
    match part.WhichOneof("kind"):
        case "text":
            return Text(part.text)
        case "blob":
            return await examiner.examine(f"{field}.blob", part.blob)
        case "artifact":
            checks.name(f"{field}.artifact.id", part.artifact.id)
            found = await find_artifact(store.database.pool, store.account_id, part.artifact.id)
            if found is None:
                raise NotFound("artifact", part.artifact.id)
            if found.unavailable_reason or found.is_stored_output:
                problem = found.unavailable_reason or "not an image or a file"
                raise Invalid(f"{field}.artifact", f"is {problem}")
            return found
    raise Invalid(field, "is empty: set text, blob or artifact")


async def upload(store: Store, new: Upload) -> Artifact:
    artifact, kind = (
        await store.put_examined(new.file, new.found),
        "file" if new.file.name else "image",
    )
    if artifact.unavailable_reason == "quota_exceeded":
        raise OverLimit(f"the account's artifact quota has no room for this {kind}")
    if artifact.unavailable_reason:
        raise Unavailable(f"the {kind} could not be stored, so nothing was accepted; try again")
    return artifact
