"""An agent as people write one, in TOML or JSON."""

import json
import tomllib
from pathlib import Path
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from ..contracts import pb
from ..contracts.errors import SetupError
from ..contracts.text import one_line
from .files import read_text


def read_agent(path: Path) -> tuple[str, pb.Agent]:
    """With the name that the file gives, if any. Its fields may be at the top, or under `agent`."""
    text = read_text(path)
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    try:
        given = json.loads(text) if is_json else tomllib.loads(text)
        if not isinstance(given, dict) or not given:
            raise ValueError("it has no agent's fields")
        name = str(given.pop("name", ""))
        # `turngate agents show` prints these too.
        if "agent" in given and given.keys() <= {"agent", "version", "create_time"}:
            given = given["agent"]
        return name, ParseDict(_spelled_out(given), pb.Agent())
    except (ValueError, TypeError, ParseError, RecursionError) as error:
        raise SetupError(f"{path}: {one_line(str(error), 600)}") from None


def _spelled_out(value: Any) -> Any:
    """The API's form of the short ones: a tool as its name, a policy as `ask`, a schema as a table."""
    if isinstance(value, list):
        return [_spelled_out(each) for each in value]
    if not isinstance(value, dict):
        return value
    fields: dict[str, Any] = {}
    for name, each in value.items():
        if name in ("parameters", "output_schema"):
            fields[f"{name}_json"] = json.dumps(each)
        elif name == "policy":
            fields[name] = _policy(each)
        elif name == "tool_policies" and isinstance(each, dict):
            fields[name] = {tool: _policy(policy) for tool, policy in each.items()}
        elif name == "tools" and isinstance(each, list):
            fields[name] = [{"name": t} if isinstance(t, str) else _spelled_out(t) for t in each]
        else:
            fields[name] = _spelled_out(each)
    return fields


def _policy(given: object) -> object:
    return f"TOOL_POLICY_{str(given).upper()}" if given in ("allow", "ask", "deny") else given
