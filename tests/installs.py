"""`make installs`: Turngate in an empty environment. It fetches every dependency, so it is slow."""

import subprocess
import sys

from support.deployment import clean_environ
from support.packaging import ROOT, build_wheel, copy_of_the_source
from turngate.devstack.processes import Process
from turngate.devstack.stack import read_env
from turngate.testing import Simulator

# A module that no turn loads could still lack its dependency.
IMPORT_ALL = """
import importlib, pkgutil, turngate
for module in pkgutil.walk_packages(turngate.__path__, "turngate."):
    if not module.name.endswith(("__main__", ".env", ".fixtures")):
        importlib.import_module(module.name)
"""


def git_url(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All of it"]):
        subprocess.run([*git, *command], check=True)
    return f"git+{source.as_uri()}"


def files_in(package):
    return {
        path.relative_to(package): path.read_bytes()
        for path in package.rglob("*")
        if path.is_file()
    }


def test_the_wheel_runs_a_turn_outside_the_checkout_and_a_git_url_installs_the_same(tmp_path):
    programs, ready = tmp_path / "venv" / "bin", tmp_path / ".turngate" / "env"
    env = {name: value for name, value in clean_environ().items() if name != "PYTHONPATH"}

    def run(*command, **more):
        return subprocess.check_output(command, env=env | more, cwd=tmp_path, text=True)

    run(sys.executable, "-m", "venv", "venv")
    source = copy_of_the_source(tmp_path)
    url, wheel = git_url(source), build_wheel(source)
    install = [programs / "pip", "install", "--no-compile"]
    run(*install, "-c", ROOT / "constraints.txt", wheel)
    run(*install, "--no-deps", "--target", "from_git", url)
    [package] = tmp_path.glob("venv/lib/*/site-packages/turngate")
    assert files_in(tmp_path / "from_git" / "turngate") == files_in(package)
    run(programs / "python", "-c", IMPORT_ALL)
    with Simulator("Installed") as simulator:
        (tmp_path / "my.toml").write_text(simulator.config())
        dev = Process(
            "dev",
            [programs / "turngate", "dev", "--config", "my.toml"],
            tmp_path / "log",
            ready.exists,
            env | {"TURNGATE_LISTEN": "127.0.0.1:0"},
            options={"cwd": tmp_path},
        )
        try:
            dev.start()
            said = run(programs / "turngate", "run", "hi", **read_env(ready))
        finally:
            status = dev.stop()
    assert (said, status) == ("Installed\n", 0)
