"""A session's working folder: its tools, what is stored of it, and how long that lasts."""

import os
from datetime import UTC, datetime, timedelta

import pytest

from support.deployment import DOLLAR, Deployment
from support.sandbox import content, download, outputs, results, shell, text_of
from support.tools import picture
from support.waiting import refused, until
from turngate.artifacts import store
from turngate.artifacts.bucket import key_of
from turngate.client import File, Image, pb
from turngate.contracts.ids import id_at
from turngate.testing import Call, Reply

SURVEY = r"find * -printf '%p %y %m %n %l\n' -type f -printf '%p %s %T@\n' | sort; cat a"


@pytest.fixture(scope="module")
async def shared_deployment(stack, tmp_path_factory):
    deployment = Deployment(stack, tmp_path_factory.mktemp("sandbox"))
    yield await deployment.start(sandboxes={"box": {}, "other": {"price_per_second": 0.01}})
    await deployment.close()


@pytest.fixture
async def session(tenant):
    return await tenant.session("box")


async def paths(app, session, path=""):
    return [file.path for file in await app.client.list_files(session.id, path)]


async def uploaded(app):
    return (await app.account()).artifact_bytes


async def test_the_file_tools_write_edit_read_and_share(tenant, session):
    *_, read, shown, shared = await results(
        tenant,
        session,
        Call("write_file", {"path": "notes/é.txt", "content": "one\r\ntwo\r\nthree\r\n"}),
        Call("edit_file", {"path": "/work/notes/é.txt", "old": "one\ntwo", "new": "1\n2\n2"}),
        Call("read_file", {"path": "./notes/../notes/é.txt"}),
        Call("read_file", {"path": "image-1.png"}),
        Call("share_file", {"path": "notes/é.txt"}),
        input=["go", Image(picture())],
    )
    assert text_of(read) == "1\r\n2\r\n2\r\nthree\r\n"
    assert shown.content[0].artifact.media_type == "image/png"
    assert sum(len(message.images) for message in tenant.sim.requests[-1].messages) == 2
    [artifact] = [part.artifact for part in shared.content if part.HasField("artifact")]
    url = (await tenant.call("GetArtifact", artifact_id=artifact.id)).url
    assert (artifact.name, await download(url)) == ("é.txt", text_of(read).encode())

    edits = [{"old": old, "new": "", "path": "notes/é.txt"} for old in ("2", "four")]
    calls = [*(Call("edit_file", edit) for edit in edits), Call("read_file", {"path": "no"})]
    failed = await results(tenant, session, [*calls, "echo out; echo error >&2; exit 3"])
    assert [(result.is_error, text_of(result).rpartition(": ")[2]) for result in failed] == [
        (True, "`old` is in it more than once, so give more of the text around it."),
        (True, "`old` is not in it."),
        (True, "No such file or directory."),
        (True, "out\nerror\n[exit code 3]"),
    ]


async def test_a_steps_calls_run_in_their_order(tenant, session):
    step = [f"sleep 0.0{5 - n}; echo {n} >> f" for n in range(5)]
    assert (await outputs(tenant, session, [*step, "cat f"]))[-1] == "0\n1\n2\n3\n4\n"


