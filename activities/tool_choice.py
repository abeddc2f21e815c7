"""Preparing a first step in which the model must call a tool."""

from dataclasses import replace

from ..contracts.errors import FailureCode
from ..contracts.turns import End
from ..providers.provider import Provider
from ..rules.steps import ask_for_tool, tool_choice
from ..tools.toolbox import Toolbox
from ..turns.advance import end_attempt
from ..turns.claimed import ClaimedTurn
from ..turns.drafts import TurnDraft


async def prepare_choice(turn: ClaimedTurn, toolbox: Toolbox, provider: Provider) -> list[str]:
    """See that the tool is offered, or else end the turn. Returns guidance for the model."""
    choice = tool_choice(turn.setup.terms, turn.progress.steps)
    if choice in ("", "none"):
        return []
    offered = [spec.name for spec in toolbox.offer(turn.session.context)[0]]
    has_any = offered or any(
        ref.name in turn.model.provider_tools for ref in turn.setup.agent.tools
    )

    def load(draft: TurnDraft) -> None:
        draft.session.context = replace(draft.session.context, loaded_tools=(choice,))

    if toolbox.is_loadable(choice) and choice not in offered:
        await turn.write("tool choice", load)
    elif not (has_any if choice == "required" else choice in offered):
        problem = f"tool_choice is {choice!r}, but the tools are: {', '.join(offered) or 'none'}"
        problem += "".join(f"; server {name} is unavailable" for name in toolbox.unavailable)
        ending = End.failed(FailureCode.TOOL_UNAVAILABLE, problem)
        await turn.write("tool choice", lambda draft: end_attempt(draft, ending))
    return [] if provider.can_force(turn.model, choice) else [ask_for_tool(choice)]
