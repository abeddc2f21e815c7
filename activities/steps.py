"""One step's model call: the guidance before it, its admission, its stream and its commit."""

from dataclasses import dataclass, replace
from functools import partial

from ..artifacts.store import Store
from ..contracts import limits, messages, telemetry
from ..contracts.errors import TooCostly
from ..contracts.history import Block, Call, Guidance, Step
from ..contracts.models import Delta, ProviderFailure, Reply
from ..isolation import helpers
from ..process.runtime import Runtime
from ..rules import compaction, moves
from ..rules.compaction import Fullness
from ..rules.schemas import text_violation
from ..rules.steps import Misfit, json_answer
from ..rules.tools import with_usable_ids
from ..tools.hook_runner import Verdicts, turn_info
from ..tools.hooks import TurnInfo
from ..tools.toolbox import Toolbox
from ..turns import steps
from ..turns.claimed import ClaimedTurn
from ..turns.deltas import DeltaStream, DeltaWriter
from ..turns.step_endings import StepEnding
from .guard import Guard
from .model_calls import LiveCall, ModelCaller
from .prompting import Prompt, Prompter
from .titles import begin_title
from .tool_choice import prepare_choice


@dataclass(frozen=True, slots=True)
class Stepper:
    turn: ClaimedTurn
    runtime: Runtime
    guard: Guard
    prompter: Prompter
    caller: ModelCaller
    toolbox: Toolbox
    store: Store
    deltas: DeltaWriter

    async def take_step(self) -> None:
        turn, number = self.turn, self.turn.progress.steps.count + 1
        self.guard.doing = f"step {number}: preparing the request"
        asked = await prepare_choice(turn, self.toolbox, self.runtime.provider(turn.model.provider))
        if not isinstance(turn.work, moves.CallModel):
            return
        fullness = await self.prompter.fullness()
        await self._give_guidance(fullness, asked)
        if not isinstance(turn.work, moves.CallModel):
            return
        prompt = await self.prompter.prompt()
        routes, config = None if prompt.is_probe else prompt.routes, self.runtime.config.turns
        admit = partial(steps.admit_step, call=prompt.proposed, routes=routes, config=config)
        with telemetry.span("admission"):
            admitted = await turn.write("admission", admit)
        if not admitted:
            return
        begin_title(turn, self.caller)
        self.guard.doing = f"step {number}: calling model {turn.model.name}"
        with self.caller.start(admitted, prompt.request) as call:
            stream, verdicts = self.deltas.open(turn, call.id, self.guard.stop), Verdicts()
            try:
                await (call.send() if prompt.is_probe else self._stream(call, stream, verdicts))
            finally:
                unstored = stream.close()
            ending = StepEnding(
                turn.setup.terms,
                turn.model,
                turn.context,
                fullness,
                admitted,
                prompt.prefix,
                unstored,
            )
            await self._commit(call, prompt, ending, verdicts)

    @property
    def _info(self) -> TurnInfo:
        return turn_info(self.turn.row, self.turn.session, self.turn.model.name)

    async def _give_guidance(self, fullness: Fullness, asked: list[str]) -> None:
        """Add to the tail of history whatever the model should know before this call."""
        turn, state, so_far = self.turn, self.turn.session.context, self.turn.progress.steps
        verdicts = await self.runtime.hooks.run("before_model", self._info)
        unanswered = [entry.item for entry in compaction.unanswered(turn.context, turn.id)]
        said = [item.text for item in unanswered if isinstance(item, Guidance)]
        verdicts.guidance = [text for text in (*verdicts.guidance, *asked) if text not in said]
        texts, connections = self.toolbox.news(state.connections)
        known = replace(state, connections=connections, tool_owners=dict(self.toolbox.owners))
        passed = compaction.guidance(fullness.size.tokens, fullness.window, state.guided_percent)
        if passed and turn.setup.agent.context_guidance:
            known, texts = replace(known, guided_percent=passed[0]), [*texts, passed[1]]
        wraps_up = so_far.count >= turn.setup.terms.max_steps and not so_far.wrapping_up
        if so_far.guidance or known != state or wraps_up or verdicts.guidance or verdicts.stop:
            give = partial(steps.give_guidance, texts=texts, known=known, wraps_up=wraps_up)
            await turn.write("guidance", verdicts.apply, give)

    async def _stream(self, call: LiveCall, stream: DeltaStream, verdicts: Verdicts) -> None:
        hooks = self.runtime.hooks
        async with hooks.watching(self._info, verdicts) as watch:

            def emit(delta: Delta) -> None:
                if watch:
                    watch(delta.text)
                stream.add(delta)

            await call.send(emit if watch else stream.add, stream.rest)
        if hooks and isinstance(call.result, Reply):
            step = Step(call.id, "", call.result.blocks)
            calls = [messages.tool_call(tool_call) for tool_call in step.calls]
            await hooks.run("after_model", self._info, step.text, calls, into=verdicts)

    async def _commit(
        self, call: LiveCall, prompt: Prompt, ending: StepEnding, verdicts: Verdicts
    ) -> None:
        if isinstance(result := call.result, ProviderFailure):
            seconds = self.runtime.config.turns.retry_base_seconds
            failed = partial(ending.failed, failure=result, retry_seconds=seconds)
            await call.commit(call.failed_outcome, failed, verdicts.apply)
        elif result is None or verdicts.cut or verdicts.stop:
            await call.commit(
                "cut", partial(ending.cut_by_hook, reason=verdicts.cut), verdicts.apply
            )
        elif prompt.is_probe:
            await call.commit("completed", ending.probe_accepted)
        elif call.is_cut_by_budget:
            await call.commit("cut", ending.cut_by_budget)
        else:
            reply = replace(result, blocks=await self._blocks(result))
            misfit = await self._misfit(reply)
            replied = partial(ending.replied, reply=reply, report=call.report, misfit=misfit)
            await call.commit("completed", replied, verdicts.apply)

    async def _blocks(self, reply: Reply) -> tuple[Block, ...]:
        """As they go into history: calls have usable ids and display names, and images are stored."""

        def named(block: Block) -> Block:
            if isinstance(block, Call) and (tool := self.toolbox.tools.get(block.name)):
                return replace(block, display_name=tool.rules.display_name or "")
            return block

        images = [await self.store.put_image(image) for image in reply.images]
        return (*map(named, with_usable_ids(reply.blocks, self.turn.context)), *images)

    async def _misfit(self, reply: Reply) -> Misfit | None:
        schema_json = self.turn.setup.terms.output_schema_json
        if not schema_json or (answer := json_answer(reply)) is None:
            return None
        try:
            problem = await helpers.run(
                text_violation, schema_json, answer, cpu_seconds=limits.VALIDATION_SECONDS
            )
        except TooCostly as error:
            return Misfit(f"it cannot be checked against the schema: {error}", False)
        return Misfit(problem) if problem else None
