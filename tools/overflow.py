"""An agent may have more tools than one request can offer. The model loads the others by name."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..contracts import limits
from ..contracts.config import ToolRules
from ..contracts.history import Call
from ..contracts.models import ToolSpec
from ..contracts.text import one_line
from ..turns.drafts import TurnDraft
from ..turns.tool_calls import finish_call
from .context import ToolError
from .tool import InternalTool

_MOST_LOADED = 32
_SUMMARY_CHARACTERS = 60


def loader(name: str, others: Sequence[ToolSpec]) -> InternalTool:
    """The tool that lists those which are not offered at first, and loads them."""
    names = {spec.name for spec in others}

    def apply(turn: TurnDraft, call: Call, given: dict[str, Any]) -> None:
        if unknown := sorted(set(given["names"]) - names):
            raise ToolError(f"{unknown[0][:100]!r} is not among the tools that can be loaded.")
        state = turn.session.context
        kept = [loaded for loaded in state.loaded_tools if loaded not in given["names"]]
        loaded = (*kept, *dict.fromkeys(given["names"]))[-_MOST_LOADED:]
        turn.session.context = replace(state, loaded_tools=loaded)
        finish_call(turn, call.id, "Loaded. They can be called now.")

    # The list is not in the tool's own description, whose length some vendors limit.
    listed = "".join(
        f"\n- {spec.name}: {one_line(spec.description, _SUMMARY_CHARACTERS)}" for spec in others
    )
    wanted = {
        "type": "array",
        "items": {"type": "string"},
        "minItems": 1,
        "maxItems": _MOST_LOADED,
        "description": f"From these:{listed}",
    }
    description = f"You have more tools than are shown. Load some; the last {_MOST_LOADED} stay."
    parameters = {"type": "object", "properties": {"names": wanted}, "required": ["names"]}
    return InternalTool(ToolSpec(name, description, parameters), ToolRules(), apply)


def split(specs: Sequence[ToolSpec], reserved: int) -> tuple[list[ToolSpec], list[ToolSpec]]:
    """Those that are always offered, and those that must be loaded, if any.

    `reserved` places are kept for tools that are not among them.
    """
    if len(specs) + reserved <= limits.TOOLS:
        return list(specs), []
    always = limits.TOOLS - reserved - _MOST_LOADED - 1
    return list(specs[:always]), list(specs[always:])
