"""The commands, as a person at a terminal uses them."""

import asyncio
import json
import re
import subprocess
import sys
import tomllib

from support.deployment import TESTS
from support.waiting import until
from turngate.client import File, pb
from turngate.devstack.processes import Process
from turngate.devstack.stack import free_port
from turngate.testing import Call, Fault, Gate, Reply, Tokens


async def test_run_streams_the_answer_and_ends_with_tokens_cost_and_a_link(app):
    app.sim.script(
        Reply(calls=[Call("lookup", {"key": "a"})], usage=Tokens(10, 1)),
        Reply("Found it.", usage=Tokens(20, 2)),
    )
    status, answer, notes = await app.cli("run", "go", "--tool", "lookup")
    assert (status, answer) == (0, "Found it.\n")
    assert '[calling lookup {"key": "a"}]' in notes and "30 tokens in, 3 out, $0.000045" in notes
    assert "/workflows/turn%2Fturn_" in notes
    _, printed, _ = await app.cli(
        "run", "-", "--json", "--session", re.search(r"ses_\w+", notes)[0], stdin=b"piped"
    )
    assert (json.loads(printed)["output"], len(app.sim.requests[-1].messages)) == (
        "You said: piped",
        5,
    )
    app.sim.script(Fault("invalid"))
    status, _, notes = await app.cli("run", "go")
    assert (status, "failed as provider_rejected" in notes) == (1, True)


async def test_run_says_when_no_worker_is_up_and_sends_its_files_once_one_is(deploy):
    app = await deploy(worker=False)
    (app.folder / "a.csv").write_text("units\n720\n")
    assert "gone: No such file" in (await app.cli("run", "go", "--attach", "gone"))[2]
    command = [sys.executable, "-m", "turngate", "run", "go", "--attach", app.folder / "a.csv"]
    app.processes.append(run := Process("run", command, app.folder / "log", env=app.environ()))
    run.start()
    await until(lambda: "No worker is running" in run.log.read_text())
    app.sim.script(Reply("Got it.", gate=(gate := Gate())))
    await app.start_node("worker")
    await gate.reached()
    [turn] = await app.client.list_turns()
    assert not (await app.call("GetTurn", turn_id=turn.id)).has_no_worker
    gate.open()
    await until(lambda: not run.is_running)
    assert "Got it." in run.log.read_text() and "720" in app.sim.requests[0].last.text


async def test_chat_takes_piped_lines_and_the_version_is_the_projects(app):
    command = [sys.executable, "-m", "turngate", "chat"]
    options = {"input": b"one\n\ntwo", "env": app.environ(), "cwd": app.folder, "timeout": 180}
    answers = await asyncio.to_thread(subprocess.check_output, command, **options)
    assert answers == b"You said: one\nYou said: two\n"
    project = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]
    assert await app.cli("--version") == (0, f"turngate {project['version']}\n", "")


async def test_an_operator_finds_a_stuck_turn_and_clears_it(app):
    app.sim.script(Reply(calls=[Call("ask_user", {"question": "Sure?"})]))
    session = await app.session("ask_user")
    stuck = await session.start("go")
    await app.waiting(stuck, pb.WAIT_REASON_ACTION)
    behind = await session.start("next")
    (_, active, _), (_, own, _) = await asyncio.gather(
        app.cli("turns"), app.cli("turns", "--session", session.id)
    )
    assert (re.findall(r"turn_\w+", active), "waiting on action" in active) == (
        [stuck.turn.id],
        True,
    )
    assert re.findall(r"turn_\w+", own) == [stuck.turn.id, behind.turn.id]
    assert "cancelled" in (await app.cli("cancel", stuck.turn.workflow_id))[1]
    assert ((await behind.result()).output, await app.closed(stuck.turn)) == (
        "You said: next",
        "CANCELED",
    )


async def test_the_simulated_model_prints_its_configuration_and_calls_tools_on_request(app):
    log = app.folder / "simulated.toml"
    command = [sys.executable, "-m", "turngate", "simulate", "--port", "0"]
    app.processes.append(
        model := Process("model", command, log, lambda: "price" in log.read_text())
    )
    await asyncio.to_thread(model.start)
    await app.reload(**tomllib.loads(log.read_text()))
    session = await app.session("lookup", model="simulated")
    turn = await session.run(['/lookup {"key": "a"}', File(b"units\n720\n", "a.csv")])
    assert turn.output == "The tool said: value of a"


async def test_a_mistake_or_a_missing_service_gives_one_clear_line(app, tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    unmigrated = app.stack.env["TURNGATE_DATABASE_URL"]
    (tmp_path / "typo.toml").write_text("[turns]\nparalel_tools = 2")
    (tmp_path / "tool.toml").write_text('[tools.x]\nfunction = "nowhere:x"')
    cases = [
        (["run", "hi"], {"TURNGATE_ADDRESS": closed}, f"cannot reach Turngate at {closed}"),
        (["run", "hi"], {"TURNGATE_API_KEY": ""}, "TURNGATE_API_KEY is not set"),
        (["run", "hi", "--model", "nope"], {}, "unknown model 'nope'"),
        (["api"], {"TURNGATE_ADMIN_KEY": ""}, "TURNGATE_ADMIN_KEY is not set"),
        (["api"], {"TURNGATE_DATABASE_URL": unmigrated}, "run `turngate migrate`"),
        (
            ["api"],
            {"TURNGATE_DATABASE_URL": f"postgresql://u:p@{closed}/d"},
            "cannot reach Postgres",
        ),
        (["worker"], {"TURNGATE_TEMPORAL_ADDRESS": closed}, "cannot reach Temporal"),
        (["worker", "--config", "tool.toml"], {}, "tools.x: cannot load nowhere:x"),
        (["migrate", "--config", "typo.toml"], {}, "turns.paralel_tools: unknown key"),
        (["inspect", "nope"], {}, "turn 'nope' not found"),
    ]
    for arguments, env, expected in cases:
        status, _, errors = await app.cli(*arguments, **env)
        assert (status, errors.count("\n"), expected in errors) == (1, 1, True), errors
