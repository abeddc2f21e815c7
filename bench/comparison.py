"""The reference turn on Turngate, on three peers and on a bare floor, interleaved."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from functools import partial

from rig import BENCH, PACED, REFERENCE, Turngate, cpu_seconds

ROUNDS = 2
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


async def cpu_per_turn(system, model, count, width):
    """In milliseconds, by process."""
    before = {name: cpu_seconds(process) for name, process in system.processes.items()}
    await system.load(model, count, width)
    return {n: (cpu_seconds(p) - before[n]) * 1000 / count for n, p in system.processes.items()}


async def measure(system):
    await system.load(REFERENCE, 16, 16)
    alone = 1000 * statistics.median(await system.load(REFERENCE, 11, 1))
    burst = await cpu_per_turn(system, REFERENCE, 64, 32)
    return alone, burst


def parts(by_process):
    return f"{sum(by_process.values()):.0f} ms ({', '.join(f'{n} {ms:.0f}' for n, ms in by_process.items())})"


async def compare(rig, systems):
    figures = defaultdict(lambda: defaultdict(list))
    for number in range(1, ROUNDS + 1):
        for name, make in systems.items():
            async with make(rig) as system:
                alone, burst = await measure(system)
                print(
                    f"round {number}, {name}: alone {alone:.0f} ms; CPU {parts(burst)}", flush=True
                )
                figures["Latency alone"][name].append(alone)
                figures["CPU, 32 at once"][name].append(sum(burst.values()))
                if number == ROUNDS:
                    paced = await cpu_per_turn(system, PACED, 100, 100)
                    print(f"paced, {name}: CPU {parts(paced)}", flush=True)
                    figures["CPU, paced, 100 at once"][name].append(sum(paced.values()))
    return {what: {n: statistics.mean(v) for n, v in by.items()} for what, by in figures.items()}


async def peers(rig):
    others = {name: partial(Other, *how) for name, how in OTHERS.items()}
    for what, means in (await compare(rig, {"Turngate": Turngate, **others})).items():
        ours, floor = means.pop("Turngate"), means.pop("floor")
        print(
            f"{what}: {ours:.0f} ms, {ours / min(means.values()):.2f} of the best peer, "
            f"{ours / floor:.2f} of the floor"
        )
