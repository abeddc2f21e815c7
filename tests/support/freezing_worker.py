"""A worker that stops itself once, at the point that FREEZE_AT names."""

import os
import signal

from turngate.cli.main import main
from turngate.db import claims, settlement

module, name = {"claim": (claims, "claim"), "commit": (settlement, "_roll_up")}[
    os.environ["FREEZE_AT"]
]
original = getattr(module, name)


async def frozen_first(*arguments):
    setattr(module, name, original)
    os.kill(os.getpid(), signal.SIGSTOP)
    return await original(*arguments)


setattr(module, name, frozen_first)
main()