async def test_modes_links_times_and_empty_folders_survive_a_restore(tenant, session):
    build = r"""mkdir -p empty shut/deep; echo text > a; ln a hard; ln -s a soft; ln -s /nowhere out
        echo s > shut/deep/s; chmod 0 shut/deep/s; chmod 750 a; : > none; touch -d 2001-02-03 none
        printf x > "$(printf 'not\377utf8')"; echo n > 'new
line'; head -c 20000000 /dev/urandom > big; sha256sum big > sums; chmod 500 shut"""
    _, before = await outputs(tenant, session, build, SURVEY)
    tenant.node.folders.close()
    after = await outputs(tenant, session, SURVEY, "sha256sum -c sums; echo more >> hard; cat a")
    assert after == [before, "big: OK\ntext\nmore\n"]
    assert "empty d 755" in before and "hard f 750 2" in before
    listed = await tenant.client.list_all(
        tenant.client.turns.ListFiles,
        pb.ListFilesRequest(session_id=session.id, page_size=1),
        "files",
    )
    assert [(f.path, f.kind, f.target) for f in listed[4:8]] == [
        ("new\nline", "file", ""),
        ("none", "file", ""),
        ("not\ufffdutf8", "file", ""),
        ("out", "link", "/nowhere"),
    ]
    assert await paths(tenant, session, "/work/shut/") == ["shut/deep", "shut/deep/s"]
    assert [await content(tenant, session, name) for name in ("none", "shut/deep/s")] == [
        b"",
        b"s\n",
    ]


async def test_only_new_content_is_uploaded(tenant, session):
    await outputs(tenant, session, "for n in $(seq 50); do head -c 10000 /dev/urandom > $n; done")
    assert await uploaded(tenant) == 500_000
    await outputs(tenant, session, "cat * > /dev/null", "mv 1 moved; cp 2 copy; chmod +x 3; rm 4")
    assert await uploaded(tenant) == 500_000
    await outputs(tenant, session, "echo line >> 5")
    assert await uploaded(tenant) == 510_005
    first, again = [await tenant.client.get_file(session.id, "5") for _ in range(2)]
    assert (first.artifact, await uploaded(tenant)) == (again.artifact, 520_010)


async def test_a_write_through_a_memory_map_is_saved(tenant, session):
    """Reading the page first lets the write change none of the file's usual times."""
    code = "import mmap; f = open('f', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = m[0] + 1"
    await outputs(tenant, session, "echo a > f; sleep 0.1", "true", f'python3 -c "{code}"')
    assert await content(tenant, session, "f") == b"b\n"


async def test_attached_files_appear_once_under_their_names(tenant, session):
    await session.run(
        ["For later.", File(b"a,b\n1,2\n", "../data.csv"), File(b"other", "data.csv")]
    )
    [first] = await outputs(tenant, session, "cat data.csv data-2.csv; rm data-2.csv; mkdir d")
    assert first.startswith("a,b\n1,2\nother\n[Attached files were put in the working folder")
    assert await uploaded(tenant) == 13
    more = ["go", File(b"newer", "data.csv"), File(b"file", "d")]
    await outputs(tenant, session, "true", input=more)
    tenant.node.folders.close()
    assert await outputs(tenant, session, "ls; cat data.csv") == ["d\nd-2\ndata.csv\nnewer"]


async def test_a_fork_has_the_files_of_its_turn_and_outlasts_its_source(tenant, session):
    for number in range(3):
        await outputs(tenant, session, f"echo {number} >> f; rm -f only-*; touch only-{number}")
    turns = await tenant.client.list_turns(session_id=session.id)
    late = await session.fork(turns[2].id)
    early, empty = await late.fork(turns[1].id), await session.fork(turns[0].id)
    await session.delete()
    await tenant.sweep()
    assert await outputs(tenant, late, "echo late >> f; cat f; ls") == ["0\n1\nlate\nf\nonly-1\n"]
    await late.delete()
    await tenant.sweep()
    assert await outputs(tenant, early, "cat f; ls") == ["0\nf\nonly-0\n"]
    assert (await paths(tenant, empty), await uploaded(tenant)) == ([], 2)


async def test_a_fork_has_the_artifacts_too_and_does_not_attach_a_removed_file_again(
    tenant, session
):
    await outputs(tenant, session, "rm a.csv", input=["go", File(b"a\n1\n", "a.csv")])
    assert await outputs(tenant, await session.fork(), "ls") == ["[no output]"]
    await outputs(tenant, session, "echo kept > f", Call("share_file", {"path": "f"}))
    assert await outputs(tenant, await session.fork(), "ls") == ["f\n"]


