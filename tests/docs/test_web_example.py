"""The chat in `examples/web`, in a real browser."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from playwright.async_api import async_playwright, expect

from support.deployment import clean_environ
from support.node import ROOT, make
from support.tools import picture
from turngate.devstack.stack import free_port
from turngate.testing import Call, Fault, Gate, Reply

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FOLDER = ROOT / "examples/web"
ANSWER = "Alpha beta gamma delta."
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
async def browser():
    if not CHROMIUM:
        pytest.skip("chromium is not installed")
    await asyncio.to_thread(make, "examples/web/dist/main.js")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
async def open_chat(deploy, browser, monkeypatch):
    """Starts a deployment and the example's backend, and opens the page."""
    monkeypatch.syspath_prepend(FOLDER)
    from backend import make_app
    from web_model import simulated

    context, runners, errors = (
        await browser.new_context(viewport={"width": 1100, "height": 720}),
        [],
        [],
    )

    async def start(*, worker=True, own_api=False):
        url = f"http://127.0.0.1:{(port := free_port())}"
        tools = {"forecast": {"function": "web_tools:forecast"}}
        tools["book_table"] = {"function": "web_tools:book_table", "policy": "ask"}
        app = await deploy(worker=worker, http={"allowed_origins": [url]}, tools=tools)
        spawn = partial(app.spawn, PYTHONPATH=os.pathsep.join(map(str, (FOLDER, ROOT / "tests"))))
        chat = SimpleNamespace(
            app=app, spawn=spawn, script=[], api=await spawn("api") if own_api else app
        )

        def respond(request):
            is_title = request.instructions.startswith("Write a title")
            reply = chat.script.pop(0) if chat.script and not is_title else simulated(request)
            return replace(reply, delay=0) if isinstance(reply, Reply) else reply

        app.sim.respond = respond
        agent = (await (await app.session("forecast", "book_table", "ask_user")).get()).agent
        await app.client.put_agent("guide", agent)
        runners.append(
            web.AppRunner(make_app(app.client, chat.api.http_url, "guide"), shutdown_timeout=0.1)
        )
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", port).start()
        chat.page = await context.new_page()
        chat.page.on("pageerror", lambda error: errors.append(error))
        await chat.page.goto(url)
        return chat

    yield start
    await context.close()
    for runner in runners:
        await runner.cleanup()
    assert errors == []


async def say(page, text):
    await page.get_by_role("textbox", name="Message", exact=True).fill(text)
    await page.keyboard.press("Enter")


async def shows(page, *texts):
    """Once it has nothing more to wait for, the page has exactly these messages."""
    await expect(page.locator(".bubble, .markdown")).to_have_text(list(texts))
    await expect(page.get_by_role("button", name="Send")).to_be_visible()
    await expect(page.locator(".bubble, .markdown")).to_have_text(list(texts))


async def begin_answer(chat):
    gate = Gate(2)
    chat.script += [Reply(ANSWER, gate=gate), Reply(ANSWER)]
    await say(chat.page, "Hello")
    await expect(chat.page.locator(".markdown")).to_have_text("Alpha beta")
    return gate


async def test_a_reload_in_mid_stream_ends_with_the_answer_once(open_chat):
    chat = await open_chat()
    gate = await begin_answer(chat)
    await chat.page.reload()
    await expect(chat.page.locator(".markdown")).to_have_text("Alpha beta")
    gate.open()
    await shows(chat.page, "Hello", ANSWER)
    assert len(chat.script) == 1


async def test_a_worker_that_is_killed_in_mid_stream_leaves_the_answer_once(open_chat):
    chat = await open_chat(worker=False)
    worker = await chat.spawn("worker")
    await begin_answer(chat)
    await chat.app.kill(worker)
    await chat.spawn("worker")
    await shows(chat.page, "Hello", ANSWER)
    await chat.page.reload()
    await shows(chat.page, "Hello", ANSWER)


async def test_an_api_that_is_killed_in_mid_stream_leaves_the_answer_once(open_chat):
    chat = await open_chat(own_api=True)
    gate = await begin_answer(chat)
    await chat.app.kill(chat.api)
    await expect(chat.page.get_by_role("status")).to_contain_text("Reconnecting")
    gate.open()
    await chat.spawn("api", TURNGATE_HTTP_LISTEN=chat.api.http_url.removeprefix("http://"))
    await shows(chat.page, "Hello", ANSWER)


