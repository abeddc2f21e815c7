"""Files from callers and tools: what the model is shown of them, and what a download is."""

import io
import re
import zipfile
from pathlib import Path

import pytest

from support.deployment import model
from support.files import download, pdf, pdf_bomb
from support.tools import picture
from support.waiting import refused
from turngate.client import File, pb
from turngate.testing import Call, Fault, Reply

APIS = {"openai-chat": "gpt-4.1", "openai-responses": "gpt-4.1", "anthropic": "claude-sonnet-4-6"}
TABLE = "name;drink\nZoë;thé\n"


def archive():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr("a.pdf", pdf("Inside"))
    return data.getvalue()


async def with_pdfs(deploy, api="anthropic", **config):
    providers = {
        "sim": {"dialect": None if api == "anthropic" else "openai", "transport": "http-sse"}
    }
    models = {"sim": model(upstream=APIS[api], context_window=400_000), "plain": model()}
    return await deploy(api, providers=providers, models=models, **config)


def shown(app):
    messages = app.sim.requests[-1].messages
    return "\n".join(m.text for m in messages), [each for m in messages for each in m.pdfs]


async def attach(app, *files, **agent):
    """The session, and the artifacts that the files became."""
    session = await app.session(**agent)
    await session.run(["Look", *files])
    return session, [part.artifact for part in (await session.history())[0].user_message.input[1:]]


async def routes(app, session):
    routed = await app.events(session.id, "image_routed")
    return [f"{pb.ImageRoute.Name(r.route)[12:].lower()}:{r.reason}" for r in routed]


@pytest.mark.parametrize("api", APIS)
async def test_a_pdf_goes_as_it_is_to_a_model_that_takes_it_and_as_text_to_another(
    deploy, api, tmp_path
):
    app = await with_pdfs(deploy, api, tools={"fetch": {"function": "support.tools:fetch"}})
    (path := tmp_path / "from a tool.bin").write_bytes(tools := pdf("From a tool"))
    session = await app.session("fetch")
    app.sim.script(Reply(calls=[Call("fetch", {"path": str(path)})]), "Done")
    blob = pb.Blob(
        data=(callers := pdf("First page", "Second page")), name="a.txt", media_type="image/png"
    )
    await session.run(["Read", pb.Part(blob=blob)])
    text, pdfs = shown(app)
    assert pdfs == [callers, tools] and "First page" not in text
    assert '"from a tool.bin" (application/pdf' in text

    await session.update(model="plain")
    await session.run("Again")
    text, pdfs = shown(app)
    assert (
        not pdfs
        and "[Page 1]\nFirst page\n\n[Page 2]\nSecond page" in text
        and "From a tool" in text
    )
    assert await routes(app, session) == ["native:"] * 2 + ["transformed:text"] * 2


async def test_pdfs_stay_within_the_vendors_limits_and_the_hold_covers_their_pages(deploy):
    app = await with_pdfs(deploy)
    older, newer, long = (pdf(*[f"Page of {n}"] * n) for n in (50, 60, 101))
    session, _ = await attach(app, File(older, "older.pdf"))
    [[hold]] = await app.sql("SELECT hold_tokens FROM model_calls")
    assert hold > 50 * 3000 > app.sim.requests[-1].prompt_tokens > 50 * 800
    await session.run(["More", File(newer, "newer.pdf"), File(long, "long.pdf")])
    text, pdfs = shown(app)
    assert pdfs == [newer] and "Page of 50" in text and "Page of 101" in text

    await app.reload(providers={"sim": {"image_request_bytes": len(newer) - 1}})
    await session.run("Again")
    assert shown(app)[1] == [older]


async def test_the_hold_covers_a_pdf_that_the_last_count_had_only_as_text(deploy):
    app = await with_pdfs(deploy)
    await app.reload(providers={"sim": {"pdf_max_pages": 1}})
    session, _ = await attach(app, File(pdf(*["A"] * 50), "a.pdf"))
    fork = await session.fork()
    await app.reload(providers={"sim": {"pdf_max_pages": 100}})
    app.sim.script(Fault("overloaded"))
    for each in (session, fork):
        await each.run("Again")
    holds = [
        row[0] for row in await app.sql("SELECT hold_tokens FROM model_calls ORDER BY admit_time")
    ]
    assert min(holds[1:]) > app.sim.requests[-1].prompt_tokens > holds[0]