async def test_calls_run_in_order_whichever_is_approved_first(tenant):
    session = await tenant.session(pb.ToolRef(name="box", policy=pb.TOOL_POLICY_ASK))
    tenant.sim.script(Reply(calls=[shell(f"echo {number} >> f") for number in range(3)]))
    run = await session.start("go")
    actions = (await tenant.waiting(run, pb.WAIT_REASON_ACTION)).pending_actions
    for action in sorted(actions, key=lambda action: action.call.arguments_json, reverse=True):
        await tenant.waiting(run, pb.WAIT_REASON_ACTION)
        await until(lambda: tenant.has_no_activity(run.turn))
        await tenant.call("ResolveAction", action_id=action.id, approval={"approved": True})
    await run.result()
    assert await content(tenant, session, "f") == b"0\n1\n2\n"


async def test_localhost_has_an_address_and_a_file_of_any_name_can_be_fetched(tenant, session):
    [found, _] = await outputs(tenant, session, "getent hosts localhost", r"echo 1 > $'a\xff'")
    assert found.split()[1] == "localhost"
    assert [await content(tenant, session, path) for path in await paths(tenant, session)] == [
        b"1\n"
    ]


async def test_a_deleted_file_expires_though_one_that_was_saved_with_it_is_in_use(
    tenant, session, monkeypatch
):
    long_ago = datetime.now(UTC) - timedelta(days=31)
    with monkeypatch.context() as patch:
        patch.setattr(store, "new_id", lambda kind: id_at(kind, long_ago, os.urandom(8)))
        await outputs(tenant, session, "seq 1000 > big; echo a > small; ln small same")
    await outputs(tenant, session, "rm big")
    for _ in range(2):
        await tenant.sql(
            "UPDATE artifacts SET sweep_time = sweep_time - interval '20 days' WHERE account_id = $1",
            tenant.account_id,
        )
        await tenant.sweep()
        assert await outputs(tenant, session, "cat small same") == ["a\na\n"]
        tenant.node.folders.close()
    assert (await tenant.account()).artifact_bytes == 2


@pytest.mark.parametrize("how", ["delete", "erase"])
async def test_nothing_of_a_removed_session_is_left(tenant, how):
    session = await tenant.client.create_session(tools=["box"], user="ada")
    await outputs(tenant, session, "echo one > f", "echo two > f")
    packs = await tenant.sql(
        "SELECT account_id, id FROM artifacts WHERE root_session_id = $1", session.id
    )
    await (session.delete() if how == "delete" else tenant.client.erase_user("ada"))
    await tenant.sweep()
    assert [await tenant.node.bucket.exists(key_of(*pack)) for pack in packs] == [False, False]
    assert await tenant.sql("SELECT FROM sandbox_files WHERE session_id = $1", session.id) == []
    assert await uploaded(tenant) == 0
    with refused("NOT_FOUND"):
        await paths(tenant, session)


async def test_files_last_while_the_folder_is_used_and_then_expire(tenant, session):
    async def expire_in(interval):
        query = (
            f"UPDATE artifacts SET sweep_time = now() + interval '{interval}' WHERE account_id = $1"
        )
        await tenant.sql(query, tenant.account_id)

    await outputs(tenant, session, "echo old > f; mkdir d")
    await expire_in("1 hour")
    await outputs(tenant, session, "true")
    assert await tenant.sql(
        "SELECT FROM artifacts WHERE account_id = $1 AND sweep_time > now() + interval '29 days'",
        tenant.account_id,
    )
    await expire_in("0")
    await tenant.sweep()
    assert (await paths(tenant, session), await uploaded(tenant)) == (["d"], 0)
    first, second = await outputs(tenant, session, "ls", "ls")
    assert first.startswith("d\n\n[1 files had not been used") and second == "d\n"


