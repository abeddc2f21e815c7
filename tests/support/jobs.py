"""A service for slow jobs that is only a folder, and the tools that use it."""

import os
import random
import time
from pathlib import Path

from turngate.tools import File, FileStream, Job, ToolContext, ToolError

MIB = 2**20


def _note(folder, what):
    with (Path(folder) / "log").open("a") as log:
        log.write(f"{what}\n")


def noted(folder):
    return (folder / "log").read_text().split() if (folder / "log").exists() else []


def start(folder: str, context: ToolContext, timeout: float = 600) -> Job:
    _note(folder, "started")
    while (Path(folder) / "slow start").exists():
        time.sleep(0.01)
    return Job({"folder": folder}, poll, cancel, poll_seconds=0.05, timeout_seconds=timeout)


def start_badly(folder: str) -> Job:
    return Job({"folder": folder}, lambda handle: None, cancel)


def video(mebibytes):
    chance = random.Random(1)
    return (chance.randbytes(MIB // 4) for _ in range(4 * mebibytes))


def _breaking_off(state):
    yield from video(41)
    state.write_text("video")
    raise ConnectionResetError


def poll(handle, context):
    state = Path(handle["folder"]) / "state"
    _note(handle["folder"], f"polled:{context.credential or os.getpid()}")
    match state.read_text() if state.exists() else "":
        case "done":
            return {"frames": 24}
        case "failed":
            raise ToolError("The render failed.")
        case "down":
            raise ConnectionRefusedError
        case "video":
            return ["Here it is.", FileStream(video(41), "film.bin")]
        case "named file":
            return FileStream(str(state), "state.txt")
        case "bytes":
            return File(b"".join(video(41)), "film.bin")
        case "broken video":
            return FileStream(_breaking_off(state), "film.bin")
    return None


def cancel(handle, context):
    if "refused" not in noted(Path(handle["folder"])):
        _note(handle["folder"], "refused")
        raise ConnectionRefusedError
    _note(handle["folder"], f"cancelled:{context.credential or ''}")
