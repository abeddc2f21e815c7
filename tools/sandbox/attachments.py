"""Putting the files that the caller has attached into the working folder."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import count
from pathlib import PurePath

from ...artifacts.store import Store, Unreadable
from ...contracts.history import Artifact, Entry, UserMessage
from ...contracts.sandbox import StoredFile
from ...contracts.text import byte_size
from .folder import FileProblem, Folder

# With a number and an extension, a name still fits in the 255 bytes that a file system allows.
_STEM_BYTES, _EXTENSION_BYTES = 200, 40


def _free_name(artifact: Artifact, position: int, taken: Container[str]) -> str:
    given = PurePath(artifact.name or f"image-{position}.{artifact.media_type.partition('/')[2]}")
    stem = given.stem.encode()[:_STEM_BYTES].decode(errors="ignore")
    extension = given.suffix if byte_size(given.suffix) <= _EXTENSION_BYTES else ""
    names = (f"{stem}{f'-{number}' * (number > 1)}{extension}" for number in count(1))
    return next(name for name in names if name not in taken)


def named(entries: Sequence[Entry], files: Mapping[str, StoredFile]) -> dict[str, Artifact]:
    """A later input's file replaces one of its name. Two in one input both stay, and so does a folder."""

    def of_input(entry: Entry) -> Iterator[tuple[str, Artifact]]:
        assert isinstance(entry.item, UserMessage)
        taken = {path for path, file in files.items() if file.kind == "folder"}
        for part in entry.item.parts:
            if isinstance(part, Artifact):
                taken.add(name := _free_name(part, entry.position, taken))
                yield name, part

    return {name: artifact for entry in entries for name, artifact in of_input(entry)}


async def bring_in(
    folder: Folder, store: Store, attached: Mapping[str, Artifact], room: tuple[int, int]
) -> tuple[list[Artifact], str]:
    """Returns those that are there now, and what to tell the model. `room` is in bytes and files."""
    (free_bytes, free_files), brought, said = room, list[Artifact](), []
    for name, artifact in attached.items():
        try:
            if artifact.size_bytes > free_bytes or len(brought) >= free_files:
                raise FileProblem("the folder has no room for it")
            await folder.write(name, await store.read(artifact.id), replaces_link=True)
        except FileProblem as problem:
            said.append(f"not {name!r}, because {problem}")
        except Unreadable as error:
            if error.reason != "missing":
                raise
            said.append(f"not {name!r}, which has expired")
        else:
            free_bytes -= artifact.size_bytes
            brought.append(artifact)
            said.append(repr(name))
    return brought, f"Attached files were put in the working folder: {'; '.join(said)}."
