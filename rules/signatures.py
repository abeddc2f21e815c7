"""A typed Python function seen as a tool: its schema, its arguments and its result."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, create_model
from pydantic_core import to_json

from ..contracts.history import Image, Text
from ..contracts.text import well_formed


class Signature:
    def __init__(self, function: Callable[..., Any], injected: type | None = None) -> None:
        """A parameter annotated with `injected` is not the model's to give."""
        hints = get_type_hints(function, include_extras=True)
        self.description = inspect.getdoc(function) or ""
        self.injected_name: str | None = None
        # Fields get neutral names, so that a parameter may be called `json` or `schema`.
        self._names: dict[str, str] = {}
        fields: dict[str, Any] = {}
        for number, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"its parameter `{name}` cannot be passed by name")
            if injected and hints.get(name) is injected:
                self.injected_name = name
                continue
            default = ... if parameter.default is parameter.empty else parameter.default
            self._names[f"p{number}"] = name
            fields[f"p{number}"] = (hints.get(name, Any), Field(default, alias=name))
        self._model = create_model("arguments", __config__=ConfigDict(extra="forbid"), **fields)
        self.parameters: dict[str, Any] = self._model.model_json_schema()
        del self.parameters["title"]

    def bind(self, arguments_json: str) -> dict[str, Any]:
        """Raises pydantic's ValidationError."""
        return {
            self._names[key]: value
            for key, value in self._model.model_validate_json(arguments_json)
        }


def result_content(value: object) -> list[Text | Image]:
    """Text stays as it is, images are images, and anything else is sent as JSON."""
    if isinstance(value, Image):
        return [value]
    if isinstance(value, list | tuple) and any(isinstance(item, Image) for item in value):
        return [part for item in value for part in result_content(item)]
    return [
        Text(
            well_formed(value) if isinstance(value, str) else to_json(value, fallback=str).decode()
        )
    ]
