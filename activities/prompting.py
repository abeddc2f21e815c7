"""Measuring a turn's context, and making its next request."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..artifacts.store import Store
from ..billing.admission import ProposedCall
from ..contracts import pb
from ..contracts.models import ModelRequest, ProviderFailure
from ..contracts.money import Bound
from ..contracts.text import byte_size
from ..process.runtime import Runtime
from ..providers import provider_tools, schemas
from ..providers.schema_work import with_schemas_of
from ..rules import caution, compaction, files, images, prompts, sizes, steps
from ..rules.compaction import Fullness
from ..tools.toolbox import Toolbox
from ..turns.claimed import ClaimedTurn
from .file_supply import FileSupply
from .image_supply import ImageSupply

# Of the window. The rest is for the conversation about them.
_SHARE_FOR_FILES = 0.6


@dataclass(frozen=True, slots=True)
class Prompt:
    request: ModelRequest
    proposed: ProposedCall
    # What the request does with each image and file, and a checksum of all of it.
    routes: dict[str, str]
    prefix: int
    is_probe: bool


class Prompter:
    def __init__(self, turn: ClaimedTurn, runtime: Runtime, toolbox: Toolbox, store: Store) -> None:
        self._turn, self._runtime, self._toolbox = turn, runtime, toolbox
        self._images = ImageSupply(store, runtime.config.context)
        self._files = FileSupply(store)
        # By model and names of tools, which is all that changes them within an attempt.
        self._schema_growth: dict[tuple[str, ...], int] = {}
        self._instructions = prompts.instructions(
            turn.setup.agent.instructions, turn.setup.terms.output_schema_json, toolbox.instructions
        )

    @property
    def cache_key(self) -> str:
        """One for each session and compaction, which forks share. It tells the provider nothing."""
        session, state = self._turn.session, self._turn.session.context
        return hashlib.sha256(f"{state.cache_id or session.id}/{state.start}".encode()).hexdigest()[
            :32
        ]

    def _output_cap(self, window: int) -> int:
        turn, cap = self._turn, self._turn.model.max_output_tokens
        # A window that was learned from the server may be smaller than the cap.
        return min(turn.setup.agent.max_output_tokens or cap, cap if cap < window else window // 4)

    def _base(self) -> tuple[int, int]:
        """A checksum of what comes before the items, and its size."""
        turn, state = self._turn, self._turn.session.context
        _, tools = self._toolbox.offer(state)
        fixed = self._instructions + tools
        return prompts.checksum(f"{turn.model.origin} {state.start} {fixed}"), byte_size(fixed)

    async def fullness(self) -> Fullness:
        turn, config = self._turn, self._runtime.config.context
        provider = self._runtime.provider(turn.model.provider)
        window = await provider.context_window(turn.model)
        base, fixed_bytes = self._base()
        has_tools = bool(self._toolbox.offer(turn.session.context)[0])
        max_images = images.usual_count(config, provider.config.image_max_count) * turn.model.images
        fixed = sizes.tokens(fixed_bytes)
        cap = self._output_cap(window)
        limit = compaction.limit(window, cap, fixed, config.compact_at)
        plan = self._plan_files(window, cap)
        size = sizes.measure(turn.context, base, fixed_bytes, has_tools, max_images, plan)
        return Fullness(size, window, limit, fixed, max_images, cap, plan)

    def _plan_files(self, window: int, output_cap: int) -> sizes.FileSizes:
        turn, config = self._turn, self._runtime.config
        if not turn.session.context.has_stored_output:
            return sizes.NO_FILES
        state = caution.with_caution(
            turn.session.context, turn.progress.retries, turn.context, turn.id
        )
        return files.plan(
            turn.context,
            config.context,
            turn.model,
            self._runtime.provider(turn.model.provider).config,
            room_tokens=int((window - output_cap) * _SHARE_FOR_FILES),
            text_cap=sizes.tool_output_bytes(config.turns.tool_output_tokens, turn.model),
            plain_before=state.plain_before,
        )

    async def needs_compaction(self) -> bool:
        turn = self._turn
        if (
            turn.progress.compacting.just_compacted
            or not (fullness := await self.fullness()).is_full
        ):
            return False
        if turn.progress.compacting.missed_summary and not fullness.is_overfull:
            return False
        return compaction.can_help(turn.context, turn.id, fullness)

    async def prompt(self) -> Prompt:
        turn, agent, model = self._turn, self._turn.setup.agent, self._turn.model
        progress, provider = turn.progress, self._runtime.provider(model.provider)
        state = caution.with_caution(turn.session.context, progress.retries, turn.context, turn.id)
        is_probe = caution.is_probe(turn.session.context, progress.retries, turn.context)
        routes = await self._images.route(turn.context, model, provider, state.plain_before)
        fullness = await self.fullness()
        documents = await self._files.route(turn.context, fullness.files)
        view = prompts.View(
            origin=model.origin,
            base=self._base()[0],
            binds_reasoning=provider.binds_reasoning,
            moves_tool_images=provider.moves_tool_images,
            plain_before=state.plain_before,
            withheld=state.withheld,
            images={i: "" if routed.image else routed.reasons[0] for i, routed in routes.items()}
            | {i: routed.view for i, routed in documents.items()},
        )
        items, prefix = prompts.build(turn.context, view, {i: r.text for i, r in documents.items()})
        choice = steps.tool_choice(turn.setup.terms, progress.steps)
        tools, _ = self._toolbox.offer(state)
        temperature = agent.temperature if agent.HasField("temperature") else None
        top_p = agent.top_p if agent.HasField("top_p") else None
        if progress.steps.loosen_sampling:
            temperature, top_p = max(temperature or 0, 1.0), None
        schema = turn.setup.terms.output_schema_json if model.native_output_schema else ""
        cap = fullness.output_cap
        request = ModelRequest(
            model=model,
            instructions=self._instructions,
            items=items,
            max_output_tokens=min(cap, caution.PROBE_OUTPUT_TOKENS) if is_probe else cap,
            cache_key=self.cache_key,
            images={i: routed.image for i, routed in routes.items() if routed.image},
            tools=tools,
            provider_tools=[
                model.provider_tools[ref.name]
                for ref in agent.tools
                if ref.name in model.provider_tools and ref.policy != pb.TOOL_POLICY_DENY
            ],
            pdfs={i: routed.pdf for i, routed in documents.items() if routed.pdf},
            tools_off=choice == "none",
            forced_tool=choice if choice != "none" and provider.can_force(model, choice) else "",
            output_schema=json.loads(schema) if schema else None,
            reasoning_effort=agent.reasoning_effort or model.reasoning_effort,
            temperature=temperature if model.sampling else None,
            top_p=top_p if model.sampling else None,
            service_tier=agent.service_tier if agent.service_tier in model.tariff.prices else "",
            carry=progress.steps.carry,
        )
        record = prompts.PromptRecord(
            state.start,
            turn.session.last_position,
            view,
            tuple(t.name for t in tools),
            byte_size(self._toolbox.instructions),
            state.skipped,
        )
        records = {i: r.record for i, r in routes.items()} | {
            i: r.record for i, r in documents.items()
        }
        bound = await self._bound(request, fullness)
        proposed = ProposedCall(
            *("step", model, provider.config, fullness.size.expected, bound),
            *(request.max_output_tokens, request.service_tier, record),
            agent=self._turn.setup.terms.agent_name,
        )
        return Prompt(request, proposed, records, prefix, is_probe)

    async def _bound(self, request: ModelRequest, fullness: Fullness) -> Bound:
        """No prompt is billed for more than the window, but provider-run tools add to that."""
        unusual_images = max(len(request.images) - fullness.max_images, 0)
        tokens = fullness.size.bound_tokens + unusual_images * sizes.IMAGE_TOKEN_ALLOWANCE
        tokens += await self._growth_of_schemas(request) + sizes.template_tokens(request.model)
        return provider_tools.bound(
            self._runtime.provider(request.model.provider).config,
            request,
            min(tokens, max(fullness.window, fullness.size.tokens)),
            fullness.window,
            partial(self._runtime.catalog.price_of, request.model),
        )

    async def _growth_of_schemas(self, request: ModelRequest) -> int:
        key = (request.model.name, *(tool.name for tool in request.tools))
        if key not in self._schema_growth:
            parameters = [tool.parameters for tool in request.tools]
            # If they cannot be fitted, the call will fail for that reason before it is sent.
            with suppress(ProviderFailure):
                self._schema_growth[key] = await with_schemas_of(
                    request, schemas.growth, parameters, request.output_schema
                )
        return self._schema_growth.setdefault(key, 0)
