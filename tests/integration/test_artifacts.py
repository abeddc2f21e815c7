"""Screenshots and long output in S3."""

import hashlib
import io
import re

import aiohttp
import psutil
import pytest
from PIL import Image as Picture

from support.deployment import PRICE, model
from support.providers import APIS
from support.tools import long_output, picture
from support.waiting import refused, until
from turngate.artifacts.bucket import Bucket, key_of
from turngate.client import Image, pb
from turngate.contracts.errors import StorageUnavailable
from turngate.contracts.history import Artifact
from turngate.db.queries import artifacts
from turngate.devstack.stack import free_port
from turngate.dispatch.connection import register, sweep_schedule_id
from turngate.testing import Call, Gate, Reply


def shot(**arguments):
    return Reply(calls=[Call("screenshot", arguments)])


def sent(request):
    return [image for message in request.messages for image in message.images]


async def receipts(app, session_id):
    finished = await app.events(session_id, "tool_finished")
    return [
        part.artifact for f in finished for part in f.result.content if part.HasField("artifact")
    ]


async def routes(app, session_id):
    return [
        (pb.ImageRoute.Name(r.route)[12:], r.reason)
        for r in await app.events(session_id, "image_routed")
    ]


async def download(app, artifact_id):
    url = (await app.call("GetArtifact", artifact_id=artifact_id)).url
    async with aiohttp.ClientSession() as http, http.get(url, raise_for_status=True) as response:
        return await response.read()


@pytest.mark.parametrize("api", APIS)
async def test_images_of_tools_and_callers_reach_the_model_and_only_s3_keeps_them(deploy, api):
    app = await deploy(api)
    app.sim.script(Reply(calls=[*shot(seed=1).calls, *shot(seed=2, format="WEBP").calls]), "Seen")
    session = await app.session("screenshot")
    given = picture(format="JPEG")
    await session.run([pb.Part(blob={"media_type": "image/png", "data": given})])
    assert sent(app.sim.requests[1]) == [given, picture(seed=1), picture(seed=2, format="WEBP")]
    [taken] = await app.events(session.id, "input_taken")
    receipt = taken.input[0].artifact
    assert (receipt.media_type, receipt.sha256) == ("image/jpeg", hashlib.sha256(given).hexdigest())
    assert await download(app, receipt.id) == given
    from_tools = ("TRANSFORMED", "moved") if api == "openai-chat" else ("NATIVE", "")
    assert await routes(app, session.id) == [("NATIVE", ""), from_tools, from_tools]
    assert max(len(row[0]) for row in await app.sql("SELECT item FROM history")) < 1000


async def test_a_generated_image_is_stored_billed_and_shown_again(deploy):
    settings = {
        "provider_tools": {"draw": {"type": "image_generation"}},
        "price": PRICE | {"generated_image": 0.04},
    }
    app = await deploy("openai-responses", models={"sim": settings})
    turn = await app.run(Reply(image=picture()), tools=["draw"])
    [message] = await app.events(turn.session_id, "message_completed")
    assert (turn.stop_reason, turn.charged_micros > 40_000) == (pb.STOP_REASON_ANSWERED, True)
    assert await download(app, message.content[0].artifact.id) == picture()
    await app.client.session(turn.session_id).run("Make it blue")
    assert sent(app.sim.requests[1]) == [picture()]


async def test_only_the_newest_images_are_sent_and_they_go_in_batches(deploy):
    app = await deploy("anthropic", context={"images_kept": 2, "images_batch": 3})
    script = [Reply(calls=shot(seed=seed).calls, reasoning="Hm.") for seed in range(8)]
    turn = await app.run(*script, "Done", tools=["screenshot"])
    assert [len(sent(request)) for request in app.sim.requests] == [0, 1, 2, 3, 4, 2, 3, 4, 2]
    assert sent(app.sim.requests[-1]) == [picture(seed=6), picture(seed=7)]
    recorded = await routes(app, turn.session_id)
    assert (
        recorded.count(("NATIVE", "")),
        recorded.count(("WITHHELD", "evicted")),
        len(recorded),
    ) == (8, 6, 14)
    await app.client.session(turn.session_id).run([Image(picture(seed=seed)) for seed in range(10)])
    assert len(sent(app.sim.requests[-1])) == 10


