"""How values are written in `json` columns. What a release has stored must always load."""

import json
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from ..contracts import pb
from ..contracts.history import Item
from ..contracts.progress import ContextState, Progress
from ..contracts.turns import TurnSetup, TurnTerms

T = TypeVar("T")


class Json(Generic[T]):
    def __init__(self, kind: Any, *, is_sparse: bool = False) -> None:
        """A sparse format leaves out fields that have their defaults, so those must never change."""
        self._is_sparse = is_sparse
        self._adapter: TypeAdapter[T] = TypeAdapter(kind)

    def load(self, text: str) -> T:
        return self._adapter.validate_json(text)

    def dump(self, value: T) -> str:
        return self._adapter.dump_json(value, exclude_defaults=self._is_sparse).decode()


class _ProgressJson(Json[Progress]):
    """The fields of these parts are stored side by side in one object, with the other parts.

    It is sparse, because nearly every commit writes it.
    """

    _FLAT = ("inbox", "tools", "steps", "compacting", "admission", "losses")

    def load(self, text: str) -> Progress:
        stored = json.loads(text)
        return self._adapter.validate_python(stored | dict.fromkeys(self._FLAT, stored))

    def dump(self, value: Progress) -> str:
        parts = self._adapter.dump_python(value, by_alias=True, exclude_defaults=True)
        flat = {key: field for name in self._FLAT for key, field in parts.pop(name, {}).items()}
        return to_json(flat | parts).decode()


ITEM = Json[Item](Item)
CONTEXT = Json[ContextState](ContextState, is_sparse=True)
PROGRESS = _ProgressJson(Progress)
_TERMS = Json[TurnTerms](TurnTerms)


def load_setup(agent: bytes, plan: str) -> TurnSetup:
    return TurnSetup(pb.Agent.FromString(agent), _TERMS.load(plan))


def setup_columns(setup: TurnSetup) -> dict[str, object]:
    return {"agent": setup.agent.SerializeToString(), "plan": _TERMS.dump(setup.terms)}
