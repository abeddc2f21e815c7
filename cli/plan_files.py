"""A plan as people write one, in TOML, or as `turngate plans show` prints it."""

import json
import tomllib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.text import one_line
from .amounts import micros_of
from .files import read_text


def read_plan(path: Path) -> pb.Plan:
    text = read_text(path)
    try:
        load = json.loads if text.lstrip().startswith("{") else tomllib.loads
        if not (given := load(text, parse_float=Decimal)):
            raise ValueError("it has no plan's fields")
        return ParseDict(_spelled_out(given), pb.Plan())
    except (ValueError, TypeError, ParseError, RecursionError) as error:
        raise SetupError(f"{path}: {one_line(str(error), 600)}") from None


def _spelled_out(given: dict[str, Any]) -> dict[str, Any]:
    """The API's form of the short ones: dollars for micros, numbers for decimals, words for enums."""
    plan = dict(given)
    if "monthly_credit" in plan:
        if "monthly_credit_micros" in plan:
            raise ValueError("give only one of `monthly_credit` and `monthly_credit_micros`")
        plan["monthly_credit_micros"] = micros_of(str(plan.pop("monthly_credit")))
    if "markup_percent" in plan:
        plan["markup_percent"] = _decimal(plan["markup_percent"])
    plan["tool_prices"] = dict(_flattened("tool_prices", plan.get("tool_prices", {})))
    rates: dict[str, Any] = {}
    for key, rate in _flattened("rates", plan.get("rates", {})):
        model, _, meter = key.rpartition(".")
        if not model:
            raise ValueError(f"rates.{key}: give a table of rates for each model")
        rates.setdefault(model.removesuffix(".rates"), {"rates": {}})["rates"][meter] = rate
    if isinstance(limits := plan.get("limits", []), list):
        limits = [_limit(limit) if isinstance(limit, dict) else limit for limit in limits]
    return plan | {"rates": rates, "limits": limits}


def _decimal(value: object) -> str:
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def _flattened(name: str, table: object) -> Iterator[tuple[str, str]]:
    """TOML takes a name with a dot, such as `gpt-5.5` or `browser.click`, for a table in a table."""
    if not isinstance(table, dict):
        raise ValueError(f"{name}: must be a table")
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", text) for inner, text in _flattened(key, value))
        else:
            yield key, _decimal(value)


def _limit(given: dict[str, Any]) -> dict[str, Any]:
    limit = dict(given)
    if limit.get("meter") == "cost":
        if "amount" in limit or "dollars" not in limit:
            raise ValueError("limits: give a limit on cost in `dollars`, and any other as `amount`")
        limit["amount"] = micros_of(str(limit.pop("dollars")))
    elif "amount" not in limit and str(limit.get("meter")).islower():
        raise ValueError("limits: a limit on tokens or turns needs an `amount`")
    for name in ("scope", "meter", "period"):
        if isinstance(word := limit.get(name), str) and word.islower():
            limit[name] = f"LIMIT_{name}_{word}".upper()
    return limit
