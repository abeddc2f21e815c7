"""The operator's TOML file. Each field's description is its entry in the settings reference."""

import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from yarl import URL

from .errors import SetupError

Policy = Literal["allow", "ask", "deny"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Api = Literal["openai-chat", "openai-responses", "openai-completions", "anthropic"]
Dialect = Literal[
    "generic",
    "openai",
    "azure",
    "deepseek",
    "gemini",
    "groq",
    "mistral",
    "openrouter",
    "xai",
    "vllm",
    "llama.cpp",
    "ollama",
]
Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86400)]
Dollars = Annotated[Decimal, Field(ge=0, le=10**6)]
Names = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
Url = Annotated[str, Field(pattern=r"^https?://[^\s/]\S*$")]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]
DAY = 86400


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ProviderConfig(Section):
    api: Api
    """The wire protocol."""
    base_url: Url
    """Up to and including the version, such as `https://api.openai.com/v1`."""
    dialect: Dialect | None = None
    """Whose server this is. Vendors' own hosts and Ollama's port are recognised; others are `generic`."""
    catalog: str | None = None
    """The provider's id in genai-prices, where `base_url` does not tell."""
    api_key_env: Names = []
    """One or more variables, each holding a key."""
    api_key_file: Names = []
    """One or more files with a key on each line, read again when they change."""
    customer_keys: bool | None = None
    """Whether accounts may bring their own keys. By default they may, if the provider has a key."""
    api_key_header: str | None = None
    """Send the bare key in this header (Azure: `api-key`) instead of the protocol's own."""
    headers: dict[str, str] = {}
    """Added to every request."""
    query: dict[str, str] = {}
    """Added to every URL."""
    extra_body: dict[str, Any] = {}
    """Merged into every request body."""
    transport: Literal["auto", "ws-delta", "ws-full", "http-sse"] = "auto"
    """How Responses requests travel."""
    websocket: Literal["delta", "full", "none"] = "delta"
    """The most that the provider's WebSocket can do; `transport` is narrowed to it."""
    websocket_cooldown_seconds: Seconds = 300
    """How long `auto` stays on SSE after a socket has failed."""
    first_frame_seconds: Seconds = 600
    """The wait for the first frame that is not a keep-alive. A model may think in silence."""
    idle_seconds: Seconds = 600
    """The wait for any bytes at all."""
    progress_seconds: Seconds = 600
    """The wait for a frame that is not a keep-alive."""
    settle_seconds: Seconds = 30
    """Silence after complete tool calls, after which the step is taken as finished."""
    total_seconds: Seconds = 3600
    """The deadline of a whole call."""
    max_concurrent_calls: PositiveInt | None = None
    """Across all workers. Calls on customers' own keys do not count."""
    image_types: list[str] = ["image/png", "image/jpeg", "image/webp", "image/gif"]
    """Other images are converted to PNG or JPEG, or withheld if neither is listed."""
    image_max_side: PositiveInt = 2000
    """Larger images are scaled down to this many pixels a side."""
    image_max_bytes: PositiveInt = 3_750_000
    """Larger images are scaled down to this size, which is 5 MB in base64."""
    image_max_count: PositiveInt = 20
    """Images in one request."""
    image_request_bytes: PositiveInt = 18_000_000
    """The bytes of all images and PDFs in one request."""
    pdf_max_pages: PositiveInt = 100
    """The pages of all PDFs in one request. A PDF that does not fit is sent as its text."""

    @property
    def takes_customer_keys(self) -> bool:
        """A server that wants no key would take any, and its calls would be free."""
        has_key = bool(self.api_key_env or self.api_key_file)
        return has_key if self.customer_keys is None else self.customer_keys


class PriceConfig(Section):
    input: Dollars | None = None
    """Dollars per million tokens, like the other token rates. The default is the catalog's."""
    output: Dollars | None = None
    """Reasoning tokens included. Required beside `input`."""
    cache_read: Dollars | None = None
    """The default is `input`."""
    cache_write: Dollars | None = None
    """The default is `input`."""
    cache_write_1h: Dollars | None = None
    """For entries that are kept an hour or longer. The default is `cache_write`."""
    request: Dollars | None = None
    """Dollars per call, where the vendor charges that beside tokens."""
    web_search: Dollars | None = None
    """Dollars per search."""
    file_search: Dollars | None = None
    """Dollars per search."""
    code_execution: Dollars | None = None
    """Dollars per container that a call uses, or per run where the vendor names no container."""
    generated_image: Dollars | None = None
    """Dollars per image."""
    other_tools: dict[str, Dollars] = {}
    """Dollars per use of any other provider-run tool, by its `type` without a date."""

    @model_validator(mode="after")
    def _has_whole_token_rates(self) -> Self:
        rates = (self.input, self.output, self.cache_read, self.cache_write, self.cache_write_1h)
        if None in (self.input, self.output) and any(rate is not None for rate in rates):
            raise ValueError("token rates need both `input` and `output`")
        return self