async def test_tools_approvals_and_questions_work_by_keyboard_at_phone_width(open_chat):
    page = (await open_chat()).page
    await page.set_viewport_size({"width": 360, "height": 640})

    async def press(name):
        await expect(button := page.get_by_role("button", name=name, exact=True)).to_be_visible()
        while not await button.evaluate("button => button === document.activeElement"):
            await page.keyboard.press("Shift+Tab")
        await page.keyboard.press("Enter")

    await press("What is the weather in Lisbon?")
    await expect(page.get_by_role("cell", name="A walk along the river")).to_be_visible()
    for count, (text, button, answer) in enumerate(
        [
            ("Book it", "Approve", "Booked: a table"),
            ("Book again", "Deny", "not booked"),
            ("Plan", "Museums", "Museums it is"),
        ],
        1,
    ):
        await expect(page.get_by_role("button", name="Regenerate")).to_have_count(count)
        await say(page, text)
        await press(button)
        await expect(page.locator(".markdown").last).to_contain_text(answer)
    await expect(page.locator(".state")).to_have_text(["Done", "Done", "Denied"])
    assert await page.evaluate(
        "[...document.querySelectorAll('html, .log')].every(e => e.scrollWidth <= 360)"
    )
    await press("Chats")
    await expect(page.get_by_role("link", name="What is the weather in Lisbon?")).to_be_visible()


async def test_stop_regenerate_edit_and_files(open_chat):
    chat = await open_chat()
    page, upload = chat.page, {"name": "dot.png", "mimeType": "image/png", "buffer": picture()}
    await page.locator("input[type=file]").set_input_files(upload)
    await expect(page.get_by_role("button", name="Remove dot.png")).to_be_visible()
    await begin_answer(chat)
    await page.keyboard.press("Escape")
    await shows(page, "Hello", "Alpha beta")
    await page.get_by_role("button", name="Regenerate").click()
    await shows(page, "Hello", ANSWER)
    await page.get_by_role("button", name="Edit").click()
    await page.get_by_role("textbox", name="Edited message").fill("Hello again")
    await page.keyboard.press("Enter")
    await shows(page, "Hello again", "I have your file. A real model would read it.")
    await expect(page.get_by_role("img", name="dot.png")).to_have_js_property("naturalWidth", 64)
    await expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(3)
    await page.get_by_role("navigation").get_by_role("link").last.click()
    await shows(page, "Hello", "Alpha beta")


async def test_text_is_never_html_and_waits_and_errors_are_clear(open_chat):
    chat = await open_chat()
    page, markup = chat.page, "<img src=x onerror=alert(1)><script>alert(1)</script>"
    links = "[a](javascript:alert(1)) ![b](http://127.0.0.1:9/b.png)"
    chat.script += [Reply("", [Call("forecast", {"city": markup})]), f"{markup}\n\n{links}"]
    await say(page, markup)
    await shows(page, markup, re.compile(re.escape(markup) + r"\s*a b"))
    assert await page.locator("#root img, #root script, a[href^=javascript]").count() == 0

    limit = {
        "scope": "LIMIT_SCOPE_ACCOUNT",
        "meter": "LIMIT_METER_COST",
        "period": "LIMIT_PERIOD_DAY",
    }
    limit = (await chat.app.call("SetLimit", limit=limit)).limit
    chat.script += [Fault("server_error")] * 20
    await say(page, "More")
    await expect(page.get_by_role("status")).to_contain_text("The budget has run out")
    await chat.app.call("DeleteLimit", limit_id=limit.id)
    await expect(page.get_by_role("alert")).to_contain_text("provider unavailable")


async def test_make_web_needs_no_key():
    await asyncio.to_thread(make, "examples/web/dist/main.js")
    child = await asyncio.create_subprocess_exec(
        sys.executable, FOLDER / "run.py", stdout=subprocess.PIPE, env=clean_environ()
    )
    try:
        while b"The chat is at" not in (line := await child.stdout.readline()):
            assert line
        async with aiohttp.ClientSession(line.split()[-1].decode(), raise_for_status=True) as page:
            assert "main.js" in await (await page.get("/")).text()
            assert (await (await page.post("/api/chats")).json())["id"]
            elsewhere = await page.post(
                "/api/chats", headers={"origin": "https://a.test"}, raise_for_status=False
            )
            assert elsewhere.status == 403
    finally:
        child.terminate()
        assert await child.wait() == 0
