"""Parsing a request, if it would not take far more memory than its bytes."""

from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from ...contracts import limits
from ...contracts.errors import Invalid, OverLimit

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5


def parse(data: bytes, kind: Descriptor) -> Message:
    try:
        # A field takes two bytes at least.
        if len(data) > 2 * limits.REQUEST_FIELDS:
            _check_field_count(data, kind)
        return message_factory.GetMessageClass(kind).FromString(data)
    except (DecodeError, IndexError, KeyError):
        raise Invalid("request", f"is not a valid {kind.name}") from None


def _check_field_count(data: bytes, kind: Descriptor) -> None:
    """Parsed, a request of nothing but empty messages would take fifty times its size."""
    messages, count = [(kind, 0, len(data))], 0
    while messages:
        kind, at, end = messages.pop()
        while at < end:
            if (count := count + 1) > limits.REQUEST_FIELDS:
                raise OverLimit(f"a request may have {limits.REQUEST_FIELDS} fields at most")
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                _, at = _varint(data, at)
            elif tag & 7 == _SIZED:
                size, at = _varint(data, at)
                if (field := kind.fields_by_number.get(tag >> 3)) and field.message_type:
                    messages.append((field.message_type, at, min(at + size, end)))
                at += size
            else:
                at += {_FIXED_64: 8, _FIXED_32: 4}[tag & 7]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << (7 * index)
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
