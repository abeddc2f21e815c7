"""Any ordinary function works as a tool, or is refused at start-up with the reason."""

import functools
import itertools
import json
import math
import sqlite3
import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasPath, BaseModel, Field, SecretStr, computed_field, validate_call

from turngate.client import pb
from turngate.client.handlers import Handlers, caller_tool
from turngate.contracts.history import Text
from turngate.isolation.functions import run_function
from turngate.rules.function_results import MAX_YIELDED, result_content
from turngate.rules.schemas import parse_schema, violation
from turngate.rules.signatures import Signature
from turngate.tools import Image, ToolContext

if TYPE_CHECKING:
    from fractions import Fraction

CONTEXT = ToolContext("key", "acme", "session", "turn", "", "ada")
MISSING, LOCKS = object(), {"one": threading.Lock()}
PICTURE = Image(b"\x89PNG")


class Size(Enum):
    SMALL = "s"


@dataclass
class Box:
    size: Size
    content: object = None


def schema_of(function):
    return parse_schema(caller_tool(function).parameters_json)


async def answer(function, **arguments):
    """As the client answers a call which the service has checked against the schema."""
    assert violation(schema_of(function), arguments) is None
    call = {"name": caller_tool(function).name, "arguments_json": json.dumps(arguments)}
    action = pb.Action(kind=pb.ACTION_KIND_CALLER_TOOL, call=call)
    result = (await Handlers([function]).answer(action)).tool_result
    return "Error: " * result.is_error + result.content[0].text


async def test_fields_give_defaults_descriptions_constraints_and_aliases():
    def search(
        query: str = Field(description="What to find"),
        n: int = Field(5, description="How many", le=9),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        from_: Annotated[str, Field(alias="from", description="Sender")] = "me",
        page: Annotated[int, Field(default=1)] = Field(ge=1),
        last: int = Field(default_factory=lambda given: given["n"] + 1),
        both: Annotated[int, Field(3)] = 3,
    ):
        return [query, n, tags, from_, page, last, both]

    schema = schema_of(search)
    n, sender = schema["properties"]["n"], schema["properties"]["from"]
    assert (schema["required"], schema["additionalProperties"]) == (["query"], False)
    assert (n["default"], n["description"], n["maximum"]) == (5, "How many", 9)
    assert (sender["default"], sender["description"]) == ("me", "Sender")
    assert await answer(search, query="q") == '["q",5,[],"me",1,6,3]'
    assert await answer(search, query="q", n=2, **{"from": "you"}) == '["q",2,[],"you",1,3,3]'


async def test_a_default_that_json_cannot_express_is_the_functions_own_and_is_not_shown():
    def odd(
        a=MISSING,
        b: float = math.inf,
        c: bytes = b"\xff",
        d: dict = LOCKS,
        e: float = Field(math.nan),
    ):
        return [a is MISSING, b, c, d is LOCKS, e]

    assert ["default" in rules for rules in schema_of(odd)["properties"].values()] == [False] * 5
    assert json.loads(await answer(odd)) == [True, "Infinity", "\\xff", True, "NaN"]


async def test_arguments_arrive_as_their_types_under_any_name():
    def typed(
        first: Size,
        /,
        json: Decimal,
        _day: "date",
        model_config: tuple[int, str],
        *,
        schema: set[int],
        data: bytes,
        box: Box,
        price: Annotated[float, Field(multiple_of=0.01)],
    ) -> "Fraction":
        return repr([first, json, _day, model_config, schema, data, box, price])

    arguments = {"first": "s", "json": 19.99, "_day": "2024-02-29", "model_config": [1, "a"]}
    arguments |= {"schema": [1], "data": "é", "box": {"size": "s"}, "price": 123456789.07}
    expected = [Size.SMALL, Decimal("19.99"), date(2024, 2, 29), (1, "a"), {1}, "é".encode()]
    assert await answer(typed, **arguments) == repr([*expected, Box(Size.SMALL), 123456789.07])


def add(n: "int", secret: "Fraction") -> int:
    """Add."""
    return n + secret


def plus_one(n: int) -> int:
    """Add."""
    return n + 1


class Adder:
    """Knows sums."""

    async def __call__(self, n: "int") -> int:
        """Add."""
        return n + 1

    def method(self, n: "int") -> int:
        """Add."""
        return n + 1


def logged(function):
    @functools.wraps(function)
    async def wrapper(*arguments, **named):
        return function(*arguments, **named)

    return wrapper


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (functools.partial(add, secret=1), "add"),
        (functools.partial(logged(add), secret=1), "add"),
        (functools.partial(Adder.method, Adder()), "method"),
        (Adder(), "Adder"),
        (Adder().method, "method"),
        (logged(plus_one), "plus_one"),
        (functools.cache(plus_one), "plus_one"),
        (validate_call(plus_one), "plus_one"),
    ],
)
async def test_any_kind_of_callable_works_and_offers_only_its_open_parameters(function, name):
    tool = caller_tool(function)
    assert (tool.name, tool.description) == (name, "Add.")
    assert schema_of(function)["properties"] == {"n": {"title": "N", "type": "integer"}}
    assert await answer(function, n=2) == "3"


