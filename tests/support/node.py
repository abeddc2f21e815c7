"""Programs that run on Node.js."""

import asyncio
import fcntl
import json
import subprocess
import sys
from contextlib import asynccontextmanager

from .deployment import TESTS, clean_environ

ROOT = TESTS.parent


def make(target):
    """`make test` has made it already. A run of pytest alone has not."""
    with (ROOT / "Makefile").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            ["make", "--silent", "--old-file=.venv/installed", target], cwd=ROOT, check=True
        )


@asynccontextmanager
async def node_program(name, *arguments):
    """Yields a function that sends it any line of JSON that is given, and returns its next."""
    await asyncio.to_thread(make, "tests/node/node_modules/.installed")
    command = [sys.executable, ROOT / "scripts/node.py", "node", TESTS / "node" / name, *arguments]
    pipe = subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, env=clean_environ(), limit=2**24
    )

    async def exchange(*line):
        if line:
            child.stdin.write(json.dumps(line).encode() + b"\n")
        return json.loads(await child.stdout.readline())

    try:
        yield exchange
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()
