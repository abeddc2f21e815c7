"""A worker that stops itself once, at the point that FREEZE_AT names."""

import os
import signal

from turngate.activities import attempt
from turngate.cli.main import main
from turngate.db.queries import limits
from turngate.turns import model_calls

POINTS = {
    "claim": (attempt.TurnActivities, "_claim_and_work"),
    "locks": (limits, "matching"),
    "commit": (model_calls, "_add_to_totals"),
}
owner, name = POINTS[os.environ["FREEZE_AT"]]
original = getattr(owner, name)


def frozen_first(*arguments, **named):
    setattr(owner, name, original)
    os.kill(os.getpid(), signal.SIGSTOP)
    return original(*arguments, **named)


setattr(owner, name, frozen_first)
main()