async def test_images_are_fitted_to_the_provider_or_withheld_from_a_model_without_sight(deploy):
    limits = {"image_max_side": 100, "image_types": ["image/png"], "image_max_count": 2}
    app = await deploy(
        "anthropic", providers={"sim": limits}, models={"blind": model(images=False)}
    )
    calls = [*shot().calls, *shot(width=400).calls, *shot(format="GIF").calls]
    turn = await app.run(Reply(calls=calls), tools=["screenshot"])
    fitted = [Picture.open(io.BytesIO(data)) for data in sent(app.sim.requests[1])]
    assert [(image.format, image.size) for image in fitted] == [
        ("PNG", (100, 75)),
        ("PNG", (64, 48)),
    ]
    assert await routes(app, turn.session_id) == [
        ("TRANSFORMED", "scaled"),
        ("TRANSFORMED", "converted"),
    ]
    turn = await app.run(shot(), tools=["screenshot"], model="blind")
    assert ("is not shown: model" in turn.output, await routes(app, turn.session_id)) == (
        True,
        [("WITHHELD", "model")],
    )


async def test_an_image_that_breaks_after_its_first_frame_is_withheld(app):
    frames = [Picture.open(io.BytesIO(picture(seed=seed, noise=True))) for seed in range(2)]
    frames[0].save(gif := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    cut = gif.getvalue()[: gif.getvalue().rindex(b",\0\0\0\0") + 3]
    turn = await (await app.session()).run([Image(cut)])
    assert await routes(app, turn.session_id) == [("WITHHELD", "type")]


async def test_a_bad_image_or_a_full_quota_never_fails_a_turn_but_refuses_a_caller(app):
    await app.as_admin("UpdateAccount", account_id="acme", terms={"artifact_quota_bytes": 10})
    turn = await app.run(shot(format="BROKEN"), shot(), tools=["screenshot"])
    assert [r.unavailable_reason for r in await receipts(app, turn.session_id)] == [
        "invalid_image",
        "quota_exceeded",
    ]
    assert "is not shown: quota_exceeded" in turn.output
    with refused("RESOURCE_EXHAUSTED", "quota"):
        await app.client.session(turn.session_id).start([Image(picture())])


async def test_s3_being_down_never_fails_a_turn_but_refuses_a_caller(deploy):
    app = await deploy(worker=False)
    session = await app.session("screenshot")
    app.sim.script(shot())
    run = await session.start([Image(picture())])
    cut_off = await app.start_node("api", "worker", s3_endpoint=f"http://127.0.0.1:{free_port()}")
    assert "is not shown: storage_unavailable" in (await run.result()).output
    assert await routes(app, session.id) == [("WITHHELD", "unreadable"), ("WITHHELD", "missing")]
    client = app.connect(app.client.key, f"127.0.0.1:{cut_off.api_port}", retry_seconds=0)
    with refused("UNAVAILABLE", "nothing was accepted"):
        await client.session(session.id).start([Image(picture())])
    assert (await app.account()).artifact_bytes == len(picture())


async def test_an_image_that_expired_went_missing_or_changed_becomes_a_note(app):
    turn = await app.run(shot(seed=1), shot(seed=2), shot(seed=3), tools=["screenshot"])
    expired, missing, changed = await receipts(app, turn.session_id)
    await app.sql("UPDATE artifacts SET sweep_time = now() WHERE id = $1", expired.id)
    await app.node.bucket.delete(key_of("acme", missing.id))
    await app.node.bucket.put(key_of("acme", changed.id), picture(seed=9), "image/png")
    await app.client.session(turn.session_id).run("again")
    assert sent(app.sim.requests[-1]) == []
    assert [reason for _, reason in (await routes(app, turn.session_id))[3:]] == [
        "missing",
        "missing",
        "unreadable",
    ]
    found = [
        await app.call("GetArtifact", artifact_id=receipt.id) for receipt in (expired, missing)
    ]
    assert [(f.artifact.unavailable_reason, f.url) for f in found] == [
        ("expired", ""),
        ("missing", ""),
    ]


async def test_the_scheduled_sweep_collects_what_crashes_leave_but_never_an_upload_in_progress(app):
    database, bucket = app.node.database, app.node.bucket
    session = await app.session()
    for name in ("reserved", "uploaded", "expired", "writing", "kept"):
        assert await artifacts.reserve(
            database, "acme", session.id, Artifact(name, "image/png", 10, "")
        )
        if name != "reserved":
            await bucket.put(key_of("acme", name), b"0123456789", "image/png")
        if name in ("expired", "kept"):
            await artifacts.mark_ready(database, name, artifacts.RESERVATION)
    await app.sql(
        "UPDATE artifacts SET sweep_time = now() WHERE id IN ('reserved', 'uploaded', 'expired')"
    )
    await register(app.node.temporal, app.name)
    schedule = app.node.temporal.get_schedule_handle(sweep_schedule_id(app.name))
    await schedule.trigger()
    await until(lambda: app.sql("SELECT FROM artifacts HAVING count(sweep_time) = 2"))
    await schedule.delete()
    left = [
        name
        for name in ("uploaded", "expired", "writing", "kept")
        if await bucket.exists(key_of("acme", name))
    ]
    assert (left, (await app.account()).artifact_bytes) == (["writing", "kept"], 20)
    await bucket.put(key_of("acme", "reserved"), b"very late", "image/png")
    assert not await artifacts.mark_ready(database, "reserved", artifacts.RESERVATION)
    await app.sweep()
    assert not await bucket.exists(key_of("acme", "reserved"))


async def test_a_migration_succeeds_when_another_creates_the_bucket_just_before_it(app):
    def named(name):
        return Bucket(app.settings.model_copy(update={"s3_bucket": name}))

    bucket = named(app.name.replace("_", "-"))

    def come_first(**_):
        named(bucket.name)._client.create_bucket(Bucket=bucket.name)

    bucket._client.meta.events.register("before-call.s3.CreateBucket", come_first)
    await bucket.create_if_missing()
    await bucket.check()
    with pytest.raises(StorageUnavailable, match="InvalidBucketName"):
        await named("Not_A_Name").create_if_missing()


async def test_long_output_is_stored_whole_and_paged_through(deploy):
    app = await deploy(turns={"tool_output_tokens": 100})
    pages, stored = [], []

    def read_on(request):
        if not stored:
            stored.append(re.search(r"artifact_id (\w+)", request.last.text)[1])
            return Reply(calls=[Call("read_artifact", {"artifact_id": stored[0]})])
        text, _, footer = request.last.text.rpartition("\n[")
        pages.append(text)
        offset = re.search(r"offset (\d+)", footer)
        return (
            Reply(
                calls=[Call("read_artifact", {"artifact_id": stored[0], "offset": int(offset[1])})]
            )
            if offset
            else "Read"
        )

    app.sim.respond = read_on
    await app.run(Reply(calls=[Call("long_output", {"lines": 200})]), tools=["long_output"])
    first = app.sim.requests[1].last.text
    assert (first.startswith("line 0 é"), "line 199 é" in first, "line 100 é" in first) == (
        True,
        True,
        False,
    )
    assert "".join(pages) == (await download(app, stored[0])).decode() == long_output(200)
    assert [request.tools for request in app.sim.requests[:2]] == [
        ["long_output"],
        ["long_output", "read_artifact"],
    ]
    app.sim.reset()
    elsewhere = await app.run(Reply(calls=[Call("read_artifact", {"artifact_id": stored[0]})]))
    assert "no stored output" in elsewhere.output


async def test_three_hundred_screenshots_pass_compactions_and_kills_in_flat_memory(deploy):
    small = {"sim": {"context_window": 12_000, "max_output_tokens": 500}}
    app = await deploy(
        worker=False,
        models=small,
        turns={"attempt_timeout_seconds": 4},
        tools={"screenshot": {"idempotent": True}},
    )
    app.sim.context_window = 12_000
    gates = {step: Gate() for step in (20, 40, 100, 299)}
    waiting = dict(gates)

    def browse(request):
        del app.sim.requests[:-1]
        if request.instructions.startswith("Summarise"):
            return "Browsing."
        step = 1 + max(
            map(int, re.findall(r"page (\d+)", " ".join(m.text for m in request.messages))),
            default=0,
        )
        calls = shot(seed=step, width=300, noise=True).calls
        return (
            Reply("I see a page. " * 30, calls, gate=waiting.pop(step, None))
            if step <= 300
            else "Done"
        )

    app.sim.respond = browse
    worker = await app.spawn("worker")
    run = await (await app.session("screenshot", max_steps=400)).start("browse")
    memory = []
    for step, gate in gates.items():
        await gate.reached()
        if step < 100:
            await app.kill(worker)
            worker = await app.spawn("worker")
        else:
            memory.append(psutil.Process(worker.pid).memory_info().rss)
            gate.open()
    turn = await run.result()
    stored = await receipts(app, turn.session_id)
    assert (turn.output, len(stored), len(await app.sql("SELECT FROM artifacts"))) == (
        "Done",
        300,
        300,
    )
    assert len(await app.events(turn.session_id, "context_compacted")) >= 5
    assert memory[1] - memory[0] < 200 * stored[0].size_bytes / 3