class OpenModelProfile(Section):
    think_tags: bool = True
    """Take text between `<think>` and `</think>` as reasoning."""
    starts_thinking: bool = False
    """The chat template has already opened `<think>`."""
    text_tool_calls: bool = True
    """Take `<tool_call>` text as a call, if it names an offered tool outside a code fence."""
    escape_control_tokens: bool = True
    """Make template tokens such as `<|im_start|>` inert in the prompt, and restore them after."""
    thinking: bool = True
    """False switches the model's thinking off."""
    learn_context_window: bool = False
    """Ask the server for the window. Ollama is always asked."""


class ModelConfig(Section):
    provider: str
    """A name under `[providers]`, or `openai` or `anthropic`."""
    upstream: str | None = None
    """The provider's name for it. The default is the model's name here."""
    context_window: PositiveInt | None = None
    """The default is the catalog's."""
    max_output_tokens: PositiveInt | None = None
    """The default is 8,192, or a quarter of a smaller window."""
    images: bool = True
    """Whether it takes images. No raw prompt does."""
    pdfs: bool | None = None
    """Whether it takes PDFs, and not just their text. By default, Claude and OpenAI's models do."""
    sampling: bool | None = None
    """Whether it takes `temperature` and `top_p`. By default, not Claude or OpenAI's reasoning models."""
    reasoning_effort: Effort | None = None
    """For agents that set none."""
    native_output_schema: bool = False
    """Also send an output schema in the protocol's own field."""
    price: PriceConfig | None = None
    """The default is the catalog's."""
    service_tiers: dict[str, PriceConfig] = {}
    """Prices by service tier."""
    externally_billed: bool = False
    """Record its calls without debiting them."""
    restricted: bool | None = None
    """Only accounts whose access names it may use it. The default is `externally_billed`."""
    counts_toward_token_limits: bool = True
    """Whether token limits see its calls."""
    provider_tools: dict[str, dict[str, Any]] = {}
    """Tools that the provider runs, in its own format, under the names that agents use."""
    extra_body: dict[str, Any] = {}
    """Merged into its request bodies."""
    profile: OpenModelProfile | None = None
    """Handling for open models. An empty table turns it on, and so does `chat_template`."""
    chat_template: str | None = None
    """For `openai-completions`: the model's Jinja template, or its `tokenizer_config.json`."""
    eos_token: str | None = None
    """The end-of-sequence token, for a template that uses `eos_token` and does not give it."""
    prefill: str = ""
    """For `openai-completions`: every reply begins with this text."""


class ToolRules(Section):
    policy: Policy = "allow"
    """Whether calls run, need approval or are refused."""
    idempotent: bool = False
    """A call that was cut off by a crash may run again."""
    timeout_seconds: Seconds = 600
    """For one call."""
    display_name: str | None = None
    """Shown in events."""
    price: Dollars = Decimal(0)
    """Dollars for a call that succeeds. It is [charged](../billing.md#tool-charges) with the markup."""


_OF_CREDENTIAL = {
    "token_url",
    "client_id",
    "client_secret_env",
    "credential_header",
    "credential_env",
}


class ToolSource(ToolRules):
    restricted: bool = False
    """Only accounts whose access names it may use it."""
    credential: Literal["user", "account"] | None = None
    """Whose [credential](../credentials.md) it is given."""
    token_url: Url | None = None
    """Where OAuth tokens are refreshed. By default, where an HTTP server's own metadata says."""
    client_id: str | None = None
    """The OAuth client, for tokens that are put without one."""
    client_secret_env: str | None = None
    """The variable that holds that client's secret."""

    @model_validator(mode="after")
    def _has_credential_to_configure(self) -> Self:
        if not self.credential and (given := self.model_fields_set & _OF_CREDENTIAL):
            raise ValueError(f"`{min(given)}` needs `credential`")
        return self


class PythonToolConfig(ToolSource):
    function: ImportPath
    """`module:name` of a typed function. Modules beside the file can be imported."""


