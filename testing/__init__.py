"""For testing backends: a simulated model, and a real Turngate to run it behind.

Add `pytest_plugins = ["turngate.testing.fixtures"]` to a `conftest.py` for the fixtures.
"""

from .dev_server import DevServer
from .simulator.script import Call, Fault, Gate, Reply, Request, Tokens
from .simulator.server import Simulator

__all__ = ["Call", "DevServer", "Fault", "Gate", "Reply", "Request", "Simulator", "Tokens"]
