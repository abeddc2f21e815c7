"""Using a sandbox's tools through a turn."""

import asyncio
import urllib.request
from contextlib import suppress
from pathlib import Path

from turngate.testing import Call, Reply


def shell(command):
    return Call("shell", {"command": command})


def text_of(result):
    return "\n".join(part.text for part in result.content if part.text)


async def results(app, session, *calls, input="go"):
    """One turn with a step for each call, or for each list of calls. A string is a command."""
    steps = [step if isinstance(step, list) else [step] for step in calls]
    steps = [[shell(call) if isinstance(call, str) else call for call in step] for step in steps]
    app.sim.script(*(Reply(calls=step) for step in steps), "Done")
    run = await session.start(input)
    found = [u.event.tool_finished.result async for u in run if u.event.HasField("tool_finished")]
    assert run.turn.output == "Done", run.turn
    return found


async def outputs(app, session, *calls, **options):
    """Of calls that must succeed."""
    found = await results(app, session, *calls, **options)
    assert not any(result.is_error for result in found), found
    return [text_of(result) for result in found]


async def download(url):
    def read():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            return response.read()

    return await asyncio.to_thread(read)


async def content(app, session, path):
    return await download((await app.client.get_file(session.id, path)).url)


def processes_with(marker):
    """The ids of the machine's processes that have this in their command line."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (marker.encode() in path.read_bytes())
    return found
