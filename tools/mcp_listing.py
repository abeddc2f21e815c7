"""Which of the tools that an MCP server lists can be offered to a model."""

import json
from typing import Any

import mcp_types
import structlog
from pydantic import ValidationError

from ..contracts.config import first_problem
from ..contracts.text import one_line
from ..rules.schemas import server_schema_problem

log = structlog.get_logger()


class ListingFilter:
    """Reads each tool on its own. The SDK would refuse the whole list over a single one."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._reported: set[tuple[str, str]] = set()

    def usable(self, entries: list[object]) -> list[dict[str, Any]]:
        """The good entries, with only the members that we use. Each bad one is logged once."""
        kept = []
        for entry in entries:
            try:
                kept.append(_usable(entry))
            except ValidationError as error:
                self._report(entry, first_problem(error))
            except ValueError as error:
                self._report(entry, str(error))
        return kept

    def _report(self, entry: object, problem: str) -> None:
        name = one_line(str(entry.get("name") if isinstance(entry, dict) else entry), 200)
        if (name, problem) not in self._reported:
            self._reported.add((name, problem))
            log.warning("an MCP tool is left out", server=self._server, tool=name, problem=problem)


def _usable(entry: object) -> dict[str, Any]:
    """Raises ValueError."""
    tool = mcp_types.Tool.model_validate(entry, by_name=False)
    if not tool.name:
        raise ValueError("name: must not be empty")
    parameters = _checked("inputSchema", tool.input_schema)
    if tool.output_schema is not None:
        _checked("outputSchema", tool.output_schema)
    types = parameters.get("type", "object")
    if "object" not in (types if isinstance(types, list) else [types]):
        raise ValueError("inputSchema: must describe an object")
    return {
        "name": tool.name,
        "title": tool.title or (tool.annotations and tool.annotations.title),
        "description": tool.description,
        "inputSchema": parameters | {"type": "object"},
    }


def _checked(member: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The schema without the keywords at its top that say nothing, and which the SDK would refuse."""
    schema = {keyword: rule for keyword, rule in schema.items() if rule is not None}
    # PHP writes an empty map as a list.
    if schema.get("properties") == []:
        schema["properties"] = {}
    # In draft 3, this says that the arguments as a whole must be present.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if problem := server_schema_problem(json.dumps(schema)):
        raise ValueError(f"{member}: {problem}")
    return schema