@pytest.mark.parametrize("size", [2000, 20_000_000])
async def test_a_call_that_passes_the_quota_is_undone(tenant, session, size):
    terms = {"artifact_quota_bytes": size // 2}
    await tenant.as_admin("UpdateAccount", account_id=tenant.account_id, terms=terms)
    full = f"echo b >> f; head -c {size} /dev/urandom > big"
    _, undone, after = await results(tenant, session, "echo a > f", full, "cat *")
    assert (undone.is_error, "quota is full" in text_of(undone), text_of(after)) == (
        True,
        True,
        "a\n",
    )
    assert await uploaded(tenant) == 2


async def test_a_file_too_large_for_memory_is_shared_and_fetched_whole(tenant, session):
    make = "head -c 40000000 /dev/urandom > big.bin; sha256sum big.bin"
    made, shared = await results(tenant, session, make, Call("share_file", {"path": "big.bin"}))
    fetched = await tenant.client.get_file(session.id, "big.bin")
    assert shared.content[1].artifact == fetched.artifact
    assert (fetched.artifact.sha256, len(await download(fetched.url))) == (
        text_of(made)[:64],
        40_000_000,
    )


async def test_a_folder_whose_stored_bytes_are_damaged_is_not_used(tenant, session):
    await outputs(tenant, session, "echo right > f")
    [pack] = await tenant.sql(
        "SELECT account_id, id FROM artifacts WHERE root_session_id = $1", session.id
    )
    await tenant.node.bucket.put(key_of(*pack), b"wrong\n", "text/plain")
    tenant.node.folders.close()
    [result] = await results(tenant, session, "cat f")
    assert result.is_error and "cannot be read from storage" in text_of(result)


async def test_a_folder_is_restored_if_its_process_has_been_ended(tenant, session):
    await outputs(tenant, session, "echo kept > f")
    keeper = tenant.node.folders._idle[session.id][0].folder._keeper
    os.kill(keeper.pid, 9)
    await until(lambda: keeper.returncode)
    assert await outputs(tenant, session, "cat f") == ["kept\n"]


async def test_time_is_charged_by_the_second_even_if_the_command_fails(tenant):
    session = await tenant.session("other")
    await results(
        tenant, session, "sleep 1; exit 1", Call("write_file", {"path": "f", "content": ""})
    )
    [record] = [record for record in await tenant.usage() if record.purpose == "tool"]
    [line] = record.line_items
    assert (record.tool, line.meter, line.quantity >= 2) == ("other", "sandbox_seconds", True)
    assert record.charged_micros == line.quantity * DOLLAR // 100
    [hold] = await tenant.sql(
        "SELECT hold_micros FROM model_calls WHERE id = $1", record.model_call_id
    )
    assert hold[0] == 120 * DOLLAR // 100


async def test_requests_about_files_and_sandboxes_are_checked(tenant, session):
    await outputs(tenant, session, "ln -s /etc/passwd link; echo a > f")
    stranger = await tenant.new_account(
        f"{tenant.account_id}-2", DOLLAR, access={"tools": ["echo"]}
    )
    for code, naming, request in (
        ("NOT_FOUND", "session", stranger.list_files(session.id)),
        ("NOT_FOUND", "session", stranger.get_file(session.id, "f")),
        ("PERMISSION_DENIED", "box", stranger.create_session(tools=["box"])),
        ("NOT_FOUND", "file", tenant.client.get_file(session.id, "g")),
        ("INVALID_ARGUMENT", "outside", tenant.client.get_file(session.id, "../f")),
        ("FAILED_PRECONDITION", "link", tenant.client.get_file(session.id, "link")),
        ("INVALID_ARGUMENT", "one sandbox", tenant.session("box", "other")),
    ):
        with refused(code, naming):
            await request
    listed = (
        await tenant.cli("sessions", "files", session.id, TURNGATE_API_KEY=tenant.client.key)
    )[1]
    assert "/etc/passwd" in listed
