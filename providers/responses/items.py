"""Telling which output item a frame is about.

Frames name an item by its id, its call id or its index, and servers spoil each of these: some give
every frame a new id, some give every item the same id or the same index, and some give no index.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..protocol import Json


@dataclass(slots=True, eq=False)
class Item:
    type: str
    index: int | None
    ids: set[str] = field(default_factory=set)
    # Its streamed text, exactly as it came.
    pieces: list[str] = field(default_factory=list)
    is_ended: bool = False


def _ids(source: Json) -> set[str]:
    return {source[name] for name in ("item_id", "id", "call_id") if source.get(name)}


class Items:
    def __init__(self) -> None:
        self._items: list[Item] = []

    def _add(self, item_type: str, index: int | None, ids: set[str]) -> Item:
        self._items.append(item := Item(item_type, index, ids))
        return item

    def _of_type(self, item_type: str) -> list[Item]:
        """Newest first."""
        return [item for item in reversed(self._items) if item.type == item_type]

    def added(self, fields: Json, index: int | None) -> Item:
        """The item of an `output_item.added` frame: a new one, unless the frame is a repeat."""
        ids = _ids(fields)
        for item in self._of_type(fields["type"]):
            if item.index == index and ids <= item.ids and not item.is_ended:
                return item
        return self._add(fields["type"], index, ids)

    def find(self, item_type: str, source: Json, index: int | None) -> Item:
        """The item of a later frame. It is a new one only if no other can be meant."""
        if self._items:
            # Nearly every frame is a delta of the newest item.
            newest = self._items[-1]
            is_there = newest.type == item_type and newest.index == index and not newest.is_ended
            if is_there and source.get("item_id") in newest.ids:
                return newest
        ids, known = _ids(source), self._of_type(item_type)
        in_place = [item for item in known if index is None or item.index in (index, None)]
        still_open = [item for item in in_place if not item.is_ended]
        found = (
            next((item for item in still_open if ids & item.ids), None)
            or next((item for item in in_place if ids and ids <= item.ids), None)
            or next(iter(still_open), None)
            or next((item for item in known if ids & item.ids and not item.is_ended), None)
        )
        if not found:
            return self._add(item_type, index, ids)
        if source.get("type") == item_type:
            found.ids |= ids
        return found

    def match(self, output: list[Json]) -> Iterator[tuple[Item, Json]]:
        """Pair the final response's items with those streamed: by id, and else in their order."""
        unmatched = list(self._items)

        def take(fields: Json, ids: set[str] | None) -> Item | None:
            for item in unmatched:
                if item.type == fields["type"] and (ids is None or ids & item.ids):
                    unmatched.remove(item)
                    return item
            return None

        by_id = [take(fields, _ids(fields)) for fields in output]
        for item, fields in zip(by_id, output, strict=True):
            yield item or take(fields, None) or self._add(fields["type"], None, set()), fields
