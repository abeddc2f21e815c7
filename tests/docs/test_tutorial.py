"""The tutorial's commands work as they are written, and print what the page shows."""

import asyncio
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from support.deployment import clean_environ
from support.manual import ROOT, blocks, output_of
from turngate.devstack.processes import Process
from turngate.devstack.stack import free_port

PAGE = ROOT / "docs/tutorial.md"


async def test_the_tutorial_runs_across_the_restart_that_it_suggests(tmp_path):
    port = str(free_port())
    tool, config, simulate, dev, load, account, ask, *rest = (
        block.replace("8089", port) for block in blocks(PAGE, "sh")
    )
    env = clean_environ() | {
        "TURNGATE_LISTEN": f"127.0.0.1:{free_port()}",
        "TURNGATE_HTTP_LISTEN": "127.0.0.1:0",
    }
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def in_its_own_shell(command, prints):
        log = tmp_path / f"{command.split()[1]}.log"
        shell = ["sh", "-c", f"exec {command} > {log}.out"]
        shown = Path(f"{log}.out")
        shown.write_text("")
        return Process(
            command,
            shell,
            log,
            lambda: prints in shown.read_text(),
            env=env,
            options={"cwd": tmp_path},
        )

    async def in_the_first_shell(*commands):
        return await output_of("sh", "-ec", "".join(commands), env=env, cwd=tmp_path, stdin=b"y\n")

    shown = await in_the_first_shell(tool, config)
    with ExitStack() as cleanup:

        async def start(command, prints):
            cleanup.callback((process := in_its_own_shell(command.strip(), prints)).stop)
            await asyncio.to_thread(process.start)
            return process

        await start(simulate, "[models.simulated]")
        server = await start(dev, "In another shell")
        shown += await in_the_first_shell(load, account, ask, "export -p > variables")
        assert not (tmp_path / "refunds.txt").exists()
        await asyncio.to_thread(server.stop)
        await start(dev, "In another shell")
        shown += await in_the_first_shell(". ./variables\n", *rest)

    shown += (tmp_path / "dev.log.out").read_text()
    for line in "".join(blocks(PAGE, "text")).splitlines():
        assert re.search(".*".join(map(re.escape, line.split("…"))), shown), (line, shown)
    assert (tmp_path / "refunds.txt").read_text() == "ada A-1001 4900\n"
