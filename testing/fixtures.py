"""Pytest fixtures: `turngate`, a running server whose one model is `simulator`."""

from collections.abc import Iterator

import pytest

from ..contracts.proxies import loopback_exemption
from .dev_server import DevServer
from .simulator.server import Simulator


@pytest.fixture(scope="session")
def turngate_config() -> str:
    """Override this to add tables, such as `[tools.NAME]`, to the configuration."""
    return ""


@pytest.fixture(scope="session")
def _turngate_simulator() -> Iterator[Simulator]:
    with Simulator() as simulator, pytest.MonkeyPatch.context() as patch:
        # A test's own clients reach the simulator and presigned URLs on loopback, past any proxy.
        for name, value in loopback_exemption().items():
            patch.setenv(name, value)
        yield simulator


@pytest.fixture
def simulator(_turngate_simulator: Simulator) -> Simulator:
    """The model, with an empty script and no requests yet."""
    _turngate_simulator.reset()
    return _turngate_simulator


@pytest.fixture(scope="session")
def turngate(
    _turngate_simulator: Simulator, turngate_config: str, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[DevServer]:
    folder = tmp_path_factory.mktemp("turngate")
    config = folder / "turngate.toml"
    config.write_text(f"{turngate_config}\n{_turngate_simulator.config()}", encoding="utf-8")
    with DevServer(folder / "data", config) as server:
        yield server
