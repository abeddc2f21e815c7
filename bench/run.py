"""`make bench`, or `make bench ONLY="cancel admission"`. Run nothing else meanwhile."""

import sys

import uvloop
from comparison import peers
from ledger_size import admission
from reactions import cancel, delta_lag, recovery, warm_start
from rig import open_rig

BENCHMARKS = {
    each.__name__: each for each in (peers, delta_lag, cancel, recovery, warm_start, admission)
}


async def main(names):
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"unknown benchmark {unknown[0]}; use {', '.join(BENCHMARKS)}")
    async with open_rig() as rig:
        for name in names:
            await BENCHMARKS[name](rig)


uvloop.run(main(sys.argv[1:] or list(BENCHMARKS)))
