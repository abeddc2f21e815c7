"""A typed Python function seen as a tool: its name, its description, its schema and its arguments."""

import inspect
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from inspect import Parameter
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import AliasPath, BaseModel, Field, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import (
    PydanticSerializationError,
    PydanticUndefined,
    SchemaValidator,
    to_jsonable_python,
)
from typing_extensions import TypedDict

from ..contracts.text import one_line, well_formed
from ..contracts.tool_context import ToolContext

Function = Callable[..., Any]


class Signature:
    def __init__(self, function: Function) -> None:
        """Raises TypeError, with the reason, if the function cannot be a tool.

        A parameter of the type ToolContext is not the model's to give.
        """
        self._function = function
        self._declared = _open_parameters(function)
        self.description = _description(function)
        namespace = getattr(list(_layers(function))[-1], "__globals__", {})
        fields: dict[str, Any] = {}
        for parameter in self._declared:
            hint = _hint(parameter, namespace)
            if not _is_context(hint):
                fields[parameter.name] = _with_default(hint, parameter.default)
                _check_alias(parameter.name, fields[parameter.name])
        self._validator, self.parameters = _compile(fields)

    def bind(self, arguments_json: str, context: ToolContext) -> partial[Any]:
        """The call, ready to be made. Raises pydantic's ValidationError."""
        given = self._validator.validate_json(arguments_json)
        values = {p.name: given.get(p.name, context) for p in self._declared}
        positional = [values.pop(p.name) for p in self._declared if p.kind is p.POSITIONAL_ONLY]
        return partial(self._function, *positional, **values)


def _layers(function: Any) -> Iterator[Any]:
    """The callable and whatever it stands in for, down to the function that declares parameters."""
    yield function
    if isinstance(function, partial):
        yield from _layers(function.func)
    elif inspect.ismethod(function):
        yield from _layers(function.__func__)
    elif hasattr(function, "__wrapped__"):
        yield from _layers(function.__wrapped__)
    elif callable(function) and inspect.isfunction(type(function).__call__):
        yield from _layers(type(function).__call__)


def name_of(function: Function) -> str:
    """A partial is named after its function, and a callable object after its class."""
    if isinstance(function, partial) and not hasattr(function, "__name__"):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _description(function: Function) -> str:
    """The outermost function's docstring, or else that of a callable object's class."""
    layers = [layer for layer in _layers(function) if layer.__doc__ != partial.__doc__]
    layers.sort(key=lambda layer: layer.__doc__ == type(layer).__doc__)
    return well_formed(next(filter(None, map(inspect.getdoc, layers)), ""))


def _open_parameters(function: Function) -> list[Parameter]:
    """Those that no partial has bound. A bound value may be a secret, so it is never offered."""
    layers = list(_layers(function))
    if any(map(inspect.isclass, layers)):
        raise TypeError("it is a class; give a function, or an instance that has `__call__`")
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise TypeError(f"its signature cannot be read ({error})") from None
    bound = {name for layer in layers if isinstance(layer, partial) for name in layer.keywords}
    parameters = [parameter for parameter in declared if parameter.name not in bound]
    for parameter in parameters:
        if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            raise TypeError(
                f"its parameter `{parameter}` stands for any number of arguments; name each "
                "one, and use functools.wraps in a decorator"
            )
        if parameter.name == "self" and parameter.annotation is Parameter.empty:
            raise TypeError("it is a method without an instance; give the method of an instance")
    if inspect.isfunction(function):
        _check_wrapper(function, parameters)
    return parameters


def _check_wrapper(function: Function, parameters: list[Parameter]) -> None:
    """A decorator's wrapper shows the inner function's parameters, but may not take them."""
    positional = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
    named = {p.name: p for p in parameters if p.kind is not p.POSITIONAL_ONLY}
    try:
        inspect.signature(function, follow_wrapped=False).bind(*positional, **named)
    except TypeError as error:
        raise TypeError(f"its decorator does not take its parameters by name ({error})") from None


def _hint(parameter: Parameter, namespace: dict[str, Any]) -> Any:
    """Resolved alone, so that a return type which is imported only for type checkers is no fault."""
    if parameter.annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    try:
        names = {"ToolContext": ToolContext} | namespace
        return get_type_hints(holder, names, {}, include_extras=True)["hint"]
    except Exception as error:
        raise TypeError(
            f"the type of its parameter `{parameter.name}` does not exist at run time ({error})"
        ) from None


def _is_context(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        return _is_context(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return all(_is_context(choice) for choice in get_args(hint) if choice is not NoneType)
    return hint is ToolContext


def _with_default(hint: Any, default: Any) -> Any:
    if default is Parameter.empty or default is ...:
        return hint
    if isinstance(default, FieldInfo):
        return Annotated[hint, default]
    if FieldInfo.from_annotation(hint).default is not PydanticUndefined:
        return Annotated[hint, Field(default)]
    # A factory hands over the function's own object, of which pydantic would pass a copy.
    field = Field(default_factory=lambda: default, json_schema_extra=_shown_default(default))
    return Annotated[hint, field]


def _shown_default(default: object) -> dict[str, Any]:
    """The schema's `default`, where JSON can express it without using it up."""
    if isinstance(default, Iterable) and not isinstance(default, Collection | BaseModel):
        return {}
    try:
        return {"default": _strict_json(to_jsonable_python(default))}
    except Exception:
        return {}


def _check_alias(name: str, field: Any) -> None:
    if isinstance(FieldInfo.from_annotation(field).validation_alias, AliasPath):
        raise TypeError(f"its parameter `{name}` has an AliasPath, which a schema cannot describe")


def _strict_json(value: Any) -> Any:
    """The value itself. Raises ValueError for NaN, infinity and lone surrogates."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


class _SchemaWriter(GenerateJsonSchema):
    """Leaves out a default that JSON cannot express. Its parameter is still optional."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def encode_default(self, dft: Any) -> Any:
        try:
            return _strict_json(super().encode_default(dft))
        except ValueError as error:
            raise PydanticSerializationError(str(error)) from None


def _validator_and_schema(fields: dict[str, Any]) -> tuple[SchemaValidator, dict[str, Any]]:
    # Unlike a model's fields, a TypedDict's keys may have any name, such as `json` or `_id`.
    arguments = TypedDict("arguments", fields)  # type: ignore[misc]
    adapter = TypeAdapter(with_config(extra="forbid")(arguments))
    schema = _strict_json(adapter.json_schema(schema_generator=_SchemaWriter))
    del schema["title"]
    return SchemaValidator(_without_float_multiples(adapter.core_schema)), schema


def _without_float_multiples(node: Any) -> Any:
    """pydantic checks `multiple_of` in binary, which refuses large amounts of money.

    Arguments have passed the JSON schema before they are bound, and that check is decimal.
    """
    if isinstance(node, list):
        return [_without_float_multiples(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        key: value if key == "default" else _without_float_multiples(value)
        for key, value in node.items()
        if not (key == "multiple_of" and node.get("type") == "float")
    }


def _compile(fields: dict[str, Any]) -> tuple[SchemaValidator, dict[str, Any]]:
    try:
        return _validator_and_schema(fields)
    except Exception as error:
        if len(fields) > 1:
            # Alone, the parameter that is at fault raises an error which names it.
            for name, hint in fields.items():
                _compile({name: hint})
        why = one_line(str(error).partition(". ")[0].partition("\n")[0])
        raise TypeError(
            f"its parameter `{'`, `'.join(fields)}` cannot be given as JSON ({why}); change the "
            "type, or bind a value with functools.partial"
        ) from None
