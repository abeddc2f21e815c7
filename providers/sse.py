"""Server-sent events."""

import codecs


class EventParser:
    """Turns bytes, cut anywhere, into the data of whole events."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._data: list[bytes] = []
        self._is_at_start = True
        # A line may end in CR, LF or both, and a chunk may end between the two.
        self._is_after_cr = False

    def feed(self, chunk: bytes) -> list[str]:
        events = []
        for line in self._whole_lines(chunk):
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.strip())
            elif self._data and not line:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data.clear()
        return events

    def _whole_lines(self, chunk: bytes) -> list[bytes]:
        fresh = chunk.removeprefix(b"\n") if self._is_after_cr else chunk
        if chunk:
            self._is_after_cr = chunk.endswith(b"\r")
        end = max(fresh.rfind(b"\n"), fresh.rfind(b"\r")) + 1
        if not end:
            self._partial.append(fresh)
            return []
        whole = b"".join((*self._partial, fresh[:end]))
        self._partial = [fresh[end:]]
        if self._is_at_start:
            whole, self._is_at_start = whole.removeprefix(codecs.BOM_UTF8), False
        return whole.splitlines()
