"""Messages between a worker and a keeper: two lengths, then JSON, then raw bytes."""

import json
import struct

LENGTHS = struct.Struct("!QQ")
# Where a command sees the working folder.
HOME = "/work"
# Where the keeper mounts it and a command's scratch space. Whatever else is there becomes hidden.
BASE = "/dev/shm"
FOLDER, SCRATCH = f"{BASE}/folder", f"{BASE}/scratch"
SCRIPT, USERS, GROUPS, HOSTS = (
    f"{BASE}/{name}" for name in ("command", "passwd", "group", "hosts")
)
USER_ID = 1000
MIB = 2**20


class FileProblem(Exception):
    """A file cannot be read or written. The message is for the model."""


class FolderTooLarge(Exception):
    """The folder has passed a limit, and cannot be saved. The message is for the model."""


def encode(message: object, data: bytes = b"") -> list[bytes]:
    text = json.dumps(message).encode()
    return [LENGTHS.pack(len(text), len(data)) + text, data]
