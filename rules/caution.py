"""Finding the least of a session's history that must be withheld from a provider.

A stored item that the provider keeps rejecting would end every later turn. So a rejected request
is sent again with more caution:

1. Without opaque reasoning and images, with PDFs as text, and with neighbouring user messages joined.

If an earlier turn went unanswered too, the fault may be in what is stored, so also:

2. Without what went unanswered. 3. Without the last answered turn. 4. Without any earlier turn.

A request that lacks images or items is at first only a probe, whose reply is not used. That the
provider takes it may mean only that a passing fault is over, so the whole prompt is sent next. If
that is rejected again, further probes put halves of the items back. The whole prompt then gets one
last try, and only after that does the session go on without what remains.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ..contracts.history import Artifact, Compaction, Entry, Item, Step, ToolOutput, UserMessage
from ..contracts.progress import ContextState, Retries, Search
from .sizes import artifacts_in

_MOST_CAUTION = 4
# Enough to narrow one bad item down to a sixty-fourth of the history.
_MOST_PROBES = 12
PROBE_OUTPUT_TOKENS = 256


def _has_media(item: Item) -> bool:
    return any(artifact.is_image or artifact.pages for artifact in artifacts_in(item))


def _suspects(caution: int, entries: Sequence[Entry], turn_id: str) -> set[int]:
    answered = [index for index, entry in enumerate(entries) if isinstance(entry.item, Step)]
    since_answer = entries[answered[-1] + 1 :] if answered else entries
    unanswered = [
        entry
        for entry in since_answer
        if entry.turn_id != turn_id and isinstance(entry.item, UserMessage | ToolOutput)
    ]
    if caution < 2 or not unanswered:
        return set()
    last_turn = entries[answered[-1]].turn_id if answered else ""
    earlier = [e for e in entries if e.turn_id != turn_id or isinstance(e.item, Compaction)]
    more = {2: [], 3: [entry for entry in earlier if entry.turn_id == last_turn]}.get(
        caution, earlier
    )
    return {entry.position for entry in (*unanswered, *more)}


def with_caution(
    state: ContextState, retries: Retries, entries: Sequence[Entry], turn_id: str
) -> ContextState:
    """What the next request withholds."""
    search = retries.search
    if not retries.caution or (search and not search.is_confirmed):
        return state
    if search:
        suspects = set(search.withheld).difference(*search.untried[:1])
    else:
        suspects = _suspects(retries.caution, entries, turn_id)
    withheld = tuple(sorted({*state.withheld, *suspects}))
    return replace(state, plain_before=max(e.position for e in entries) + 1, withheld=withheld)


def is_probe(state: ContextState, retries: Retries, entries: Sequence[Entry]) -> bool:
    """Whether the next request only tests what the provider takes."""
    if retries.search:
        return bool(retries.search.untried)
    if retries.caution == 1:
        return any(_has_media(e.item) for e in entries if e.position >= state.plain_before)
    return retries.caution > 1


def after_accepted_probe(
    state: ContextState, retries: Retries, entries: Sequence[Entry], turn_id: str
) -> Search:
    if not (search := retries.search):
        suspects = _suspects(retries.caution, entries, turn_id) - set(state.withheld)
        return Search(tuple(sorted(suspects)))
    harmless, *untried = search.untried
    withheld = tuple(sorted(set(search.withheld) - set(harmless)))
    return _next_probe(replace(search, withheld=withheld), untried)


def after_rejection(search: Search) -> Search | None:
    """None if the request that the search had arrived at was rejected after all."""
    if not search.is_confirmed:
        # With nothing to halve, the first probe is repeated.
        untried = [] if search.probes else _halves(search.withheld) or [()]
        return replace(search, is_confirmed=True, untried=tuple(untried))
    if not search.untried:
        return None
    harmful, *untried = search.untried
    return _next_probe(search, [*untried, *_halves(harmful)])


def _next_probe(search: Search, untried: list[tuple[int, ...]]) -> Search:
    probes = search.probes + 1
    if untried and probes < _MOST_PROBES:
        return replace(search, probes=probes, untried=tuple(untried))
    return replace(search, probes=probes, untried=(), is_confirmed=False)


def _halves(positions: tuple[int, ...]) -> list[tuple[int, ...]]:
    middle = len(positions) // 2
    return [positions[:middle], positions[middle:]] if middle else []


def _has_extras(entries: Sequence[Entry], plain_before: int) -> bool:
    """Whether level 1 would change anything."""
    items = [entry.item for entry in entries if entry.position >= plain_before]
    blocks = [block for item in items if isinstance(item, Step) for block in item.blocks]
    has_opaque = any(not isinstance(block, Artifact) and block.opaque for block in blocks)
    has_neighbours = any(
        later.position >= plain_before
        and not any(isinstance(entry.item, Step | ToolOutput) for entry in (earlier, later))
        for earlier, later in pairwise(entries)
    )
    return has_opaque or has_neighbours or any(map(_has_media, items))


def more_caution(
    state: ContextState, caution: int, entries: Sequence[Entry], turn_id: str
) -> int | None:
    """The next level that would change the prompt, if any would."""
    if not caution and _has_extras(entries, state.plain_before):
        return 1
    tried = {*state.withheld, *_suspects(caution, entries, turn_id)}
    levels = range(max(caution, 1) + 1, _MOST_CAUTION + 1)
    return next((level for level in levels if _suspects(level, entries, turn_id) - tried), None)
