"""What crosses a boundary: protobuf, Temporal payloads, history items, settings, errors."""
