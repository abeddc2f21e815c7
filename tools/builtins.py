"""The tools that Turngate itself provides."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..artifacts.store import Store, Unreadable
from ..contracts import limits, pb
from ..contracts.config import DAY, Config, ToolRules
from ..contracts.errors import Invalid, OverLimit
from ..contracts.history import Call, Text
from ..contracts.models import Model, ToolSpec
from ..contracts.text import byte_size
from ..contracts.turns import End, StopReason, TurnSetup
from ..db.queries import accounts, artifacts, notes, sessions, turns
from ..rules.sizes import tool_output_bytes
from ..rules.terms import terms_for_delegate
from ..turns.actions import open_action, open_caller_tool
from ..turns.delegation import delegate
from ..turns.drafts import TurnDraft
from ..turns.notes import write_note
from ..turns.tool_calls import finish_call, make_wait
from .context import ToolError
from .tool import ExternalTool, InternalTool, Result

Arguments = dict[str, Any]
_TEXT = {"type": "string", "minLength": 1}
_NAME = {"type": "string", "pattern": r"^[^\x00-\x1f]{1,100}$"}


def spec(name: str, description: str, required: Arguments, /, **optional: Arguments) -> ToolSpec:
    schema = {"properties": required | optional, "required": list(required)}
    return ToolSpec(name, description, {"type": "object", **schema, "additionalProperties": False})


_FIXED = [
    spec(
        "ask_user",
        "Ask the user a question and wait for the answer. With choices, it is one of them.",
        {"question": _TEXT},
        choices={"type": "array", "items": _TEXT, "maxItems": 50},
    ),
    spec(
        "sleep",
        "Wait for some time. New input ends the wait early.",
        {"seconds": {"type": "number", "minimum": 0, "maximum": 30 * DAY}},
    ),
    spec(
        "wait_for_input", "End your turn and wait for input. Your last message is your reply.", {}
    ),
    spec(
        "memory_read",
        "Read notes that were kept from earlier sessions. Without names, list the notes.",
        {},
        names={"type": "array", "items": _NAME, "maxItems": 20},
    ),
    spec(
        "memory_write",
        "Keep a note for later sessions, replacing any of that name. Empty text deletes it.",
        {"name": _NAME, "text": {"type": "string"}},
    ),
    spec(
        "ask_parent",
        "End your turn with a question for the agent that gave you this task.",
        {"question": _TEXT},
    ),
    spec(
        "read_artifact",
        "Read a page of a long tool output or of a file, which is stored as an artifact.",
        {"artifact_id": _NAME},
        offset={"type": "integer", "minimum": 0, "description": "In bytes."},
    ),
]
SPECS = {each.name: each for each in _FIXED}
# These come with sub-agents, with being a named delegate, and with the first stored output.
IMPLIED = ("delegate", "ask_parent", "read_artifact")
NAMES = {*SPECS, "delegate"}


def delegate_spec(agents: Sequence[pb.SubAgent]) -> ToolSpec:
    listed = "".join(f"\n- {agent.name}: {agent.description}" for agent in agents)
    resume = "Names the delegate, so that it can ask you back and remembers its earlier tasks."
    return spec(
        "delegate",
        f"Give a task to another agent, which sees nothing else, and get its reply. Agents:{listed}",
        {"agent": {"type": "string", "enum": [agent.name for agent in agents]}, "task": _TEXT},
        name={**_NAME, "description": resume},
    )


@dataclass(frozen=True, slots=True)
class Builtins:
    config: Config
    setup: TurnSetup
    store: Store
    find_model: Callable[[str], Model]
    default_model: str

    def tool(self, name: str) -> InternalTool | ExternalTool:
        if name == "read_artifact":
            return ExternalTool(SPECS[name], ToolRules(idempotent=True), self.read_artifact)
        offered = delegate_spec(self.setup.agent.sub_agents) if name == "delegate" else SPECS[name]
        return InternalTool(offered, ToolRules(), getattr(self, name))

    def caller_tool(self, tool: pb.CallerTool) -> InternalTool:
        def apply(turn: TurnDraft, call: Call, _: Arguments) -> None:
            longest = self.config.turns.action_seconds
            seconds = min(tool.timeout_seconds or longest, longest)
            open_caller_tool(turn, call, seconds, idempotent=tool.idempotent)

        schema = {"type": "object", **json.loads(tool.parameters_json or '{"properties": {}}')}
        return InternalTool(ToolSpec(tool.name, tool.description, schema), ToolRules(), apply)

    def ask_user(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        action = pb.Action(
            kind=pb.ACTION_KIND_QUESTION, prompt=given["question"], choices=given.get("choices")
        )
        open_action(turn, call, action, self.config.turns.action_seconds)

    def sleep(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        make_wait(turn, call.id, "sleep", given["seconds"])

    def wait_for_input(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        finish_call(turn, call.id, "Waiting for input.")
        ending = End.completed(StopReason.AWAITING_INPUT, given.get("question", ""))
        turn.progress = replace(turn.progress, ending=ending)

    ask_parent = wait_for_input

    def _notebook(self, turn: TurnDraft) -> tuple[notes.Notebook, list[str]]:
        """With the names that are muted. A delegate is bound by what the caller's session mutes."""
        is_shared = self.setup.agent.shared_notes or turn.inbox.has_other_user
        session, user = turn.session.row, "" if is_shared else turn.row.user_name
        muted = turn.draft.read(sessions.read_muted_notes, session.root_id)
        return notes.Notebook(session.account_id, session.workspace, user), muted

    def memory_read(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        notebook, muted = self._notebook(turn)
        if names := given.get("names"):
            found = turn.draft.read(
                notes.texts, notebook, tuple(n for n in names if n not in muted)
            )
            said: object = {
                name: {"text": found[name]}
                if name in found
                else {"error": "muted in this session" if name in muted else "no such note"}
                for name in names
            }
        else:
            listed = dict.fromkeys(name for name, _ in turn.draft.read(notes.names, notebook))
            said = {"notes": [name for name in listed if name not in muted]}
        finish_call(turn, call.id, json.dumps(said, ensure_ascii=False))

    def memory_write(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        (notebook, muted), name, text = self._notebook(turn), given["name"], given["text"]
        if turn.inbox.has_other_user and not self.setup.agent.shared_notes:
            raise ToolError("Several users have spoken in this turn, so it cannot change notes.")
        if name in muted:
            raise ToolError(f"The note {name!r} is muted in this session.")
        try:
            visible = write_note(turn.draft, notebook, name, text)
        except (Invalid, OverLimit) as refusal:
            raise ToolError(str(refusal)) from None
        if not text and (name, False) in visible:
            raise ToolError("A shared note of this name remains. It is not this user's to delete.")
        finish_call(turn, call.id, "Saved." if text else "Deleted.")

    def delegate(self, turn: TurnDraft, call: Call, given: Arguments) -> None:
        if sum(other.state == "delegate" for other in turn.tools.pending) >= limits.OPEN_DELEGATES:
            raise ToolError(f"At most {limits.OPEN_DELEGATES} delegates can work for you at once.")
        open_count, total = turn.draft.read(turns.count_delegates, turn.row.root_turn_id)
        if open_count >= limits.OPEN_DELEGATES_IN_TREE:
            raise ToolError(f"{open_count} delegates already work on this turn, which is the most.")
        if total >= limits.DELEGATES_IN_TREE:
            raise ToolError(f"This turn has had {total} delegates, and can have no more.")
        if not given["task"].strip():
            raise ToolError("The task is blank.")
        [agent] = [sub.agent for sub in self.setup.agent.sub_agents if sub.name == given["agent"]]
        access = turn.draft.read(accounts.read_access, turn.row.account_id)
        if denial := access.first_denial(self.config, self.default_model, agent):
            raise ToolError(f"That agent cannot run: {denial}")
        try:
            terms = terms_for_delegate(agent, self.find_model, self.setup.terms)
        except LookupError as error:
            raise ToolError(f"That agent cannot run: {error}") from None
        task, seconds = given["task"], self.config.turns.delegate_seconds
        delegate(turn, call.id, TurnSetup(agent, terms), given.get("name"), task, seconds)

    async def read_artifact(self, call: Call, *_: object) -> Result:
        given, store = json.loads(call.arguments), self.store
        artifact_id, start = given["artifact_id"], int(given.get("offset", 0))
        artifact = await artifacts.find_artifact(
            store.database.pool, store.account_id, artifact_id, store.root_session_id
        )
        if artifact is None or not artifact.can_be_paged:
            raise ToolError(f"This session has no stored output or readable file {artifact_id!r}.")
        size = artifact.text_bytes if artifact.text_id else artifact.size_bytes
        if start >= size:
            raise ToolError(f"The artifact has only {size} bytes.")
        cap = tool_output_bytes(self.config.turns.tool_output_tokens, self.setup.terms.models[0])
        try:
            # A page with its footer stays under the cap that would store it again.
            page = await store.read(artifact.text_id or artifact_id, start, cap - 100)
        except Unreadable as error:
            raise ToolError(
                f"The artifact is {artifact.unavailable_reason or error.reason}."
            ) from None
        # A character that the page cuts in two belongs to the next page.
        skipped = len(page) - len(page.lstrip(bytes(range(0x80, 0xC0))))
        text = page.decode(errors="ignore")
        end = start + skipped + byte_size(text)
        footer = f"Go on from offset {end}" if end < size else "That was the end"
        return Result([Text(f"{text}\n[{footer}, of {size} bytes.]")])