class McpConfig(ToolSource):
    command: list[str] = []
    """Starts a stdio server for each session."""
    url: Url | None = None
    """A streamable HTTP server."""
    env: dict[str, str] = {}
    """Variables for a stdio server, which inherits only PATH, HOME and the like."""
    pass_env: Names = []
    """Variables of ours that a stdio server gets too."""
    headers: dict[str, str] = {}
    """For an HTTP server."""
    bearer_token_env: str | None = None
    """The variable that holds an HTTP server's token."""
    credential_header: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    """An HTTP server gets the bare credential in this header, and not as a bearer token."""
    credential_env: Annotated[str, Field(pattern=r"^\w+$")] = "TURNGATE_CREDENTIAL"
    """A stdio server gets the credential in this variable."""
    serial: bool = False
    """Run a step's calls to this server one at a time, in order."""
    connect_seconds: Seconds = 60
    """For starting or reaching the server and listing its tools."""
    idle_seconds: Seconds = 600
    """A session's connection is closed after this long unused."""
    max_connections: PositiveInt = 100
    """On one worker. One account can use nine tenths. At the limit an idle one is closed, or a turn waits."""
    tools: dict[str, ToolRules] = {}
    """Rules for single tools, over the server's."""

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either `command` or `url`")
        if self.credential and self.bearer_token_env and not self.credential_header:
            raise ValueError("beside `bearer_token_env`, `credential` needs a `credential_header`")
        return self


class SandboxConfig(Section):
    network: bool = False
    """Commands can reach whatever the worker can, its loopback and cloud metadata included."""
    root: str | None = None
    """A folder to run in, read-only, in place of the worker's own system."""
    packages: list[str] = []
    """From conda-forge, such as `python 3.13.*`. A worker installs them when it starts."""
    env: dict[Annotated[str, Field(pattern=r"^\w+$")], str] = {}
    """Variables for commands. The model can read them."""
    timeout_seconds: Annotated[float, Field(gt=0, le=DAY)] = 120
    """For one command."""
    memory_mib: PositiveInt = 1024
    """For all of a command's processes together."""
    processes: PositiveInt = 128
    """A command's processes and threads at one time."""
    disk_mib: PositiveInt = 256
    """For the working folder, and as much again for a command's `/tmp`. Both take the worker's memory."""
    files: Annotated[int, Field(ge=8, le=100_000)] = 20_000
    """Files, folders and links in the working folder, and as many in `/tmp`."""
    output_bytes: Annotated[int, Field(gt=0, le=2**24)] = 2**20
    """What one command may print."""
    policy: Policy = "allow"
    """Whether calls of its five tools run, need approval or are refused."""
    restricted: bool = False
    """Only accounts whose access names it may use it."""
    price_per_second: Dollars = Decimal(0)
    """Dollars for each second that a command has begun. It is charged with the markup."""


class HookConfig(Section):
    plugin: ImportPath
    """`module:name` of a `Hook` subclass."""
    options: dict[str, Any] = {}
    """Its constructor's arguments."""
    timeout_seconds: Seconds = 5
    """For each of its methods."""


class SinkConfig(Section):
    url: Url
    """Receives one CloudEvent a request."""
    topic: Literal["billing", "turns"] = "billing"
    """Billing events, or turn endings and pending actions."""
    secret_env: Annotated[Names, Field(min_length=1)]
    """The variable with the Standard Webhooks secret (`whsec_...`). With two, each signs every request."""
    bearer_token_env: str | None = None
    """The variable that holds a token for the receiver."""
    timeout_seconds: Seconds = 15
    """For one request."""


class TurnsConfig(Section):
    attempt_timeout_seconds: Seconds = 12
    """A worker that is silent for this long loses its turns."""
    drain_seconds: Seconds | None = None
    """After SIGTERM, calls in flight are cut off this much later. Unset, each runs to its own deadline."""
    retry_base_seconds: Seconds = 1
    """The unit of backoff after a provider's or a sink's failure."""
    budget_wait_seconds: Seconds = DAY
    """Then the turn fails as `budget_exhausted`."""
    capacity_wait_seconds: Seconds = 3600
    """Then the turn fails as `capacity_exhausted`."""
    pause_seconds: Seconds = 7 * DAY
    """Then the turn fails as `pause_expired`."""
    action_seconds: Seconds = 7 * DAY
    """Then the action expires, and the model is told."""
    delegate_seconds: Seconds = 30 * DAY
    """Then the delegate is cancelled, and the model is told."""
    parallel_tools: PositiveInt = 8
    """Calls of one step that run at once."""
    tool_output_tokens: Annotated[int, Field(ge=100, le=200_000)] = 10_000
    """Longer output goes to an artifact, and the model gets its head and tail."""


