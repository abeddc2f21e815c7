"""Server-sent events."""

import codecs


class EventParser:
    """Turns bytes, cut anywhere, into the data of whole events."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[str]:
        head, newline, tail = chunk.rpartition(b"\n")
        if not newline:
            self._partial.append(chunk)
            return []
        lines = b"".join((*self._partial, head)).split(b"\n")
        self._partial = [tail]
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif self._data and line in (b"", b"\r"):
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data.clear()
            elif line.startswith(codecs.BOM_UTF8 + b"data:"):
                self._data.append(line.partition(b":")[2].strip())
        return events
