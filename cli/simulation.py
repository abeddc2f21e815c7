"""`turngate simulate`: a model for trying things without a vendor's key."""

import signal
from contextlib import suppress

from ..contracts.errors import SetupError
from ..testing import Call, Reply, Request, Simulator


def _respond(request: Request) -> Reply:
    said = request.last
    if said.role == "user" and said.text.startswith("/"):
        # The text of attached files follows after a blank line.
        name, _, arguments = said.text[1:].partition("\n\n")[0].partition(" ")
        return Reply(calls=[Call(name, arguments or "{}")])
    return Reply(f"{'The tool' if said.role == 'tool' else 'You'} said: {said.text}", delay=0.03)


def simulate(port: int) -> None:
    simulator = Simulator(port=port)
    simulator.respond = _respond
    try:
        with simulator, suppress(KeyboardInterrupt):
            print(simulator.config(), flush=True)
            signal.pause()
    except OSError as error:
        raise SetupError(f"cannot listen on port {port}: {error.strerror}") from None
