"""`turngate dev`."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from support.deployment import clean_environ
from support.tools import picture
from support.waiting import seen, until
from turngate.client import AsyncClient, Image, pb
from turngate.contracts.errors import SetupError
from turngate.devstack.stack import Stack, free_port, read_env
from turngate.testing import Call, DevServer, Reply, Simulator


def family(server):
    parent = psutil.Process(server._process.pid)
    return [parent, *parent.children(recursive=True)]


def survivors(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


async def test_it_binds_loopback_leaves_nothing_and_an_approval_survives_its_restart(tmp_path):
    with Simulator(Reply(calls=[Call("sleep", {"seconds": 0})])) as sim:
        (config := tmp_path / "turngate.toml").write_text(sim.config())
        server = DevServer(tmp_path / "a folder", config, environ=clean_environ())
        with server:
            async with AsyncClient(server.address, server.api_key) as client:
                session = await client.create_session(
                    tools=[pb.ToolRef(name="sleep", policy=pb.TOOL_POLICY_ASK)]
                )
                run = await session.start(["go", Image(picture())])
                while not run.turn.pending_actions:
                    await seen(run, "turn_changed")
            processes, key = family(server), server.api_key
            listening = [
                c.laddr.ip
                for p in survivors(processes)
                for c in p.net_connections()
                if c.status == "LISTEN"
            ]
            assert len(listening) > 10 and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
            with pytest.raises(SetupError, match="in use"), Stack(tmp_path / "a folder"):
                pass
            shell = clean_environ() | read_env(tmp_path / "a folder" / "env")
        assert survivors(processes) == []
        # This shell has read the `env` file, which names services that have stopped.
        with DevServer(tmp_path / "a folder", config, environ=shell) as server:
            async with AsyncClient(server.address, key) as client:
                resumed = await client.session(session.id, on_approval=lambda _: True).attach(
                    run.turn.id
                )
                assert (await resumed.result()).output == "You said: Slept."
            assert sim.requests[-1].messages[0].images == [picture()]
            processes = family(server)
            await asyncio.to_thread(server._process.stop, signal.SIGKILL)
            await until(lambda: not survivors(processes))


async def test_services_that_are_given_are_used_instead_of_started(app, tmp_path):
    app.configure(providers={"sim": {"api_key_env": "UNSET_KEY"}})
    with DevServer(
        tmp_path / "data", app.config_file, "--no-worker", environ=app.environ()
    ) as server:
        assert len(family(server)) == 1
        async with AsyncClient(server.address, server.api_key) as client:
            assert (await (await client.create_session()).run("go")).output == "You said: go"
    assert "UNSET_KEY" in (tmp_path / "data" / "dev.log").read_text().partition("Warning:")[2]


def test_stacks_that_start_together_do_not_choose_the_same_port():
    ours = free_port()
    theirs = f"from turngate.devstack.stack import free_port; print(free_port({ours}))"
    assert int(subprocess.check_output([sys.executable, "-c", theirs])) != ours


def test_the_port_that_stands_in_for_a_taken_one_is_kept_for_as_long_as_it_is_free(tmp_path):
    def port_at_a_start():
        program = (
            "import pathlib, sys; from turngate.devstack.stack import Stack;"
            f"print(Stack(pathlib.Path(sys.argv[1]), usual_ports=True).port({usual}))"
        )
        return int(subprocess.check_output([sys.executable, "-c", program, tmp_path]))

    usual = free_port()
    chosen = port_at_a_start()
    assert port_at_a_start() == chosen != usual
    with socket.create_server(("127.0.0.1", chosen)):
        assert port_at_a_start() not in (chosen, usual)
