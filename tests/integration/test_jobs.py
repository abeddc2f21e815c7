"""A tool's long job is started once, polled from a parked turn, charged once, and cancelled with it."""

import hashlib

import pytest

from support.deployment import DOLLAR
from support.jobs import MIB, noted, video
from support.sandbox import download, text_of
from support.waiting import until
from turngate.client import pb
from turngate.testing import Call, Reply

TOOLS = {"render": {"function": "support.jobs:start", "price": 1}}


async def start(app, **arguments):
    call = Call("render", {"folder": str(app.folder), **arguments})
    app.sim.script(Reply(calls=[call]), "Done")
    return await (await app.session("render")).start("go", user="ada")


def polls(app):
    return [line for line in noted(app.folder) if line.startswith("polled")]


async def result_of(app, run):
    await run.result()
    return (await app.events(run.turn.session_id, "tool_finished"))[0].result


async def charges(app):
    return [(r.outcome, r.charged_micros) for r in await app.usage() if r.purpose == "tool"]


async def cancelled(app):
    await until(lambda: "cancelled:" in noted(app.folder))
    await until(lambda: app.sql("SELECT FROM job_cancels HAVING count(*) = 0"))


async def test_a_job_outlasts_its_worker_and_failing_polls_and_is_started_and_charged_once(deploy):
    app = await deploy(worker=False, tools=TOOLS, turns={"attempt_timeout_seconds": 2})
    first = await app.spawn("worker")
    run = await start(app)
    await app.waiting(run, pb.WAIT_REASON_JOB)
    await until(lambda: app.has_no_activity(run.turn))
    assert (await app.account()).held_micros == DOLLAR
    (app.folder / "state").write_text("down")
    second = await app.spawn("worker")
    await app.kill(first)
    await until(lambda: polls(app).count(f"polled:{second.pid}") > 1)
    (app.folder / "state").write_text("done")
    assert text_of(await result_of(app, run)) == '{"frames":24}'
    assert [line for line in noted(app.folder) if line not in polls(app)] == ["started"]
    assert (await charges(app), await app.sql("SELECT FROM job_cancels")) == (
        [("completed", DOLLAR)],
        [],
    )


async def test_a_job_that_fails_is_an_error_result_and_is_neither_charged_nor_cancelled(deploy):
    app = await deploy(tools=TOOLS)
    (app.folder / "state").write_text("failed")
    result = await result_of(app, await start(app))
    assert (result.is_error, text_of(result)) == (True, "The render failed.")
    assert (await charges(app), await app.sql("SELECT FROM job_cancels")) == ([("failed", 0)], [])


@pytest.mark.parametrize("state", ["video", "bytes", "broken video"])
async def test_a_large_result_goes_to_the_bucket_whole_and_a_broken_upload_leaves_nothing(
    deploy, state
):
    app = await deploy(tools=TOOLS)
    (app.folder / "state").write_text(state)
    artifact = (await result_of(app, await start(app))).content[-1].artifact
    data = await download((await app.call("GetArtifact", artifact_id=artifact.id)).url)
    assert hashlib.sha256(data).hexdigest() == artifact.sha256 and data == b"".join(video(41))
    assert (artifact.name, (await app.account()).artifact_bytes) == ("film.bin", 41 * MIB)

    def unfinished():
        bucket, prefix = app.node.bucket, f"artifacts/acme/{broken[0][0] if broken else '-'}"
        return bucket._client.list_multipart_uploads(Bucket=bucket.name, Prefix=prefix).get(
            "Uploads", []
        )

    broken = await app.sql(
        "UPDATE artifacts SET sweep_time = now() WHERE state = 'abandoned' RETURNING id"
    )
    assert len(unfinished()) == (state == "broken video")
    await app.sweep()
    assert unfinished() == []


@pytest.mark.parametrize("how", ["cancel", "delete", "timeout", "cancel as it starts"])
async def test_a_job_whose_call_ends_first_is_cancelled_and_not_charged(deploy, how):
    app = await deploy(tools=TOOLS)
    if how == "cancel as it starts":
        (app.folder / "slow start").touch()
    run = await start(app, timeout=0.2 if how == "timeout" else 600)
    await until(lambda: noted(app.folder) if "starts" in how else polls(app))
    if how == "timeout":
        assert "did not end within 0.2 s" in text_of(await result_of(app, run))
    else:
        await (run.session.delete() if how == "delete" else run.cancel())
        await until(
            lambda: app.sql("SELECT FROM turns HAVING count(*) FILTER (WHERE attempt_open) = 0")
        )
    (app.folder / "slow start").unlink(missing_ok=True)
    await cancelled(app)
    assert await charges(app) == [("lost", 0)]


@pytest.mark.parametrize("how", ["cancel", "erase"])
async def test_polls_and_the_cancel_have_the_users_credential(deploy, how):
    app = await deploy(tools={"render": TOOLS["render"] | {"credential": "user"}})
    await app.client.put_credential("render", user="ada", secret="adas-token")
    run = await start(app)
    await until(lambda: "polled:adas-token" in noted(app.folder))
    await (run.cancel() if how == "cancel" else app.client.erase_user("ada"))
    await until(lambda: "cancelled:adas-token" in noted(app.folder))
    await until(
        lambda: app.sql("SELECT FROM credentials HAVING count(*) = $1", int(how == "cancel"))
    )


async def test_a_file_that_passes_the_quota_is_an_error_and_is_not_charged(deploy):
    app = await deploy(tools=TOOLS)
    await app.sql("UPDATE accounts SET artifact_quota_bytes = $1", MIB)
    (app.folder / "state").write_text("video")
    result = await result_of(app, await start(app))
    assert (result.is_error, "quota" in text_of(result)) == (True, True)
    assert await charges(app) == [("failed", 0)]


async def test_a_turn_that_fails_for_its_budget_lets_a_paid_job_finish(deploy):
    app = await deploy(tools=TOOLS | {"lookup": {"price": 1000}})
    calls = [Call("render", {"folder": str(app.folder)}), Call("lookup", {"key": "a"})]
    app.sim.script(Reply(calls=calls))
    run = await (await app.session("render", "lookup")).start("go", fail_if_over_budget=True)
    await until(lambda: len(polls(app)) > 1)
    (app.folder / "state").write_text("named file")
    assert (await run.wait()).failure.code == "budget_exhausted"
    assert (await charges(app), "refused" in noted(app.folder)) == ([("completed", DOLLAR)], False)


async def test_a_job_that_no_other_worker_could_poll_is_stopped_at_once(deploy, logs):
    app = await deploy(tools={"render": {"function": "support.jobs:start_badly"}})
    (app.folder / "log").write_text("refused\n")
    assert (await result_of(app, await start(app))).is_error
    assert noted(app.folder) == ["refused", "cancelled:"]