class ContextConfig(Section):
    compact_at: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of the window, less the output cap, at which the context is compacted."""
    images_kept: PositiveInt = 3
    """The newest images, which are always sent. As many files are, too."""
    images_batch: PositiveInt = 5
    """Older images or files are evicted this many at a time, so that the prompt cache survives."""


def _origin(given: str) -> str:
    """In the form in which a browser sends it."""
    url = URL(given)
    if not (url.scheme and url.host) or url.path_qs not in ("", "/") or "*" in given:
        raise ValueError("must be a scheme, a host and any port, such as https://app.example.com")
    return str(url.origin())


class RetentionConfig(Section):
    delta_seconds: Seconds = 7 * DAY
    """Deltas are pruned this long after their turn has ended."""
    artifact_seconds: Seconds = 30 * DAY
    """Artifacts expire this long after they were stored."""
    notice_seconds: Seconds = 30 * DAY
    """How far back a `turns` sink can be replayed. Undelivered events are kept regardless."""
    session_seconds: Seconds | None = None
    """Sessions are deleted after this long without a turn. By default they are kept."""
    unstored_seconds: Seconds = 60
    """A response with `store: false` is deleted this long after it has ended."""


class HttpConfig(Section):
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    """The origins whose pages may call the API, such as `https://app.example.com`. By default none may."""
    function_seconds: Seconds = 600
    """Outside a conversation, a turn waits this long for function outputs. Later ones start a new turn."""


class LimitsConfig(Section):
    queued_turns: PositiveInt = 100
    """Turns, and also steering inputs, that wait in one session."""
    open_streams: PositiveInt = 10_000
    """For each account, on each API process."""
    requests_per_second: PositiveInt = 2_000
    """For each account, on each API process."""
    attempts: PositiveInt = 2_000
    """Attempts that one worker runs at once. One account can have nine tenths."""
    context_bytes: PositiveInt = 128 * 2**20
    """Of agents, history and images that one worker's attempts have loaded. One account can have half."""
    sandbox_calls: PositiveInt = 8
    """Calls that one worker's sandboxes run at once. One account can have half."""
    idle_sandbox_bytes: PositiveInt = 2**30
    """Of working folders that one worker keeps in memory between calls, for five minutes at most."""
    schedules: PositiveInt = 100
    """For each account."""
    schedule_seconds: Seconds = 60
    """The least time between two firings of a schedule."""


class Config(Section):
    default_model: str | None = None
    """For agents that name none. If only one model is configured, that one."""
    title_model: str | None = None
    """Writes titles. The default is the session's summary model."""
    providers: dict[str, ProviderConfig] = {}
    models: dict[str, ModelConfig] = {}
    tools: dict[str, PythonToolConfig] = {}
    mcp: dict[str, McpConfig] = {}
    sandboxes: dict[str, SandboxConfig] = {}
    hooks: dict[str, HookConfig] = {}
    sinks: dict[str, SinkConfig] = {}
    turns: TurnsConfig = TurnsConfig()
    context: ContextConfig = ContextConfig()
    retention: RetentionConfig = RetentionConfig()
    limits: LimitsConfig = LimitsConfig()
    http: HttpConfig = HttpConfig()
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def folder(self) -> Path:
        """Where the file's relative paths and modules are."""
        return self._folder

    def credential_source(self, name: str) -> ToolSource | None:
        """The tool or MCP server of this name, if it takes a credential."""
        sources = (self.tools.get(name), self.mcp.get(name))
        return next((source for source in sources if source and source.credential), None)

    @model_validator(mode="after")
    def _names_each_sandbox_alone(self) -> Self:
        if shared := self.sandboxes.keys() & {*self.tools, *self.mcp}:
            raise ValueError(
                f"{min(shared)!r} is a sandbox, so no tool or MCP server may have its name"
            )
        return self

    @model_validator(mode="after")
    def _gives_a_credential_one_place(self) -> Self:
        for name in filter(self.credential_source, [*self.tools, *self.mcp]):
            if (name in self.tools) + (name in self.mcp) + (name in self.providers) > 1:
                raise ValueError(f"{name!r} takes a credential, so nothing else may have its name")
        return self


def first_problem(error: ValidationError) -> str:
    """One line about a validation error, without the value, which may be a secret."""
    problems = error.errors()
    # A misspelt key is also a missing one, and the misspelling is the more useful to hear of.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    why = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    where = f"{'.'.join(map(str, problem['loc']))}: " if problem["loc"] else ""
    return f"{where}{why.removeprefix('Value error, ')}{more}"


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    try:
        config = Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: not UTF-8; save it with that encoding") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path}: not valid TOML: {error}") from None
    except ValidationError as error:
        raise SetupError(f"{path}: {first_problem(error)}") from None
    config._folder = path.resolve().parent
    return config
