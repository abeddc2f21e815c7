"""A worker that stops itself once, at the point that FREEZE_AT names."""

import os
import signal

from turngate.cli.main import main
from turngate.db import claims, limits, settlement

POINTS = {
    "claim": (claims, "claim"),
    "locks": (limits, "budgets_of"),
    "commit": (settlement, "_roll_up"),
}
module, name = POINTS[os.environ["FREEZE_AT"]]
original = getattr(module, name)


async def frozen_first(*arguments, **named):
    setattr(module, name, original)
    os.kill(os.getpid(), signal.SIGSTOP)
    return await original(*arguments, **named)


setattr(module, name, frozen_first)
main()
