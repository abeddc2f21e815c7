"""`make bench`, or `make bench ONLY="cancel admission"`. Run nothing else meanwhile."""

import sys

import uvloop
from comparison import peers, under_limits
from crowds import slow_streams, waiting_turns
from database_work import footprint, long_session, long_turn, temporal_history
from neighbours import neighbours
from reactions import cancel, delta_lag, warm_start
from recovery import recovery
from rig import open_rig
from sandboxes import sandbox
from stored_data import admission, fork, ten_times_the_data
from tool_workers import tool_workers
from transports import over_http

BENCHMARKS = {
    each.__name__: each
    for each in (
        *(peers, under_limits, delta_lag, slow_streams, waiting_turns, long_turn, long_session),
        *(ten_times_the_data, temporal_history, footprint, cancel, recovery, warm_start, admission),
        *(fork, neighbours, over_http, tool_workers, sandbox),
    )
}


async def main(names):
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"unknown benchmark {unknown[0]}; use {', '.join(BENCHMARKS)}")
    for name in names:
        async with open_rig() as rig:
            await BENCHMARKS[name](rig)


uvloop.run(main(sys.argv[1:] or list(BENCHMARKS)))