async def test_what_a_function_yields_is_its_result():
    def counting():
        yield from (1, 2)

    async def streaming():
        yield "a"
        yield "b"

    def breaking():
        yield 1
        raise OSError("no more")

    def rows():
        return sqlite3.connect(":memory:").execute("SELECT 1, 2")

    def endless():
        return itertools.count()

    def exhausted():
        return next(iter(()))

    assert [await answer(f) for f in (counting, streaming, breaking, rows, exhausted)] == [
        "[1,2]",
        '["a","b"]',
        "Error: OSError: no more",
        "[[1,2]]",
        "Error: RuntimeError: StopIteration",
    ]
    assert len(json.loads(await answer(endless))) == MAX_YIELDED + 1


async def test_a_long_list_with_an_image_stays_within_the_services_limit_on_parts():
    def listing():
        return [*range(200), PICTURE]

    assert await answer(listing) == "\n".join(map(str, range(200)))


async def test_a_context_is_never_the_models_to_give():
    def who(a: "ToolContext | None" = None, b: Annotated[ToolContext, "ours"] = None):
        return [context and context.user for context in (a, b)]

    signature = Signature(who)
    assert signature.parameters["properties"] == schema_of(who)["properties"] == {}
    assert await run_function(signature.bind("{}", CONTEXT)) == [Text('["ada","ada"]')]
    assert await answer(who) == '["",""]'


def spread(*names: str): ...
def open_ended(**options: str): ...
def unknown_type(share: "Fraction"): ...
def locking(n: int, lock: threading.Event): ...
def calling(n: int, then: Callable[[], None]): ...
def pathed(n: int = Field(validation_alias=AliasPath("a", 0))): ...


@functools.wraps(plus_one)
def narrowed():
    return plus_one(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (spread, r"`\*names: str` stands for any number"),
        (open_ended, r"`\*\*options: str` stands for any number"),
        (unknown_type, "`share` does not exist at run time .*Fraction"),
        (locking, "parameter `lock` cannot be given as JSON"),
        (calling, "parameter `then` cannot be given as JSON"),
        (pathed, "has an AliasPath"),
        (Box, "it is a class"),
        (Adder.method, "without an instance"),
        (narrowed, "its decorator does not take"),
        (5, "not a callable"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_with_the_reason(function, reason):
    with pytest.raises(TypeError, match=f"cannot be a tool: .*{reason}"):
        Handlers([function])


class Report(BaseModel):
    title: str = Field("Q3", serialization_alias="name")
    hidden: str = Field("hush", exclude=True)
    token: SecretStr = SecretStr("hush")
    chart: object = None


class Unfinished(BaseModel):
    n: int = 1

    @computed_field
    def ratio(self) -> float:
        return self.n / 0


class Unprintable:
    def __str__(self):
        raise RuntimeError


CYCLE = {"n": 1}
CYCLE["self"] = CYCLE
REPORT = {"name": "Q3", "token": "**********"}


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (None, None),
        ({"body": b"caf\xc3\xa9 \xff"}, {"body": "café \\xff"}),
        ([math.nan, -math.inf, 0.1, True], ["NaN", "-Infinity", 0.1, True]),
        (
            {1: 0, (1, 2): 0, None: 0, Size.SMALL: 0, b"\xff": 0},
            dict.fromkeys(["1", "[1,2]", "null", "s", "\\xff"], 0),
        ),
        ({"\ud83d": ["\udc00"]}, {"\ufffd": ["\ufffd"]}),
        (CYCLE, {"n": 1, "self": "[circular reference]"}),
        ([LOCKS.keys(), {2}, range(2), iter("a")], [["one"], [2], [0, 1], ["a"]]),
        ([Decimal("1.10"), date(2024, 2, 29), timedelta(1)], ["1.10", "2024-02-29", "P1D"]),
        (Box(Size.SMALL, b"\xff"), {"size": "s", "content": "\\xff"}),
        (Report(chart=1), REPORT | {"chart": 1}),
        (Report(chart=b"\xff"), REPORT | {"chart": "\\xff"}),
        (Unfinished(), {"n": 1, "ratio": "[cannot be shown: ZeroDivisionError]"}),
        ([1, Unprintable()], [1, "[Unprintable cannot be shown: RuntimeError]"]),
    ],
)
def test_any_value_becomes_json(value, shown):
    [part] = result_content(value)
    assert json.loads(part.text.encode(), parse_constant=pytest.fail) == shown


def test_images_are_found_at_any_depth():
    text, *images = result_content({"a": [Box(Size.SMALL, PICTURE)], "b": Report(chart=PICTURE)})
    assert json.loads(text.text) == {
        "a": [{"size": "s", "content": "[image 1]"}],
        "b": REPORT | {"chart": "[image 2]"},
    }
    assert images == [PICTURE, PICTURE]


def test_extreme_values_are_shown_too():
    nested = functools.reduce(lambda inner, _: [inner], range(5000), [])
    assert "[nested too deeply]" in result_content(nested)[0].text
    assert result_content(10**5000) == [Text("1" + "0" * 5000)]
    assert result_content(b"plain \xff") == [Text("plain \\xff")]


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
)


@given(st.recursive(LEAVES | st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v)))
def test_json_comes_back_as_it_went_in(value):
    assert json.loads(result_content([value])[0].text) == [value]
