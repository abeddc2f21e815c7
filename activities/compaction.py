"""One try at compacting a turn's context: a model call for a summary, or for a part of one."""

from functools import partial

from ..contracts import telemetry
from ..contracts.models import Reply
from ..contracts.turns import Trigger
from ..process.runtime import Runtime
from ..turns import steps
from ..turns.claimed import ClaimedTurn
from ..turns.compaction import Compactor
from .guard import Guard
from .model_calls import ModelCaller
from .prompting import Prompter


async def compact(
    turn: ClaimedTurn,
    runtime: Runtime,
    guard: Guard,
    prompter: Prompter,
    caller: ModelCaller,
    trigger: Trigger,
) -> None:
    guard.doing = f"compacting the context ({trigger})"
    compactor = Compactor(
        turn.row, turn.setup.terms, turn.context, await prompter.fullness(), trigger
    )
    if not compactor.can_help:
        await turn.write("compaction", compactor.give_up)
        return
    model, config = compactor.summary_model, runtime.config.turns
    window = await runtime.provider(model.provider).context_window(model)
    wanted = compactor.next_request(turn.progress, turn.session.context, window)
    request, proposed = caller.single_prompt(
        "compaction", model, wanted.instructions, wanted.prompt, wanted.output_cap
    )
    with telemetry.span("admission"):
        admitted = await turn.write("admission", partial(steps.admit, call=proposed, config=config))
    if not admitted:
        return
    with caller.start(admitted, request) as call:
        result = await call.send()
        if call.is_cut_by_budget:
            await call.commit("cut", partial(steps.wait_for_more_budget, admitted=admitted))
        elif isinstance(result, Reply):
            await call.commit("completed", lambda draft: compactor.replied(draft, wanted, result))
        else:
            tokens, seconds = proposed.expected.prompt_tokens, config.retry_base_seconds
            await call.commit(
                call.failed_outcome, lambda draft: compactor.failed(draft, result, tokens, seconds)
            )
