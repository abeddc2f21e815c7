"""What a worker makes of its configuration, and how that is replaced while turns run."""

from dataclasses import dataclass

from ..contracts.config import Config
from ..contracts.errors import SetupError
from ..contracts.models import ProviderFailure
from ..contracts.settings import secret_from
from ..providers.catalog import Catalog
from ..providers.http import http_client
from ..providers.provider import Provider, Unconfigured
from ..tools.functions import load_functions
from ..tools.hook_runner import Hooks
from ..tools.mcp_pool import load_sdk
from ..tools.tool import ExternalTool
from .sinks import signers_of


@dataclass(frozen=True, slots=True)
class Runtime:
    """One reading of the configuration. An attempt keeps the one that it started with."""

    config: Config
    catalog: Catalog
    providers: dict[str, Provider]
    functions: dict[str, ExternalTool]
    hooks: Hooks

    def provider(self, name: str) -> Provider:
        """One that this worker lacks fails as transient: a deployment may be half rolled out."""
        return self.providers.get(name) or Unconfigured(name)


class Runtimes:
    current: Runtime

    def __init__(self) -> None:
        self.http = http_client()
        self._providers: dict[str, Provider] = {}
        self._replaced: list[Provider] = []

    def prepare(self, config: Config, catalog: Catalog) -> Runtime:
        """Raises SetupError, and changes nothing."""
        # A provider that has left the file stays, for the turns that were accepted with it.
        providers = dict(self._providers)
        for name, settings in catalog.providers.items():
            if name not in providers or providers[name].config != settings:
                providers[name] = Provider(settings, config.folder, self.http)
        for name in config.providers:
            try:
                providers[name].keys.pick("")
            except ProviderFailure as failure:
                raise SetupError(f"providers.{name}: {failure.message}") from None
        for name, server in config.mcp.items():
            load_sdk()
            for variable in filter(None, [*server.pass_env, server.bearer_token_env]):
                secret_from(variable, f"mcp.{name}")
        for name, sink in config.sinks.items():
            signers_of(name, sink)
        return Runtime(config, catalog, providers, load_functions(config), Hooks(config))

    def use(self, runtime: Runtime) -> None:
        self._replaced += [p for n, p in self._providers.items() if runtime.providers[n] is not p]
        self.current, self._providers = runtime, runtime.providers

    async def aclose(self) -> None:
        for provider in (*self._providers.values(), *self._replaced):
            await provider.close()
        await self.http.close()
