"""What a Python tool returned, as content for the model.

The call has taken effect by now, so nothing here raises: a part of the value that JSON cannot
express is described in a string, and the rest is kept.
"""

import dataclasses
import json
import math
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from ..contracts.history import Content, File, Image, Text
from ..contracts.text import well_formed

# A generator may never end.
MAX_YIELDED = 100_000
_MAX_DEPTH = 100
_BYTES = bytes | bytearray | memoryview
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def drained(source: Iterator[object]) -> list[object]:
    items = list(islice(source, MAX_YIELDED + 1))
    if len(items) > MAX_YIELDED:
        items[-1] = f"[only the first {MAX_YIELDED} items were read]"
    return items


def result_content(value: object) -> list[Content]:
    """Text stays as it is, so do images and files, and anything else is sent as JSON."""
    if isinstance(value, list | tuple) and any(isinstance(item, Image | File) for item in value):
        return [part for item in value for part in _content(item)]
    return _content(value)


def _content(value: object) -> list[Content]:
    if isinstance(value, Image) and isinstance(value.data, _BYTES):
        return [Image(bytes(value.data))]
    if isinstance(value, File):
        return [_file(value)]
    if isinstance(value, str):
        # `str(value)` would give the name of an enum's member.
        return [Text(well_formed(str.__str__(value)))]
    if isinstance(value, _BYTES):
        return [Text(_decoded(value))]
    writer = _JsonWriter()
    return [Text(well_formed(writer.write(value))), *writer.attachments]


def _file(given: File) -> File:
    """Nothing checks a dataclass's fields, and a tool may well give text or a path."""
    data: object = given.data
    content = bytes(data) if isinstance(data, _BYTES) else well_formed(str(data)).encode()
    return File(content, well_formed(str(given.name)))


def _decoded(data: bytes | bytearray | memoryview) -> str:
    return bytes(data).decode(errors="backslashreplace")


class _JsonWriter:
    def __init__(self) -> None:
        # Each leaves a numbered mark in the JSON, and follows it as a part of its own.
        self.attachments: list[Image | File] = []
        self._ancestors: set[int] = set()

    def write(self, value: object) -> str:
        if id(value) in self._ancestors:
            return _quoted("[circular reference]")
        if len(self._ancestors) >= _MAX_DEPTH:
            return _quoted("[nested too deeply]")
        self._ancestors.add(id(value))
        try:
            return self._write(value)
        except Exception as error:
            return _quoted(f"[{type(value).__name__} cannot be shown: {type(error).__name__}]")
        finally:
            self._ancestors.remove(id(value))

    def _write(self, value: Any) -> str:
        match value:
            case Enum():
                return self.write(value.value)
            case str():
                return _quoted(value)
            case bool() | None:
                return json.dumps(value)
            case int():
                # Unlike `str`, this has no limit on the number of digits.
                return format(Decimal(value), "f")
            case float():
                return json.dumps(value) if math.isfinite(value) else _quoted(json.dumps(value))
            case bytes() | bytearray() | memoryview():
                return _quoted(_decoded(value))
            case UserString():
                return _quoted(value.data)
            case Image(data=bytes() | bytearray() | memoryview()):
                self.attachments.append(Image(bytes(value.data)))
                return _quoted(f"[image {sum(isinstance(a, Image) for a in self.attachments)}]")
            case File():
                self.attachments.append(file := _file(value))
                return _quoted(f"[file {file.name}]")
            case Mapping():
                return self._object(list(value.items()))
            case Iterator() | range():
                return self._write(drained(iter(value)))
            case Sequence() | Set() | ValuesView():
                return f"[{','.join([self.write(item) for item in value])}]"
        return self._write_instance(value)

    def _write_instance(self, value: Any) -> str:
        if isinstance(value, type):
            return _quoted(str(value))
        if hasattr(type(value), "__pydantic_serializer__"):
            return self.write(_model_data(value))
        if dataclasses.is_dataclass(value):
            return self._object((name, getattr(value, name, None)) for name in _fields(value))
        if hasattr(type(value), "tolist"):
            # NumPy's arrays and numbers, whose `str` leaves values out.
            return self.write(value.tolist())
        return self.write(to_jsonable_python(value, fallback=str))

    def _object(self, entries: Iterable[tuple[object, object]]) -> str:
        members = []
        for key, value in entries:
            name = self.write(key)
            if not name.startswith('"'):
                name = _quoted(name)
            members.append(f"{name}:{self.write(value)}")
        return f"{{{','.join(members)}}}"


def _fields(value: Any) -> list[str]:
    if isinstance(value, BaseModel):
        model = type(value)
        return [*model.model_fields, *(value.model_extra or ()), *model.model_computed_fields]
    return [field.name for field in dataclasses.fields(value)]


def _model_data(model: Any) -> object:
    """A pydantic object by its own rules, such as exclusions, for each field that they can handle."""
    try:
        return to_jsonable_python(model, fallback=str)
    except Exception:
        if isinstance(model, RootModel):
            return model.root
    data: dict[str, object] = {}
    for name in _fields(model):
        try:
            data |= to_jsonable_python(model, include={name}, fallback=str)
        except Exception:
            data[name] = _attribute(model, name)
    return data


def _attribute(model: object, name: str) -> object:
    try:
        return getattr(model, name)
    except Exception as error:
        return f"[cannot be shown: {type(error).__name__}]"
