"""The reference turn on Turngate, on three peers and on a bare floor, interleaved."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import AsyncExitStack

from rig import BENCH, PACED, REFERENCE, Turngate, cpu_seconds, interleaved_latency

WARMING_SECONDS, ROUND_SECONDS = 6, 10
# Temporal's timers and the feed's stamps come after a turn has ended, and are part of its cost.
AFTERMATH_SECONDS = 12
# Each runs in an environment of its own, and is charged for the services that it uses.
OTHERS = {
    "floor": ("floor.py", None, ["Postgres", "Temporal"]),
    "LangGraph + Postgres": ("on_langgraph.py", "langgraph", ["Postgres"]),
    "pydantic-ai + DBOS": ("on_dbos.py", "pydantic-ai", ["Postgres"]),
    "pydantic-ai + Temporal": ("on_temporal.py", "pydantic-ai", ["Temporal"]),
}


def python_for(requirements):
    if requirements is None:
        return sys.executable
    home = BENCH.parent / ".venv" / "peers" / requirements
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = ["-m", "pip", "install", "--quiet", "-r", BENCH / "peers" / f"{requirements}.txt"]
        subprocess.run([home / "bin" / "python", *install], check=True)
        (home / "installed").touch()
    return home / "bin" / "python"


class Other:
    """A process that takes a load on its standard input, and answers with each turn's seconds."""

    def __init__(self, script, requirements, services, rig):
        self.rig, self.services = rig, services
        self.command = [python_for(requirements), BENCH / "peers" / script]

    async def __aenter__(self):
        name, url = await self.rig.new_database()
        stack, pipe = self.rig.stack, subprocess.PIPE
        env = {
            "PATH": os.environ["PATH"],
            "POSTGRES": url,
            "QUEUE": name,
            "PROVIDER": self.rig.provider_url,
        }
        env["TEMPORAL"] = stack.env["TURNGATE_TEMPORAL_ADDRESS"]
        self.child = await asyncio.create_subprocess_exec(
            *self.command, stdin=pipe, stdout=pipe, env=env
        )
        self.processes = {
            "app": self.child,
            **{s: getattr(stack, s.lower()) for s in self.services},
        }
        return self

    async def __aexit__(self, *_):
        self.child.kill()
        await self.child.wait()

    async def load(self, model, count, width):
        self.child.stdin.write(f"{model} {count} {width}\n".encode())
        while not (line := await self.child.stdout.readline()).startswith(b"seconds "):
            assert line, f"{self.command[1]} has stopped"
        return json.loads(line.removeprefix(b"seconds "))


async def keep_busy(system, model, width, seconds):
    """Returns how many turns it ran."""
    count, deadline = 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        count += len(await system.load(model, width if model == PACED else 2 * width, width))
    return count


async def cpu_per_turn(system, model, width):
    """In milliseconds, by process."""
    before = {name: cpu_seconds(process) for name, process in system.processes.items()}
    count = await keep_busy(system, model, width, ROUND_SECONDS)
    if "Temporal" in system.processes:
        await asyncio.sleep(AFTERMATH_SECONDS)
    return {n: (cpu_seconds(p) - before[n]) * 1000 / count for n, p in system.processes.items()}


async def cpu_in_turns(systems, model, width, rounds):
    """Each system's median. Each round starts with another system."""
    totals, order = {name: [] for name in systems}, deque(systems)
    for number in range(1, rounds + 1):
        for name in order:
            used = await cpu_per_turn(systems[name], model, width)
            totals[name].append(sum(used.values()))
            parts = ", ".join(f"{process} {ms:.0f}" for process, ms in used.items())
            print(f"  round {number}, {name}: {totals[name][-1]:.0f} ms ({parts})", flush=True)
        order.rotate(len(order) // 2)
    return {name: statistics.median(figures) for name, figures in totals.items()}


def report(what, figures):
    ours, floor, *peers = figures.values()
    each = ", ".join(f"{name} {ms:.0f} ms" for name, ms in figures.items())
    print(
        f"{what}: {each}; {ours / min(peers):.2f} of the best peer, {ours / floor:.2f} of the floor"
    )


async def peers(rig):
    async with AsyncExitStack() as running:
        systems = {"Turngate": await running.enter_async_context(Turngate(rig))}
        for name, how in OTHERS.items():
            systems[name] = await running.enter_async_context(Other(*how, rig))
        for system in systems.values():
            # Many first turns at once trip Temporal's deadlock detector in one peer.
            await system.load(REFERENCE, 1, 1)
            await keep_busy(system, REFERENCE, 16, WARMING_SECONDS)
        alone = await interleaved_latency(*systems.values())
        report("Latency alone", dict(zip(systems, alone, strict=True)))
        await asyncio.sleep(AFTERMATH_SECONDS)
        report("CPU, 32 at once", await cpu_in_turns(systems, REFERENCE, 32, rounds=3))
        report("CPU, paced, 100 at once", await cpu_in_turns(systems, PACED, 100, rounds=3))


async def under_limits(rig):
    """The same turn in an account with three limits, and in one with none."""
    async with Turngate(rig) as limited, Turngate(rig) as free:
        await limited.set_limits()
        systems = {"three limits": limited, "none": free}
        for system in systems.values():
            system.workspace, system.user = "team", "ada"
            await keep_busy(system, REFERENCE, 16, WARMING_SECONDS)
        await asyncio.sleep(AFTERMATH_SECONDS)
        with_limits, without = (await cpu_in_turns(systems, REFERENCE, 32, rounds=5)).values()
    print(
        f"CPU under three limits: {with_limits:.0f} ms against {without:.0f} ms ({with_limits / without:.2f})"
    )
