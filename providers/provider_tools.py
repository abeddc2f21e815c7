"""Tools that the provider runs: what each is billed on, and how often a call may use it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..contracts.config import ProviderConfig
from ..contracts.models import Model, ModelRequest
from ..contracts.money import Bound, Pass, Price, Usage
from .dialects import dialect_of

Definition = dict[str, Any]

# Vendors' names for the same kind of tool.
_KINDS = {
    "web_search_preview": "web_search",
    "browser_search": "web_search",
    "search": "web_search",
    "collections_search": "file_search",
    "code_interpreter": "code_execution",
    "shell": "code_execution",
    "python": "code_execution",
    "bash_code_execution": "code_execution",
    "text_editor_code_execution": "code_execution",
    "tool_search_tool_bm25": "tool_search",
    "tool_search_tool_regex": "tool_search",
    "mcp_toolset": "mcp",
    "program": "programmatic_tool_calling",
}
_METERS = {
    "web_search": "web_searches",
    "file_search": "file_searches",
    "code_execution": "code_executions",
    "image_generation": "generated_images",
}
# OpenAI, Anthropic and xAI charge only for the tokens of these.
_FREE = ("web_fetch", "tool_search", "mcp", "advisor", "programmatic_tool_calling", "clock")
# The provider defines these, but leaves it to the client to run them.
_RUN_BY_CLIENT = re.compile(r"apply_patch|bash|(browser|computer).*|local_shell|memory|text_editor")

DEFAULT_USES = 5
MOST_USES = 1000
# Anthropic takes `max_uses` for these. It pauses its loop over the others after ten rounds, in
# which the model may make more than one use.
_CAPPED_AT_ANTHROPIC = ("web_search", "web_fetch", "advisor")
_USES_BEFORE_PAUSE = 20
# The tokens that one use is expected to add to the context at most.
_DOCUMENT_TOKENS = 20_000
_RESULT_TOKENS = 4_000
_BRINGS_DOCUMENTS = ("web_search", "x_search", "web_fetch", "file_search")
# The setting that holds a tool of Anthropic's to that many tokens, which has no limit by default.
_TOKEN_CAPS = {"web_fetch": "max_content_tokens", "advisor": "max_tokens"}


def kind_of(name: str) -> str:
    """From the `type` of a definition or an output item, or the name of a use or a counter."""
    bare = re.sub(r"^openrouter:|_calls?$|_\d{8}$|_\d{4}_\d\d_\d\d$", "", name)
    return _KINDS.get(bare, bare)


def meter_of(kind: str) -> str:
    return _METERS.get(kind, f"{kind}_uses")


def kind_defined(definition: Definition) -> str:
    """A definition without a type, as Gemini's are, has the tool's name as its only key."""
    return kind_of(str(definition.get("type") or next(iter(definition), "")))


def needs_price(definition: Definition) -> bool:
    is_openrouters = str(definition.get("type")).startswith("openrouter:")
    return is_openrouters or kind_defined(definition) not in _FREE


def needs_client(config: ProviderConfig, definition: Definition) -> bool:
    """Whether the provider would hand the tool's calls back for the client to run or approve."""
    match definition:
        case {"type": "shell"}:
            return "container" not in str(definition.get("environment"))
        case {"type": "tool_search", "execution": "client"}:
            return True
        case {"type": "mcp"}:
            usual = "always" if dialect_of(config) in ("openai", "azure") else "never"
            return bool(definition.get("require_approval", usual) == "always")
    kind = kind_defined(definition)
    return ":" not in str(definition.get("type")) and bool(_RUN_BY_CLIENT.fullmatch(kind))


def always_searches(config: ProviderConfig, model: Model) -> bool:
    """Whether the model's name or the extra body turns on a web search that is no tool."""
    extra = config.extra_body | model.extra_body
    return (
        bool(re.search(r":online$|^gpt-.*-search-(preview|api)", model.upstream))
        or bool(extra.keys() & {"web_search_options", "search_parameters"})
        or any(plugin.get("id") == "web" for plugin in extra.get("plugins", ()))
    )


