"""The fence, which keeps a superseded attempt from changing anything. `commit` checks it."""

from dataclasses import dataclass

from ..contracts.turns import State
from .rows import TurnRow


@dataclass(frozen=True, slots=True)
class Fence:
    """An attempt's right to write to its turn. It ends when the turn's generation is raised."""

    turn_id: str
    generation: int

    def admits(self, turn: TurnRow) -> bool:
        return turn.generation == self.generation and turn.state is State.RUNNING


def fence_sql(generation: str) -> str:
    """The same condition in SQL, on a locked row of `turns`."""
    return f"(turns.generation = {generation} AND turns.state = 'running')"
