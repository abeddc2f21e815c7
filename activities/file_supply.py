"""The files of a request: loaded as the plan says, with a record of what became of each."""

import asyncio
import base64
from dataclasses import dataclass

from ..artifacts.files import PDF
from ..artifacts.store import Store, Unreadable
from ..contracts.history import Artifact, Entry
from ..contracts.models import InlinePdf
from ..isolation.shares import Shares
from ..rules import files
from ..rules.prompts import AS_TEXT
from ..rules.sizes import FileSize, FileSizes, files_in

_loading = Shares(each=4)


@dataclass(frozen=True, slots=True)
class RoutedFile:
    # As the session's context keeps it: `ROUTE:REASONS`.
    record: str
    # As a prompt's `View` has it.
    view: str
    text: str = ""
    pdf: InlinePdf | None = None


class FileSupply:
    """Keeps only the files that are being sent."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loaded: dict[tuple[str, FileSize], RoutedFile] = {}

    async def route(self, context: list[Entry], plan: FileSizes) -> dict[str, RoutedFile]:
        self._loaded = {key: routed for key, routed in self._loaded.items() if key in plan.items()}
        if not plan:
            return {}
        found = {file.id: file for entry in context for file in files_in(entry.item)}
        routes = await asyncio.gather(*(self._route(found[i], size) for i, size in plan.items()))
        return dict(zip(plan, routes, strict=True))

    async def _route(self, file: Artifact, size: FileSize) -> RoutedFile:
        try:
            if (file.id, size) not in self._loaded:
                with await _loading.take():
                    self._loaded[file.id, size] = await self._load(file, size)
        except Unreadable as error:
            # The store may be back by the next step.
            return RoutedFile(f"withheld:{error.reason}", error.reason)
        return self._loaded[file.id, size]

    async def _load(self, file: Artifact, size: FileSize) -> RoutedFile:
        read = self._store.read
        if size.pages:
            # OpenAI goes by the extension.
            name = file.name if file.name.lower().endswith(".pdf") else f"{file.name}.pdf"
            return RoutedFile(
                "native:", "", pdf=InlinePdf(name, base64.b64encode(await read(file.id)).decode())
            )
        reasons = ["text"] * (file.media_type == PDF)
        if size.text_bytes == file.text_bytes:
            text = (await read(file.text_id)).decode()
        else:
            half = size.text_bytes // 2
            head, tail = (
                await read(file.text_id, 0, half),
                await read(file.text_id, file.text_bytes - half, half),
            )
            text, reasons = files.shortened(head, tail, file.text_bytes), [*reasons, "shortened"]
        return RoutedFile(
            f"transformed:{','.join(reasons)}" if reasons else "native:", AS_TEXT, text
        )
