"""One reading of the configuration. A request or an attempt keeps the one that it started with."""

from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from ..billing.webhooks import signers_of
from ..contracts.config import Config
from ..contracts.errors import SetupError
from ..contracts.models import ProviderFailure
from ..contracts.settings import secret_from
from ..providers.catalog import Catalog
from ..providers.provider import Provider, Unconfigured
from ..tools.functions import load_functions
from ..tools.hook_runner import Hooks
from ..tools.mcp_pool import load_sdk
from ..tools.sandbox import checking
from ..tools.sandbox.bubblewrap import Bubblewrap
from ..tools.sandbox.folder import Backend
from ..tools.tool import ExternalTool


@dataclass(frozen=True, slots=True)
class Runtime:
    config: Config
    catalog: Catalog
    # The rest is loaded only where turns run. An API process needs no key, tool or hook.
    providers: dict[str, Provider] = field(default_factory=dict)
    functions: dict[str, ExternalTool] = field(default_factory=dict)
    sandboxes: dict[str, Backend] = field(default_factory=dict)
    hooks: Hooks = field(default_factory=lambda: Hooks({}, Path()))
    # Providers of earlier readings, which running attempts may still use.
    retired: tuple[Provider, ...] = ()

    def provider(self, name: str) -> Provider:
        """One that this worker lacks fails as transient: a deployment may be half rolled out."""
        return self.providers.get(name) or Unconfigured(name)

    async def check_sandboxes(self) -> None:
        """Raises SetupError."""
        for name, backend in self.sandboxes.items():
            await checking.check(name, backend)

    async def aclose(self) -> None:
        for provider in (*self.providers.values(), *self.retired):
            await provider.close()


def load_runtime(
    config: Config,
    http: aiohttp.ClientSession | None,
    earlier: Runtime | None = None,
    bwrap: Path | None = None,
) -> Runtime:
    """With `http`, one that can run turns. Raises SetupError, and leaves `earlier` as it is."""
    catalog = Catalog(config)
    if http is None:
        return Runtime(config, catalog)
    # A provider that has left the file stays, for the turns that were accepted with it.
    providers, retired = (dict(earlier.providers), list(earlier.retired)) if earlier else ({}, [])
    for name, settings in catalog.providers.items():
        if name in providers and providers[name].config != settings:
            retired.append(providers.pop(name))
        if name not in providers:
            providers[name] = Provider(settings, config.folder, http)
    for name in config.providers:
        try:
            providers[name].keys.pick("")
        except ProviderFailure as failure:
            raise SetupError(f"providers.{name}: {failure.message}") from None
    for name, server in config.mcp.items():
        load_sdk()
        for variable in filter(None, [*server.pass_env, server.bearer_token_env]):
            secret_from(variable, f"mcp.{name}")
    for name, source in (config.tools | config.mcp).items():
        if source.client_secret_env:
            secret_from(source.client_secret_env, f"{name}.client_secret_env")
    for name, sink in config.sinks.items():
        signers_of(name, sink)
    hooks = Hooks(config.hooks, config.folder)
    sandboxes: dict[str, Backend] = {
        name: Bubblewrap(name, sandbox, config.folder, bwrap)
        for name, sandbox in config.sandboxes.items()
    }
    functions = load_functions(config)
    return Runtime(config, catalog, providers, functions, sandboxes, hooks, tuple(retired))