async def test_a_pdf_that_the_provider_rejects_goes_as_text(deploy):
    app = await with_pdfs(deploy)
    app.sim.respond = lambda r: Fault("invalid") if any(m.pdfs for m in r.messages) else "Fine"
    await attach(app, File(pdf("Some words"), "a.pdf"))
    assert "Some words" in shown(app)[0]


@pytest.mark.parametrize(
    ("data", "name", "media_type", "told"),
    [
        (TABLE.encode(), "a.csv", "text/csv", TABLE),
        (TABLE.replace("\n", "\r\n").encode("utf-8-sig"), "a.CSV", "text/csv", f"]\n{TABLE}"),
        (TABLE.replace("\n", "\r").encode("utf-16"), "a.txt", "text/plain", f"]\n{TABLE}"),
        (TABLE.encode("utf-16-be"), "a.pdf", "text/plain", f"]\n{TABLE}"),
        (TABLE.encode() + b"\0", "a.csv", "text/csv", TABLE),
        (TABLE.encode("cp1252"), "a.csv", "text/csv", "save it as UTF-8"),
        (b"GIFT: a PDF begins with %PDF-1.7", "a.md", "text/markdown", "GIFT: a PDF"),
        (b"", "empty.json", "application/json", "0 bytes"),
        (
            archive(),
            "a.docx",
            "application/zip",
            f'"a.docx" (application/zip, {len(archive())} bytes',
        ),
        (bytes(range(256)), "a.txt", "application/octet-stream", "cannot read files of this type"),
        (pdf("Hidden", password="secret"), "a.pdf", "application/pdf", "it is encrypted"),
        (b"\r\n" + pdf("Hidden", password="secret"), "a.pdf", "application/pdf", "it is encrypted"),
        (pdf("Not to print", password=""), "a.pdf", "application/pdf", "Not to print"),
        (b"\xef\xbb\xbf\r\n" + pdf("Late"), "a.pdf", "application/pdf", "[Page 1]\nLate"),
        (pdf("Cut")[:200], "a.pdf", "application/pdf", "it is a broken PDF"),
        (pdf(""), "scan.pdf", "application/pdf", "may be a scan"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
async def test_a_file_is_what_its_bytes_say_and_reads_as_a_clean_one_or_names_the_cause(
    tenant, data, name, media_type, told
):
    _, [artifact] = await attach(tenant, File(data, name))
    assert (artifact.media_type, artifact.name) == (media_type, name)
    assert told in shown(tenant)[0] and artifact.problem in shown(tenant)[0]
    assert (await download(tenant, artifact.id))[1] == data


async def test_a_pdf_that_no_vendor_takes_is_never_sent_as_one(deploy):
    app = await with_pdfs(deploy)
    odd = [pdf("A", password=""), pdf("B", password="secret"), b"\n" + pdf("C"), pdf("D")[:200]]
    await attach(app, *(File(data, "a.pdf") for data in odd))
    assert (shown(app)[1], len(app.sim.requests)) == ([], 1)


async def test_a_pdf_that_takes_too_much_is_given_up_on(app, monkeypatch):
    monkeypatch.setattr("turngate.contracts.limits.FILE_SECONDS", 0.2)
    _, [artifact] = await attach(app, File(pdf_bomb(), "bomb.pdf"))
    assert "it takes more" in artifact.problem and artifact.problem in shown(app)[0]


async def test_a_long_text_is_shortened_and_can_be_paged_through(deploy):
    app = await deploy(turns={"tool_output_tokens": 500})
    whole = "".join(f"row {number} é\n" for number in range(600))
    session, [artifact] = await attach(app, File(whole.encode("utf-16"), "rows.txt"))
    text, read = shown(app)[0], ""
    assert "row 0 " in text and "row 599 " in text and "row 300 " not in text
    assert await routes(app, session) == ["transformed:shortened"]
    offset = 0
    while offset is not None:
        app.sim.script(
            Reply(calls=[Call("read_artifact", {"artifact_id": artifact.id, "offset": offset})]),
            "On",
        )
        await session.run("Read on")
        page, footer = app.sim.requests[-1].last.text.rsplit("\n[", 1)
        read, offset = read + page, next(map(int, re.findall(r"offset (\d+)", footer)), None)
    assert read == whole
    app.sim.script(Reply(calls=[Call("read_artifact", {"artifact_id": artifact.id})]), "No")
    await attach(app, File(b"Another session's", "b.txt"))
    assert "This session has no" in app.sim.requests[-1].last.text


async def test_many_long_files_fit_a_small_window(deploy):
    app = await deploy(models={"sim": model(context_window=16_000)})
    await attach(app, *(File(b"word " * 20_000, f"{number}.txt") for number in range(30)))
    assert len(app.sim.requests) == 1 and app.sim.requests[0].prompt_tokens < 15_000


async def test_old_files_leave_the_prompt_in_batches_with_an_event(deploy):
    app = await deploy(context={"images_kept": 1, "images_batch": 2})
    app.sim.respond = lambda request: "Fine"
    session, seen = await app.session(), []
    for number in range(4):
        await session.run(["Look", File(f"content {number}".encode(), "a.txt")])
        seen.append(re.findall(r"content (\d)", shown(app)[0]))
    assert seen == [["0"], ["0", "1"], ["2"], ["2", "3"]]
    assert (await routes(app, session)).count("withheld:evicted") == 2
    assert "is not shown: evicted. Try read_artifact" in shown(app)[0]


@pytest.mark.parametrize(
    ("data", "name", "saved_as", "media_type", "disposition"),
    [
        (b"<script>alert(1)</script>", "a.html", "a.html", "text/plain", "attachment"),
        (b'<svg onload="alert(1)"/>', "a.svg", "a.svg", "text/plain", "attachment"),
        (
            pdf("A"),
            'C:\\fakepath\\Re\u0301sume\u0301 "1";\r\nX: y.pdf',
            'Résumé "1"; X: y.pdf',
            "application/pdf",
            "attachment",
        ),
        (picture(), "../../shot.html", "shot.html", "image/png", "inline"),
    ],
    ids=["html", "svg", "pdf", "image"],
)
async def test_a_download_has_its_name_and_type_and_is_no_page(
    tenant, data, name, saved_as, media_type, disposition
):
    _, [artifact] = await attach(
        tenant, pb.Part(blob=pb.Blob(data=data, name=name, media_type="text/html"))
    )
    response, _ = await download(tenant, artifact.id)
    header = response.content_disposition
    assert (response.content_type, header.type, header.filename) == (
        media_type,
        disposition,
        saved_as,
    )


async def test_a_callers_function_returns_a_file(app):
    def report() -> File:
        """Make the report."""
        return File(TABLE.encode(), "report.csv")

    app.sim.script(Reply(calls=[Call("report")]), "Done")
    await (await app.client.create_session(functions=[report])).run("Go")
    assert '"report.csv" (text/csv' in app.sim.requests[-1].last.text and TABLE in shown(app)[0]


async def test_what_cannot_be_stored_is_refused_or_for_a_tool_explained(
    deploy, tmp_path, monkeypatch
):
    app = await deploy(tools={"fetch": {"function": "support.tools:fetch"}})
    monkeypatch.setattr("turngate.contracts.limits.FILE_BYTES", 1000)
    session = await app.session("fetch")
    with refused("INVALID_ARGUMENT", "input[0].blob: a file may have 1000 bytes"):
        await session.run([File(b"a" * 1001, "a.txt")])
    with refused("INVALID_ARGUMENT", "not a whole PNG"):
        await session.run([File(picture()[:50], "a.png")])
    with refused("INVALID_ARGUMENT", "needs a name"):
        await session.run([pb.Part(blob=pb.Blob(data=b"text"))])
    Path(path := tmp_path / "big.txt").write_bytes(b"a" * 1001)
    app.sim.script(Reply(calls=[Call("fetch", {"path": str(path)})]), "Done")
    await session.run("Go")
    assert (
        "1001 bytes" in app.sim.requests[-1].last.text
        and "too_large" in app.sim.requests[-1].last.text
    )
