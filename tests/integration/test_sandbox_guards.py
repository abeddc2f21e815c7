"""What a command cannot see, reach or use up. Each is tried on files and servers of the test's own."""

import asyncio
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.deployment import Deployment
from support.sandbox import outputs, processes_with, results, text_of
from turngate.contracts.config import SandboxConfig
from turngate.contracts.errors import SetupError
from turngate.testing import Call
from turngate.tools.sandbox.bubblewrap import Bubblewrap
from turngate.tools.sandbox.checking import check

SMALL = {"memory_mib": 64, "processes": 8, "disk_mib": 4, "files": 50, "output_bytes": 1000}
SANDBOXES = {
    "box": {},
    "small": SMALL,
    "brief": {"timeout_seconds": 0.3},
    "online": {"network": True, "env": {"GREETING": "hello"}},
}


@pytest.fixture(scope="module")
async def shared_deployment(stack, tmp_path_factory):
    deployment = Deployment(stack, tmp_path_factory.mktemp("guards"))
    yield await deployment.start(sandboxes=SANDBOXES)
    await deployment.close()


@pytest.fixture
def readable_folder():
    """One that any user can read, so that only the sandbox keeps a command from it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


async def test_a_command_sees_nothing_of_the_worker_or_of_another_session(
    tenant, readable_folder, monkeypatch
):
    monkeypatch.setenv("A_SECRET_OF_OURS", "secret")
    (secret := readable_folder / "secret").write_text("secret")
    await outputs(tenant, await tenant.session("box"), "echo theirs > theirs; echo t > /tmp/theirs")
    variables, user, processes, found, writable = await outputs(
        tenant,
        await tenant.session("box"),
        "env | cut -d= -f1 | sort | xargs; cat /proc/1/environ",
        "id; grep -E 'CapEff|NoNewPrivs' /proc/self/status; unshare -U true 2>/dev/null || echo no",
        "echo /proc/[0-9]*",
        f"ls -d {secret} {tenant.config_file} /home /root /var 2>/dev/null; ls -A . /tmp /dev/shm | xargs",
        "for d in / /usr /usr/bin /etc /dev /run; do touch $d/x 2>/dev/null && echo $d; done; true",
    )
    assert variables == "HOME LANG PATH PWD SHLVL XDG_CACHE_HOME _\n"
    assert user.split() == [
        *("uid=1000(agent)", "gid=1000(agent)", "groups=1000(agent)"),
        *("CapEff:", "0" * 16, "NoNewPrivs:", "1", "no"),
    ]
    assert (processes, found, writable) == (
        "/proc/1 /proc/2\n",
        ".: /dev/shm: /tmp:\n",
        "[no output]",
    )


async def test_only_a_sandbox_with_a_network_reaches_a_server(tenant):
    def answer(_reader, writer):
        writer.write(b"reached")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        command = f"echo $GREETING; cat < /dev/tcp/127.0.0.1/{server.sockets[0].getsockname()[1]}"
        [closed] = await results(tenant, await tenant.session("box"), command)
        assert closed.is_error and "reached" not in text_of(closed)
        assert await outputs(tenant, await tenant.session("online"), command) == ["hello\nreached"]


async def test_file_tools_follow_no_link_out_and_wait_on_no_pipe(tenant, readable_folder):
    (secret := readable_folder / "secret").write_text("secret")
    secret.chmod(0o666)
    session = await tenant.session("box")
    links = f"ln -s {secret} file; ln -s {readable_folder} folder; ln -s ../../..{secret} up; ln -s loop loop"
    [made] = await outputs(
        tenant, session, f"{links}; echo in > f; ln -s /work/f within; mkfifo pipe"
    )
    assert "such as 'pipe'" in made
    tools = {"read_file": {}, "share_file": {}, "write_file": {"content": "x"}}
    tools["edit_file"] = {"old": "secret", "new": "x"}
    for path in ("file", "folder/secret", "up", "loop", str(secret), f"../../..{secret}", "a\0b"):
        calls = [Call(name, {"path": path, **more}) for name, more in tools.items()]
        for result in await results(tenant, session, calls):
            assert result.is_error and text_of(result).startswith("Cannot use"), result
    assert await outputs(tenant, session, Call("read_file", {"path": "within"})) == ["in\n"]
    assert secret.read_text() == "secret"
    assert (await tenant.account()).artifact_bytes == len("in\n")


HOLD_MEMORY = 'python3 -c "import time; held = bytes(range(256)) * 4096 * {}; time.sleep(60)"'


@pytest.mark.parametrize(
    ("sandbox", "command", "limit"),
    [
        ("brief", "sleep 60", "0.3 seconds"),
        ("brief", "exec >&- 2>&-; sleep 60", "0.3 seconds"),
        ("small", HOLD_MEMORY.format(100), "64 MiB of memory"),
        ("small", f"for n in 1 2 3; do {HOLD_MEMORY.format(30)} & done; wait", "64 MiB of memory"),
        ("small", "for n in $(seq 20); do sleep 60 & done; wait", "8 processes"),
        ("small", "cat /dev/zero > full; true", "4 MiB of disk"),
        ("small", "truncate -s 1T sparse", "4 MiB of disk"),
        ("small", "touch $(seq 200) 2>/dev/null; true", "50 files"),
        ("small", "yes", "1000 bytes of output"),
        ("small", "mkdir -p $(printf '%0200d/' 1 2 3 4 5 6)", "1024 bytes in a path"),
    ],
)
async def test_passing_a_limit_is_an_error_that_names_it_and_leaves_the_files_as_they_were(
    tenant, sandbox, command, limit
):
    session = await tenant.session(sandbox)
    write, read = (
        Call(f"{verb}_file", {"path": "f"} | more)
        for verb, more in (("write", {"content": "a"}), ("read", {}))
    )
    _, passed, after = await results(tenant, session, write, f"echo b >> f; {command}", read)
    assert passed.is_error and f"limit of {limit}" in text_of(passed)
    assert text_of(after) == "a"


async def test_memory_that_no_process_shows_cannot_be_had(tenant):
    tries = [
        "cat /dev/zero > /tmp/f",
        "cat /dev/zero > /dev/shm/f",
        "touch /tmp/{1..200} 2>&1 | tail -1",
    ]
    tries.append("python3 -c \"import os; os.memfd_create('m')\" 2>&1 | tail -1")
    found = [text_of(each) for each in await results(tenant, await tenant.session("small"), *tries)]
    assert ["No space left" in text for text in found] == [True, True, True, False]
    assert "not implemented" in found[-1]


async def test_no_process_outlives_its_call(tenant):
    marker = f"600.{secrets.randbelow(10**9)}"
    command = f"(setsid nohup sleep {marker} &); sleep {marker} &"
    command += "until [ $(grep -l sleep /proc/*/comm | wc -l) = 2 ]; do :; done"
    await outputs(tenant, await tenant.session("box"), command)
    assert processes_with(marker) == []


async def output_in(stack, folder, command, **settings):
    program = Path(stack.env["TURNGATE_BWRAP"])
    backend = await asyncio.to_thread(Bubblewrap, "box", SandboxConfig(**settings), folder, program)
    await check("box", backend)
    opened = await backend.open(0, 0)
    try:
        return (await opened.run(command)).output.decode()
    finally:
        opened.close()


def build_root(root):
    """With a shell and its libraries, and nothing else."""
    shell = shutil.which("sh")
    libraries = [
        word for word in subprocess.check_output(["ldd", shell], text=True).split() if "/" in word
    ]
    for source, place in [(shell, "bin/sh"), *((library, library[1:]) for library in libraries)]:
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / place)


async def test_a_command_runs_in_the_operators_root_without_the_configuration(
    stack, readable_folder
):
    build_root(readable_folder)
    (config := readable_folder / "app" / "config").mkdir(parents=True)
    for path in (config / "turngate.toml", config.parent / "data"):
        path.touch()
    shown = await output_in(stack, config, "echo /bin/* /app/* /app/config/*", root="../..")
    assert shown == "/bin/sh /app/config /app/data /app/config/*\n"


async def test_a_command_finds_the_operators_packages(stack, tmp_path):
    command = "grpcurl -version > /dev/null 2>&1; echo $?"
    assert await output_in(stack, tmp_path, command, packages=["grpcurl ==1.9.3"]) == "0\n"
    assert await output_in(stack, tmp_path, command) == "127\n"


async def test_packages_under_tmp_are_found_and_nothing_beside_them(stack, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as cache:
        Path(cache).chmod(0o755)
        (programs := Path(cache, "packages", "bin")).mkdir(parents=True)
        (programs / "greet").write_text("#!/bin/sh\necho hello\n")
        (programs / "greet").chmod(0o755)
        Path(cache, "private").touch()
        monkeypatch.setattr("turngate.tools.sandbox.system.programs", lambda specs: programs)
        said = await output_in(stack, tmp_path, f"greet; ls {cache}", packages=["greet"])
    assert said == "hello\npackages\n"


@pytest.mark.parametrize("place", ["/work", "/dev/shm"])
async def test_packages_that_a_sandbox_would_hide_are_refused(stack, tmp_path, monkeypatch, place):
    monkeypatch.setenv("TURNGATE_CACHE_DIR", f"{place}/cache")
    monkeypatch.setattr("turngate.tools.sandbox.system.programs", lambda _: pytest.fail("fetched"))
    with pytest.raises(SetupError, match="set TURNGATE_CACHE_DIR"):
        await output_in(stack, tmp_path, "true", packages=["greet"])


async def test_a_sandbox_that_cannot_isolate_is_refused_with_the_reason(stack, readable_folder):
    with pytest.raises(SetupError, match=r"no command can run .*sh.*must be able to read"):
        await output_in(stack, readable_folder, "true", root=".")
    # As in a container that forbids user namespaces.
    outer = f"{stack.env['TURNGATE_BWRAP']} --dev-bind / / --unshare-user --disable-userns"
    (wrapper := readable_folder / "bwrap").write_text(f"#!/bin/sh\nexec {outer} {outer} true\n")
    wrapper.chmod(0o755)
    with pytest.raises(SetupError, match="unprivileged user namespaces"):
        await check("box", Bubblewrap("box", SandboxConfig(), readable_folder, wrapper))


async def test_a_worker_without_bubblewrap_does_not_start_and_the_doctor_says_why(tenant):
    missing = {"TURNGATE_BWRAP": "/nowhere/bwrap"}
    worker, sick, well = await asyncio.gather(
        tenant.cli("worker", **missing), tenant.cli("doctor", **missing), tenant.cli("doctor")
    )
    assert worker[0] == sick[0] == 1 and "install the package bubblewrap" in worker[2]
    assert "install the package bubblewrap" in sick[1] and "ok    sandbox box" in well[1]