def unasked_searches(config: ProviderConfig, model: Model) -> int:
    """How many searches to expect at most of a model that is offered no search tool."""
    if re.match(r"(groq/)?compound", model.upstream):
        return DEFAULT_USES
    return int(always_searches(config, model))


@dataclass(frozen=True, slots=True)
class _Allowance:
    kind: str
    uses: int
    tokens_per_use: int
    # The definition as it is sent, with the vendor's caps in it.
    definition: Definition


def _allowance(config: ProviderConfig, given: Definition) -> _Allowance:
    kind = kind_defined(given)
    tokens = _DOCUMENT_TOKENS if kind in _BRINGS_DOCUMENTS else _RESULT_TOKENS
    parameters = given.get("parameters", {})
    uses = given.get("max_uses") or parameters.get("max_uses") or DEFAULT_USES
    sent = {name: value for name, value in given.items() if name != "max_uses"}
    if config.api == "anthropic" and kind in _CAPPED_AT_ANTHROPIC:
        sent["max_uses"] = uses
        if cap := _TOKEN_CAPS.get(kind):
            tokens = sent.setdefault(cap, tokens)
    elif config.api == "anthropic":
        uses = _USES_BEFORE_PAUSE
    elif given.get("type") == "openrouter:web_search":
        sent["parameters"] = parameters | {"max_uses": uses}
    return _Allowance(kind, uses, tokens, sent)


def definitions(config: ProviderConfig, request: ModelRequest) -> list[Definition]:
    return [_allowance(config, tool).definition for tool in request.provider_tools]


def shared_cap(config: ProviderConfig, request: ModelRequest) -> dict[str, int]:
    """The body field that caps the uses of all tools together, where the vendor has one."""
    dialect = dialect_of(config)
    if not request.provider_tools or (config.api != "openai-responses" and dialect != "openrouter"):
        return {}
    name = "max_turns" if dialect == "xai" else "max_tool_calls"
    total = sum(_allowance(config, tool).uses for tool in request.provider_tools)
    return {name: (config.extra_body | request.model.extra_body).get(name, total)}


def bound(
    config: ProviderConfig,
    request: ModelRequest,
    prompt_tokens: int,
    window: int,
    price_of: Callable[[str], Price | None] = lambda model: None,
) -> Bound:
    """The most that a call can use, whose prompt has `prompt_tokens` at most.

    After each use of a tool, the model reads its whole context again and is billed for it: the
    prompt, its own output, and all that the uses so far have brought in.
    """
    allowances = [_allowance(config, tool) for tool in request.provider_tools]
    uses: Counter[str] = Counter()
    for allowance in allowances:
        uses[meter_of(allowance.kind)] += allowance.uses
    results = [a.tokens_per_use for a in allowances for _ in range(a.uses)]
    for total in shared_cap(config, request).values():
        # The model may spend all of a shared cap on any one tool.
        uses, results = Counter(dict.fromkeys(uses, total)), [max(results)] * total
    if searches := unasked_searches(config, request.model):
        uses[meter_of("web_search")] += searches
        results += [_DOCUMENT_TOKENS] * searches

    billed, context = prompt_tokens, prompt_tokens + request.max_output_tokens
    for tokens in sorted(results, reverse=True):
        context = min(context + tokens, max(window, prompt_tokens))
        billed += context
    return Bound(billed, uses, _advice(allowances, context, price_of))


def _advice(
    allowances: Sequence[_Allowance], context: int, price_of: Callable[[str], Price | None]
) -> tuple[Pass, ...]:
    """An advisor is another model, which reads the whole context each time that it is asked."""
    return tuple(
        Pass(Usage(context, output_tokens=allowance.tokens_per_use), model, price_of(model))
        for allowance in allowances
        if allowance.kind == "advisor" and (model := allowance.definition.get("model"))
        for _ in range(allowance.uses)
    )
