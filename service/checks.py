"""Checks that many requests share."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from ..contracts import limits
from ..contracts.errors import Invalid
from ..contracts.text import byte_size

# Of a request's own string fields, these are not names.
_LONGER = {
    "reason": limits.REASON_BYTES,
    "page_token": 9 * limits.KIB,
    "cursor": limits.KIB,
    "path": 2 * limits.KIB,
    "secret": limits.SECRET_BYTES,
}
# A hundred characters.
NOTE_NAME_BYTES = 400
_FREE_TEXT = ("answer", "output_schema_json", "text")


def name(field: str, value: str, most: int = limits.NAME_BYTES) -> None:
    if byte_size(value) > most:
        raise Invalid(field, f"may have {most} bytes at most")
    if "\0" in value:
        raise Invalid(field, "may not contain NUL")


def plain_fields(request: Message) -> None:
    """Every request's ids, names and enums, before its handler sees them."""
    for field, value in request.ListFields():
        if field.is_repeated:
            continue
        if field.type == FieldDescriptor.TYPE_STRING and field.name not in _FREE_TEXT:
            most = _LONGER.get(field.name, limits.NAME_BYTES)
            name(
                field.name,
                value,
                NOTE_NAME_BYTES if field.full_name.endswith("NoteRequest.name") else most,
            )
        elif field.enum_type and value not in field.enum_type.values_by_number:
            raise Invalid(field.name, f"{value} is not a {field.enum_type.name}")


def required(request: Message, *fields: str) -> None:
    for field in fields:
        if not getattr(request, field):
            raise Invalid(field, "is required")


def at_most(field: str, values: Sequence[object] | Mapping[str, object], most: int) -> None:
    if len(values) > most:
        raise Invalid(field, f"may have {most} entries at most, not {len(values)}")


def between(field: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        raise Invalid(field, f"must be from {least} to {most}")


def stored_moment(request: Message, field: str) -> datetime | None:
    """The driver takes the first and the last of all times for infinities."""
    if (time := moment(request, field)) and not 1970 <= time.year <= 9998:
        raise Invalid(field, "must be in the years 1970 to 9998, or else unset")
    return time


def moment(request: Message, field: str) -> datetime | None:
    try:
        return getattr(request, field).ToDatetime(UTC) if request.HasField(field) else None
    except ValueError:
        raise Invalid(field, "is not a valid time") from None
