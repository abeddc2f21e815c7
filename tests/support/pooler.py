"""PgBouncer in transaction mode, in front of a deployment's database."""

import os
import pwd
import shutil
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from turngate.devstack.processes import Process, as_user
from turngate.devstack.stack import free_port


@contextmanager
def pooled(url):
    """The same database's URL through the pooler."""
    if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
        pytest.skip("PgBouncer is not installed")
    parts, port = urlsplit(url), free_port()
    # It refuses to run as root.
    as_nobody = as_user(pwd.getpwnam("nobody")) if os.geteuid() == 0 else []
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    server = f"host={parts.hostname} port={parts.port} user={parts.username}"
    (folder / "pgbouncer.ini").write_text(
        f"[databases]\n* = {server} password={parts.password}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\nserver_lifetime = 1\n"
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [*as_nobody, program, folder / "pgbouncer.ini"]
    process = Process("PgBouncer", command, folder / "log", is_listening)
    try:
        process.start()
        yield url.replace(f":{parts.port}/", f":{port}/")
    finally:
        process.stop()
        shutil.rmtree(folder)
